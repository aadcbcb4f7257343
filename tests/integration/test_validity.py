"""In repeated trials with a known risk, bounds fail no more often than delta."""

import pytest
from scipy.stats import binom

from benchmarks import validity

TRIAL_COUNTS = {"hold-out": 3, "compression": 8, "certify_model": 40}


@pytest.fixture(autouse=True)
def use_small_population(monkeypatch):
    monkeypatch.setattr(validity, "POPULATION_SIZE", 2000)


def run_trials(method, scenario):
    return validity.run_trials(validity.METHODS[method], validity.SCENARIOS[scenario], TRIAL_COUNTS[method])


def count_excess_violations(results):
    allowed_count = binom.ppf(0.99, len(results), validity.DELTA)
    return sum(result.is_violated for result in results) - allowed_count


@pytest.mark.parametrize("scenario", ["independent", "grouped, declared", "duplicated"])
@pytest.mark.parametrize("method", validity.METHODS)
def test_violations_are_consistent_with_delta(method, scenario):
    results = run_trials(method, scenario)
    assert len(results) >= 0.9 * TRIAL_COUNTS[method]
    assert count_excess_violations(results) <= 0


@pytest.mark.parametrize("method", validity.METHODS)
def test_undeclared_groups_are_refused(method):
    assert run_trials(method, "grouped, undeclared") == []


@pytest.mark.parametrize("method", ["compression", "certify_model"])
def test_bounds_on_duplicated_data_fail_without_checks(method):
    assert count_excess_violations(run_trials(method, "duplicated, checks skipped")) > 0
