"""Sweep execution, failure handling, summaries and model selection."""

import json
import os
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from scipy import stats

import nflkit
from nflkit import occam_bound
from nflkit.data.image import datamodule, datasets
from tests.helpers import load_events

LR_SWEEP_FLAG = "--sweep.model.lr=[0, 0.03]"


def read_summary(directory="run"):
    return json.loads(Path(directory, "result.json").read_text())


def read_trial_states(directory="run"):
    return [row["state"] for row in read_summary(directory)["trials"]]


class FailureInjector(Callback):
    """Records the process ID, then exits if `kind` is "crash" or raises if it is "error"."""

    def __init__(self, kind: str):
        self.kind = kind

    def on_train_start(self, trainer, pl_module):
        with Path("processes.txt").open("a") as file:
            print(os.getpid(), file=file)
        if self.kind == "crash":
            os._exit(9)
        if self.kind == "error" and not Path("fixed").exists():
            raise ZeroDivisionError("oops")


def create_failure_flags(kinds):
    return [f"--callbacks.failure={__name__}.FailureInjector", f"--sweep.callbacks.failure.kind={kinds}"]


def test_changed_data_starts_new_sweep(run_cli, recipe, image_directory):
    run_cli("fit", recipe, LR_SWEEP_FLAG, "--index=0")
    original_summary = read_summary("runs/tiny")
    (image_directory / "train/red/0.png").unlink()
    assert "runs/tiny-2" in run_cli("fit", recipe, LR_SWEEP_FLAG, "--index=1").out
    assert "data that has changed" in run_cli("fit", recipe, LR_SWEEP_FLAG, "--out=runs/tiny", status=2).err
    assert read_summary("runs/tiny") == original_summary
    assert "1 of the 2 trials have yet to finish" in nflkit.report("runs/tiny-2").read_text()


def test_trial_matches_standalone_run(run_cli, recipe):
    run_cli("fit", recipe, LR_SWEEP_FLAG, "--jobs=1", "--out=run")
    assert read_summary()["trials"][1]["stages"] == nflkit.fit(recipe, "alone").results
    assert "sweep" in load_events("run/figures").Tags()["images"]
    assert Path("run/figures/sweep.png").is_file()


def test_image_files_are_read_once_across_trials(run_cli, recipe, monkeypatch):
    calls = []
    for owner, name in [(datamodule, "read_images"), (datasets, "decode_image")]:
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, original=original: calls.append(args[0]) or original(*args)
        )
    run_cli("fit", recipe, "--sweep.data.batch_size=[4, 8]", "--sweep.data.train_size=[30, 60]", "--jobs=1")
    assert len(calls) == 1 + 75


def test_indexed_jobs_complete_one_sweep(run_cli, recipe):
    assert "1 of the 2 trials have yet to finish" in run_cli("fit", recipe, LR_SWEEP_FLAG, "--index", 1).out
    assert read_trial_states("runs/tiny") == ["waiting", "finished"]
    modification_time = Path("runs/tiny/trial-1/main/model.safetensors").stat().st_mtime_ns
    run_cli("fit", recipe, LR_SWEEP_FLAG, "--jobs=1")
    assert read_trial_states("runs/tiny") == ["finished", "finished"]
    assert Path("runs/tiny/trial-1/main/model.safetensors").stat().st_mtime_ns == modification_time
    output = run_cli("fit", recipe, "--sweep.model.lr=[0, 1]", "--out=runs/tiny", status=2)
    assert "holds a different run" in output.err


def test_failed_trial_is_retried(run_cli, recipe):
    argv = ["fit", recipe, *create_failure_flags("[error, none]"), "--jobs=1", "--out=run"]
    assert "trial-0 failed: ZeroDivisionError('oops')" in run_cli(*argv, status=2).out
    assert read_trial_states() == ["failed", "finished"]
    assert "Traceback" in Path("run/failures/trial-0.txt").read_text()
    Path("fixed").touch()
    run_cli(*argv)
    assert read_trial_states() == ["finished", "finished"]


def test_worker_crash_fails_only_its_trial(run_cli, recipe):
    run_cli("fit", recipe, *create_failure_flags("[a, b, c, d, crash, e]"), "--jobs=2", "--out=run", status=2)
    assert read_trial_states() == ["finished"] * 4 + ["failed", "finished"]
    process_ids = set(Path("processes.txt").read_text().split())
    assert len(process_ids) <= 3
    assert str(os.getpid()) not in process_ids


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sweep.model.lr=0.1"], "expected a dotted key with a list"),
        (["--sweep.model.lrr=[1, 2]"], "sweep.model.lrr: unknown key. Did you mean 'lr'"),
        ([LR_SWEEP_FLAG, "--index=2"], "must be from 0 to 1"),
        (["--index=0"], "has no sweep"),
        ([LR_SWEEP_FLAG, "--jobs=0"], "--jobs: must be at least 1, got 0"),
        (["--jobs=0"], "--jobs: must be at least 1, got 0"),
        (["--jobs=-2"], "--jobs: must be at least 1, got -2"),
        ([f"--sweep.model.{key}={list(range(101))}" for key in ("lr", "warmup")], "the limit is 10,000"),
    ],
)
def test_invalid_sweep_is_rejected_before_writing_files(run_cli, recipe, flags, message):
    assert message in run_cli("fit", recipe, *flags, status=2).err
    assert not Path("runs").exists()


def test_summary_correlations_match_scipy(run_cli):
    fast_flags = ["--data.train_size=200", "--trainer.max_epochs=3", "--callbacks.monitor.num_paths=8"]
    run_cli(
        "fit",
        "ed_vs_gap",
        *fast_flags,
        "--model.weight_decay=0",
        "--sweep.data.batch_size=[16,64]",
        "--jobs=1",
        "--out=run",
    )
    trial_metrics = [row["stages"]["main"] for row in read_summary()["trials"]]
    gaps = [metrics["fitted/accuracy"] - metrics["test/accuracy"] for metrics in trial_metrics]
    degrees = [metrics["ed/train/normalized"] for metrics in trial_metrics]
    assert read_summary()["correlations"]["ed"] == pytest.approx(stats.pearsonr(degrees, gaps)[0])
    assert read_summary()["correlation_details"]["ed"]["kendall"] == pytest.approx(
        stats.kendalltau(degrees, gaps)[0]
    )
    assert len(read_summary()["correlations"]) == 5
    assert Path("run/figures/gap.png").is_file()


def test_predict_uses_model_selected_by_forward_validation(run_cli, recipe, image_directory):
    output = run_cli(
        "fit", recipe, LR_SWEEP_FLAG, "--data.folds=2", "--trainer.max_epochs=8", "--jobs=1", "--out=run"
    )
    assert read_summary()["chosen"] == "trial-1"
    assert "Of 2 candidates, model.lr=0.03" in output.out
    images, labels = nflkit.ImageData(image_directory, folds=2).datasets["fold"].__getitems__(range(30))
    error_count = (nflkit.load("run")(images / 255).argmax(1) != labels).sum().item()
    assert read_summary()["selection"]["bound"] == pytest.approx(
        occam_bound(error_count, 30, bits=1, delta=0.025)
    )
    accuracy = read_summary()["trials"][1]["stages"]["main"]["test/accuracy"]
    assert f"with labels: {accuracy:.2%}" in run_cli("predict", "run", image_directory).err


def test_trials_differing_only_in_fold_form_one_candidate(run_cli, recipe):
    run_cli(
        "fit", recipe, LR_SWEEP_FLAG, "--data.folds=2", "--sweep.data.fold=[0, 1]", "--jobs=1", "--out=run"
    )
    selection = read_summary()["selection"]
    assert (selection["compared"], selection["folds"], len(selection["trials"])) == (2, 2, 2)
    assert "chosen" not in read_summary()


def test_failed_candidate_counts_as_tried_but_not_compared(run_cli, recipe):
    output = run_cli(
        "fit", recipe, *create_failure_flags("[error, none]"), "--data.folds=2", "--jobs=1", status=2
    )
    assert "Of the 1 candidate that finished (2 were tried)" in output.out


@pytest.mark.parametrize("data", ["nflkit.ImageData", "nflkit.TableData"])
def test_initial_weights_trained_on_fold_are_rejected(run_cli, data):
    Path("mlp.yaml").write_text(
        f"data: {{class_path: {data}}}\ntrainer: {{max_steps: 1}}\n"
        "model: {class_path: nflkit.Classifier, init_args: {network: mlp}}"
    )
    run_cli("fit", "mlp.yaml", "--out=all")
    run_cli("fit", "mlp.yaml", "--out=rest", "--data.folds=3")
    run_cli("recipes", "check", "mlp.yaml", "--data.folds=3", "--model.weights=rest")
    output = run_cli("fit", "mlp.yaml", "--data.folds=3", "--model.weights=all", status=2)
    assert "trained on examples of the fold" in output.err


def test_earlier_stage_training_on_fold_is_rejected(run_cli, staged_recipe):
    output = run_cli("fit", staged_recipe, "--stages.mix=null", "--stages.large.data.folds=2", status=2)
    assert "none trains on the fold" in output.err


def test_sweep_certificate_includes_selection_bits(run_cli):
    rounds_key = "callbacks.compression.rounds"
    standalone = nflkit.fit("certify_table", "alone", {rounds_key: 2}).certificate
    sweep = nflkit.fit("certify_table", "run", {f"sweep.{rounds_key}": [1, 2, 3]}, jobs=1)
    bounds = [row["stages"]["main"]["certificate/bound"] for row in sweep.summary["trials"]]
    assert sweep.certificate.bound == min(bounds)
    assert bounds[1] > standalone.bound
    assert sweep.certificate.itemized_bits["choice"] == 2
    assert sweep.certificate.bound == occam_bound(
        sweep.certificate.errors, standalone.n, sweep.certificate.bits
    )
    assert sweep.certificate.statement in run_cli("verify", "run", "--data", "sample").out


@pytest.mark.parametrize("name", ["jobs", "index"])
def test_python_error_names_parameter_instead_of_flag(recipe, name):
    with pytest.raises(nflkit.SettingError, match=f"^{name}: must be"):
        nflkit.fit(recipe, overrides={"sweep.model.lr": [0, 1]}, **{name: -1})
