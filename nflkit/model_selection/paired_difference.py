"""The mean difference between paired measurements, with its confidence interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit  # the quantile of Student's t, without the import time of scipy.stats

from nflkit.utils.validation import require


@dataclass(frozen=True)
class PairedDifference:
    """The `mean` of candidate minus baseline over `pair_count` pairs. One pair has no `interval`."""

    mean: float
    interval: tuple[float, float] | None
    pair_count: int


def compute_paired_difference(
    baseline: Sequence[float], candidate: Sequence[float], confidence: float = 0.95
) -> PairedDifference:
    """Compute the mean of `candidate[i] - baseline[i]` and its two-sided Student's t interval.

    Args:
        baseline: One finite value for each independent repetition, such as a seed.
        candidate: The values of the same repetitions, in the same order.
        confidence: Coverage of the interval, in the open interval (0, 1).

    Returns:
        The mean difference, its interval and the number of pairs.

    Raises:
        SettingError: If the sequences are empty, differ in length or have a non-finite value, or if
            `confidence` is out of range.
    """
    pair_count = len(baseline)
    require(pair_count > 0, "baseline", "must have at least one value, got none.")
    require(
        len(candidate) == pair_count,
        "candidate",
        f"must have as many values as baseline ({pair_count}), got {len(candidate)}.",
    )
    require(0 < confidence < 1, "confidence", f"must be in the open interval (0, 1), got {confidence}.")
    for name, values in [("baseline", baseline), ("candidate", candidate)]:
        require(all(map(math.isfinite, values)), name, f"must have only finite values, got {list(values)}.")

    differences = [float(after) - float(before) for before, after in zip(baseline, candidate, strict=True)]
    mean = fmean(differences)
    if pair_count == 1:
        return PairedDifference(mean, None, pair_count)
    standard_error = stdev(differences) / math.sqrt(pair_count)
    half_width = float(stdtrit(pair_count - 1, (1 + confidence) / 2)) * standard_error
    return PairedDifference(mean, (mean - half_width, mean + half_width), pair_count)
