import hashlib
import json
import shutil
import signal
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import nflkit
from tests.helpers import run_python
from tests.helpers.project_paths import FIXTURE_DIRECTORY

CERTIFICATE_V1_DIRECTORY = FIXTURE_DIRECTORY / "certificate_v1"
CERTIFIED_RECIPE = """\
extends: tiny.yaml
model: {init_args: {network: convnet, network_args: {width: 2}}}
data: {init_args: {augment: [crop, flip]}}
callbacks:
  compression: {class_path: nflkit.SubspaceCompression, init_args: {dim: 30}}
  bound: {class_path: nflkit.PACBayesBound, init_args: {prior: untrained}}
"""


@pytest.fixture
def certified_recipe(recipe):
    Path("certified.yaml").write_text(CERTIFIED_RECIPE)
    return "certified.yaml"


@pytest.fixture
def run_directory(workspace):
    return Path(shutil.copytree(CERTIFICATE_V1_DIRECTORY, workspace / "run"))


def edit_certificate(run_directory, modify):
    certificate = json.loads((run_directory / "certificate.json").read_text())
    modify(certificate)
    (run_directory / "certificate.json").write_text(json.dumps(certificate))


def update_digest(run_directory, name, file):
    digest = hashlib.sha256((run_directory / file).read_bytes()).hexdigest()
    edit_certificate(run_directory, lambda certificate: certificate["sha256"].update({name: digest}))


def test_version_1_certificate_verifies_in_new_process():
    process = run_python("-m", "nflkit", "verify", CERTIFICATE_V1_DIRECTORY, "--data", "sample")
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("Verified. With 95% confidence")


def test_resumed_certified_run_matches_uninterrupted_run(run_cli, certified_recipe, image_directory):
    kill_flag = "--callbacks.kill={class_path: tests.helpers.KillOnce, init_args: {epoch: 3}}"
    argv = ["fit", certified_recipe, "--trainer.max_epochs=4", kill_flag]
    assert run_python("-m", "nflkit", *argv, "--out=run").returncode == -signal.SIGKILL
    run_cli(*argv, "--out=run")
    run_cli(*argv, "--out=uninterrupted")
    certificate = json.loads(Path("run/certificate.json").read_text())
    assert certificate == json.loads(Path("uninterrupted/certificate.json").read_text())
    assert certificate["n"] == 60 - 6
    assert "Verified." in run_cli("verify", "run", "--data", image_directory).out
    assert f"{1 - certificate['test_error']:.2%}" in run_cli("predict", "run", image_directory).err

    shutil.copy(image_directory / "train/red/0.png", image_directory / "train/red/1.png")
    assert (
        "not those that were certified" in run_cli("verify", "run", "--data", image_directory, status=2).err
    )


def test_staged_held_out_prior_requires_disjoint_data(run_cli, certified_recipe, image_directory):
    Path("split.yaml").write_text(
        "extends: certified.yaml\nstages:\n"
        "  prior: {data: {init_args: {train_part: [0, 0.5]}}, callbacks: null}\n"
        "  rest:\n"
        "    data: {init_args: {train_part: [0.5, 1]}}\n"
        "    model: {init_args: {weights: '${run}/prior'}}\n"
        "    callbacks: {bound: {init_args: {prior: held-out}}}\n"
    )
    overlap_flag = "--stages.rest.data.train_part=[0.4, 1]"
    assert "would be counted" in run_cli("fit", "split.yaml", overlap_flag, status=2).err
    assert (
        "must not set weights or pretrained"
        in run_cli("fit", "split.yaml", "--callbacks.bound.prior=untrained", status=2).err
    )
    Path("third.yaml").write_text(
        "extends: split.yaml\nstages:\n  again:\n    data: {init_args: {train_part: [0, 0.5]}}\n"
        "    model: {init_args: {weights: '${run}/rest'}}\n"
        "    callbacks: {bound: {init_args: {prior: held-out}}}"
    )
    assert "again.model.init_args.weights" in run_cli("fit", "third.yaml", status=2).err
    run_cli("fit", "split.yaml", "--out=run")
    assert "the prior alone" in run_cli("verify", "run", "--data", image_directory).out
    halves = [
        nflkit.ImageData(image_directory, train_part=part, memory_gb=0) for part in [(0, 0.5), (0.5, 1)]
    ]
    assert len({path for half in halves for path in half.certification_loaders()[0].dataset.images}) == 60


@pytest.mark.parametrize(
    "change",
    [
        {"bound": 0.2},
        {"errors": 1000},
        {"empirical_error": 0.1},
        {"n": 60_000},
        {"bits": 100},
        {"delta": 0.001},
        {"test_error": 0.1},
        {"other_bounds": {"kl": 0.1}},
        {"log_loss_bound": 0.1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_verify_rejects_modified_certificate_field(run_cli, run_directory, change):
    edit_certificate(run_directory, lambda certificate: certificate.update(change))
    assert (
        f"figures are wrong: {next(iter(change))}"
        in run_cli("verify", run_directory, "--data=sample", status=2).err
    )


@pytest.mark.parametrize(("name", "file"), [("message", "model.nfl"), ("prior", "prior.safetensors")])
def test_verify_rejects_corrupt_file_even_with_updated_digest(run_cli, run_directory, name, file):
    content = (run_directory / file).read_bytes()
    for corrupted in (content[:-9], content[:-9] + bytes(byte ^ 0x40 for byte in content[-9:])):
        edit_certificate(
            run_directory,
            lambda certificate: certificate["sha256"].update({name: hashlib.sha256(content).hexdigest()}),
        )
        (run_directory / file).write_bytes(corrupted)
        assert (
            f"is not the {name} that was certified"
            in run_cli("verify", run_directory, "--data=sample", status=2).err
        )
        update_digest(run_directory, name, file)
        run_cli("verify", run_directory, "--data=sample", status=2)


def test_verify_rejects_oversized_message(run_cli, run_directory):
    with (run_directory / "model.nfl").open("wb") as file:
        file.truncate(2**30)
    assert "larger than the limit" in run_cli("verify", run_directory, "--data=sample", status=2).err


def test_verify_rejects_newer_version(run_cli, run_directory):
    edit_certificate(run_directory, lambda certificate: certificate.update(version=3))
    assert "Upgrade nflkit" in run_cli("verify", run_directory, "--data=sample", status=2).err


def test_verify_rejects_directory_without_certificate(run_cli):
    assert "holds no certificate.json" in run_cli("verify", ".", "--data=sample", status=2).err


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda spec: spec.update(class_path="untrusted_module.Model"), "module=..."),
        (
            lambda spec: spec["init_args"].update(network={"class_path": "untrusted_module.Model"}),
            "module=...",
        ),
        (
            lambda spec: spec["init_args"].update(network_args={"checkpoint_path": "untrusted.pt"}),
            "module=...",
        ),
        (
            lambda spec: spec["init_args"].update(network_args={"width": 2, "depth": 10**9}),
            "larger than its prior",
        ),
    ],
)
def test_verify_does_not_import_or_load_untrusted_references(
    run_cli, run_directory, monkeypatch, change, expected
):
    Path("untrusted_module.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(".")
    with safe_open(prior := run_directory / "prior.safetensors", "pt") as file:
        metadata = json.loads(file.metadata()["nflkit"])
    change(metadata["card"]["spec"])
    save_file(
        {name: tensor.clone() for name, tensor in load_file(prior).items()},
        prior,
        {"nflkit": json.dumps(metadata)},
    )
    update_digest(run_directory, "prior", prior.name)
    assert expected in run_cli("verify", run_directory, "--data=sample", status=2).err
    assert not Path("imported").exists()


def test_two_process_run_with_monitor_and_progress_bar_verifies(run_cli, certified_recipe, image_directory):
    flags = ["--trainer.devices=2", "--trainer.enable_progress_bar=true", "--callbacks.ed=nflkit.EDMonitor"]
    process = run_python("-m", "nflkit", "fit", certified_recipe, *flags, "--out=run")
    assert process.returncode == 0, process.stderr
    assert "Verified." in run_cli("verify", "run", "--data", image_directory).out
