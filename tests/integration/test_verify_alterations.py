"""`verify` detects a change to each stored field and file that determines a claim or a prediction."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load, save_file

import nflkit
from nflkit.certification.certificate import Certificate
from nflkit.utils.io import get_stored_fields
from tests.helpers import create_quiet_trainer
from tests.helpers.tables import create_customer_table

OVERRIDES = {
    "callbacks.compression.rounds": 2,
    "trainer": {"accelerator": "cpu", "enable_progress_bar": False},
}
ALTERED_TERMS = {
    "prior": "other-data",
    "delta": 0.01,
    "allowance": 31,
    "balanced": True,
    "subsample": 100,
    "smoothing": 0.1,
    "candidates": 2,
    "assume_independent": True,
}


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certified")
    create_customer_table(600).to_csv(directory / "train.csv", index=False)
    create_customer_table(200, seed=1).to_csv(directory / "test.csv", index=False)
    data_overrides = {
        "data.path": str(directory / "train.csv"),
        "data.test_path": str(directory / "test.csv"),
    }
    nflkit.fit("certify_table", directory / "run", OVERRIDES | data_overrides)
    return directory


@pytest.fixture(autouse=True)
def copy_run(source_directory, workspace):
    shutil.copytree(source_directory, workspace, dirs_exist_ok=True)


def verify_run(test_data="test.csv"):
    return nflkit.verify("run", "train.csv", test_data=test_data)


def edit_json(path, modify):
    record = json.loads(Path(path).read_text())
    modify(record)
    Path(path).write_text(json.dumps(record))


def keep_only_certificate():
    """Remove the other copies, so that only recomputation can detect a change."""
    shutil.rmtree("run/main")
    Path("run/result.json").unlink()


def edit_safetensors(path, modify_metadata=None, modify_tensors=None):
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["nflkit"])
    tensors = load(Path(path).read_bytes())
    if modify_metadata:
        modify_metadata(metadata)
    if modify_tensors:
        modify_tensors(tensors)
    save_file(tensors, path, {"nflkit": json.dumps(metadata)})


def edit_prior_card(modify):
    keep_only_certificate()
    edit_safetensors("run/prior.safetensors", lambda metadata: modify(metadata["card"]))
    digest = hashlib.sha256(Path("run/prior.safetensors").read_bytes()).hexdigest()
    edit_json("run/certificate.json", lambda record: record["sha256"].update(prior=digest))


def alter_value(value):
    if isinstance(value, dict):
        return value | {"extra": 1}
    if isinstance(value, list):
        return [*value, "An invented sentence."]
    if isinstance(value, int):
        return value + 5
    return 0.01 if value is None else 0.9 * value + 0.02


def swap_column_names(card):
    names = card["table"]["layout"]["names"]
    names[1], names[2] = names[2], names[1]


CARD_EDITS = {
    "class order": lambda card: card["classes"].reverse(),
    "class names": lambda card: card.update(classes=["cat", "dog"]),
    "column names": swap_column_names,
    "header": lambda card: card["table"]["layout"].update(has_header=False),
    "categories": lambda card: card["table"]["rules"][1]["categories"].reverse(),
    "ranks": lambda card: card["table"]["rules"][0]["scales"][0][2].reverse(),
    "network": lambda card: card["spec"]["init_args"].update(network="mlp"),
}


def test_unaltered_run_verifies():
    assert verify_run().test_n == 200


@pytest.mark.parametrize("key", get_stored_fields(Certificate))
def test_altered_certificate_field_is_detected(key):
    keep_only_certificate()
    edit_json("run/certificate.json", lambda record: record.update({key: alter_value(record[key])}))
    with pytest.raises(nflkit.InputError):
        verify_run()


@pytest.mark.parametrize("key", get_stored_fields(nflkit.BoundConfig))
def test_altered_term_is_detected(key):
    keep_only_certificate()
    edit_json("run/certificate.json", lambda record: record["terms"].update({key: ALTERED_TERMS[key]}))
    with pytest.raises(nflkit.VerificationError):
        verify_run()


@pytest.mark.parametrize("directory", ["run", "run/main"])
@pytest.mark.parametrize("name", ["certificate.json", "model.nfl", "prior.safetensors"])
def test_truncated_file_is_detected(directory, name):
    file = Path(directory, name)
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(nflkit.InputError, match=name):
        verify_run()


@pytest.mark.parametrize("edit", CARD_EDITS)
def test_altered_prior_card_is_detected_despite_updated_digest(edit):
    edit_prior_card(CARD_EDITS[edit])
    with pytest.raises(nflkit.InputError):
        verify_run()


@pytest.mark.parametrize("edit", CARD_EDITS)
def test_altered_model_card_is_detected(edit):
    edit_safetensors("run/main/model.safetensors", CARD_EDITS[edit])
    with pytest.raises(nflkit.VerificationError, match="not the certified model"):
        verify_run()


def test_other_notation_is_reported_as_unverified(run_cli):
    edit_prior_card(lambda card: card["table"]["rules"][0]["notation"].update(decimal=","))
    assert "Not verified: the stored decimal marks" in run_cli("verify", "run", "--data", "train.csv").err


def test_each_altered_model_tensor_is_detected():
    file = Path("run/main/model.safetensors")
    content = file.read_bytes()
    for name in load(content):
        file.write_bytes(content)
        edit_safetensors(file, modify_tensors=lambda tensors, name=name: tensors[name].add_(1))
        with pytest.raises(nflkit.VerificationError, match=name):
            verify_run()


@pytest.mark.parametrize("key", ["bound", "empirical_error", "bits"])
def test_altered_result_metric_is_detected(key):
    edit_json(
        "run/result.json", lambda record: record["stages"]["main"].update({f"certificate/{key}": 0.123})
    )
    with pytest.raises(nflkit.VerificationError, match=f"certificate/{key}"):
        verify_run()


def test_swapped_headers_in_data_are_detected():
    table = Path("train.csv").read_text("utf-8")
    Path("train.csv").write_text(table.replace("income,town", "town,income", 1), "utf-8")
    with pytest.raises(nflkit.VerificationError, match="header differs"):
        verify_run(test_data=None)


def test_altered_test_error_is_detected_without_test_data():
    keep_only_certificate()
    edit_json("run/certificate.json", lambda record: record.update(test_error=record["test_error"] + 0.02))
    with pytest.raises(nflkit.VerificationError, match="test_bound"):
        verify_run(test_data=None)


def test_test_error_without_test_digest_is_detected():
    keep_only_certificate()
    edit_json("run/certificate.json", lambda record: record["sha256"].pop("test"))
    with pytest.raises(nflkit.VerificationError, match="test_error"):
        verify_run(test_data=None)


def test_test_results_are_reported_as_unverified_without_test_data(run_cli):
    assert "Not verified: the stored test_error" in run_cli("verify", "run", "--data", "train.csv").err


def test_contradicted_version_1_certificate_fails_without_test_data():
    keep_only_certificate()
    test_results = {"version": 1, "test_error": 0.9, "test_bound": nflkit.occam_bound(180, 200, bits=0)}
    edit_json("run/certificate.json", lambda record: record.update(test_results, test_n=None, checks=[]))
    with pytest.raises(nflkit.VerificationError, match="on its 200 examples the error is 90"):
        verify_run(test_data=None)


def test_version_1_sweep_with_subsample_fails():
    edit_json("run/certificate.json", lambda record: record["terms"].update(subsample=100, candidates=256))
    edit_json("run/certificate.json", lambda record: record.update(version=1))
    with pytest.raises(nflkit.VerificationError, match="does not pay for the selection"):
        verify_run()


def test_renamed_image_class_is_detected(image_directory):
    run = nflkit.fit("certify_images", "images", OVERRIDES | {"data.path": str(image_directory)})
    for split in ("train", "test"):
        (image_directory / split / "red").rename(image_directory / split / "scarlet")
    with pytest.raises(nflkit.VerificationError, match="scarlet"):
        nflkit.verify(run.path, image_directory)


def test_contradicted_run_fails_with_only_the_reason(run_cli):
    frame = create_customer_table(200, seed=1)
    frame["stays"] = frame.stays.map({"yes": "no", "no": "yes"})
    frame.to_csv("flipped.csv", index=False)
    flags = ["--data.path=train.csv", "--data.test_path=flipped.csv", "--callbacks.compression.rounds=2"]
    output = run_cli("fit", "certify_table", *flags, "--out=refused", status=2)
    assert "contradicts" in output.err
    assert "at most" not in output.out + output.err
    assert "contradicts" in run_cli("verify", "refused", "--data=train.csv", status=2).err
    assert len(run_cli("predict", "refused", "test.csv").out.splitlines()) == 201


def test_callback_directory_is_verified_and_reported():
    data = nflkit.TableData("train.csv")
    model = nflkit.Classifier("thresholds", data.num_classes, data.input_shape)
    bound = nflkit.PACBayesBound("untrained", dirpath="direct")
    create_quiet_trainer(max_epochs=0, callbacks=[nflkit.SparseCompression(2), bound]).fit(model, data)
    assert nflkit.verify("direct", "train.csv") == bound.certificate
    assert bound.certificate.statement in nflkit.report("direct").read_text("utf-8")


def test_sweep_selects_no_trial_if_one_was_contradicted():
    frame = create_customer_table(200, seed=1)
    frame["stays"] = frame.stays.map({"yes": "no", "no": "yes"})
    frame.to_csv("flipped.csv", index=False)
    sweep = {"data.path": "train.csv", "sweep.data.test_path": ["test.csv", "flipped.csv"]}
    summary = nflkit.fit("certify_table", "sweep", OVERRIDES | sweep, jobs=1).summary
    assert [trial["state"] for trial in summary["trials"]] == ["finished", "failed"]
    assert "chosen" not in summary
