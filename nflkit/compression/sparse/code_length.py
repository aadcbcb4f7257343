"""Estimates of a sparse head's message length, which are faster than encoding it."""

import math

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor

from nflkit.compression.sparse.codec import HeadShape
from nflkit.compression.sparse.priors import MAX_WEIGHT, WEIGHT_TABLES, PolyaTree, find_cheapest_table

# Typical code lengths of the header, of one weight's value and of one bias.
HEADER_BITS = 40
VALUE_BITS = 4.0
BIAS_BITS = 7


def estimate_message_bits(shape: HeadShape, weight_indices: np.ndarray, value_bits: float) -> float:
    """Estimate the length of a message with weights at `weight_indices`, whose values take `value_bits`."""
    return (
        HEADER_BITS
        + estimate_position_bits(shape, weight_indices)
        + value_bits
        + BIAS_BITS * shape.bias_count
    )


def compute_value_bits(multiples: np.ndarray) -> float:
    """Return the total code length of the integer weights `multiples`."""
    table = find_cheapest_table(WEIGHT_TABLES, multiples)
    return table.symbol_bits[multiples + MAX_WEIGHT].sum()


def estimate_position_bits(shape: HeadShape, weight_indices: np.ndarray) -> float:
    """Estimate the code length of `weight_indices`: their features, and the classes on each feature."""
    used_features = weight_indices // shape.class_count
    _, feature_bits = PolyaTree.find_best_fit(shape.feature_count, used_features)
    class_count = shape.weighted_class_count
    _, subset_sizes = np.unique(used_features, return_counts=True)
    log_subset_counts = (
        gammaln(class_count + 1) - gammaln(subset_sizes + 1) - gammaln(class_count - subset_sizes + 1)
    )
    return feature_bits + log_subset_counts.sum() / math.log(2)


def estimate_bit_costs(
    shape: HeadShape, weight_indices: Tensor, features: Tensor, *, among_used: bool
) -> Tensor:
    """Estimate the code length in bits of one weight on each of `features`.

    If `among_used` is true, `weight_indices` already includes that weight.
    """
    used_features = weight_indices.numpy() // shape.class_count
    query_features = features.numpy()
    tree, _ = PolyaTree.find_best_fit(shape.feature_count, used_features)
    feature_bits = tree.compute_marginal_bits(used_features, query_features, among_used)

    weight_counts = np.bincount(used_features, minlength=shape.feature_count)
    other_weight_counts = weight_counts[query_features] - among_used
    unused_class_counts = np.maximum(1, shape.weighted_class_count - other_weight_counts)
    class_bits = np.log2(unused_class_counts / (other_weight_counts + 1))

    position_bits = np.maximum(feature_bits + class_bits, 0)
    return torch.from_numpy(position_bits + VALUE_BITS).float()
