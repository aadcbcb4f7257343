"""Entropy models for a sparse head, a linear layer with few nonzero integer weights.

An entropy model gives each symbol a frequency, and the range coder spends `−log2(frequency / total)` bits on
it. Weights and biases use one of eight heavy-tailed tables each. The features that have weights use a
`PolyaTree`, and the classes of one feature are a uniformly random subset. The encoder tries all tables and
trees, and stores the indices of the cheapest in the header of the message (the encoded layer).

The models are part of the file format. Frequencies use only addition, subtraction, multiplication and
division, which round identically on every machine.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, gammaln

MAX_WEIGHT = 255
MAX_BIAS = 2047
MIN_PROBABILITY = 2.0**-24  # the resolution of the range coder
# A message's header stores indices into these.
WEIGHT_SCALES = (0.5, 1, 1.5, 2, 3, 4.5, 8, 20)
BIAS_SCALES = (0.5, 1.5, 3, 6, 12, 24, 64, 256)
NODE_CONCENTRATIONS = (1.5, 5.0, 20.0, 1000.0)
FEATURE_CONCENTRATIONS = (0.02, 0.1, 0.5, 100.0)
_LEVEL_LIMIT = 64  # exceeds any tree's depth, so that `node · _LEVEL_LIMIT + level` is a unique key


def _compute_weight_frequencies(scale: float) -> np.ndarray:
    """Return frequencies that peak near `±scale`, because a weight worth encoding is rarely small."""
    ratio = np.arange(-MAX_WEIGHT, MAX_WEIGHT + 1) / scale
    denominator = 1 + ratio * ratio
    return ratio * ratio / (denominator * denominator * denominator)


def _compute_bias_frequencies(scale: float) -> np.ndarray:
    ratio = np.arange(-MAX_BIAS, MAX_BIAS + 1) / scale
    denominator = 1 + ratio * ratio
    return 1 / (denominator * denominator)


WEIGHT_TABLES = [_compute_weight_frequencies(scale) for scale in WEIGHT_SCALES]
BIAS_TABLES = [_compute_bias_frequencies(scale) for scale in BIAS_SCALES]


class TableChoice(NamedTuple):
    """The index of a frequency table, and the code length in bits of each of its symbols."""

    table_index: int
    symbol_bits: np.ndarray


def find_cheapest_table(tables: list[np.ndarray], values: np.ndarray) -> TableChoice:
    """Return the table that gives the signed `values` the shortest code."""
    symbols = values + len(tables[0]) // 2
    choices = []
    for table_index, frequencies in enumerate(tables):
        probabilities = np.maximum(frequencies / frequencies.sum(), MIN_PROBABILITY)
        choices.append(TableChoice(table_index, -np.log2(probabilities)))
    return min(choices, key=lambda choice: choice.symbol_bits[symbols].sum())


def compute_next_class_frequencies(remaining_class_count: int, subset_size: int) -> np.ndarray:
    """Return the frequencies of the lowest class in a uniformly random subset of `subset_size` classes."""
    later_class_counts = np.arange(remaining_class_count - 1, subset_size - 1, -1)
    ratios = (later_class_counts - subset_size + 1) / later_class_counts
    return np.cumprod(np.concatenate([[1.0], ratios]))


class _NodeCounts(NamedTuple):
    """The inner nodes that contain a weight, and the weight counts of their halves. Each is `(nodes,)`."""

    levels: np.ndarray
    nodes: np.ndarray
    left_counts: np.ndarray
    right_counts: np.ndarray


def _count_weights_by_node(used_features: np.ndarray, depth: int) -> _NodeCounts:
    levels = np.arange(1, depth + 1)[:, None]
    ancestor_keys = (used_features >> levels) * _LEVEL_LIMIT + levels  # (levels, weights)
    is_in_right_half = (used_features >> (levels - 1)) & 1  # (levels, weights)
    node_keys, node_indices = np.unique(ancestor_keys.flatten(), return_inverse=True)
    nodes, node_levels = np.divmod(node_keys, _LEVEL_LIMIT)
    right_counts = np.bincount(node_indices, weights=is_in_right_half.flatten())
    left_counts = np.bincount(node_indices) - right_counts
    return _NodeCounts(node_levels, nodes, left_counts, right_counts)


@dataclass(frozen=True)
class PolyaTree:
    """Distribution over the features that have weights.

    The feature range is bisected recursively. At each split, a weight is more likely to be in the half that
    contains more of the other weights.

    A node at `level` covers `2**level` features, so level 0 has the single features. The number of a node's
    weights in its left half is beta-binomial, with the parameters from `compute_pseudocounts`.

    Attributes:
        feature_count: Number of features, at least 1.
        node_concentration: Limit on the total pseudocount of a node, greater than 0. A small value shortens
            the code for neighbouring features.
        feature_concentration: Limit on the pseudocount per feature, greater than 0. A small value shortens
            the code for a feature that another class uses.
    """

    feature_count: int
    node_concentration: float
    feature_concentration: float

    @classmethod
    def list_candidates(cls, feature_count: int) -> list["PolyaTree"]:
        return [
            cls(feature_count, node_concentration, feature_concentration)
            for node_concentration in NODE_CONCENTRATIONS
            for feature_concentration in FEATURE_CONCENTRATIONS
        ]

    @classmethod
    def find_best_fit(cls, feature_count: int, used_features: np.ndarray) -> tuple["PolyaTree", float]:
        """Find the candidate tree with the shortest code.

        Args:
            feature_count: Number of features.
            used_features: The feature index of each weight, of shape `(weights,)`.

        Returns:
            The tree, and its code length for `used_features` in bits.
        """
        trees = cls.list_candidates(feature_count)
        counts = _count_weights_by_node(used_features, trees[0].depth)
        # The order of the weights is not stored, which saves the logarithm of their number of permutations.
        _, weight_counts = np.unique(used_features, return_counts=True)
        log_permutation_count = gammaln(len(used_features) + 1) - gammaln(weight_counts + 1).sum()
        tree_bits = {}
        for tree in trees:
            set_nats = tree._compute_sequence_nats(counts) - log_permutation_count
            tree_bits[tree] = set_nats / math.log(2)
        best_tree = min(trees, key=lambda tree: tree_bits[tree])
        return best_tree, tree_bits[best_tree]

    def _compute_sequence_nats(self, counts: _NodeCounts) -> float:
        """Return the negative log-probability of one ordering of the weights' features."""
        left, right = self.compute_pseudocounts(counts.levels, counts.nodes)
        is_split = right > 0
        posterior_left = left + counts.left_counts
        posterior_right = right + counts.right_counts
        prior_log_beta = betaln(left[is_split], right[is_split])
        posterior_log_beta = betaln(posterior_left[is_split], posterior_right[is_split])
        return (prior_log_beta - posterior_log_beta).sum()

    @property
    def depth(self) -> int:
        return (self.feature_count - 1).bit_length()

    def compute_pseudocounts(
        self, level: int | np.ndarray, node: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pseudocounts of the left and right halves of `node`.

        The node covers `2**level` features starting at `node << level`, truncated at `feature_count`.
        """
        node_size = np.minimum(self.feature_count - (node << level), 1 << level)
        left = np.minimum(node_size, 1 << (level - 1))
        feature_pseudocount = 1 / (node_size / self.node_concentration + 1 / self.feature_concentration)
        return left * feature_pseudocount, (node_size - left) * feature_pseudocount

    def compute_split_frequencies(self, level: int, node: int, weight_count: int) -> np.ndarray | None:
        """Return the frequencies of the number of a node's `weight_count` weights that are in its left half.

        Return None if the node has no right half.
        """
        left, right = self.compute_pseudocounts(level, np.array(node))
        if not right:
            return None
        left_counts = np.arange(weight_count)
        right_counts = weight_count - left_counts
        # Ratios of successive beta-binomial probabilities.
        numerators = right_counts * (left_counts + left)
        denominators = (left_counts + 1) * (right_counts - 1 + right)
        ratios = numerators / denominators
        mean = round(float(weight_count * left / (left + right)))  # cumprod from here cannot overflow
        below_mean = np.cumprod(1 / np.flip(ratios[:mean]))
        above_mean = np.cumprod(ratios[mean:])
        return np.concatenate([np.flip(below_mean), [1.0], above_mean])

    def compute_marginal_bits(
        self, used_features: np.ndarray, features: np.ndarray, among_used: bool
    ) -> np.ndarray:
        """Return the bits that one weight on each of `features` adds to the code for `used_features`.

        Args:
            used_features: The feature index of each weight, of shape `(weights,)`.
            features: The features to evaluate, of shape `(queries,)`, which is also the result's shape.
            among_used: Whether `used_features` already includes the weight that is evaluated.
        """

        def count_other_weights(level: int) -> np.ndarray:
            counts = np.bincount(used_features >> level, minlength=(self.feature_count >> level) + 1)
            return counts[features >> level] - among_used

        # The first factor accounts for the order of the weights not being stored.
        probability = (len(used_features) + 1 - among_used) / (count_other_weights(0) + 1)
        for level in range(1, self.depth + 1):
            left, right = self.compute_pseudocounts(level, features >> level)
            is_in_right_half = (features >> (level - 1)) & 1
            branch_count = np.where(is_in_right_half, right, left) + count_other_weights(level - 1)
            node_count = left + right + count_other_weights(level)
            probability = probability * branch_count / node_count
        return -np.log2(probability)
