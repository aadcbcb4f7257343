import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from nflkit.functional.mixture_weights import fit_mixing_weights, minimize_log_loss, project_to_simplex


def create_noisy_logits(strengths, seed=0, sample_count=500):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (sample_count,), generator=generator)
    noise = torch.randn(sample_count, 5, len(strengths), generator=generator)
    return F.one_hot(labels, 5)[..., None] * torch.tensor(strengths) + noise, labels


@pytest.mark.parametrize("simplicity", [0, 0.1, 3])
def test_minimize_log_loss_matches_grid_search(simplicity):
    logits, labels = create_noisy_logits([1.0, 1.1])
    grid = torch.linspace(0, 1, 1001)
    losses = [
        F.cross_entropy(weight * logits[..., 1] + (1 - weight) * logits[..., 0], labels)
        + simplicity * weight**2
        for weight in grid
    ]
    expected = grid[torch.stack(losses).argmin()].item()
    assert minimize_log_loss(logits, labels, simplicity).tolist() == pytest.approx(
        [1 - expected, expected], abs=2e-3
    )


def test_simplest_of_equal_members_gets_all_weight():
    logits, labels = create_noisy_logits([1.0])
    assert fit_mixing_weights(logits.expand(-1, -1, 3), labels, 0.01).tolist() == pytest.approx(
        [1, 0, 0], abs=1e-2
    )


def test_mixture_is_as_accurate_as_overconfident_best_member():
    logits, labels = create_noisy_logits([1.5, 1.0])
    logits[..., 1] = logits[..., 0] + 2 * torch.randn(500, 5, generator=torch.Generator().manual_seed(1))
    logits *= torch.tensor([100, 0.2])

    def count_errors(weights):
        return ((logits @ weights).argmax(1) != labels).sum()

    best_member_error_count = count_errors(torch.tensor([1.0, 0.0]))
    assert count_errors(minimize_log_loss(logits, labels, 0.01)) > best_member_error_count
    assert count_errors(fit_mixing_weights(logits, labels, 0.01)) <= best_member_error_count


@given(st.lists(st.floats(-3, 3), min_size=2, max_size=6))
def test_simplex_projection_satisfies_optimality_conditions(values):
    point = torch.tensor(values, dtype=torch.float64)
    projection = project_to_simplex(point)
    assert projection.min() >= 0
    assert projection.sum().item() == pytest.approx(1)
    assert ((torch.eye(len(point)) - projection) @ (point - projection)).max() < 1e-9
