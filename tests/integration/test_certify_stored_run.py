"""A stored run is certified only on examples that can be shown to differ from its training data."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nflkit
from nflkit.runs.holdout.training_data import (
    TrainingDataUnavailableError,
    list_training_records,
    read_training_data,
)
from tests.helpers.project_paths import FIXTURE_DIRECTORY
from tests.release_fixtures import restore_run

OVERRIDES = {
    "model.network": "mlp",
    "callbacks": None,
    "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False},
}


def write_table(path, seed, first_patient=None):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(200, 3)), columns=["a", "b", "c"])
    if first_patient is not None:
        table["patient"] = first_patient + generator.integers(50, size=200)
    table["label"] = np.where(table.a > 0, "yes", "no")
    table.to_csv(path, index=False)
    return table


def fit_run(**data_arguments):
    write_table("train.csv", seed=0, first_patient=0 if "group" in data_arguments else None)
    data_overrides = {f"data.{name}": value for name, value in data_arguments.items()}
    return nflkit.fit("certify_table", "run", OVERRIDES | {"data.path": "train.csv"} | data_overrides)


def overwrite_training_table():
    write_table("train.csv", seed=1)


def remove_training_table():
    Path("train.csv").unlink()


def remove_run_file():
    Path("run/run.json").unlink()


@pytest.mark.parametrize("modify_files", [overwrite_training_table, remove_training_table, remove_run_file])
def test_run_without_its_training_data_is_refused(modify_files):
    run = fit_run()
    write_table("original.csv", seed=0)
    modify_files()
    with pytest.raises(nflkit.CertificationError, match="--assume-independent"):
        nflkit.certify("original.csv", model=run)


def test_assume_independent_certifies_run_without_its_training_data():
    run = fit_run()
    write_table("new.csv", seed=2)
    remove_training_table()
    assert nflkit.certify("new.csv", model=run, assume_independent=True).certificate.assume_independent


def test_run_with_folds_is_certified_on_new_rows():
    run = fit_run(folds=3, fold=1)
    write_table("new.csv", seed=2)
    assert nflkit.certify("new.csv", model=run).certificate.n == 200


@pytest.mark.parametrize("assume_independent", [False, True])
def test_copy_of_run_refuses_original_training_rows(assume_independent):
    write_table("new.csv", seed=2)
    copy = nflkit.certify("new.csv", model=fit_run(), assume_independent=assume_independent)
    with pytest.raises(nflkit.CertificationError, match="was trained on this data"):
        nflkit.certify("train.csv", model=copy)


@pytest.mark.parametrize("form", ["series", "codes", "list without column"])
def test_certify_model_refuses_training_groups(form):
    run = fit_run(group="patient")
    table = write_table("new.csv", seed=2, first_patient=0)
    inputs = table.drop(columns="label")
    arguments_by_form = {
        "series": (inputs, table.patient),
        "codes": (inputs, table.patient.to_numpy() + 1000),
        "list without column": (inputs.drop(columns="patient"), table.patient.tolist()),
    }
    inputs, groups = arguments_by_form[form]
    with pytest.raises(nflkit.CertificationError, match=r"was trained on \d+ group"):
        nflkit.certify_model(run, (inputs, table.label), groups=groups)


def test_certify_model_accepts_new_groups():
    run = fit_run(group="patient")
    table = write_table("new.csv", seed=2, first_patient=50)
    certificate = nflkit.certify_model(run, (table.drop(columns="label"), table.label), groups=table.patient)
    assert certificate.group_count == table.patient.nunique()


def restore_released_record(name):
    run = restore_run(FIXTURE_DIRECTORY / "v0_1_0", name)
    [record] = list_training_records(run)
    return record


def test_training_table_of_released_run_is_recognized():
    record = restore_released_record("table")
    assert read_training_data(record).fingerprint == record.fingerprint


def test_images_that_were_overwritten_under_their_names_are_detected():
    record = restore_released_record("subspace")
    assert read_training_data(record).fingerprint == record.fingerprint
    first_file, *other_files = Path("images").rglob("*.png")
    for file in other_files:
        shutil.copyfile(first_file, file)
    with pytest.raises(TrainingDataUnavailableError, match="has changed"):
        read_training_data(record)
