"""Rounding of a sparse linear head's real weights to the integers of a message, its stored form.

Near a minimum, rounding errors `e` raise the loss by `eᵀ H e / 2`, where `H` is the Hessian. The best
integers are therefore the nearest lattice point in the norm of `H`, which is approximated by sequential
rounding with error compensation, followed by greedy moves of ±1.

`round_to_grids` rounds the weights with several quantization steps, and `generate_messages` then rounds the
biases with several more. The caller selects among the results. An entry is the flat index
`feature · class_count + class` of a weight, and a multiple is a value in units of its step.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from nflkit.compression.sparse.approximation import compute_derivatives
from nflkit.compression.sparse.codec import MAX_SHIFT, HeadMessage
from nflkit.compression.sparse.objective import Head, Objective
from nflkit.compression.sparse.priors import MAX_BIAS, MAX_WEIGHT

MEDIAN_MULTIPLES = (1.2, 1.6, 2.0, 2.6, 3.4, 5.0, 9.0)  # median absolute weight, in quantization steps
BIAS_RESOLUTIONS = (0.15, 0.3, 0.6, 1.2, 2.4)  # in logits
MAX_MOVE_CANDIDATES = 512  # number of weights among which all pairs of moves are evaluated
MIN_QUANTIZATION_STEP = 1e-9  # avoids a division by zero if all weights are zero


class RoundedHead(NamedTuple):
    """A head whose weights are integer multiples of `quantization_step`."""

    quantization_step: float
    head: Head


def round_to_grids(objective: Objective, head: Head) -> Iterator[RoundedHead]:
    """Yield `head` rounded with each of several quantization steps, with the biases adjusted to match."""
    if not len(head.weight_indices):
        yield RoundedHead(1.0, head)
        return
    _, hessian = compute_derivatives(objective, head)
    bias_jacobian, weight_hessian = _eliminate_biases(hessian.numpy(), objective.class_count)
    biases, weights = np.split(head.values.double().numpy(), [objective.class_count])
    median_magnitude = np.median(np.abs(weights))
    min_step = max(np.abs(weights).max() / MAX_WEIGHT, MIN_QUANTIZATION_STEP)
    for median_multiple in MEDIAN_MULTIPLES:
        quantization_step = max(median_magnitude / median_multiple, min_step)
        multiples = _find_nearest_lattice_point(weights / quantization_step, weight_hessian)
        rounded_weights = quantization_step * multiples
        adjusted_biases = biases + bias_jacobian @ (rounded_weights - weights)
        is_nonzero = rounded_weights != 0
        weight_indices = head.weight_indices[torch.from_numpy(is_nonzero)]
        values = np.concatenate([adjusted_biases, rounded_weights[is_nonzero]])
        yield RoundedHead(quantization_step, objective.create_head(weight_indices, torch.from_numpy(values)))


def _eliminate_biases(hessian: np.ndarray, bias_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Minimize over the first `bias_count` values of a quadratic function with the given `hessian`.

    Returns:
        The `(biases, weights)` Jacobian of the optimal biases, and the `(weights, weights)` Hessian of the
        weights at those biases.
    """
    biases = slice(None, bias_count)
    weights = slice(bias_count, None)
    bias_jacobian = -np.linalg.solve(hessian[biases, biases], hessian[biases, weights])
    weight_hessian = hessian[weights, weights] + hessian[weights, biases] @ bias_jacobian
    return bias_jacobian, weight_hessian


def generate_messages(objective: Objective, rounded: RoundedHead) -> Iterator[HeadMessage]:
    """Yield `rounded` as a message, once for each of `BIAS_RESOLUTIONS`."""
    quantization_step, head = rounded
    class_count = objective.class_count
    weight_indices = head.weight_indices.numpy()
    centred_biases, weights = np.split(head.values.double().numpy(), [class_count])
    multiples = (weights / quantization_step).round().astype(np.int64)

    # A message applies to uncentred features, and stores its biases relative to that of class 0.
    feature_means = objective.feature_means.numpy()[weight_indices // class_count]
    mean_logits = np.bincount(
        weight_indices % class_count, weights=weights * feature_means, minlength=class_count
    )
    biases = centred_biases - mean_logits
    relative_biases = biases - biases[0]
    stored_biases = relative_biases[class_count - objective.shape.bias_count :]

    # The factor of 2 keeps the multiples in range when the step is rounded to a power of two.
    min_bias_step = 2 * np.abs(stored_biases).max(initial=0) / MAX_BIAS
    for resolution in BIAS_RESOLUTIONS:
        step_ratio = max(resolution, min_bias_step) / quantization_step
        bias_shift = round(math.log2(step_ratio))
        bias_shift = min(MAX_SHIFT, max(-MAX_SHIFT, bias_shift))
        bias_step = quantization_step * 2.0**bias_shift
        bias_multiples = (stored_biases / bias_step).round().clip(-MAX_BIAS, MAX_BIAS)
        yield HeadMessage(
            shape=objective.shape,
            weight_indices=weight_indices,
            multiples=multiples,
            biases=bias_multiples.astype(np.int64),
            bias_shift=bias_shift,
        )


def _find_nearest_lattice_point(target: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Approximate the integer vector nearest to `target` in the norm defined by `hessian`."""
    point = _round_sequentially(target, hessian)
    _apply_greedy_moves(point, target, hessian)
    return point


def _round_sequentially(target: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Round in descending order of the Hessian's diagonal, and compensate each error in the later weights."""
    order = np.argsort(-np.diag(hessian))
    sorted_hessian = hessian[np.ix_(order, order)]
    factor = np.linalg.cholesky(np.linalg.inv(sorted_hessian))
    adjusted_target = target[order]
    point = np.zeros_like(target)
    for position, index in enumerate(order):
        point[index] = np.clip(np.round(adjusted_target[position]), -MAX_WEIGHT, MAX_WEIGHT)
        rounding_error = point[index] - adjusted_target[position]
        adjusted_target += factor[:, position] * rounding_error / factor[position, position]
    return point


def _apply_greedy_moves(point: np.ndarray, target: np.ndarray, hessian: np.ndarray) -> None:
    """Change one or two items of `point` by ±1 at a time, in place, while that nears `target`."""
    for _ in range(len(target)):
        gradient = hessian @ (point - target)
        direction = -np.sign(gradient)
        # A cost is the change of `(point − target)ᵀ H (point − target) / 2`.
        single_costs = np.diag(hessian) / 2 - np.abs(gradient)
        is_out_of_range = np.abs(point + direction) > MAX_WEIGHT
        single_costs[is_out_of_range] = np.inf
        candidates = np.sort(single_costs.argsort()[:MAX_MOVE_CANDIDATES])
        candidate_costs = single_costs[candidates]
        signs = np.outer(direction[candidates], direction[candidates])
        interaction_costs = signs * hessian[np.ix_(candidates, candidates)]
        pair_costs = candidate_costs[:, None] + candidate_costs + interaction_costs
        np.fill_diagonal(pair_costs, candidate_costs)  # the diagonal holds the moves of one item
        if pair_costs.min() >= 0:
            break
        best_pair = np.unravel_index(pair_costs.argmin(), pair_costs.shape)
        move_indices = candidates[list(best_pair)]
        point[move_indices] += direction[move_indices]
