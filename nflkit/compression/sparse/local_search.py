"""Local search over a message's integers that minimizes the error count plus a code length cost.

A message is the stored form of a sparse linear classifier: integer weights (its multiples) at flat indices
(its weight indices), and integer biases. A move changes up to two weights of one class by ±1, and its bias.
A pass applies the best move of each class in turn, where

    cost = error count + errors_per_bit · code length in bits

Unlike the smooth loss that fitted the weights, this is a linearization of the generalization bound itself.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nflkit.compression.sparse import priors
from nflkit.compression.sparse.codec import HeadMessage
from nflkit.compression.sparse.objective import Objective
from nflkit.compression.sparse.priors import BIAS_TABLES, MAX_BIAS, MAX_WEIGHT, WEIGHT_TABLES

MAX_PASSES = 6
MAX_PAIR_MOVES = 600
# Every move is evaluated on the examples with the lowest margins, and only the best moves on all examples.
LOW_MARGIN_SAMPLE_COUNT = 4000
CANDIDATE_COUNT = 6
MIN_MARGIN = 1e-4  # a smaller margin counts as an error, because rounding could change its sign
BIAS_MOVES = (0, 1, -1)
NULL_MOVE = 0  # index of the move that changes nothing
# Index of the value 0 in the cost tables, which have an infinite cost at each end for values out of range.
WEIGHT_OFFSET = MAX_WEIGHT + 1
BIAS_OFFSET = MAX_BIAS + 1


class Moves(NamedTuple):
    """Candidate changes to the weights and the bias of one class.

    Attributes:
        weight_deltas: Changes to the multiples, of shape `(moves, weights)`, on the features' device.
        logit_offsets: Constant change to the class's logit, of shape `(moves,)`, on the features' device.
        bias_deltas: Change to the bias's multiple, of shape `(moves,)`, on the host.
        code_costs: Code length after the move in units of errors, of shape `(moves,)`, on the host.
    """

    weight_deltas: Tensor
    logit_offsets: Tensor
    bias_deltas: Tensor
    code_costs: Tensor


class _ClassExamples(NamedTuple):
    """The examples as the moves of one class affect them, on the features' device.

    Attributes:
        inputs: The feature of each of the class's weights, of shape `(weights, examples)`.
        margins: The class's logit minus the largest other logit, of shape `(examples,)`.
        is_target: Whether the class is the example's label, of shape `(examples,)`.
    """

    inputs: Tensor
    margins: Tensor
    is_target: Tensor

    def compute_move_costs(self, moves: Moves, move_indices: Tensor, example_indices: Tensor) -> Tensor:
        """Return the code cost of each move at `move_indices`, plus its errors on `example_indices`."""
        rows = move_indices.to(self.inputs.device)
        shifted_margins = moves.logit_offsets[rows, None] + self.margins[example_indices]  # (moves, examples)
        example_inputs = self.inputs.index_select(1, example_indices)
        new_margins = torch.addmm(shifted_margins, moves.weight_deltas[rows], example_inputs)
        correct_signs = torch.where(self.is_target[example_indices], 1, -1)
        is_error = new_margins.mul_(correct_signs) <= MIN_MARGIN
        return moves.code_costs[move_indices] + is_error.sum(1).cpu()


def refine_message(
    objective: Objective, message: HeadMessage, errors_per_bit: float, position_bits: float
) -> HeadMessage:
    """Refine the weights and biases of `message`. Setting a weight to zero saves `position_bits` bits."""
    search = LocalSearch(objective, message, errors_per_bit=errors_per_bit, position_bits=position_bits)
    class_indices = range(objective.shape.first_class, objective.class_count)
    for _ in range(MAX_PASSES):
        improvements = [search.improve_class(class_index) for class_index in class_indices]
        if not any(improvements):
            break
    return search.create_message()


class LocalSearch:
    """The integers of a message and their logits, which are updated one class at a time.

    Args:
        objective: The examples on which errors are counted.
        message: The initial message, which is not modified.
        errors_per_bit: Number of errors that raise the bound as much as one bit does.
        position_bits: Bits saved by setting a weight to zero.

    Attributes:
        multiples: The current weights, of shape `(weights,)`. `improve_class` updates them in place, together
            with `biases`, `logits` and `top_logits`.
        biases: The current biases, of shape `(classes,)`. Those before `first_bias_class` stay zero.
        logits: The current logits, of shape `(classes, examples)`.
        top_logits: The two largest logits of each example, of shape `(2, examples)`.
        weight_costs: Cost in errors of each weight value, at the index `value + WEIGHT_OFFSET`.
        bias_costs: Cost in errors of each bias value, at the index `value + BIAS_OFFSET`.
    """

    def __init__(
        self, objective: Objective, message: HeadMessage, errors_per_bit: float, position_bits: float
    ) -> None:
        self.objective = objective
        self.message = message
        self.multiples = torch.tensor(message.multiples)
        self.first_bias_class = objective.class_count - len(message.biases)
        self.biases = torch.zeros(objective.class_count, dtype=torch.long)
        self.biases[self.first_bias_class :] = torch.from_numpy(message.biases)
        self.weight_costs = _create_cost_table(WEIGHT_TABLES, message.multiples, errors_per_bit)
        self.weight_costs[WEIGHT_OFFSET] = -errors_per_bit * position_bits
        self.bias_costs = _create_cost_table(BIAS_TABLES, message.biases, errors_per_bit)
        self.logits = objective.compute_logits(message)  # (classes, examples)
        self.top_logits = self.logits.topk(2, dim=0).values  # (2, examples)

    def improve_class(self, class_index: int) -> bool:
        """Apply the best move for one class, and return whether it changed anything."""
        objective = self.objective
        weight_indices = torch.from_numpy(self.message.weight_indices)
        multiple_indices = (weight_indices % objective.class_count == class_index).nonzero().flatten()
        feature_indices = weight_indices[multiple_indices] // objective.class_count
        inputs = objective.features[feature_indices.to(objective.device)]  # (weights, examples)
        moves = self._create_moves(
            class_index, multiple_indices, feature_means=objective.feature_means[feature_indices]
        )
        best_move = self._find_best_move(class_index, moves, inputs)
        if best_move == NULL_MOVE:
            return False
        weight_deltas = moves.weight_deltas[best_move]
        self.multiples[multiple_indices] += weight_deltas.long().cpu()
        self.biases[class_index] += moves.bias_deltas[best_move]
        self._update_logits(class_index, weight_deltas @ inputs + moves.logit_offsets[best_move])
        return True

    def _create_moves(self, class_index: int, multiple_indices: Tensor, feature_means: Tensor) -> Moves:
        """Create the candidate moves of one class.

        Args:
            class_index: The class.
            multiple_indices: Indices into `multiples` of the class's weights, of shape `(weights,)`.
            feature_means: Mean of each weight's feature, of shape `(weights,)`.
        """
        objective = self.objective
        weight_deltas, bias_deltas = _generate_deltas(len(multiple_indices), objective.generator)
        bias_unit = 2.0**self.message.bias_shift
        mean_logit_deltas = weight_deltas @ feature_means
        if class_index > 0 and objective.shape.has_bias:
            # Adjust the bias with the weights, so that the class's mean logit stays approximately constant.
            bias_deltas -= (mean_logit_deltas / bias_unit).round().long()
        else:
            bias_deltas.zero_()
        logit_offsets = mean_logit_deltas + bias_deltas * bias_unit

        new_multiples = self.multiples[multiple_indices] + weight_deltas.long()
        new_biases = (self.biases[class_index] + bias_deltas).clamp(-BIAS_OFFSET, BIAS_OFFSET)
        weight_costs = self.weight_costs[new_multiples + WEIGHT_OFFSET].sum(1)
        return Moves(
            weight_deltas=weight_deltas.to(objective.device),
            logit_offsets=logit_offsets.to(objective.device),
            bias_deltas=bias_deltas,
            code_costs=weight_costs + self.bias_costs[new_biases + BIAS_OFFSET],
        )

    def _find_best_move(self, class_index: int, moves: Moves, inputs: Tensor) -> int:
        """Return the index of the cheapest move. `inputs` has shape `(weights, examples)`."""
        objective = self.objective
        class_logits = self.logits[class_index]
        largest_logits, second_logits = self.top_logits
        max_other_logits = torch.where(class_logits == largest_logits, second_logits, largest_logits)
        margins = class_logits - max_other_logits
        is_target = objective.labels == class_index
        # Any other example is misclassified whatever this class's logit is.
        is_affected = is_target | (objective.gather_targets(self.logits) == max_other_logits)
        examples = _ClassExamples(inputs=inputs, margins=margins, is_target=is_target)

        affected_indices = is_affected.nonzero().flatten()
        sample_count = min(LOW_MARGIN_SAMPLE_COUNT, len(affected_indices))
        lowest_margins = margins[affected_indices].abs().topk(sample_count, largest=False)
        all_moves = torch.arange(len(moves.code_costs))
        sample_costs = examples.compute_move_costs(moves, all_moves, affected_indices[lowest_margins.indices])
        ranked_moves = sample_costs.argsort(stable=True)
        candidates = torch.cat([torch.tensor([NULL_MOVE]), ranked_moves[:CANDIDATE_COUNT]])
        candidate_costs = examples.compute_move_costs(moves, candidates, affected_indices)
        return int(candidates[candidate_costs.argmin()])

    def _update_logits(self, class_index: int, logit_deltas: Tensor) -> None:
        """Add the `(examples,)` tensor `logit_deltas` to one class's logits, and update `top_logits`."""
        # The top two logits change only where this class is among them before or after the update.
        _, second_logits = self.top_logits
        is_stale = self.logits[class_index] + logit_deltas.clamp(min=0) >= second_logits
        stale_indices = is_stale.nonzero().flatten()
        self.logits[class_index] += logit_deltas
        self.top_logits[:, stale_indices] = self.logits[:, stale_indices].topk(2, dim=0).values

    def create_message(self) -> HeadMessage:
        """Return the current integers as a message, without the weights that have become zero."""
        multiples = self.multiples.numpy()
        is_nonzero = multiples != 0
        return replace(
            self.message,
            weight_indices=self.message.weight_indices[is_nonzero],
            multiples=multiples[is_nonzero],
            biases=self.biases[self.first_bias_class :].numpy(),
        )


def _create_cost_table(tables: list[np.ndarray], values: np.ndarray, errors_per_bit: float) -> Tensor:
    """Return the cost in errors of each symbol of the best table for `values`, padded with infinity."""
    symbol_bits = priors.find_cheapest_table(tables, values).symbol_bits
    padded_bits = np.pad(symbol_bits, 1, constant_values=np.inf)
    return torch.from_numpy(errors_per_bit * padded_bits)


def _generate_deltas(weight_count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Generate changes of ±1 to up to two of `weight_count` weights, and to a bias. Move 0 is a no-op.

    Returns:
        The `(moves, weight_count)` changes to the weights, and the `(moves,)` changes to the bias.
    """
    identity = torch.eye(weight_count)
    single_moves = torch.cat([torch.zeros(1, weight_count), identity, -identity])
    first, second = torch.triu_indices(len(single_moves), len(single_moves), offset=1)
    pair_indices = torch.randperm(len(first), generator=generator)[:MAX_PAIR_MOVES]
    pair_moves = single_moves[first[pair_indices]] + single_moves[second[pair_indices]]
    weight_moves = torch.cat([single_moves, pair_moves])
    weight_deltas = weight_moves.repeat(len(BIAS_MOVES), 1)
    bias_deltas = torch.tensor(BIAS_MOVES).repeat_interleave(len(weight_moves))
    return weight_deltas, bias_deltas
