"""A hypothesis test of a bound against the loss on test data."""

import math

from scipy.special import rel_entr
from scipy.stats import binom

from nflkit.exceptions import CertificationError

SIGNIFICANCE_LEVEL = 1e-3  # maximum probability of rejecting a bound that holds


class ContradictedBoundError(CertificationError):
    """The test data contradicts the bound, so no certificate is issued."""


def find_contradiction(
    bound: float, test_mean: float, test_count: int, loss_range: tuple[float, float] | None = None
) -> str | None:
    """Test the null hypothesis that the expected loss on the test data is at most `bound`.

    Args:
        bound: The claimed upper bound on the expected loss.
        test_mean: The mean loss on the test examples.
        test_count: The number of test examples.
        loss_range: The minimum and maximum loss, for a Chernoff test. None selects the exact binomial test
            of an error rate.

    Returns:
        The reason if the test rejects at `SIGNIFICANCE_LEVEL`, and otherwise None. The reason omits `bound`.
    """
    if test_mean <= bound:
        return None
    if loss_range is None:
        p_value = binom.sf(round(test_mean * test_count) - 1, test_count, bound)
        observation = f"error is {test_mean:.2%}"
    else:
        p_value = _compute_chernoff_p_value(bound, test_mean, test_count, loss_range)
        observation = f"mean loss is {test_mean:.4g}"
    if p_value >= SIGNIFICANCE_LEVEL:
        return None
    return (
        f"The test data contradicts the bound: on its {test_count:,} examples the {observation}, which is "
        f"too high to be chance (p < {SIGNIFICANCE_LEVEL:g}). The counted and the test examples are not "
        "independent draws from one distribution, as when data drifts or subjects repeat. Certify on "
        "independent examples from the distribution that the model will be used on."
    )


def _compute_chernoff_p_value(
    bound: float, mean: float, count: int, loss_range: tuple[float, float]
) -> float:
    min_loss, max_loss = loss_range
    unit_bound = (bound - min_loss) / (max_loss - min_loss)
    unit_mean = min(1.0, (mean - min_loss) / (max_loss - min_loss))
    divergence = rel_entr(unit_mean, unit_bound) + rel_entr(1 - unit_mean, 1 - unit_bound)
    return math.exp(-count * divergence)
