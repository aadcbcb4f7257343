import numpy as np
import pytest
from scipy.stats import beta
from sklearn.metrics import confusion_matrix

from nflkit import CertificationError, SettingError
from nflkit.certification.holdout.evaluation import evaluate_model
from nflkit.certification.holdout.issuing import HoldoutConfig, issue_certificate

DELTA = 0.2
TRIAL_COUNT = 60
RISK = 0.25


def certify_predictions(predictions, targets, groups=None, periods=None, candidates=1, delta=0.05):
    evaluation = evaluate_model(lambda inputs: inputs, (predictions, targets))
    return issue_certificate(evaluation, HoldoutConfig(delta, candidates), groups, periods)


def simulate_predictions(generator, error_rates):
    """Draw balanced binary targets, so that each miss rate and 1 − precision equal the mean error rate."""
    targets = generator.integers(2, size=len(error_rates))
    is_error = generator.random(len(error_rates)) < error_rates
    return targets ^ is_error, targets


def is_violated(certificate):
    class_bounds = [min(entry.miss_rate, 1 - entry.precision) for entry in certificate.classes]
    return min(certificate.bound, *class_bounds) < RISK


def measure_grouped_violation_rate(use_groups):
    generator = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 25)
    violations = []
    for _ in range(TRIAL_COUNT):
        group_rates = generator.beta(0.2 * RISK, 0.2 * (1 - RISK), size=40)
        data = simulate_predictions(generator, group_rates[groups])
        violations.append(
            is_violated(certify_predictions(*data, groups if use_groups else None, delta=DELTA))
        )
    return np.mean(violations)


def measure_selection_violation_rate(model_count, candidates):
    generator = np.random.default_rng(0)
    violations = []
    for _ in range(4 * TRIAL_COUNT):
        results = [simulate_predictions(generator, np.full(60, RISK)) for _ in range(model_count)]
        best = min(results, key=lambda result: np.sum(result[0] != result[1]))
        violations.append(is_violated(certify_predictions(*best, candidates=candidates, delta=DELTA)))
    return np.mean(violations)


def test_bounds_hold_simultaneously_on_independent_data():
    assert measure_selection_violation_rate(model_count=1, candidates=1) <= DELTA


def test_bounds_hold_for_the_best_of_several_candidates():
    assert measure_selection_violation_rate(model_count=8, candidates=8) <= DELTA


def test_bounds_fail_if_the_candidates_are_not_declared():
    assert measure_selection_violation_rate(model_count=8, candidates=1) > DELTA


def test_bounds_hold_simultaneously_on_grouped_data():
    assert measure_grouped_violation_rate(use_groups=True) <= DELTA


def test_bounds_fail_if_the_groups_are_ignored():
    assert measure_grouped_violation_rate(use_groups=False) > DELTA


def test_class_bounds_cost_the_headline_little():
    predictions, targets = simulate_predictions(np.random.default_rng(0), np.full(5000, 0.15))
    errors = np.sum(predictions != targets)
    plain_bound = beta.ppf(0.95, errors + 1, 5000 - errors)
    assert 0 < certify_predictions(predictions, targets).bound - plain_bound < 0.0005


def test_class_bounds_are_clopper_pearson_bounds_with_a_split_delta():
    targets = ["a"] * 60 + ["b"] * 40
    predictions = ["a"] * 55 + ["b"] * 44 + ["a"]
    bounds = certify_predictions(predictions, targets).class_bounds["a"]
    assert bounds.miss_rate == pytest.approx(beta.isf(0.005 / 4, 6, 55))
    assert bounds.precision == pytest.approx(beta.ppf(0.005 / 4, 55, 2))


@pytest.mark.parametrize("groups", [None, np.arange(20) // 2])
def test_a_class_that_is_never_predicted_has_trivial_bounds(groups):
    bounds = certify_predictions([0] * 20, [0, 1] * 10, groups).class_bounds[1]
    assert (bounds.miss_rate, bounds.precision) == (pytest.approx(1), 0)


def test_confusion_matrix_matches_scikit_learn():
    predictions, targets = np.random.default_rng(0).integers(4, size=(2, 500))
    expected = dict(np.ndenumerate(confusion_matrix(targets, predictions)))
    assert certify_predictions(predictions, targets).confusion_matrix == expected


def test_groups_have_equal_weight():
    certificate = certify_predictions([1] * 99 + [0], [1] * 100, groups=["large"] * 99 + ["small"])
    assert (certificate.empirical_error, certificate.group_count) == (0.5, 2)


@pytest.mark.parametrize("groups", [[1, 2], ["a", None, "b"], ["a", float("nan"), "b"]])
def test_invalid_groups_are_rejected(groups):
    with pytest.raises(SettingError, match="groups"):
        certify_predictions([0, 1, 0], [0, 1, 0], groups)


def test_statement_flags_a_bound_no_better_than_the_majority_class():
    targets = [0] * 950 + [1] * 50
    assert "majority class (5.00%)" in certify_predictions([0] * 1000, targets).statement
    assert "majority" not in certify_predictions(targets, targets).statement


def test_periods_that_differ_give_no_certificate():
    data = simulate_predictions(np.random.default_rng(0), np.repeat([0.1, 0.1, 0.3], 300))
    with pytest.raises(CertificationError, match="changes over time"):
        certify_predictions(*data, periods=np.repeat([1, 2, 3], 300))


def test_stable_periods_give_a_conditional_claim():
    data = simulate_predictions(np.random.default_rng(0), np.full(900, 0.1))
    certificate = certify_predictions(*data, periods=np.repeat([3, 1, 2], [200, 300, 400]))
    assert "if the future resembles" in certificate.statement
    assert [period.size for period in certificate.periods] == [300, 400, 200]
