"""Convex combinations of logits, with a penalty on the weights of the more complex members.

The *members* are trained classifiers, ordered from the simplest to the most complex. The mixture's logits are
`Σ w_k·logits_k` with weights `w` on the probability simplex, which minimize
`log loss + simplicity · Σ k·w_k²`. This extends the two-member combination of Goldblum et al. (2024, section
5.2).
"""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional as F

SOLVER_TOLERANCE = 1e-10
INTERPOLATION_STEP_COUNT = 20


def mix_logits(logits: Tensor, weights: Tensor) -> Tensor:
    """Combine `(examples, classes, members)` logits into `(examples, classes)`."""
    return (logits * weights).sum(-1)


def compute_mixture_complexity(weights: Tensor) -> Tensor:
    """Return `Σ k·w_k²`, where k = 0 is the simplest member. For two members this is `w_1²`."""
    complexities = torch.arange(len(weights), device=weights.device)
    return (complexities * weights.square()).sum()


def project_to_simplex(weights: Tensor) -> Tensor:
    """Return the Euclidean projection of `weights` onto the probability simplex."""
    cumulative_excess = weights.sort(descending=True).values.cumsum(0) - 1
    support_sizes = torch.arange(1, len(weights) + 1, device=weights.device)
    threshold = (cumulative_excess / support_sizes).max()
    return (weights - threshold).clamp(min=0)


def minimize_log_loss(logits: Tensor, labels: Tensor, simplicity: float) -> Tensor:
    """Return the weights that minimize the convex objective `log loss + simplicity · complexity`."""
    logits = logits.double()
    member_count = logits.shape[-1]

    def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(point, requires_grad=True)
        log_loss = F.cross_entropy(mix_logits(logits, weights), labels)
        loss = log_loss + simplicity * compute_mixture_complexity(weights)
        [gradient] = torch.autograd.grad(loss, weights)
        return loss.item(), gradient.numpy()

    with torch.inference_mode(False), torch.enable_grad():
        # Autograd rejects inference tensors, but accepts their copies.
        logits = logits.clone()
        labels = labels.clone()
        solution = minimize(
            compute_loss_and_gradient,
            x0=np.full(member_count, 1 / member_count),
            jac=True,
            method="SLSQP",
            bounds=[(0, 1)] * member_count,
            constraints={"type": "eq", "fun": lambda point: point.sum() - 1},
            tol=SOLVER_TOLERANCE,
        )
    return project_to_simplex(torch.from_numpy(solution.x)).float()


def fit_mixing_weights(logits: Tensor, labels: Tensor, simplicity: float) -> Tensor:
    """Fit mixing weights to held-out logits, with no more errors than the best member.

    Log loss can favor a well-calibrated member over a more accurate but overconfident one. Its minimizer is
    therefore interpolated toward the most accurate member until the error count is at most that member's.

    Args:
        logits: The members' logits, of shape `(examples, classes, members)`.
        labels: Class indices of shape `(examples,)`.
        simplicity: Coefficient of `compute_mixture_complexity` in the objective.

    Returns:
        Non-negative weights of shape `(members,)` that sum to 1.
    """
    member_predictions = logits.argmax(dim=1)
    member_error_counts = (member_predictions != labels[:, None]).sum(dim=0)
    best_member_weights = F.one_hot(member_error_counts.argmin(), logits.shape[-1]).float()
    log_loss_weights = minimize_log_loss(logits, labels, simplicity)
    for fraction in torch.arange(INTERPOLATION_STEP_COUNT) / INTERPOLATION_STEP_COUNT:
        weights = log_loss_weights.lerp(best_member_weights, fraction)
        predictions = mix_logits(logits, weights).argmax(dim=1)
        error_count = (predictions != labels).sum()
        if error_count <= member_error_counts.min():
            return weights
    return best_member_weights
