"""`nflkit certify` with a hold-out, and `verify`, `predict`, `load` and `report` on its output."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load
from scipy.stats import beta

import nflkit
from nflkit.runs.holdout import comparison, learning
from nflkit.utils.io import get_stored_fields
from tests.helpers.tables import create_customer_table
from tests.integration.test_verify_alterations import (
    CARD_EDITS,
    OVERRIDES,
    alter_value,
    edit_json,
    edit_safetensors,
)

MODEL_FILE = Path("run/main/model.safetensors")


def certify_table(directory=Path()):
    return nflkit.certify(
        directory / "train.csv", test=directory / "test.csv", out=directory / "run", overrides=OVERRIDES
    )


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("holdout")
    create_customer_table(600).to_csv(directory / "train.csv", index=False)
    create_customer_table(200, seed=1).to_csv(directory / "test.csv", index=False)
    certify_table(directory)
    return directory


@pytest.fixture(autouse=True)
def copy_run(source_directory, workspace):
    shutil.copytree(source_directory, workspace, dirs_exist_ok=True)


def verify_run(test_data="test.csv"):
    return nflkit.verify("run", "train.csv", test_data=test_data)


def test_both_methods_share_delta():
    holdout = verify_run()
    compression = nflkit.verify("run/compression", "train.csv")
    error_count = round(holdout.empirical_error * holdout.n)
    holdout_delta = 0.9 * 0.05 * 31 / 32
    assert holdout.bound == pytest.approx(beta.isf(holdout_delta, error_count + 1, holdout.n - error_count))
    assert compression.itemized_bits["choice"] == 5
    assert holdout.bound < compression.bound


def test_compression_is_selected_if_its_bound_is_lower(monkeypatch, run_cli):
    monkeypatch.setattr(comparison, "choose_holdout_fraction", lambda unit_count: 0.005)
    run = nflkit.certify("train.csv", out="other", overrides=OVERRIDES)
    assert run.certificate.itemized_bits["choice"] == 5
    assert nflkit.verify("other", "train.csv") == run.certificate
    assert nflkit.load("other").hparams.network == "thresholds"
    assert run.certificate.statement in nflkit.report("other").read_text("utf-8")


def test_compression_is_skipped_for_large_data_with_note(monkeypatch, run_cli):
    monkeypatch.setattr(comparison, "MAX_COMPRESSED_EXAMPLES", 599)
    assert "Compression was not tried" in run_cli("certify", "train.csv", "--out=other").out
    assert nflkit.verify("other", "train.csv").delta_fraction == 1


def test_held_out_rows_do_not_change_model():
    table = create_customer_table(600)
    latest_dates = pd.to_datetime(table.joined, dayfirst=True).rank() > 550
    table.to_csv("first.csv", index=False)
    table.assign(income=table.income.mask(latest_dates, table.income + 0.25)).to_csv(
        "second.csv", index=False
    )
    runs = [nflkit.certify(f"{name}.csv", out=name, time="joined") for name in ("first", "second")]
    first, second = (nflkit.load(run.path).state_dict() for run in runs)
    assert runs[0].certificate.sha256["data"] != runs[1].certificate.sha256["data"]
    assert all(first[name].equal(second[name]) for name in first)


def test_predict_needs_only_two_files_and_reproduces_test_error(run_cli):
    Path("copy").mkdir()
    shutil.copy("run/certificate.json", "copy")
    shutil.copy(MODEL_FILE, "copy")
    certificate = nflkit.verify("copy", "train.csv", test_data="test.csv")
    assert f"{1 - certificate.test_error:.2%}" in run_cli("predict", "copy", "test.csv").err


def test_finished_run_is_not_trained_again(monkeypatch):
    certificate = nflkit.certify("train.csv", out="other", method="holdout").certificate
    monkeypatch.delattr(comparison, "fit_models")
    assert nflkit.certify("train.csv", out="other", method="holdout").certificate == certificate


def test_output_and_page_show_leaking_column_class_bounds_and_checks(run_cli):
    table = create_customer_table(600)
    table.insert(0, "<b>leak", table.stays.map({"yes": "a", "no": "b"}))
    table.to_csv("leak.csv", index=False)
    output = run_cli("certify", "leak.csv", "--method=holdout", "--out=other").out
    page = Path("other/certificate.html").read_text("utf-8")
    assert all(part in output for part in ("relies on        <b>leak", "Miss rate", "exact copies"))
    assert all(part in page for part in ("&lt;b&gt;leak", "Miss rate", "exact copies", "Confusion matrix"))


def test_compression_method_prints_columns(run_cli):
    flags = ["--method=compression", "--callbacks.compression.rounds=2", "--out=other"]
    assert "relies on income" in run_cli("certify", "train.csv", *flags).out


def test_report_is_reviewer_page():
    assert "Confusion matrix" in nflkit.report("run").read_text("utf-8")


def test_contradicted_bound_is_refused_and_model_is_kept(run_cli):
    table = create_customer_table(200, seed=1)
    table.assign(stays=table.stays.map({"yes": "no", "no": "yes"})).to_csv("flipped.csv", index=False)
    output = run_cli("certify", "train.csv", "--test=flipped.csv", "--out=refused", status=2)
    assert "contradicts" in output.err
    assert "at most" not in output.out + output.err
    assert "contradicts" in run_cli("verify", "refused", "--data=train.csv", status=2).err
    assert len(run_cli("predict", "refused", "test.csv").out.splitlines()) == 201


@pytest.mark.parametrize("key", get_stored_fields(nflkit.HoldoutCertificate))
def test_altered_certificate_field_is_detected(key):
    def alter_field(record):
        record[key] = "other" if isinstance(record[key], str) else alter_value(record[key])

    shutil.move(MODEL_FILE, "run")
    Path("run/result.json").unlink()
    edit_json("run/certificate.json", alter_field)
    with pytest.raises(nflkit.InputError):
        verify_run()


@pytest.mark.parametrize("edit", CARD_EDITS)
def test_altered_model_card_is_detected(edit):
    edit_safetensors(MODEL_FILE, CARD_EDITS[edit])
    with pytest.raises(nflkit.VerificationError, match="not the certified model"):
        verify_run()


def test_each_altered_model_tensor_is_detected():
    content = MODEL_FILE.read_bytes()
    for name in load(content):
        MODEL_FILE.write_bytes(content)
        edit_safetensors(
            MODEL_FILE, modify_tensors=lambda tensors, name=name: tensors.update({name: tensors[name] + 1})
        )
        with pytest.raises(nflkit.VerificationError, match="not the certified model"):
            verify_run()


@pytest.mark.parametrize(
    "edit",
    [
        lambda result: result.update(chosen="compression"),
        lambda result: result["stages"]["main"].update({"certificate/bound": 0.01}),
    ],
)
def test_altered_result_is_detected(edit):
    edit_json("run/result.json", edit)
    with pytest.raises(nflkit.VerificationError, match=r"result\.json"):
        verify_run()


def test_changed_labels_are_detected():
    table = create_customer_table(600)
    table.loc[::40, "stays"] = "no"
    table.to_csv("train.csv", index=False)
    with pytest.raises(nflkit.VerificationError, match="SHA-256"):
        verify_run()


def test_test_error_is_reported_as_unverified_without_test_data(run_cli):
    output = run_cli("verify", "run", "--data=train.csv")
    assert "Not verified" in output.err
    assert "test error" not in output.out


def test_images_are_certified_and_verified(monkeypatch, image_directory):
    monkeypatch.setattr(
        learning, "fit_image_candidates", partial(learning.fit_image_candidates, pretrained=False)
    )
    run = nflkit.certify(image_directory, method="holdout", overrides=OVERRIDES)
    assert nflkit.verify(run.path, image_directory) == run.certificate
    stored = nflkit.certify(image_directory / "test", model=run)
    assert stored.certificate.empirical_error == run.certificate.test_error


@pytest.mark.parametrize("model", ["run", "run/compression"])
def test_stored_model_is_certified_on_new_data(run_cli, model):
    run_cli("certify", "test.csv", "--model", model, "--out=stored")
    certificate = nflkit.verify("stored", "test.csv")
    assert certificate.n == 200
    assert f"{1 - certificate.empirical_error:.2%}" in run_cli("predict", model, "test.csv").err


def test_stored_model_refuses_subset_of_its_training_data(run_cli):
    create_customer_table(600).sample(100, random_state=0).to_csv("subset.csv", index=False)
    assert "was trained on this data" in run_cli("certify", "subset.csv", "--model=run", status=2).err


def test_certify_model_refuses_training_rows_of_run():
    table = pd.read_csv("train.csv")
    with pytest.raises(nflkit.CertificationError, match="was trained on this data"):
        nflkit.certify_model("run", (table.drop(columns="stays"), table.stays))


def test_saved_certificate_of_function_is_verified():
    inputs = np.random.default_rng(0).normal(size=(300, 2))
    data = (inputs, inputs.sum(1) > 0)
    certificate = nflkit.certify_model(lambda batch: batch[:, 0] > 0, data)
    certificate.save("saved")
    assert nflkit.verify("saved", data, module=lambda batch: batch[:, 0] > 0) == certificate
    with pytest.raises(nflkit.VerificationError, match="empirical_error"):
        nflkit.verify("saved", data, module=lambda batch: batch[:, 0] > 1)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--method=holdout", "--balance"], "--balance: is not supported"),
        (["--model=run", "--method=compression"], "--method"),
        (["--model=run", "--target=town"], "--target"),
        (["--callbacks.bound.delta=2"], "delta"),
        (["--group=twon"], "Did you mean 'town'"),
    ],
)
def test_invalid_options_are_rejected_before_creating_run(run_cli, flags, expected):
    assert expected in run_cli("certify", "train.csv", *flags, status=2).err
    assert not Path("runs").exists()
