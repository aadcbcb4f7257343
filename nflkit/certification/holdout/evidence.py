"""Everything from which a hold-out certificate follows, and its comparison with a stored certificate.

The evidence is the model's loss on each held-out example, with the groups, the time periods and the settings.
A near tie is an example whose two highest outputs are so close that another machine could predict the
runner-up. Verification may switch up to `MAX_TIE_FRACTION` of the predictions to their runner-up, and must
then reproduce the claimed (stored) certificate.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from nflkit.certification.contradiction import find_contradiction
from nflkit.certification.holdout.certificate import HoldoutCertificate
from nflkit.certification.holdout.class_bounds import count_confusions
from nflkit.certification.holdout.evaluation import Evaluation
from nflkit.certification.holdout.issuing import HoldoutConfig, issue_certificate
from nflkit.certification.holdout.sampling import SamplingUnits
from nflkit.certification.holdout.storage import compare_certificates
from nflkit.certification.unverified_results import OVERLAP_CHECK_NAMES
from nflkit.certification.verification import MAX_TIE_FRACTION
from nflkit.exceptions import CertificationError, VerificationError


@dataclass(frozen=True)
class HoldoutEvidence:
    """The arguments of `issue_certificate`."""

    evaluation: Evaluation
    config: HoldoutConfig
    groups: np.ndarray | None = None
    periods: np.ndarray | None = None
    test_evaluation: Evaluation | None = None
    test_groups: np.ndarray | None = None

    def issue_certificate(self) -> HoldoutCertificate:
        return issue_certificate(**vars(self))


def verify_evidence(evidence: HoldoutEvidence, claimed: HoldoutCertificate) -> HoldoutCertificate:
    """Compare every field of `claimed` with `evidence`, and return the recomputed certificate.

    Predictions at a near tie may differ, because rounding differs between machines. Without test data, the
    stored test results are only checked for a contradiction.

    Raises:
        VerificationError: If a field differs, or no certificate follows from `evidence`.
    """
    if evidence.evaluation.sha256 != claimed.sha256.get("data"):
        raise VerificationError(
            "The held-out examples are not those that were certified: their SHA-256 differs."
        )
    if evidence.test_evaluation is None and "test" in claimed.sha256:
        claimed = _remove_test_results(claimed)
    adjusted = replace(
        evidence,
        evaluation=_match_confusions(evidence.evaluation, claimed.confusion),
        test_evaluation=_match_test_error(evidence, claimed.test_error),
    )
    try:
        compare_certificates(claimed, adjusted.issue_certificate())
        return evidence.issue_certificate()
    except CertificationError as error:
        raise VerificationError(f"The certificate is not valid. {error}") from error


def _remove_test_results(claimed: HoldoutCertificate) -> HoldoutCertificate:
    """Return `claimed` as if issued without test data, unless its test error contradicts its bound."""
    is_binomial = claimed.inequality == "clopper_pearson"
    if is_binomial and claimed.test_error is not None and claimed.test_count is not None:
        contradiction = find_contradiction(claimed.bound, claimed.test_error, claimed.test_count)
        if contradiction is not None:
            raise VerificationError(f"The certificate is not valid. {contradiction}")
    return replace(
        claimed,
        test_error=None,
        test_count=None,
        checks=[check for check in claimed.checks if check.name not in OVERLAP_CHECK_NAMES],
        sha256={name: digest for name, digest in claimed.sha256.items() if name != "test"},
    )


def _count_allowed_changes(evaluation: Evaluation) -> int:
    return math.ceil(MAX_TIE_FRACTION * len(evaluation.losses))


def _match_confusions(evaluation: Evaluation, claimed_cells: list[list[int]]) -> Evaluation:
    """Use the runner-up of each near tie that brings the confusion matrix closer to `claimed_cells`."""
    classes = evaluation.classes
    if classes is None:
        return evaluation
    excess = Counter({(target, prediction): count for target, prediction, count in count_confusions(classes)})
    excess.subtract({(target, prediction): count for target, prediction, count in claimed_cells})
    changed_rows = []
    for row in np.flatnonzero(classes.alternatives != classes.predictions).tolist():
        current_cell = (classes.targets[row], classes.predictions[row])
        alternative_cell = (classes.targets[row], classes.alternatives[row])
        if excess[current_cell] > 0 > excess[alternative_cell]:
            excess[current_cell] -= 1
            excess[alternative_cell] += 1
            changed_rows.append(row)
    return _use_alternatives(evaluation, changed_rows[: _count_allowed_changes(evaluation)])


def _match_test_error(evidence: HoldoutEvidence, claimed_error: float | None) -> Evaluation | None:
    """Use the runner-up of each near tie that brings the test error closer to `claimed_error`."""
    evaluation = evidence.test_evaluation
    if evaluation is None or evaluation.classes is None or claimed_error is None:
        return evaluation
    classes = evaluation.classes
    weights = SamplingUnits.from_groups(
        evidence.test_groups, len(evaluation.losses)
    ).compute_example_weights()
    error_changes = weights * ((classes.alternatives != classes.targets) - evaluation.losses)
    difference = claimed_error - weights @ evaluation.losses
    changed_rows = []
    for row in np.flatnonzero(error_changes).tolist():
        if abs(difference - error_changes[row]) < abs(difference):
            difference -= error_changes[row]
            changed_rows.append(row)
    return _use_alternatives(evaluation, changed_rows[: _count_allowed_changes(evaluation)])


def _use_alternatives(evaluation: Evaluation, rows: list[int]) -> Evaluation:
    """Return `evaluation` with the runner-up as the prediction of each of `rows`."""
    classes = evaluation.classes
    assert classes is not None
    predictions = classes.predictions.copy()
    predictions[rows] = classes.alternatives[rows]
    losses = (predictions != classes.targets).astype(np.float64)
    return replace(evaluation, losses=losses, classes=replace(classes, predictions=predictions))
