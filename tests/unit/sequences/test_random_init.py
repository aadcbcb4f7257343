import math

import numpy as np
import pytest
import torch
import transformers

from nflkit.sequences.models import LanguageModel
from nflkit.sequences.random_init import GaussianMatrices, RandomInitSampler
from nflkit.sequences.repetition import (
    compute_frequencies,
    enumerate_bit_strings,
)
from tests.helpers.language_models import save_tiny_model


def test_gaussian_matrices_act_as_linear_maps_with_expected_covariance():
    torch.manual_seed(0)
    inputs = torch.randn(5, 3)  # more inputs than dimensions
    matrices = GaussianMatrices(torch.empty(20_000, 3), output_count=1, std=0.5, max_call_count=5)
    outputs = torch.cat([matrices(row.expand(20_000, 3)) for row in inputs], 1)
    weights = torch.linalg.solve(inputs[:3], outputs[:, :3].T)
    torch.testing.assert_close(inputs @ weights, outputs.T, atol=1e-3, rtol=0)
    torch.testing.assert_close(weights.cov(), torch.eye(3) / 4, atol=0.01, rtol=0)


def test_directions_stay_orthogonal_for_similar_inputs():
    torch.manual_seed(0)
    matrices = GaussianMatrices(torch.empty(2, 256), output_count=1, std=1, max_call_count=100)
    inputs = torch.randn(2, 256)
    for _ in range(100):
        matrices(inputs := inputs + torch.randn(2, 256) / 50)
    directions = matrices.directions[:, 0]
    torch.testing.assert_close(directions @ directions.T, torch.eye(100), atol=0.01, rtol=0)


def estimate_reference_probabilities(network, initialize, create_contexts):
    """Return the mean probability of each 4-bit string over 600 initializations, and its standard error."""
    strings = torch.tensor(enumerate_bit_strings(4))
    probabilities = []
    with torch.no_grad():
        for _ in range(600):
            initialize()
            logits = network(create_contexts(strings + 3), use_cache=False).logits[..., 3:5].view(16, -1, 2)
            probabilities.append(
                logits.softmax(2).gather(2, strings[:, -logits.shape[1] :, None]).prod(1).flatten()
            )
    probabilities = torch.stack(probabilities) / torch.stack(probabilities).sum(1, keepdim=True)
    return probabilities.mean(0).numpy(), probabilities.std(0).numpy() / math.sqrt(len(probabilities))


@pytest.mark.parametrize(("architecture", "one_token"), [("gpt2", False), ("llama", False), ("gpt2", True)])
def test_sampler_distribution_matches_explicit_initialization(architecture, one_token):
    sampler = RandomInitSampler(LanguageModel.load(save_tiny_model(architecture)), one_token)
    network = transformers.AutoModelForCausalLM.from_config(sampler.network.config).eval()

    def initialize_like_transformers():
        for name, parameter in network.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(0, 0.05 if "c_proj" in name else 0.1)  # divided by √(2 · layers)

    def initialize_like_pytorch():
        for module in network.modules():
            if isinstance(module, transformers.Conv1D):
                linear = torch.nn.Linear(*module.weight.shape)
                module.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
            elif hasattr(module, "reset_parameters"):
                module.reset_parameters()

    if one_token:
        expected, standard_error = estimate_reference_probabilities(
            network, initialize_like_pytorch, lambda t: t[:, :-1].reshape(-1, 1)
        )
    else:
        expected, standard_error = estimate_reference_probabilities(
            network, initialize_like_transformers, lambda t: torch.nn.functional.pad(t, (1, -1))
        )
    actual = compute_frequencies(sampler.sample_bits(20_000, 4).numpy())
    standard_error = np.sqrt(standard_error**2 + expected / 20_000)
    assert np.abs((actual - expected) / standard_error).max() < 4
    assert np.abs((actual - 1 / 16) / standard_error).max() > 5  # so a sampler of uniform bits would fail


def test_sampler_keeps_no_state_between_batches():
    sampler = RandomInitSampler(LanguageModel.load(save_tiny_model("gpt2")))
    batches = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        batches.append(sampler.sample_bits(64, 10))
    assert torch.equal(batches[0], batches[2])
    assert not torch.equal(batches[0], batches[1])
