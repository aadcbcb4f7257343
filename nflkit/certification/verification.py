"""Recomputation of a stored certificate from its prior, its message and the data.

The prior is the module before training, and the message encodes the trained weights. The classifier is
decoded and evaluated again, which gives the evidence. Every field of the claimed (stored) certificate is then
compared with the one that follows from the evidence. Error counts may differ by near ties, whose predicted
class depends on floating-point rounding.
"""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from nflkit.certification.bound_config import ErrorCounts
from nflkit.certification.certificate import Certificate
from nflkit.certification.counted_examples import CountedExamples, select_counted_examples
from nflkit.certification.evaluation import Predict
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.evidence import EvaluationResult, gather_evidence
from nflkit.certification.independence.report import DependentDataError
from nflkit.certification.losses import BoundedLoss
from nflkit.certification.record_comparison import are_values_close, pair_fields
from nflkit.certification.serialization import VERSION, CertificateBundle
from nflkit.certification.unverified_results import OVERLAP_CHECK_NAMES
from nflkit.exceptions import VerificationError

log = logging.getLogger(__name__)

MAX_TIE_FRACTION = 1e-3
RELATIVE_TOLERANCE = 1e-9
LOSS_TOLERANCE = 1e-5  # sums of float32 outputs differ slightly between machines


def verify_bundle(
    bundle: CertificateBundle,
    module: nn.Module,
    *,
    predict: Predict,
    data: EvaluationSet,
    test_data: EvaluationSet | None,
    loss: BoundedLoss | None,
    groups: Any = None,
) -> Certificate:
    """Decode the classifier into `module`, and compare its certificate with the stored one.

    Returns:
        The recomputed certificate. Without `test_data`, it has no test results.

    Raises:
        VerificationError: If a stored value differs, or the certificate has a defect.
    """
    claimed = bundle.certificate
    _check_no_defects(claimed.retractions)
    counted = _select_examples(bundle, data, test_data, groups)
    evidence = gather_evidence(
        module,
        predict=predict,
        prior=bundle.prior,
        message=bundle.message,
        config=claimed.terms,
        data=counted,
        hashes=_check_digests(claimed, counted.examples, counted.test_examples),
        loss=loss,
    )
    expected = _adjust_for_rounding(evidence, claimed).issue_certificate(claimed.terms).to_dict()
    actual = claimed.to_dict()
    if not test_data and "test" in claimed.sha256:
        expected |= _derive_test_fields(claimed)
        expected["checks"] += [
            check for check in claimed.checks if check.partition(":")[0] in OVERLAP_CHECK_NAMES
        ]
    if bundle.version < VERSION:  # the wording has changed since
        expected["assumptions"] = actual["assumptions"]
    differences = list(_find_differences(actual, expected, evidence))
    if differences:
        raise VerificationError(f"The certificate's figures are wrong: {'; '.join(differences)}.")
    recomputed = evidence.issue_certificate(claimed.terms)
    _check_no_defects(recomputed.defects or claimed.defects)
    return recomputed


def _select_examples(
    bundle: CertificateBundle, data: EvaluationSet, test_data: EvaluationSet | None, groups: Any
) -> CountedExamples:
    """Repeat the independence checks. Version 1 made none, so a failure is only a warning for it."""
    claimed = bundle.certificate
    if bundle.version < VERSION:
        _warn_about_dependence(data, test_data, claimed)
        return CountedExamples(data, test_data)
    try:
        counted = select_counted_examples(data, test_data, claimed.terms, groups)
    except DependentDataError as error:
        raise VerificationError(error.describe_failed_verification()) from error
    if claimed.group_count is not None and not counted.is_grouped:
        raise VerificationError("The certificate counts groups, but the data has none. Pass them as groups=.")
    return counted


def _warn_about_dependence(
    data: EvaluationSet, test_data: EvaluationSet | None, claimed: Certificate
) -> None:
    try:
        is_dependent = select_counted_examples(data, test_data, claimed.terms).is_grouped
    except DependentDataError:
        is_dependent = True
    if is_dependent:
        log.warning(
            "This certificate predates the independence checks, and its data fails them, so its bound may be "
            "false. Certify the data again."
        )


def _check_no_defects(defects: list[str]) -> None:
    if defects:
        raise VerificationError(" ".join(["The certificate is not valid.", *defects]))


def _check_digests(
    claimed: Certificate, data: EvaluationSet, test_data: EvaluationSet | None
) -> dict[str, str]:
    """Return the digests of the prior and the data, which must equal those in `claimed`."""
    digests = {"prior": claimed.sha256["prior"], "data": data.compute_sha256()}
    if test_data:
        digests["test"] = test_data.compute_sha256()
    for name, description in [("data", "counted examples"), ("test", "test examples")]:
        if name in digests and digests[name] != claimed.sha256.get(name):
            raise VerificationError(
                f"The {description} are not those that were certified: their SHA-256 differs."
            )
    return digests


def _derive_test_fields(claimed: Certificate) -> dict[str, Any]:
    """Return the stored test results, which can only be checked against each other without the test data."""
    test_bound = None
    if claimed.test_error is not None and claimed.test_n is not None:
        loss_range = claimed.get_loss_range()
        test_bound = claimed.terms.compute_holdout_bound(claimed.test_error, claimed.test_n, loss_range)
    return {
        "test_error": claimed.test_error,
        "test_n": claimed.test_n,
        "test_bound": test_bound,
        "sha256": claimed.sha256,
    }


def _adjust_for_rounding(evidence: EvaluationResult, claimed: Certificate) -> EvaluationResult:
    """Use the claimed error counts if rounding, which differs between machines, explains them."""
    counts = _apply_rounding_tolerance(evidence.counts, claimed.errors)
    test_counts = evidence.test_counts
    if test_counts is not None and claimed.test_error is not None:
        test_counts = _apply_rounding_tolerance(test_counts, claimed.test_error * test_counts.example_count)
    return replace(evidence, counts=counts, test_counts=test_counts)


def _apply_rounding_tolerance(counts: ErrorCounts, claimed_errors: float) -> ErrorCounts:
    """Return `counts` with `claimed_errors` if that is within the tolerance, and else unchanged."""
    if counts.loss_range is None:
        claimed_errors = min(max(0, round(claimed_errors)), counts.example_count)
    tolerance = _get_mean_tolerance(counts) * counts.example_count * (1 + RELATIVE_TOLERANCE)
    if abs(claimed_errors - counts.error_count) <= tolerance:
        return replace(counts, error_count=claimed_errors)
    return counts


def _get_mean_tolerance(counts: ErrorCounts) -> float:
    """Return the maximum change of the error rate or mean loss that rounding explains."""
    if counts.loss_range is None:
        return min(counts.near_tie_count / counts.example_count, MAX_TIE_FRACTION)
    min_loss, max_loss = counts.loss_range
    return LOSS_TOLERANCE * (max_loss - min_loss)


def _find_differences(
    actual: dict[str, Any], expected: dict[str, Any], evidence: EvaluationResult
) -> Iterator[str]:
    """Describe each field that differs by more than its tolerance."""
    for key, actual_value, expected_value in pair_fields(actual, expected):
        tolerance = _get_absolute_tolerance(key, evidence.prior_counts)
        if not are_values_close(actual_value, expected_value, RELATIVE_TOLERANCE, tolerance):
            yield f"{key} is {json.dumps(expected_value)}, not {json.dumps(actual_value)}"


def _get_absolute_tolerance(key: str, prior_counts: ErrorCounts | None) -> float:
    if key == "prior_bound" and prior_counts is not None:  # the prior's count is not stored
        return 2 * _get_mean_tolerance(prior_counts)
    return LOSS_TOLERANCE if key.startswith("log_loss") else 0.0
