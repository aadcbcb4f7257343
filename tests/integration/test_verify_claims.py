"""`verify` rejects invented test results, and pages that differ from the certificate."""

import json
import shutil
from pathlib import Path

import pytest

import nflkit
from tests.helpers.tables import create_customer_table
from tests.integration.test_verify_alterations import OVERRIDES, edit_json


@pytest.fixture(scope="module", params=["holdout", "compression"])
def source_directory(tmp_path_factory, request):
    """A directory with the run "untested", and the run "tested" on the same data with a test table."""
    directory = tmp_path_factory.mktemp(request.param)
    create_customer_table(300).to_csv(directory / "train.csv", index=False)
    create_customer_table(100, seed=1).to_csv(directory / "test.csv", index=False)
    for name, test in [("untested", None), ("tested", directory / "test.csv")]:
        nflkit.certify(
            directory / "train.csv",
            test=test,
            out=directory / name,
            overrides=OVERRIDES,
            method=request.param,
        )
    return directory


@pytest.fixture(autouse=True)
def copy_runs(source_directory, workspace):
    shutil.copytree(source_directory, workspace, dirs_exist_ok=True)


def edit_certificate(run, modify):
    """Edit each copy of the certificate and remove the page, so that the files of `run` agree."""
    for file in Path(run).rglob("certificate.json"):
        edit_json(file, modify)
    Path(run, "certificate.html").unlink()


def test_test_results_of_run_without_test_data_are_rejected():
    tested_record = json.loads(Path("tested/certificate.json").read_text())

    def add_test_results(record):
        for key in {"test_error", "test_n", "test_bound"} & set(record):
            record[key] = tested_record[key]
        record["sha256"]["test"] = "0" * 64

    edit_certificate("untested", add_test_results)
    with pytest.raises(nflkit.VerificationError, match="no test data"):
        nflkit.verify("untested", "train.csv")


def test_invented_check_is_rejected_without_test_data():
    def add_check(record):
        is_text = isinstance(record["checks"][0], str)
        check = "test data: Approved." if is_text else {"name": "test data", "outcome": "Approved."}
        record["checks"].append(check)

    assert nflkit.verify("tested", "train.csv").test_error is None
    edit_certificate("tested", add_check)
    with pytest.raises(nflkit.VerificationError, match="checks"):
        nflkit.verify("tested", "train.csv")


def test_edited_page_is_rejected_until_report_writes_it_again():
    page = Path("untested/certificate.html")
    page.write_text(page.read_text("utf-8").replace("95% confidence", "99% confidence"), "utf-8")
    with pytest.raises(nflkit.VerificationError, match="nflkit report"):
        nflkit.verify("untested", "train.csv")
    nflkit.report("untested")
    assert nflkit.verify("untested", "train.csv").statement in page.read_text("utf-8")


def test_page_of_renamed_run_is_accepted():
    expected = nflkit.verify("untested", "train.csv")
    assert nflkit.verify(Path("untested").rename("renamed"), "train.csv") == expected
