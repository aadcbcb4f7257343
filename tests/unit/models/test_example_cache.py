import numpy as np
import torch

from nflkit.models.example_cache import ExampleCache


def test_cache_distinguishes_similar_inputs_within_capacity():
    inputs = torch.tensor(list(np.ndindex(3, 3, 3, 3, 3, 3))) - 1.0
    for capacity_gb, expected_size in [(1, 729), (240 / 2**30, 10)]:
        cache = ExampleCache(capacity_gb)
        assert all(torch.equal(cache.apply(torch.exp, inputs, 0), inputs.exp()) for _ in range(2))
        assert len(cache) == expected_size
