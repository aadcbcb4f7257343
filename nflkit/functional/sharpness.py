"""Parameter-space complexity measures that serve as baselines for Effective Degree.

*Sharpness* is the largest increase of the loss, `max L(w + ε) − L(w)`, over perturbations with
`‖ε‖₂ ≤ radius` (Foret et al. 2021). *Adaptive* sharpness bounds `‖ε / |w|‖₂` instead, which makes it nearly
invariant to rescaling the weights (Kwon et al. 2021).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

SHARPNESS_RADIUS = 0.05
ADAPTIVE_SHARPNESS_RADIUS = 0.5
SHARPNESS_BATCH_SIZE = 32  # fixed, since sharpness decreases with the batch size
ADAPTIVE_SCALE_OFFSET = 0.01  # allows a zero weight to be perturbed (Kwon et al. 2021)
NORM_EPSILON = 1e-12


def compute_weight_norm(parameters: Iterable[Tensor]) -> Tensor:
    return get_total_norm([parameter.detach() for parameter in parameters])


@torch.no_grad()
def compute_ascent_step(
    weights: Sequence[Tensor], gradients: Sequence[Tensor], radius: float, adaptive: bool
) -> list[Tensor]:
    """Return the perturbation of norm at most `radius` that maximizes the linearized loss.

    Args:
        weights: The parameters.
        gradients: Gradient of the loss with respect to each of `weights`.
        radius: Bound on the joint L2 norm of the perturbation.
        adaptive: Whether the perturbation of each weight is measured relative to that weight's magnitude.

    Returns:
        One perturbation per tensor in `weights`, of the same shape.
    """
    scales = [weight.abs() + ADAPTIVE_SCALE_OFFSET if adaptive else 1.0 for weight in weights]
    scaled_gradients = [scale * gradient for scale, gradient in zip(scales, gradients, strict=True)]
    step_size = radius / (get_total_norm(scaled_gradients) + NORM_EPSILON)
    perturbations = []
    for scale, scaled_gradient in zip(scales, scaled_gradients, strict=True):
        perturbation = scaled_gradient * (scale * step_size)
        # A gradient that overflowed in float16 has no direction, so its perturbation is zero.
        perturbations.append(perturbation.nan_to_num_(nan=0, posinf=0, neginf=0))
    return perturbations


@contextmanager
def perturb_parameters(parameters: Sequence[Tensor], perturbations: Sequence[Tensor]) -> Iterator[None]:
    """Add `perturbations` within the block. Restore from copies, since subtraction has rounding error."""
    originals = [parameter.detach().clone() for parameter in parameters]
    try:
        for parameter, perturbation in zip(parameters, perturbations, strict=True):
            parameter.data.add_(perturbation)
        torch.clear_autocast_cache()
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data.copy_(original)
        torch.clear_autocast_cache()


@torch.enable_grad()
def compute_sharpness(
    loss_fn: Callable[[], Tensor],
    parameters: Sequence[Tensor],
    radius: float,
    adaptive: bool = False,
    steps: int = 3,
) -> Tensor:
    """Estimate the largest increase of `loss_fn()` under a parameter perturbation within `radius`.

    Each step moves to the point of the ball that maximizes the loss linearized with the latest gradient, so
    the result is a lower bound.

    Args:
        loss_fn: Function that computes the scalar loss with the current values of `parameters`.
        parameters: The parameters to perturb. Their values are restored.
        radius: Bound on the joint L2 norm of the perturbation.
        adaptive: Whether the perturbation of each weight is measured relative to that weight's magnitude.
        steps: Number of ascent steps.

    Returns:
        A non-negative scalar tensor.
    """
    baseline_loss = loss_fn()
    gradients = torch.autograd.grad(baseline_loss, parameters, materialize_grads=True)
    max_loss = baseline_loss.detach()
    for _ in range(steps):
        perturbations = compute_ascent_step(parameters, gradients, radius, adaptive)
        with perturb_parameters(parameters, perturbations):
            current_loss = loss_fn()
            gradients = torch.autograd.grad(current_loss, parameters, materialize_grads=True)
        max_loss = torch.maximum(max_loss, current_loss.detach())
    return max_loss - baseline_loss.detach()


def compute_plain_and_adaptive_sharpness(
    loss_fn: Callable[[], Tensor], parameters: Sequence[Tensor]
) -> Tensor:
    """Return the sharpness and the adaptive sharpness of one batch's loss, at their default radii."""
    plain = compute_sharpness(loss_fn, parameters, SHARPNESS_RADIUS)
    adaptive = compute_sharpness(loss_fn, parameters, ADAPTIVE_SHARPNESS_RADIUS, adaptive=True)
    return torch.stack([plain, adaptive])
