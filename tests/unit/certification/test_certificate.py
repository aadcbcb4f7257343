import math
from dataclasses import replace

import pytest
from scipy.stats import beta, binom

from nflkit import occam_bound
from nflkit.certification import bounds
from nflkit.certification.bound_config import BoundConfig, ErrorCounts
from nflkit.certification.certificate import Certificate

COUNTS = ErrorCounts(5000, 500, 0, 4, 0.5, 1250)


def issue_certificate(counts, **options):
    return Certificate.issue(BoundConfig("untrained", 0.1, 10, **options), 5000, {"message": 90}, counts)


def test_default_certificate_uses_occam_bound():
    assert issue_certificate(COUNTS).bound == occam_bound(500, 5000, 100, 0.1)


def test_balanced_certificate_uses_kl_bound():
    assert issue_certificate(COUNTS, balanced=True).bound == bounds.compute_kl_bound(0.1, 5000, 100, 0.1)


def test_subsampled_certificate_nests_two_kl_bounds():
    assert issue_certificate(
        ErrorCounts(200, 20, 0, 4, None, 50), subsample=200
    ).bound == bounds.compute_kl_bound(bounds.compute_kl_bound(0.1, 200, 0, 0.05), 5000, 100, 0.05)


def test_log_loss_bound_is_rescaled_kl_bound():
    min_loss = -math.log(0.85)
    loss_range = math.log(0.85 / 0.05)
    expected = min_loss + loss_range * bounds.compute_kl_bound((0.5 - min_loss) / loss_range, 5000, 100, 0.1)
    assert issue_certificate(COUNTS, smoothing=0.2).log_loss_bound == pytest.approx(expected)


def test_subsampled_bound_holds_for_best_of_many_candidates():
    config = BoundConfig("untrained", allowance=0, subsample=200, candidates=256)
    risk = 0.3
    violation_probability = 0.0
    for error_count in range(201):
        if config.compute_risk_bound(error_count, sample_count=200, example_count=10**9, bits=8) < risk:
            violation_probability += binom.pmf(error_count, 200, risk)
    assert 1 - (1 - violation_probability) ** 256 <= config.delta


@pytest.mark.parametrize("name", ["prior_bound", "test_bound"])
def test_holdout_bounds_divide_delta_among_candidates(name):
    config = BoundConfig("held-out", candidates=256)
    certificate = Certificate.issue(
        config, 5000, {"message": 90}, COUNTS, prior_counts=COUNTS, test_counts=COUNTS
    )
    assert getattr(certificate, name) == pytest.approx(beta.isf(0.05 / 256, 501, 4500))


def test_balanced_certificate_has_no_holdout_bound_for_unbalanced_test_data():
    test_counts = replace(COUNTS, error_count=4000, is_balanced=False)
    certificate = Certificate.issue(
        BoundConfig("untrained", balanced=True), 5000, {}, COUNTS, test_counts=test_counts
    )
    assert (certificate.test_bound, certificate.contradiction) == (None, None)


@pytest.mark.parametrize(("largest_class_size", "is_vacuous"), [(4500, True), (2500, False)])
def test_statement_compares_vacuous_bound_with_majority_class(largest_class_size, is_vacuous):
    certificate = issue_certificate(replace(COUNTS, largest_class_size=largest_class_size))
    assert ("no better than always predicting the majority class" in certificate.statement) == is_vacuous


def test_assume_independent_is_stated():
    assert "assume_independent" in " ".join(issue_certificate(COUNTS, assume_independent=True).assumptions)
