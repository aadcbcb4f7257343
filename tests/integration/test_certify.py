"""`nflkit certify --method compression`, and `verify` and `predict` on its output."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from scipy.stats import beta

import nflkit
from tests.helpers import load_events
from tests.helpers.project_paths import FIXTURE_DIRECTORY
from tests.helpers.tables import create_customer_table, write_table

FAST_FLAGS = (
    "--method=compression",
    "--callbacks.compression.rounds=4",
    "--trainer.enable_progress_bar=false",
    "--trainer.accelerator=cpu",
)


@pytest.fixture
def table_files():
    write_table(create_customer_table(1500).to_csv(index=False), "train.csv")
    write_table(create_customer_table(400, seed=1).to_csv(index=False), "test.csv")


def read_certificate_json(run):
    return json.loads(Path(run, "certificate.json").read_text())


def test_table_run_certifies_verifies_and_predicts(run_cli, table_files):
    output = run_cli(
        "certify", "train.csv", "--target", "stays", "--test", "test.csv", "--out", "run", *FAST_FLAGS
    ).out
    certificate = read_certificate_json("run")
    assert "With 95% confidence, the error on new data from the same source is at most" in output
    assert all(
        part in output
        for part in ("positions", "hold-out bound", "majority class", "p < 1e-", "uncounted rows")
    )
    assert certificate["test_error"] < certificate["bound"] < 0.2 < certificate["majority_error"]
    error_count = round(400 * certificate["test_error"])
    assert certificate["test_bound"] == pytest.approx(beta.ppf(0.95, error_count + 1, 400 - error_count))
    assert len(load_events("run/main").Scalars("search/bound")) == 4

    assert "test error" not in run_cli("verify", "run", "--data", "train.csv").out
    assert "test error" in run_cli("verify", "run", "--data", "train.csv", "--test", "test.csv").out
    assert "not the table that was certified" in run_cli("verify", "run", "--data", "test.csv", status=2).err

    frame = create_customer_table(400, seed=1)
    write_table(frame[["joined", "town", "income"]].to_csv(index=False, sep=";", decimal=","), "new.csv")
    shutil.copytree("run", "three_files", ignore=shutil.ignore_patterns("main", "r*.json"))
    Path("run/main/model.safetensors").write_bytes(b"verify does not check this, so predict must not use it")
    for directory in ("run", "three_files"):
        rows = list(csv.DictReader(io.StringIO(run_cli("predict", directory, "new.csv").out)))
        assert [int(row["line"]) for row in rows] == list(range(2, 402))
        assert (
            sum(row["prediction"] != label for row, label in zip(rows, frame.stays, strict=True))
            == error_count
        )
    write_table(frame[:1].to_csv(index=False, header=False), "one.csv")
    assert run_cli("predict", "run", "one.csv").out.splitlines()[1].split(",")[1] == rows[0]["prediction"]


def test_stored_table_certificate_verifies_and_predicts(run_cli):
    directory = FIXTURE_DIRECTORY / "table_certificate_v1"
    assert "Verified" in run_cli("verify", directory, "--data", "sample").out
    rows = list(csv.DictReader(io.StringIO(run_cli("predict", directory, "sample").out)))
    assert len(rows) == 569
    assert sum(row["prediction"] == row["label"] for row in rows) > 530


def test_certificate_is_independent_of_table_file_format(run_cli, table_files):
    write_table(
        ("Title\n" + create_customer_table(1500).to_csv(index=False, sep=";", decimal=",")).encode("cp1252"),
        "other.csv",
    )
    for name in ("train", "other"):
        run_cli("certify", f"{name}.csv", "--out", name, *FAST_FLAGS)
    assert Path("train/model.nfl").read_bytes() == Path("other/model.nfl").read_bytes()
    assert read_certificate_json("train")["bound"] == read_certificate_json("other")["bound"]
    assert "Verified" in run_cli("verify", "train", "--data", "other.csv").out


def test_verify_rejects_changed_label(run_cli, table_files):
    run_cli("certify", "train.csv", "--out", "run", *FAST_FLAGS)
    write_table(Path("train.csv").read_text("utf-8").replace(",no\n", ",yes\n", 9), "train.csv")
    assert "SHA-256 differs" in run_cli("verify", "run", "--data", "train.csv", status=2).err


def test_balance_flag_certifies_balanced_error(run_cli, table_files):
    assert (
        "averaged over the classes"
        in run_cli("certify", "train.csv", "--balance", "--ignore", "joined", "--out", "run", *FAST_FLAGS).out
    )
    assert read_certificate_json("run")["majority_error"] == 0.5
    assert "averaged over the classes" in run_cli("verify", "run", "--data", "train.csv").out


@pytest.mark.parametrize("name", ["null", "yes", "2024", "a: b"])
def test_target_name_is_not_parsed_as_yaml(run_cli, name):
    write_table(create_customer_table().rename(columns={"town": name}).to_csv(index=False), "train.csv")
    assert "3 classes" in run_cli("certify", "train.csv", "--target", name, *FAST_FLAGS).err


def test_certify_counts_all_images_with_separate_test_directory(run_cli, image_directory):
    run = nflkit.certify(
        image_directory / "train",
        test=image_directory / "test",
        overrides={"callbacks.compression.rounds": 3},
        method="compression",
    )
    assert run.certificate.n == 60
    assert (
        nflkit.verify(run.path, image_directory / "train", test_data=image_directory / "test")
        == run.certificate
    )
    assert nflkit.verify(run.path, image_directory / "train").test_error is None
    assert (
        f"{1 - run.certificate.test_error:.2%}" in run_cli("predict", run.path, image_directory / "test").err
    )


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["trian.csv"], "Did you mean 'train.csv'"),
        (["sample", "--target", "y"], "--target: applies to tables"),
        (["train.csv", "--tagret", "y"], "unrecognized arguments: --tagret"),
        (["colours", "--test", "colours/train"], "has training images"),
    ],
)
def test_certify_rejects_invalid_input_before_creating_run(
    run_cli, table_files, image_directory, argv, expected
):
    assert expected in run_cli("certify", *argv, status=2).err
    assert not Path("runs").exists()
