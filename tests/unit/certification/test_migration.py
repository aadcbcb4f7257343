import json
from dataclasses import replace
from pathlib import Path

import pytest

from nflkit.certification.bound_config import BoundConfig, ErrorCounts
from nflkit.certification.certificate import Certificate
from nflkit.certification.serialization import read_certificate

COUNTS = ErrorCounts(5000, 500, 0, 2, None, 2500)
DIGESTS = {"message": "", "prior": "", "data": ""}


def migrate_certificate(config, **results):
    """Store a certificate as version 1 did, with no charge for `candidates`, and read it."""
    certificate = Certificate.issue(
        replace(config, candidates=1), 5000, {"message": 90}, COUNTS, sha256=DIGESTS, **results
    )
    record = replace(certificate, terms=config).to_dict() | {"version": 1}
    for key in ("test_n", "loss", "loss_range", "checks", "retractions"):
        del record[key]
    del record["terms"]["assume_independent"]
    Path("certificate.json").write_text(json.dumps(record))
    return read_certificate(Path())


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(("count", "error_count"), [(1, 0), (20, 0), (20, 19), (9043, 2857), (10**6, 10**5)])
def test_test_count_is_recovered(balanced, count, error_count):
    test_counts = replace(COUNTS, example_count=count, error_count=error_count)
    assert (
        migrate_certificate(BoundConfig("untrained", balanced=balanced), test_counts=test_counts).test_n
        == count
    )


def test_contradicted_certificate_states_only_the_reason():
    certificate = migrate_certificate(BoundConfig("untrained"), test_counts=replace(COUNTS, error_count=2000))
    assert "contradicts" in certificate.statement
    assert "at most" not in certificate.statement


def test_subsampled_bound_of_sweep_is_retracted():
    certificate = migrate_certificate(BoundConfig("untrained", subsample=5000, candidates=256))
    assert "Its bound does not pay for the selection among 256" in certificate.statement


def test_prior_bound_of_sweep_is_retracted():
    certificate = migrate_certificate(BoundConfig("held-out", candidates=4), prior_counts=COUNTS)
    assert "Its prior_bound does not pay" in certificate.statement


@pytest.mark.parametrize("options", [{"candidates": 4}, {"subsample": 5000}])
def test_sound_certificate_is_not_retracted(options):
    assert migrate_certificate(BoundConfig("untrained", **options), test_counts=COUNTS).defects == []
