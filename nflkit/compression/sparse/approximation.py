"""Gradient and Hessian of a sparse head's surrogate loss, and the Newton step that uses them.

A head is a linear classifier with few nonzero weights, and an entry is the flat index
`feature · class_count + class` of one of them. A row of the derivatives is one bias or one weight, and its
input is what it multiplies: 1 or a feature.

An example with probabilities `p` and one-hot label `y` has the loss `(1 − p_y^q) / q`, where `q` is
`LOSS_EXPONENT`. With respect to the logits,

    gradient = p_y^q · (p − y)
    Hessian = p_y^q · (diag(p) − p pᵀ) − q · p_y^q · (p − y)(p − y)ᵀ

The Hessian's first term is called convex, and its second concave. The gradient is summed over all examples,
and the Hessian over a sample.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from nflkit.compression.sparse.block_hessian import compute_block_derivatives
from nflkit.compression.sparse.objective import LOSS_EXPONENT, Head, Objective, group_by_class

HESSIAN_SAMPLE_SIZE = 8000
SCREENING_SAMPLE_SIZE = 4000  # a smaller sample suffices to rank the candidate weights
MIN_IMPORTANCE = 1e-9  # keeps every inclusion probability positive
LINE_SEARCH_STEP_SIZES = (1.0, 0.4, 0.1, 0.02)
# The loss is not convex. The Hessian includes the largest of these fractions of its concave term for which it
# would still be positive definite with CONCAVE_MARGIN times as much.
CONCAVE_FRACTIONS = (1.0, 0.7, 0.4, 0.0)
CONCAVE_MARGIN = 1.15
# Damping relative to the diagonal's magnitude, to which the float32 cancellation error is proportional.
CANCELLATION_DAMPING = 1e-5
FALLBACK_DAMPING = 1e-3
# Relative and absolute damping of a Gram matrix, whose features may be collinear or zero.
GRAM_RELATIVE_DAMPING = 1e-3
GRAM_ABSOLUTE_DAMPING = 1e-6
MIN_UNEXPLAINED_FRACTION = 0.003  # limits the score of a feature that is collinear with the active ones
# Number of feature values gathered per chunk. On a CPU, a chunk fits in the cache.
CPU_CHUNK_SIZE = 2**18
ACCELERATOR_CHUNK_SIZE = 2**26


def apply_newton_step(objective: Objective, head: Head) -> Head:
    """Apply one Newton step with a line search. Return `head` if no step size lowers the loss."""
    gradient, hessian = compute_derivatives(objective, head)
    direction = objective.create_head(head.weight_indices, -torch.linalg.solve(hessian, gradient))
    best = head
    best_loss = objective.compute_loss(head)
    for step_size in LINE_SEARCH_STEP_SIZES:
        values = head.values + step_size * direction.values
        logits = head.logits.add(direction.logits, alpha=step_size)
        candidate = Head(head.weight_indices, values, logits)
        loss = objective.compute_loss(candidate)
        if loss < best_loss:
            best = candidate
            best_loss = loss
        elif best is not head:
            break
    return best


def compute_derivatives(objective: Objective, head: Head) -> tuple[Tensor, Tensor]:
    """Return the gradient and the approximate Hessian of the loss with respect to `head.values`."""
    if objective.has_many_classes:
        return compute_block_derivatives(objective, head, head.weight_indices)
    return QuadraticApproximation(objective, head).compute_derivatives(head.weight_indices)


class QuadraticApproximation:
    """Second-order expansion of the loss at `head`. The Hessian is estimated by importance sampling.

    Args:
        objective: The loss. Its generator draws the sample.
        head: The point of the expansion.

    Attributes:
        residuals: Gradient with respect to the logits, of shape `(classes, examples)`.
        sample_indices: Indices of the sampled examples, of shape `(samples,)`.
        sample_weights: Their weights in the Hessian, of shape `(samples,)`.
        sample_probabilities: Their predicted probabilities, of shape `(classes, samples)`.
    """

    def __init__(self, objective: Objective, head: Head) -> None:
        self.objective = objective
        self.head = head
        probabilities = head.logits.softmax(0)
        example_weights = objective.gather_targets(probabilities) ** LOSS_EXPONENT
        self.residuals = (probabilities - objective.one_hot).mul_(example_weights)

        # An example's importance approximates the trace of its Hessian with respect to the logits.
        softmax_traces = (1 - probabilities.square().sum(0)).clamp(min=0)
        importances = example_weights * softmax_traces + MIN_IMPORTANCE
        inclusion_probabilities = _compute_inclusion_probabilities(importances)
        draws = torch.rand(len(importances), generator=objective.generator).to(objective.device)
        self.sample_indices = (draws < inclusion_probabilities).nonzero().flatten()
        self.sample_weights = (example_weights / inclusion_probabilities)[self.sample_indices]
        self.sample_probabilities = probabilities[:, self.sample_indices]

    def compute_derivatives(self, weight_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the derivatives of the loss with respect to the biases and `weight_indices`.

        Args:
            weight_indices: Flat indices of weights, which must start with `self.head.weight_indices`.

        Returns:
            The `(rows,)` gradient and a positive definite `(rows, rows)` Hessian, in float64 on the host,
            where `rows = class_count + len(weight_indices)`.
        """
        objective = self.objective
        if objective.has_many_classes:
            return compute_block_derivatives(objective, self.head, weight_indices)
        order, group_sizes, row_classes = self._group_rows(weight_indices)
        gradient, inputs = self._gather_inputs(weight_indices)
        convex, concave, magnitude = self._compute_hessian_terms(inputs, row_classes, group_sizes)

        # Undo the grouping by class.
        inverse_order = order.argsort().to(objective.device)
        gradient = gradient[inverse_order].cpu()
        magnitude = magnitude[inverse_order].cpu()
        convex = _permute_matrix(convex, inverse_order).cpu()
        concave = _permute_matrix(concave, inverse_order).cpu()

        ridge_gradient, ridge = objective.compute_ridge_derivatives(self.head, weight_indices)
        gradient += ridge_gradient
        damping = ridge + CANCELLATION_DAMPING * magnitude
        convex = (convex + convex.T) / 2 + damping.diag()
        hessian = _combine_hessian_terms(convex.double(), LOSS_EXPONENT * concave.double(), magnitude)
        return gradient.double(), hessian

    def _group_rows(self, weight_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Group the biases and weights by class. Return the order, the group sizes and each row's class."""
        class_count = self.objective.class_count
        classes = torch.cat([torch.arange(class_count), weight_indices % class_count])
        order, group_sizes = group_by_class(classes, class_count)
        return order, group_sizes, classes[order].to(self.objective.device)

    def _compute_hessian_terms(
        self, inputs: Tensor, row_classes: Tensor, group_sizes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Estimate the terms of the Hessian from the sampled examples.

        Args:
            inputs: The input of each bias and weight, of shape `(rows, samples)`. It is overwritten.
            row_classes: The class of each row, of shape `(rows,)`, in ascending order.
            group_sizes: Number of rows of each class, of shape `(classes,)`.

        Returns:
            The convex and the concave term, each of shape `(rows, rows)`, and the `(rows,)` diagonal of the
            convex term before cancellation.
        """
        inputs *= self.sample_weights.sqrt()
        weighted = inputs * self.sample_probabilities[row_classes]
        magnitude = torch.linalg.vecdot(weighted, inputs)
        convex = -(weighted @ weighted.T)
        convex += _multiply_within_classes(weighted, inputs, group_sizes)
        sample_targets = self.objective.one_hot[:, self.sample_indices]
        weighted -= inputs * sample_targets[row_classes]  # the factor `p` becomes `p − y`
        concave = weighted @ weighted.T
        return convex, concave, magnitude

    def _gather_inputs(self, weight_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(rows,)` gradient without the ridge term, and the `(rows, samples)` sampled inputs.

        Rows are grouped by class: first the bias of a class, then its weight indices.
        """
        objective = self.objective
        class_count = self.objective.class_count
        order, group_sizes = group_by_class(weight_indices % class_count, class_count)
        feature_indices = (weight_indices[order] // class_count).to(objective.device)
        chunk_size = CPU_CHUNK_SIZE if objective.device.type == "cpu" else ACCELERATOR_CHUNK_SIZE
        rows_per_chunk = max(1, chunk_size // len(objective.labels))
        bias_gradients = self.residuals.sum(1, keepdim=True) * objective.shape.has_bias
        bias_input = objective.features.new_full((1, len(self.sample_indices)), objective.shape.has_bias)
        gradients = []
        inputs = []
        for class_index, class_features in enumerate(feature_indices.split(group_sizes.tolist())):
            gradients.append(bias_gradients[class_index])
            inputs.append(bias_input)
            for start in range(0, len(class_features), rows_per_chunk):
                chunk_indices = class_features[start : start + rows_per_chunk]
                chunk = objective.features.index_select(0, chunk_indices)  # (chunk rows, examples)
                gradients.append(chunk @ self.residuals[class_index])
                inputs.append(chunk.index_select(1, self.sample_indices))
        return torch.cat(gradients), torch.cat(inputs)

    def estimate_loss_reductions(self) -> Tensor:
        """Estimate the loss reduction from adding each weight, given the existing weights of its class.

        The result is `gradient² / (2 · curvature)`, of shape `(features, classes)`. The curvature is the part
        that remains when the class's bias and existing weights are refitted (their Schur complement).
        """
        objective = self.objective
        stride = max(1, len(self.sample_indices) // SCREENING_SAMPLE_SIZE)
        inputs = objective.features.index_select(1, self.sample_indices[::stride].contiguous())
        logit_curvatures = self.sample_weights * self.sample_probabilities * (1 - self.sample_probabilities)
        hessian_weights = stride * logit_curvatures[:, ::stride]

        explained = self._compute_explained_curvatures(inputs, hessian_weights)
        hessian_diagonal = hessian_weights @ inputs.square_().T  # (classes, features)
        unexplained = (hessian_diagonal - explained).clamp(min=0)
        curvatures = (unexplained + MIN_UNEXPLAINED_FRACTION * hessian_diagonal).cpu() + objective.ridge
        gradients = objective.features @ self.residuals.T  # (features, classes)
        return gradients.square().cpu() / (2 * curvatures.T)

    def _compute_explained_curvatures(self, inputs: Tensor, hessian_weights: Tensor) -> Tensor:
        """Return the part of each weight's curvature that the bias and the weights of its class explain.

        Args:
            inputs: All features of the sampled examples, of shape `(features, samples)`.
            hessian_weights: Curvature of the loss in each logit, of shape `(classes, samples)`.

        Returns:
            Tensor of shape `(classes, features)`.
        """
        objective = self.objective
        class_count = objective.class_count
        order, group_sizes, row_classes = self._group_rows(self.head.weight_indices)
        active_features = (self.head.weight_indices // class_count).to(objective.device)
        bias_inputs = inputs.new_full((class_count, inputs.shape[1]), objective.shape.has_bias)
        active_inputs = torch.cat([bias_inputs, inputs[active_features]])
        active_inputs = active_inputs[order.to(objective.device)]  # (rows, samples)
        weighted = active_inputs * hessian_weights[row_classes]
        cross_hessian = weighted @ inputs.T  # (rows, features)

        gram = _multiply_within_classes(weighted, active_inputs, group_sizes).cpu().double()
        damping = GRAM_RELATIVE_DAMPING * gram.diag() + GRAM_ABSOLUTE_DAMPING
        factor = torch.linalg.cholesky(gram + damping.diag()).float()
        projections = torch.linalg.solve_triangular(factor.to(objective.device), cross_hessian, upper=False)
        class_indicators = F.one_hot(row_classes, class_count).T.float()  # (classes, rows)
        return class_indicators @ projections.square_()


def _compute_inclusion_probabilities(importances: Tensor) -> Tensor:
    """Scale `importances` to probabilities whose sum is at most `HESSIAN_SAMPLE_SIZE`."""
    probabilities = importances
    for _ in range(2):  # the second pass redistributes the mass that the first one clamps
        probabilities = probabilities * HESSIAN_SAMPLE_SIZE / probabilities.sum()
        probabilities = probabilities.clamp(max=1)
    return probabilities


def _combine_hessian_terms(convex: Tensor, concave: Tensor, magnitude: Tensor) -> Tensor:
    """Subtract from `convex` the largest fraction of `concave` that keeps it positive definite."""
    for fraction in CONCAVE_FRACTIONS:
        factorization = torch.linalg.cholesky_ex(convex - CONCAVE_MARGIN * fraction * concave)
        if factorization.info == 0:
            return convex - fraction * concave
    return convex + (FALLBACK_DAMPING * magnitude).diag()


def _permute_matrix(matrix: Tensor, order: Tensor) -> Tensor:
    return matrix.index_select(0, order).index_select(1, order)


def _multiply_within_classes(left: Tensor, right: Tensor, group_sizes: Tensor) -> Tensor:
    """Return the block-diagonal part of `left @ right.T`, for rows that are grouped by class."""
    sizes = group_sizes.tolist()
    pairs = zip(left.split(sizes), right.split(sizes), strict=True)
    return torch.block_diag(*(left_rows @ right_rows.T for left_rows, right_rows in pairs))
