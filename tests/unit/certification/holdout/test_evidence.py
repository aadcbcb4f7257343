"""Comparison of a stored hold-out certificate with a recomputed one."""

import numpy as np
import pytest

import nflkit
from nflkit.certification.holdout.evaluation import evaluate_model
from nflkit.certification.holdout.evidence import HoldoutEvidence, verify_evidence
from nflkit.certification.holdout.issuing import HoldoutConfig

INPUTS = np.arange(1000)
LABELS = INPUTS % 2


def create_evidence(margin, changed_count=1, is_test=False):
    """The first `changed_count` examples of class 0 have the logit `margin` for class 1."""

    def evaluate_margin(value):
        logits = np.column_stack([np.zeros(len(LABELS)), np.where(LABELS, 5.0, -5.0)])
        logits[: 2 * changed_count : 2, 1] = value
        return evaluate_model(lambda rows: logits[rows], (INPUTS, LABELS))

    if is_test:
        return HoldoutEvidence(
            evaluate_margin(-5.0), HoldoutConfig(), test_evaluation=evaluate_margin(margin)
        )
    return HoldoutEvidence(evaluate_margin(margin), HoldoutConfig())


def test_near_tie_may_flip_and_verifier_reports_its_own_count():
    claimed = create_evidence(-1e-7).issue_certificate()
    assert claimed.empirical_error == 0
    assert verify_evidence(create_evidence(1e-7), claimed).empirical_error == 0.001


def test_near_tie_in_test_data_may_flip():
    claimed = create_evidence(-1e-7, is_test=True).issue_certificate()
    assert verify_evidence(create_evidence(1e-7, is_test=True), claimed).test_error == 0.001


@pytest.mark.parametrize(("margin", "changed_count"), [(1.0, 1), (1e-7, 2)])
def test_clear_flip_or_too_many_near_ties_fail(margin, changed_count):
    claimed = create_evidence(-margin, changed_count).issue_certificate()
    with pytest.raises(nflkit.VerificationError, match="empirical_error"):
        verify_evidence(create_evidence(margin, changed_count), claimed)
