"""A test of whether the losses of consecutive time periods differ by more than chance.

A period is an interval of time. If the loss changes between periods, a bound from past data says nothing
about the future. Losses with two values use Fisher's exact test, and others a permutation test.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import hypergeom, random_table, rankdata

PERIOD_SIGNIFICANCE_LEVEL = 0.002
MAX_PERIOD_COUNT = 60
LOSS_BIN_COUNT = 16
PERMUTATION_COUNT = 2999
PERMUTATION_SEED = 0  # fixed, so that verification gets the same p-value
TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class PeriodComparison:
    """The size and the mean loss of each period in time order, and the p-value of their differences."""

    sizes: list[int]
    mean_losses: list[float]
    p_value: float

    @property
    def is_significant(self) -> bool:
        return self.p_value < PERIOD_SIGNIFICANCE_LEVEL


def compare_periods(losses: np.ndarray, periods: np.ndarray) -> PeriodComparison:
    """Test whether independent `losses` have the same distribution in each of their `periods`.

    Each period, and each initial sequence of periods, is compared with the rest. The p-value accounts for
    all of those comparisons, and is valid at any sample size.

    Args:
        losses: The loss of each example, or the mean loss of each group.
        periods: The period of each entry of `losses`, as values that sort in time order. If there are more
            than `MAX_PERIOD_COUNT`, consecutive ones are merged into that many.
    """
    unique_periods, period_indices = np.unique(periods, return_inverse=True)
    if len(unique_periods) > MAX_PERIOD_COUNT:
        period_indices = period_indices * MAX_PERIOD_COUNT // len(unique_periods)
    sizes = np.bincount(period_indices)
    mean_losses = np.bincount(period_indices, weights=losses) / sizes
    value_count = len(np.unique(losses))
    if len(sizes) == 1 or value_count == 1:
        p_value = 1.0
    elif value_count == 2:
        p_value = _compute_fisher_p_value(losses == losses.max(), period_indices)
    else:
        p_value = _compute_permutation_p_value(losses, period_indices)
    return PeriodComparison(sizes.tolist(), mean_losses.tolist(), p_value)


def _sum_subsets(period_totals: np.ndarray) -> np.ndarray:
    """Append, along the last axis, the total of each initial sequence that is a new comparison."""
    cumulative_totals = period_totals.cumsum(axis=-1)
    return np.concatenate([period_totals, cumulative_totals[..., 1:-2]], axis=-1)


def _compute_fisher_p_value(is_error: np.ndarray, period_indices: np.ndarray) -> float:
    """Apply Fisher's exact test to each subset of periods, with Bonferroni's correction."""
    subset_sizes = _sum_subsets(np.bincount(period_indices))
    error_counts = _sum_subsets(np.bincount(period_indices, weights=is_error))
    null_distribution = hypergeom(len(is_error), is_error.sum(), subset_sizes)
    lower_tail = null_distribution.cdf(error_counts).min()
    upper_tail = null_distribution.sf(error_counts - 1).min()
    return min(1.0, 2 * len(subset_sizes) * float(min(lower_tail, upper_tail)))


def _compute_permutation_p_value(losses: np.ndarray, period_indices: np.ndarray) -> float:
    """Test the largest standardized sum of a subset's losses against its permutation distribution.

    The losses are binned by rank, so that a permutation is a small random contingency table.
    """
    rank_bins = (rankdata(losses) - 1) * LOSS_BIN_COUNT // len(losses)
    _, bin_indices = np.unique(rank_bins, return_inverse=True)
    bin_sizes = np.bincount(bin_indices)
    bin_deviations = np.bincount(bin_indices, weights=losses) / bin_sizes - losses.mean()
    period_sizes = np.bincount(period_indices)
    subset_sizes = _sum_subsets(period_sizes)
    scales = np.sqrt(subset_sizes * (len(losses) - subset_sizes))

    def compute_statistic(period_deviations: np.ndarray) -> np.ndarray:
        return (abs(_sum_subsets(period_deviations)) / scales).max(axis=-1)

    observed = compute_statistic(np.bincount(period_indices, weights=bin_deviations[bin_indices]))
    threshold = observed * (1 - TIE_TOLERANCE)
    tables = random_table(period_sizes, bin_sizes, seed=PERMUTATION_SEED).rvs(PERMUTATION_COUNT)
    extreme_count = np.count_nonzero(compute_statistic(tables @ bin_deviations) >= threshold)
    return (1 + int(extreme_count)) / (1 + PERMUTATION_COUNT)
