import numpy as np
import pytest
from scipy.stats import binom, fisher_exact

from nflkit.certification.holdout.periods import compare_periods


def test_two_periods_match_fishers_exact_test():
    losses = np.repeat([1.0, 0.0, 1.0, 0.0], [5, 95, 20, 80])
    one_sided_p_value = fisher_exact([[5, 95], [20, 80]], alternative="less").pvalue
    assert compare_periods(losses, np.repeat([0, 1], 100)).p_value == pytest.approx(4 * one_sided_p_value)


def test_p_value_is_valid_for_rare_errors_and_small_periods():
    generator = np.random.default_rng(0)
    periods = np.repeat(np.arange(5), [3, 5, 200, 10, 100])
    p_values = [compare_periods(generator.binomial(1, 0.02, 318), periods).p_value for _ in range(200)]
    assert np.mean(np.array(p_values) < 0.1) <= 0.1


def test_a_gradual_drift_of_a_continuous_loss_is_significant():
    losses = np.random.default_rng(0).random(2400) * np.linspace(0.7, 1, 2400)
    assert compare_periods(losses, np.arange(2400) // 100).is_significant


def test_a_single_period_is_not_significant():
    assert compare_periods(np.array([0.0, 1.0]), np.zeros(2)).p_value == 1


def test_p_value_is_valid_for_skewed_losses_and_small_periods():
    generator = np.random.default_rng(0)
    periods = np.repeat(np.arange(3), [2, 40, 8])
    p_values = [compare_periods(generator.random(50) ** 8, periods).p_value for _ in range(60)]
    false_alarm_count = np.sum(np.array(p_values) < 0.1)
    assert false_alarm_count <= binom.ppf(0.999, 60, 0.1)


def test_timestamps_are_merged_into_a_limited_number_of_periods():
    comparison = compare_periods(np.repeat([0.0, 1.0], 300), np.arange(600))
    assert comparison.sizes == [10] * 60
