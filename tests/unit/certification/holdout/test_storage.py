import json
from dataclasses import fields, replace

import numpy as np
import pytest

from nflkit import HoldoutCertificate, StorageError, VerificationError
from nflkit.certification.holdout.certificate import Check
from nflkit.certification.holdout.evaluation import evaluate_model
from nflkit.certification.holdout.issuing import HoldoutConfig, issue_certificate
from nflkit.certification.holdout.storage import compare_certificates, read_holdout_certificate


@pytest.fixture(scope="module")
def certificate():
    texts = [f"private note {index}" for index in range(40)]
    groups = [f"private{index // 2}@example.com" for index in range(40)]
    evaluation = evaluate_model(lambda batch: ["yes"] * len(batch), (texts, ["yes", "no"] * 20))
    config = HoldoutConfig(checks=[Check("copies", "none")], columns=["note"], file_digests={"model": "0"})
    return issue_certificate(evaluation, config, groups, np.arange(40) // 20, evaluation)


def test_a_saved_certificate_reads_back_equal(certificate, tmp_path):
    certificate.save(tmp_path)
    assert read_holdout_certificate(tmp_path) == certificate


def test_the_file_holds_no_inputs_or_group_names(certificate, tmp_path):
    assert "private" not in certificate.save(tmp_path).read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"bound": "0.1"},
        {"bound": float("nan")},
        {"bound": -1},
        {"delta": 2},
        {"version": 99},
        {"method": "compression"},
        {"loss": {"name": "top_k"}},
        {"classes": [{"label": "yes"}]},
        {"confusion": [[0, 7, 1]]},
        {"checks": [{"name": 1, "outcome": 2}]},
        {"unknown": 1},
    ],
)
def test_a_malformed_file_is_rejected(certificate, tmp_path, change):
    path = certificate.save(tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StorageError):
        read_holdout_certificate(tmp_path)


@pytest.mark.parametrize("name", [field.name for field in fields(HoldoutCertificate)])
def test_comparison_covers_each_field(certificate, name):
    compare_certificates(certificate, certificate)
    with pytest.raises(VerificationError):
        compare_certificates(replace(certificate, **{name: "altered"}), certificate)


def test_comparison_names_a_nested_field(certificate):
    classes = [replace(certificate.classes[0], label="renamed"), *certificate.classes[1:]]
    with pytest.raises(VerificationError, match=r"classes\.0\.label"):
        compare_certificates(replace(certificate, classes=classes), certificate)
