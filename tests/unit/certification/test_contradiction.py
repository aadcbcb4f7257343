import pytest
from scipy.stats import binom, binomtest

from nflkit.certification.contradiction import SIGNIFICANCE_LEVEL, find_contradiction


@pytest.mark.parametrize(("bound", "count"), [(0.05, 40), (0.3, 200), (0.9, 100)])
def test_rejections_match_exact_binomial_test(bound, count):
    for error_count in range(count + 1):
        p_value = binomtest(error_count, count, bound, alternative="greater").pvalue
        is_rejected = find_contradiction(bound, error_count / count, count) is not None
        assert is_rejected == (p_value < SIGNIFICANCE_LEVEL)


def test_true_loss_bound_is_rejected_below_significance_level():
    count = 500
    rejection_probability = 0.0
    for max_loss_count in range(count + 1):  # the loss is 6 with probability 0.25, and otherwise 2
        mean = 2 + 4 * max_loss_count / count
        if find_contradiction(3.0, mean, count, loss_range=(2.0, 6.0)):
            rejection_probability += binom.pmf(max_loss_count, count, 0.25)
    assert SIGNIFICANCE_LEVEL / 100 < rejection_probability <= SIGNIFICANCE_LEVEL
