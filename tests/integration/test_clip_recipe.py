import csv
import json
import shutil
import sys
from pathlib import Path

import open_clip
import pytest
import torch
from safetensors.torch import load_file

import nflkit
from nflkit import CLIPFinetuner
from tests.helpers import load_events
from tests.helpers.clip import CLASS_NAMES, compute_logits, create_data


@pytest.fixture
def fit_argv(clip_weights, sketch_directory):
    model = ["--model.network=tiny", f"--model.pretrained={clip_weights}", "--trainer.accelerator=cpu"]
    return [
        "fit",
        "clip_finetune",
        "--data.path=colours",
        "--data.image_size=16",
        "--data.shifts.sketch=sketches",
        *model,
    ]


def test_recipe_writes_interpolation_curve_and_loadable_model(run_cli, fit_argv, clip_weights):
    output = run_cli(*fit_argv, "--out=run")
    results = json.loads(Path("run/result.json").read_text())["stages"]["main"]
    rows = list(csv.DictReader(Path("run/main/wise.csv").read_text().splitlines()))
    assert [row["alpha"] for row in rows] == [
        "0.0",
        "0.25",
        "0.5",
        "0.75",
        "1.0",
    ]
    assert "test/sketch/accuracy" in output.out
    assert float(rows[0]["sketch"]) == results["test/sketch/zero_shot_accuracy"]
    assert Path("run/main/wise.png").is_file()
    assert "wise/curve" in load_events("run/main").Tags()["images"]
    with (loaded := nflkit.load("run")).interpolated(0):
        untrained = CLIPFinetuner(CLASS_NAMES, "tiny", clip_weights, tune=2)
        torch.testing.assert_close(
            *(compute_logits(model, create_data().datasets["test"]) for model in (loaded, untrained))
        )
    assert f"{results['test/accuracy']:.2%}" in run_cli("predict", "run", "colours").err
    torch.testing.assert_close(nflkit.load("run").head.state_dict(), load_file("run/main/head.safetensors"))


@pytest.mark.parametrize(
    ("modify_files", "flag", "expected"),
    [
        (
            lambda: shutil.move("sketches/RED", "sketches/reds"),
            None,
            "class 'reds', which the training data lacks. Did you mean 'red'",
        ),
        (lambda: Path("sketches/RED/9.png").write_text("no"), None, "9.png is not a readable image"),
        (None, "--data.shifts.art=nowhere", "shifts.art: 'nowhere' is neither"),
        (None, "--data.image_size=32", "needs image_size: 16"),
        (None, "--model.tune=4", "from 1 to 3"),
        (None, "--model.network=ViT-B-33", "Did you mean"),
        (None, "--model.templates=[a photo]", "needs {}"),
        (
            lambda: Path("bad.safetensors").write_text("no"),
            "--model.pretrained=bad.safetensors",
            "could not be fetched or loaded",
        ),
    ],
)
def test_fit_rejects_invalid_input_before_training(run_cli, fit_argv, modify_files, flag, expected):
    if modify_files:
        modify_files()
    assert expected in run_cli(*fit_argv, *filter(None, [flag]), status=2).err.splitlines()[-1]
    assert not Path("runs").exists()


def test_fit_reports_failed_download(run_cli, image_directory, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(open_clip.factory, "download_pretrained", raise_connection_error)
    assert "could not be fetched" in run_cli("fit", "clip_finetune", "--data.path=colours", status=2).err


def test_fit_reports_missing_clip_extra(run_cli, image_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    assert "pip install '.[clip]'" in run_cli("fit", "clip_finetune", "--data.path=colours", status=2).err
