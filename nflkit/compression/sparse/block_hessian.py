"""Derivatives of the surrogate loss with one Hessian block per class, for heads with many classes.

The terms between classes cost `rows² · examples` operations, and each is small if there are many classes.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from nflkit.compression.sparse.objective import LOSS_EXPONENT, Head, Objective, group_by_class

RELATIVE_DAMPING = 1e-4  # keeps a float32 block positive definite if its features are collinear


def compute_block_derivatives(
    objective: Objective, head: Head, weight_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the exact gradient, and the convex term of the Hessian within each class.

    Args:
        objective: The loss.
        head: The point of the expansion.
        weight_indices: Flat indices of weights, which must start with `head.weight_indices`.

    Returns:
        The `(rows,)` gradient and a positive definite `(rows, rows)` Hessian, in float64 on the host, where
        `rows = class_count + len(weight_indices)`.
    """
    class_count = objective.class_count
    probabilities = head.logits.softmax(0)
    example_weights = objective.gather_targets(probabilities) ** LOSS_EXPONENT
    order, class_sizes = group_by_class(weight_indices % class_count, class_count)
    ridge_gradient, ridge = objective.compute_ridge_derivatives(head, weight_indices)
    gradient = ridge_gradient.double()
    hessian = ridge.double().diag()
    for class_index, entry_indices in enumerate(order.split(class_sizes.tolist())):
        inputs = _gather_inputs(objective, weight_indices[entry_indices])
        class_probabilities = probabilities[class_index]
        residuals = example_weights * (class_probabilities - objective.one_hot[class_index])
        curvatures = example_weights * class_probabilities * (1 - class_probabilities)
        block = (inputs * curvatures) @ inputs.T
        block.diagonal().mul_(1 + RELATIVE_DAMPING)

        rows = F.pad(class_count + entry_indices, (1, 0), value=class_index)
        gradient[rows] += (inputs @ residuals).cpu()
        hessian[rows[:, None], rows] += block.cpu()
    return gradient, hessian


def _gather_inputs(objective: Objective, weight_indices: Tensor) -> Tensor:
    """Return the inputs of a bias and of `weight_indices`, of shape `(1 + weights, examples)`."""
    features = (weight_indices // objective.class_count).to(objective.device)
    bias_input = objective.features.new_full((1, len(objective.labels)), objective.shape.has_bias)
    return torch.cat([bias_input, objective.features.index_select(0, features)])
