"""Forward selection and pruning of a sparse head's weights, by change of the loss per bit.

A head is a linear classifier with few nonzero weights, and an entry is the flat index
`feature · class_count + class` of one of them. Each weight costs bits to store. With the gradient `g` and the
Hessian `H` of the loss, and after refitting the other weights,

- adding weight `i` lowers the loss by `g_i² / (2 H_ii)`, where `g` and `H` are the Schur complement of the
  existing weights;
- removing weight `i`, of value `w_i`, raises it by `w_i² / (2 (H⁻¹)_ii)`.

Both directions select one weight at a time, the pivot, and account for it with one step of Gaussian
elimination instead of new derivatives.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from nflkit.compression.sparse.approximation import (
    QuadraticApproximation,
    apply_newton_step,
    compute_derivatives,
)
from nflkit.compression.sparse.code_length import estimate_bit_costs
from nflkit.compression.sparse.objective import Head, Objective

MAX_CANDIDATE_WEIGHTS = 400  # limits the size of the Hessian, unless there are more classes than this
# One class may supply CLASS_QUOTA_FACTOR times its share of the candidates, and at least MIN_CLASS_QUOTA.
CLASS_QUOTA_FACTOR = 2
MIN_CLASS_QUOTA = 6
COST_NOISE_STD = 0.3  # without noise, every round near an optimum would select the same weights
PRUNING_STEP_SIZE = 0.3  # damps the Newton step before pruning, which has no line search
MAX_SPARSE_DENSITY = 0.1  # below it, elimination updates only the nonzero rows, such as one class's block
# Lower limits on divisors, which elimination can reduce to zero.
MIN_CURVATURE = 1e-12
MIN_PIVOT = 1e-300


def grow_head(objective: Objective, head: Head, added_count: int) -> Head:
    """Greedily add weights by loss reduction per bit, given the previous ones.

    Args:
        objective: The loss.
        head: The head to extend.
        added_count: Maximum number of weights to add.

    Returns:
        The larger head, after two Newton steps.
    """
    approximation = QuadraticApproximation(objective, head)
    feature_costs = _draw_feature_costs(objective, head)
    candidates = _select_candidate_weight_indices(approximation, feature_costs)

    gradient, hessian = approximation.compute_derivatives(torch.cat([head.weight_indices, candidates]))
    gradient, hessian = _compute_schur_complement(gradient, hessian, active_count=len(head.values))
    candidate_costs = feature_costs[candidates // objective.class_count]
    pivots = _select_pivots(gradient, hessian, candidate_costs, max_count=added_count)

    weight_indices = torch.cat([head.weight_indices, candidates[pivots]])
    values = F.pad(head.values, (0, len(pivots)))  # the new weights are zero, so the logits do not change
    grown_head = apply_newton_step(objective, Head(weight_indices, values, head.logits))
    return apply_newton_step(objective, grown_head)


def _draw_feature_costs(objective: Objective, head: Head) -> Tensor:
    """Return the bits of one more weight on each feature, times log-normal noise."""
    feature_indices = torch.arange(objective.shape.feature_count)
    bit_costs = estimate_bit_costs(objective.shape, head.weight_indices, feature_indices, among_used=False)
    log_noise = COST_NOISE_STD * torch.randn(len(bit_costs), generator=objective.generator)
    return bit_costs * log_noise.exp()


def _select_candidate_weight_indices(approximation: QuadraticApproximation, feature_costs: Tensor) -> Tensor:
    """Return the unused weight indices with the largest individual loss reduction per bit."""
    shape = approximation.objective.shape
    scores = approximation.estimate_loss_reductions() / feature_costs[:, None]  # (features, classes)
    scores.view(-1)[approximation.head.weight_indices] = 0
    scores[:, : shape.first_class] = 0

    class_quota = max(
        MIN_CLASS_QUOTA, CLASS_QUOTA_FACTOR * MAX_CANDIDATE_WEIGHTS // shape.weighted_class_count
    )
    top_scores, top_features = scores.topk(min(shape.feature_count, class_quota), dim=0)
    top_weight_indices = top_features * shape.class_count + torch.arange(
        shape.class_count
    )  # (quota, classes)

    candidate_count = min(max(MAX_CANDIDATE_WEIGHTS, shape.class_count), top_scores.numel())
    best_scores, best_indices = top_scores.flatten().topk(candidate_count)
    best_weight_indices = top_weight_indices.flatten()[best_indices]
    return best_weight_indices[best_scores > 0]


def _compute_schur_complement(gradient: Tensor, hessian: Tensor, active_count: int) -> tuple[Tensor, Tensor]:
    """Minimize a quadratic function over its first `active_count` values.

    Args:
        gradient: Tensor of shape `(active_count + candidates,)`.
        hessian: Square matrix with the same rows.
        active_count: Number of biases and existing weights.

    Returns:
        The `(candidates,)` gradient and the `(candidates, candidates)` Hessian of the remaining values.
    """
    active = slice(None, active_count)
    candidates = slice(active_count, None)
    coefficients = torch.linalg.solve(hessian[active, active], hessian[active, candidates])
    reduced_gradient = gradient[candidates] - gradient[active] @ coefficients
    reduced_hessian = hessian[candidates, candidates] - hessian[candidates, active] @ coefficients
    return reduced_gradient, reduced_hessian


def _select_pivots(gradient: Tensor, hessian: Tensor, bit_costs: Tensor, max_count: int) -> list[int]:
    """Greedily select candidates by loss reduction per bit.

    Args:
        gradient: Tensor of shape `(candidates,)`. It is overwritten.
        hessian: Tensor of shape `(candidates, candidates)`. It is overwritten.
        bit_costs: Code length of each candidate, of shape `(candidates,)`.
        max_count: Maximum number of candidates to select.

    Returns:
        The indices of the selected candidates, in order of selection.
    """
    pivots: list[int] = []
    for _ in range(min(max_count, len(gradient))):
        curvatures = hessian.diag().clamp(min=MIN_CURVATURE)
        gains = gradient.square() / curvatures / bit_costs
        gains[pivots] = -1  # below any gain, so that no index is selected twice
        pivot = int(gains.argmax())
        pivots.append(pivot)
        _eliminate_pivot(hessian, gradient, pivot)
    return pivots


def prune_head(objective: Objective, head: Head, weight_count: int) -> Head:
    """Prune `head` to `weight_count` weights with Optimal Brain Surgeon (Hassibi and Stork 1993)."""
    bias_count = objective.class_count
    gradient, hessian = compute_derivatives(objective, head)
    inverse_hessian = torch.linalg.inv(hessian)
    values = head.values - PRUNING_STEP_SIZE * inverse_hessian @ gradient
    feature_indices = head.weight_indices // objective.class_count
    bit_costs = estimate_bit_costs(objective.shape, head.weight_indices, feature_indices, among_used=True)

    keep_mask = torch.ones(len(head.weight_indices), dtype=torch.bool)
    for _ in range(len(head.weight_indices) - weight_count):
        saliencies = values.square() / inverse_hessian.diag()
        losses_per_bit = saliencies[bias_count:] / bit_costs
        pruned_index = int(losses_per_bit.where(keep_mask, torch.inf).argmin())
        _eliminate_pivot(inverse_hessian, values, pivot=bias_count + pruned_index)
        keep_mask[pruned_index] = False

    biases, weights = values.tensor_split([bias_count])
    pruned_head = objective.create_head(
        head.weight_indices[keep_mask], torch.cat([biases, weights[keep_mask]])
    )
    return apply_newton_step(objective, pruned_head)


def _eliminate_pivot(matrix: Tensor, vector: Tensor, pivot: int) -> None:
    """Apply one step of Gaussian elimination in place."""
    column = matrix[pivot].clone()
    multipliers = column / column[pivot].clamp(min=MIN_PIVOT)
    vector -= multipliers * vector[pivot]
    rows = column.nonzero().flatten()
    if len(rows) < MAX_SPARSE_DENSITY * len(column):
        matrix[rows[:, None], rows] -= multipliers[rows].outer(column[rows])
    else:
        matrix.addr_(multipliers, column, alpha=-1)
