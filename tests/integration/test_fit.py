import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

import nflkit
from nflkit.config.recipe_files import read_document
from nflkit.models.serialization import find_model, read_card
from tests.helpers import load_events, run_python


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_stage_results(directory):
    return json.loads(Path(directory, "result.json").read_text())["stages"]


def test_help_does_not_import_torch():
    script = "import sys, nflkit.cli.main as cli; cli.main([]); assert 'torch' not in sys.modules"
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr
    assert "predict" in process.stdout


def test_staged_run_writes_results_events_and_standalone_model(run_cli, staged_recipe):
    output = run_cli("fit", staged_recipe, "--trainer.max_epochs", "4").out
    assert "100.00%" in output
    assert "--logdir runs/staged" in output
    stages = read_stage_results("runs/staged")
    assert list(stages) == ["small", "large", "mix"]
    assert stages["mix"]["test/accuracy"] == 1
    assert read_document(Path("runs/staged/large/config.yaml"))["model"]["init_args"]["num_classes"] == 3

    events = load_events("runs/staged/small")
    expected_tags = {
        "train/loss",
        "train/accuracy",
        "train/learning_rate",
        "train/samples_per_second",
        "val/accuracy",
    }
    assert expected_tags <= set(events.Tags()["scalars"])
    assert b"model.lr" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert "mixture/weight/large" in load_events("runs/staged/mix").Tags()["scalars"]

    images = torch.rand(4, 3, 8, 8)
    expected = sum(
        stages["mix"][f"mixture/weight/{name}"] * nflkit.load("runs/staged", name)(images)
        for name in ("small", "large")
    )
    Path("runs/staged/mix/model.safetensors").rename("alone.safetensors")
    shutil.rmtree("runs")
    mixture = nflkit.load("alone.safetensors")
    torch.testing.assert_close(mixture(images), expected)
    assert [member.preprocessing.size for member in mixture.members.values()] == [(8, 8), (12, 12)]


def test_custom_module_and_datamodule_train_and_load():
    Path("own.yaml").write_text(
        "model: {class_path: tests.helpers.Line, init_args: {lr: 1e-1}}\n"
        "data: {class_path: tests.helpers.LineData}\n"
        "trainer: {max_epochs: 4, accelerator: cpu}\n"
    )
    run = nflkit.fit("own.yaml")
    assert run.results["main"]["test/error"] < 1e-4
    assert nflkit.load(run.path)(torch.tensor([2.0])).item() == pytest.approx(7, abs=0.01)


def test_existing_run_is_never_overwritten(run_cli, recipe, image_directory):
    run_cli("fit", recipe)
    original_files = read_files("runs/tiny")
    assert "finished earlier" in run_cli("fit", recipe).err
    error_output = run_cli("fit", recipe, "--model.lr=1e-3", "--out=runs/tiny", status=2).err
    assert "main.model.init_args.lr is 0.03 there, 0.001 here" in error_output
    assert "runs/tiny-2" in run_cli("fit", recipe, "--model.lr=1e-3").out
    assert "runs/tiny-2" in run_cli("fit", recipe, "--model.lr=0.001").out
    assert "not an empty directory" in run_cli("fit", recipe, "--out", image_directory, status=2).err
    with FileLock("runs/tiny/.lock"):
        assert "still going" in run_cli("fit", recipe, status=2).err
    shutil.copy(image_directory / "test/red/0.png", image_directory / "test/red/1.png")
    assert "data that has changed" in run_cli("fit", recipe, "--out=runs/tiny", status=2).err
    assert read_files("runs/tiny") == original_files


def test_killed_run_resumes_from_last_checkpoint(run_cli, staged_recipe):
    kill_flag = "--stages.large.callbacks.kill={class_path: tests.helpers.KillOnce, init_args: {epoch: 2}}"
    argv = ["fit", staged_recipe, "--trainer.max_epochs=4", kill_flag]
    assert run_python("-m", "nflkit", *argv).returncode == -signal.SIGKILL
    first_stage_files = read_files("runs/staged/small")
    run_cli(*argv)
    assert Path("epochs.txt").read_text().split() == ["0", "1", "2", "2", "3"]
    assert read_files("runs/staged/small") == first_stage_files
    run_cli(*argv, "--out=uninterrupted")
    torch.testing.assert_close(*(nflkit.load(run).state_dict() for run in ("runs/staged", "uninterrupted")))


def test_missing_result_file_is_restored_from_checkpoints(staged_recipe):
    original = nflkit.fit(staged_recipe)
    (original.path / "result.json").unlink()
    for stage, metrics in nflkit.fit(staged_recipe).results.items():
        assert metrics == pytest.approx(original.results[stage], rel=1e-4)


def test_run_identity_depends_only_on_settings_that_affect_results(run_cli, staged_recipe):
    run_cli(
        "fit",
        staged_recipe,
        "--out=run",
        "--trainer.limit_train_batches=1",
        "--trainer.check_val_every_n_epoch=5",
    )
    base_argv = ["fit", staged_recipe, "--out=run", "--trainer.check_val_every_n_epoch=5"]
    assert read_stage_results("run")["mix"]["mixture/weight/small"] != 0.5
    run_cli(*base_argv, "--trainer.limit_train_batches=1", "--data.path=./colours/", "--data.num_workers=3")
    run_cli(*base_argv, "--trainer.limit_train_batches=1.0", status=2)
    swapped_members_flag = '--model.members={large: "${run}/large", small: "${run}/small"}'
    assert (
        "members"
        in run_cli(*base_argv, "--trainer.limit_train_batches=1", swapped_members_flag, status=2).err
    )


EARLY_STOPPING_FLAGS = (
    "--callbacks.stop=lightning.pytorch.callbacks.EarlyStopping",
    "--callbacks.stop.monitor=val_loss",
)


def test_unknown_monitored_metric_is_an_input_error(run_cli, recipe):
    assert "`val/loss`" in run_cli("fit", recipe, *EARLY_STOPPING_FLAGS, status=2).err


def test_invalid_callback_argument_is_an_input_error(run_cli, recipe):
    assert (
        "`mode` can be"
        in run_cli("fit", recipe, *EARLY_STOPPING_FLAGS, "--callbacks.stop.mode=maximum", status=2).err
    )


def test_diverged_run_fails_without_writing_result(run_cli, recipe):
    assert "stopped being finite" in run_cli("fit", recipe, "--model.lr=1e30", status=2).err
    assert not Path("runs/tiny/result.json").exists()


def test_two_process_run_reports_exact_test_loss_once(staged_recipe, image_directory):
    process = run_python("-m", "nflkit", "fit", staged_recipe, "--trainer.devices=2", "--data.batch_size=7")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("The run is in") == 1
    test_dataset = nflkit.ImageData(image_directory).datasets["test"]
    for stage, metrics in read_stage_results("runs/staged").items():
        loss = torch.nn.functional.cross_entropy(
            nflkit.load("runs/staged", stage)(test_dataset.images / 255), test_dataset.labels
        )
        assert metrics["test/loss"] == pytest.approx(loss.item(), rel=1e-4)


class PlainData(LightningDataModule):
    num_classes = 2
    input_shape = (4,)

    def train_dataloader(self):
        inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=16)

    def val_dataloader(self):
        return []


class DataWithUnrelatedAttributes(PlainData):
    def __init__(self):
        super().__init__()
        self.split = 0.8
        self.balance = True
        self.selection = {"first", "second"}
        self.image_format = "png"
        self.columns_to_store = ["age"]
        self.test_path = "test.csv"
        self.input_dtype = "double"
        self.batch_size = "auto"


def fit_certified_classifier(data_class):
    recipe = {
        "model": {"class_path": "nflkit.Classifier", "init_args": {"network": "mlp"}},
        "data": {"class_path": f"{__name__}.{data_class.__name__}"},
        "callbacks": {
            "subspace": {"class_path": "nflkit.SubspaceCompression", "init_args": {"dim": 16}},
            "bound": {"class_path": "nflkit.PACBayesBound", "init_args": {"prior": "untrained"}},
        },
        "trainer": {"max_epochs": 2, "accelerator": "cpu", "logger": False, "enable_progress_bar": False},
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))
    nflkit.fit("recipe.yaml", data_class.__name__)
    return Path(data_class.__name__)


def test_undocumented_datamodule_attributes_do_not_change_run():
    expected = fit_certified_classifier(PlainData)
    actual = fit_certified_classifier(DataWithUnrelatedAttributes)
    assert read_card(find_model(actual)) == read_card(find_model(expected))
    for name in ("certificate.json", "model.nfl", "prior.safetensors"):
        assert (actual / name).read_bytes() == (expected / name).read_bytes()
