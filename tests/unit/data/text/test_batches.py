import pytest
import torch
from scipy.stats import spearmanr

from nflkit.data.text.batches import LengthGroupedSampler


@pytest.mark.parametrize("replica_count", [1, 3])
def test_sampler_covers_dataset_in_shuffled_batches_of_similar_length(replica_count):
    lengths = torch.randint(5, 200, (2000,), generator=torch.Generator().manual_seed(0))
    samplers = [
        LengthGroupedSampler(range(2000), lengths, 16, 0, replica_count, rank)
        for rank in range(replica_count)
    ]
    rank_indices = [list(sampler) for sampler in samplers]
    assert set().union(*rank_indices) == set(range(2000))
    assert {len(indices) for indices in rank_indices} == {len(samplers[0])}
    batches = lengths[rank_indices[0]].split(16)
    assert sum(len(batch) * batch.max() for batch in batches) < 1.06 * lengths[rank_indices[0]].sum()
    assert abs(spearmanr(range(len(batches)), [batch.max() for batch in batches])[0]) < 0.4
    samplers[0].set_epoch(1)
    assert list(samplers[0]) != rank_indices[0]
