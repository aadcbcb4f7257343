import pytest
import torch
from torch.nn import functional as F

from nflkit.functional.sharpness import compute_sharpness, compute_weight_norm


def test_sharpness_of_quadratic_matches_largest_curvature():
    weights = torch.full((3,), 1e-6, dtype=torch.float64, requires_grad=True)
    curvatures = torch.tensor([1.0, 2.0, 10.0])
    value = compute_sharpness(lambda: (curvatures * weights**2).sum() / 2, [weights], radius=0.5, steps=10)
    assert value.item() == pytest.approx(10 * 0.5**2 / 2, rel=1e-3)
    assert weights.tolist() == [1e-6] * 3


def test_adaptive_sharpness_is_invariant_to_layer_rescaling():
    inputs = torch.randn(32, 4)
    labels = torch.randint(3, (32,))
    first = 3 * torch.randn(4, 8)
    second = 3 * torch.randn(8, 3)

    def compute_rescaled_sharpness(scale, adaptive):
        a = (first * scale).requires_grad_()
        b = (second / scale).requires_grad_()
        return compute_sharpness(
            lambda: F.cross_entropy((inputs @ a).relu() @ b, labels), [a, b], 0.05, adaptive
        ).item()

    assert compute_rescaled_sharpness(4, adaptive=True) == pytest.approx(
        compute_rescaled_sharpness(1, adaptive=True), rel=0.02
    )
    assert compute_rescaled_sharpness(4, adaptive=False) > 2 * compute_rescaled_sharpness(1, adaptive=False)


def test_weight_norm_is_euclidean_norm_of_all_tensors():
    assert compute_weight_norm([torch.tensor([3.0]), torch.tensor([[4.0, 12.0]])]).item() == pytest.approx(13)
