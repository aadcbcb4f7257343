"""Search for the sparse head with the lowest bound, by alternating forward selection and pruning.

A head is a linear classifier with few nonzero weights at its `weight_indices`. A message is a head
that is quantized to integers and encoded. The generalization bound increases with both the error rate and the
message's length, so it determines how many weights are worth storing.

1. `run_rounds` searches among real-valued heads, with estimated lengths. A round adds weights, prunes the
   result to several sizes, and continues from the size with the lowest bound. At the first plateau, a
   lookahead tries much larger heads once.
2. `select_best_message` rounds the best heads, improves their integers by local search, and compares them by
   their exact lengths.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from nflkit.compression.sparse import code_length, rounding, selection
from nflkit.compression.sparse.approximation import apply_newton_step
from nflkit.compression.sparse.codec import HeadMessage
from nflkit.compression.sparse.local_search import refine_message
from nflkit.compression.sparse.objective import Head, Objective

BoundFunction = Callable[[float, float], float]  # (error rate, message bits) -> bound

MAX_GRIDS = 2  # number of quantization steps per head for which messages are encoded
MIN_IMPROVEMENT = 1e-4  # the bound has reached a plateau if it decreases by less
# A plateau of this length triggers the lookahead, and then ends a search that is no better than a constant.
SHORT_PLATEAU_ROUND_COUNT = 2
LOOKAHEAD_PRUNING_RATIO = 0.8
GROWTH_FRACTION = 0.4  # relative to a round's initial weight count
BASE_GROWTH_COUNT = 10  # lets an empty head grow
SAVED_POSITION_FRACTION = 0.8  # estimated saving from removing a weight, relative to the mean position cost
# Search interval and tolerance for the natural logarithm of the logits' standard deviation.
LOG_STD_BOUNDS = (-3, 4)
LOG_STD_TOLERANCE = 0.05  # finer than the factor of √2 between stored steps


class SearchBudget(NamedTuple):
    """Limits on the alternatives that the search evaluates.

    Attributes:
        size_ratios: Sizes to which a round prunes its head, relative to the round's initial weight count.
        growth_per_class: Minimum number of weights per class that a round adds. With many classes, the
            search can stall without the classes that get no weight in the first round.
        plateau_round_count: Number of rounds without improvement after which the search stops.
        rounded_head_count: Number of best heads that are quantized.
        refined_message_count: Number of best messages on which the local search runs.
    """

    size_ratios: tuple[float, ...]
    growth_per_class: float
    plateau_round_count: int
    rounded_head_count: int
    refined_message_count: int


DEFAULT_BUDGET = SearchBudget(
    size_ratios=(1.2, 1.1, 1.03, 0.97),
    growth_per_class=0.5,
    plateau_round_count=15,
    rounded_head_count=6,
    refined_message_count=3,
)
MANY_CLASS_BUDGET = SearchBudget(
    size_ratios=(1.1, 0.95),
    growth_per_class=1,
    plateau_round_count=3,
    rounded_head_count=2,
    refined_message_count=1,
)


@dataclass(frozen=True)
class SearchMetrics:
    """The bound of a head, with its error rate, message length and number of nonzero weights."""

    bound: float
    error: float
    bits: float
    weight_count: int


class Candidate(NamedTuple):
    """A real-valued head and its estimated metrics."""

    metrics: SearchMetrics
    head: Head


class EvaluatedMessage(NamedTuple):
    """A quantized head and its exact metrics."""

    metrics: SearchMetrics
    message: HeadMessage


class SparseSearch:
    """The state of one search. Iterate over `run_rounds`, and then call `select_best_message`.

    Args:
        objective: Surrogate loss on the search's examples.
        bound: Function that maps an error rate and a message length in bits to the bound to minimize.
        max_weights: Maximum number of nonzero weights.

    Attributes:
        budget: Limits on the search, which depend on the number of classes.
        head: The head from which the next round starts. Each round replaces it, even with a worse one, and so
            does a successful lookahead.
        best_candidates: The best heads so far, with distinct weight indices, in ascending order of the
            bound. Only `run_rounds` changes it.
    """

    def __init__(self, objective: Objective, bound: BoundFunction, max_weights: int) -> None:
        self.objective = objective
        self.compute_bound = bound
        self.max_weights = max_weights
        self.budget = MANY_CLASS_BUDGET if objective.has_many_classes else DEFAULT_BUDGET
        self.head = apply_newton_step(objective, objective.create_empty_head())
        self.best_candidates = [self._create_candidate(self.head)]

    def run_rounds(self, max_rounds: int) -> Iterator[SearchMetrics]:
        """Yield the best head's estimated metrics after each round. Stop early if its bound plateaus."""
        constant_bound = self.compute_bound(self.objective.compute_majority_error(), code_length.HEADER_BITS)
        chance_error_rate = 1 - 1 / self.objective.class_count
        best_bounds = []
        has_looked_ahead = False
        for _ in range(max_rounds):
            self._run_round()
            best_bounds.append(self.best_metrics.bound)
            if not has_looked_ahead and _is_plateau(best_bounds, SHORT_PLATEAU_ROUND_COUNT):
                self._look_ahead()
                has_looked_ahead = True
                best_bounds[-1] = self.best_metrics.bound
            yield self.best_metrics
            is_useful = self.best_metrics.bound < min(constant_bound, chance_error_rate)
            plateau_round_count = self.budget.plateau_round_count if is_useful else SHORT_PLATEAU_ROUND_COUNT
            if _is_plateau(best_bounds, plateau_round_count):
                break

    @property
    def best_metrics(self) -> SearchMetrics:
        return self.best_candidates[0].metrics

    def _grow_head(self, head: Head, growth_fraction: float) -> Head:
        """Add up to `growth_fraction` times the weight count of `head`, or the budget's minimum if larger."""
        min_added_count = int(self.budget.growth_per_class * self.objective.class_count) + BASE_GROWTH_COUNT
        added_count = max(min_added_count, round(growth_fraction * len(head.weight_indices)))
        return selection.grow_head(self.objective, head, added_count)

    def _look_ahead(self) -> None:
        """Continue from a much larger head, if one has a lower bound than the best so far.

        The bound is concave in the bits and the errors, so weights that each raise it can lower it together,
        as the indicators of a column with many categories do. The code length of the labels is
        additive, so it shows the gain of each such weight.
        """
        generator_state = self.objective.generator.get_state()
        larger_candidates = map(self._create_candidate, self._iterate_larger_heads())
        best = min(larger_candidates, key=_get_bound, default=self.best_candidates[0])
        if best.metrics.bound < self.best_metrics.bound:
            self.head = best.head
            self._record_candidate(best)
        else:
            self.objective.generator.set_state(generator_state)  # a failed lookahead has no side effects

    def _iterate_larger_heads(self) -> Iterator[Head]:
        """Yield the repeatedly doubled head at decreasing sizes, down to that of the current head."""
        head = self._double_head_repeatedly(self.head)
        target_count = min(self.max_weights, len(head.weight_indices))
        while target_count > len(self.head.weight_indices):
            head = selection.prune_head(self.objective, head, target_count)
            yield head
            target_count = math.floor(LOOKAHEAD_PRUNING_RATIO * target_count)

    def _double_head_repeatedly(self, head: Head) -> Head:
        """Double `head` for as long as the new weights save more label bits than their values cost.

        Positions are not charged, because they become cheap once many neighbouring features have weights.
        """
        previous_bits = math.inf
        bits = self._estimate_description_bits(head)
        while bits < previous_bits and len(head.weight_indices) < self.max_weights:
            head = self._grow_head(head, growth_fraction=1)
            previous_bits = bits
            bits = self._estimate_description_bits(head)
        return head

    def _estimate_description_bits(self, head: Head) -> float:
        """Estimate the code length of the weights' values, plus that of the labels given `head`."""
        return code_length.VALUE_BITS * len(head.weight_indices) + self.objective.estimate_label_bits(head)

    def _run_round(self) -> None:
        """Grow `self.head`, and replace it with the pruned size that has the lowest estimated bound."""
        weight_count = len(self.head.weight_indices)
        grown_head = self._grow_head(self.head, GROWTH_FRACTION)
        pruned_heads = self._iterate_pruned_heads(grown_head, weight_count)
        best = min(map(self._create_candidate, pruned_heads), key=_get_bound)
        self.head = best.head
        self._record_candidate(best)

    def _iterate_pruned_heads(self, head: Head, initial_count: int) -> Iterator[Head]:
        """Yield `head` at its own size and at each size ratio times `initial_count`, largest first."""
        max_count = min(self.max_weights, len(head.weight_indices))
        target_counts = {max_count}
        for ratio in self.budget.size_ratios:
            scaled_count = initial_count * ratio
            rounded_count = math.ceil(scaled_count) if ratio > 1 else math.floor(scaled_count)
            target_counts.add(min(rounded_count, max_count))
        for target_count in sorted(target_counts, reverse=True):
            if target_count < len(head.weight_indices):
                head = selection.prune_head(self.objective, head, target_count)
            yield head

    def _record_candidate(self, candidate: Candidate) -> None:
        """Add `candidate` to `best_candidates`, unless one of them has the same weight indices."""
        known_index_sets = [set(other.head.weight_indices.tolist()) for other in self.best_candidates]
        if set(candidate.head.weight_indices.tolist()) not in known_index_sets:
            self.best_candidates.append(candidate)
        self.best_candidates.sort(key=_get_bound)
        del self.best_candidates[self.budget.rounded_head_count :]

    def _create_candidate(self, head: Head) -> Candidate:
        value_bits = code_length.VALUE_BITS * len(head.weight_indices)
        return Candidate(self._estimate_metrics(head, value_bits), head)

    def _estimate_metrics(self, head: Head, value_bits: float) -> SearchMetrics:
        """Estimate the metrics of `head` without encoding it, if its weights' values take `value_bits`."""
        bits = code_length.estimate_message_bits(
            self.objective.shape, head.weight_indices.numpy(), value_bits
        )
        error_rate = self.objective.compute_error_rate(head.logits)
        return SearchMetrics(self.compute_bound(error_rate, bits), error_rate, bits, len(head.weight_indices))

    def select_best_message(self) -> HeadMessage:
        """Quantize and refine the best candidates, and return the message with the lowest bound."""
        rounded_messages = [self._round_head(candidate.head) for candidate in self.best_candidates]
        rounded_messages.sort(key=_get_bound)
        best_messages = rounded_messages[: self.budget.refined_message_count]
        refined_messages = [self._refine_message(evaluated) for evaluated in best_messages]
        best = min([rounded_messages[0], *refined_messages], key=_get_bound)
        return self._calibrate_quantization_step(best.message)

    def evaluate_message(self, message: HeadMessage) -> SearchMetrics:
        """Return the metrics of `message`, from its exact length and its error rate on the examples."""
        logits = self.objective.compute_logits(message)
        error_rate = self.objective.compute_error_rate(logits)
        bits = 8 * len(message.to_bytes())
        return SearchMetrics(
            self.compute_bound(error_rate, bits), error_rate, bits, len(message.weight_indices)
        )

    def _round_head(self, head: Head) -> EvaluatedMessage:
        """Quantize `head` on several grids, and return the message with the lowest bound."""
        order = head.weight_indices.argsort()
        biases, weights = head.values.tensor_split([self.objective.class_count])
        sorted_head = Head(head.weight_indices[order], torch.cat([biases, weights[order]]), head.logits)
        rounded_heads = rounding.round_to_grids(self.objective, sorted_head)
        best_rounded_heads = sorted(rounded_heads, key=self._estimate_rounded_bound)[:MAX_GRIDS]
        evaluated = []
        for rounded_head in best_rounded_heads:
            for message in rounding.generate_messages(self.objective, rounded_head):
                evaluated.append(EvaluatedMessage(self.evaluate_message(message), message))
        return min(evaluated, key=_get_bound)

    def _estimate_rounded_bound(self, rounded_head: rounding.RoundedHead) -> float:
        weights = rounded_head.head.values[self.objective.class_count :].numpy()
        multiples = (weights / rounded_head.quantization_step).round().astype(np.int64)
        value_bits = code_length.compute_value_bits(multiples)
        return self._estimate_metrics(rounded_head.head, value_bits).bound

    def _refine_message(self, evaluated: EvaluatedMessage) -> EvaluatedMessage:
        """Run the local search, with errors and bits weighted by their local effects on the bound."""
        metrics, message = evaluated
        example_count = len(self.objective.labels)
        reduced_error_rate = max(0, metrics.error - 1 / example_count)
        bound_per_error = metrics.bound - self.compute_bound(reduced_error_rate, metrics.bits)
        bound_per_bit = self.compute_bound(metrics.error, metrics.bits + 1) - metrics.bound
        total_position_bits = code_length.estimate_position_bits(message.shape, message.weight_indices)
        mean_position_bits = total_position_bits / max(1, metrics.weight_count)
        # Without errors, or at a saturated bound, the ratio is undefined: weight bits and errors equally.
        errors_per_bit = bound_per_bit / bound_per_error if bound_per_error > 0 else 1
        refined = refine_message(
            self.objective,
            message,
            errors_per_bit=errors_per_bit,
            position_bits=SAVED_POSITION_FRACTION * mean_position_bits,
        )
        return EvaluatedMessage(self.evaluate_message(refined), refined)

    def _calibrate_quantization_step(self, message: HeadMessage) -> HeadMessage:
        """Set the quantization step that minimizes the log loss. The predicted classes do not change."""
        logits = self.objective.compute_logits(message)
        # `logits` has shape (classes, examples), so this centres each example over its classes.
        centred_logits = logits - logits.mean(0)
        # Constant logits have a standard deviation of 0. Any scale is equivalent, and 1 avoids dividing by 0.
        logit_std = float(centred_logits.square().mean().sqrt()) or 1.0

        def compute_log_loss(log_std: float) -> float:
            return self.objective.compute_log_loss(logits * math.exp(log_std) / logit_std)

        result = minimize_scalar(
            compute_log_loss, bounds=LOG_STD_BOUNDS, options={"xatol": LOG_STD_TOLERANCE}
        )
        return message.with_step(math.exp(result.x) / logit_std)


def _get_bound(candidate: Candidate | EvaluatedMessage) -> float:
    return candidate.metrics.bound


def _is_plateau(best_bounds: list[float], round_count: int) -> bool:
    """Return whether the last `round_count` rounds lowered the bound by less than `MIN_IMPROVEMENT`."""
    if len(best_bounds) <= round_count:
        return False
    return best_bounds[-1 - round_count] - best_bounds[-1] < MIN_IMPROVEMENT
