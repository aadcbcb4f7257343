import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import beta, binom

from nflkit import InputError, occam_bound
from nflkit.certification import bounds


@pytest.mark.parametrize(
    ("errors", "n", "bits", "expected"),
    [
        (12_000, 60_000, 8_000, 0.401041),
        (0, 1_000, 0, 0.002991),
        (50, 1_000, 0, 0.062863),
        (300, 5_000, 500, 0.188190),
    ],
)
def test_occam_bound_matches_reference_values(errors, n, bits, expected):
    assert occam_bound(errors=errors, n=n, bits=bits, delta=0.05) == pytest.approx(expected, abs=1e-6)


def test_looser_bounds_match_reference_values():
    assert bounds.compute_kl_bound(0.2, 60_000, 8_000, 0.05) == pytest.approx(0.40114, abs=1e-5)
    assert bounds.compute_finite_hypothesis_bound(0.2, 60_000, 8_000, 0.05) == pytest.approx(
        0.41502, abs=1e-5
    )
    assert bounds.compute_finite_hypothesis_bound(0, 20_000, math.log2(1e8), 0.01) == pytest.approx(
        0.0240, abs=1e-4
    )


@given(n=st.integers(1, 10**7), error_rate=st.floats(0, 0.99), delta=st.floats(1e-6, 0.9))
def test_occam_bound_with_zero_bits_equals_clopper_pearson(n, error_rate, delta):
    errors = int(error_rate * n)
    assert occam_bound(errors, n, 0, delta) == pytest.approx(
        beta.isf(delta, errors + 1, n - errors), rel=1e-6
    )


def test_occam_bound_matches_exact_arithmetic_when_tail_underflows():
    def compute_binomial_tail(risk):
        p = Fraction(round(risk * 10**6), 10**6)
        return sum(math.comb(3000, k) * p**k * (1 - p) ** (3000 - k) for k in range(31))

    bound = occam_bound(30, 3000, 2000, 0.05)
    threshold = Fraction(1, 20 * 2**2000)
    assert compute_binomial_tail(bound + 2e-6) < threshold < compute_binomial_tail(bound - 2e-6)


@example(n=60_000, error_rate=0.9, bits=8_000)
@given(n=st.integers(1, 10**5), error_rate=st.floats(0, 1), bits=st.integers(0, 10**5))
def test_occam_bound_is_tightest(n, error_rate, bits):
    errors = int(error_rate * n)
    arguments = errors / n, n, bits, 0.05
    looser_bounds = (
        bounds.compute_catoni_bound,
        bounds.compute_mcallester_bound,
        bounds.compute_finite_hypothesis_bound,
    )
    kl = bounds.compute_kl_bound(*arguments)
    assert errors / n <= occam_bound(errors, n, bits) <= kl + 1e-12
    assert all(kl - 1e-12 <= bound(*arguments) <= 1 for bound in looser_bounds)


def test_catoni_bound_is_close_to_kl_bound():
    assert bounds.compute_catoni_bound(0.2, 60_000, 8_000, 0.05) == pytest.approx(0.40114, abs=3e-4)


@pytest.mark.parametrize(
    "arguments", [(5, 4, 0), (0.2, 10, 0), (-1, 4, 0), (0, 0, 0), (0, 4, -1), (0, 4, 0, 1.0)]
)
def test_occam_bound_rejects_invalid_arguments(arguments):
    with pytest.raises(InputError):
        occam_bound(*arguments)


@pytest.mark.parametrize(("errors", "n"), [(0, 10), (50, 1000), (7, 7)])
def test_clopper_pearson_bound_equals_the_occam_bound_without_bits(errors, n):
    assert bounds.compute_clopper_pearson_bound(errors, n, 0.05) == pytest.approx(occam_bound(errors, n, 0))


@pytest.mark.parametrize("high_loss", [0.3, 1.0])
def test_betting_bound_has_exact_coverage_for_two_valued_losses(high_loss):
    counts = np.arange(41)
    samples = [np.repeat([high_loss, 0.0], [count, 40 - count]) for count in counts]
    limits = np.array([bounds.compute_betting_bound(sample, 0.1) for sample in samples])
    for probability in np.linspace(0.01, 0.99, 99):
        violating_counts = counts[limits < probability * high_loss]
        assert binom.pmf(violating_counts, 40, probability).sum() <= 0.1


def test_betting_bound_is_tighter_than_the_kl_bound_at_low_variance():
    losses = np.linspace(0.1, 0.3, 200)
    assert (
        0.2 < bounds.compute_betting_bound(losses, 0.05) < bounds.compute_kl_bound(0.2, 200, 0, 0.05) - 0.04
    )
