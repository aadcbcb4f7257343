import csv
import shutil
from pathlib import Path

import pytest

import nflkit


@pytest.fixture
def trained_run(recipe):
    nflkit.fit(recipe, "run", {"trainer.max_epochs": 5})


def test_predict_reports_accuracy_for_labeled_data(run_cli, trained_run, image_directory):
    output = run_cli("predict", "run", image_directory)
    rows = list(csv.DictReader(output.out.splitlines()))
    assert [row["prediction"] for row in rows] == [Path(row["image"]).parent.name for row in rows]
    assert "Accuracy on the 15 with labels: 100.00%" in output.err


def test_predict_accepts_flat_directory_or_single_file(run_cli, trained_run, image_directory):
    for data, image_count in [(image_directory / "test/red", 5), (image_directory / "test/red/0.png", 1)]:
        output = run_cli("predict", "run", data)
        assert output.out.count(",red,") == image_count
        assert "Accuracy" not in output.err


def test_predict_classifies_unlabeled_test_directory(run_cli, trained_run, image_directory):
    (image_directory / "test").rename("labelled")
    Path("labelled/red").rename(image_directory / "test")
    assert run_cli("predict", "run", image_directory).err == "Classified 5 image(s).\n"


def test_predict_converts_image_size_and_channels(run_cli, trained_run):
    assert "2,000 image(s).\n" in run_cli("predict", "run", "sample").err


def test_predict_writes_escaped_csv_without_overwriting(run_cli, trained_run, image_directory):
    shutil.copy(image_directory / "test/red/0.png", "=1+1.png")
    run_cli("predict", "run", "=1+1.png", "--out=table.csv")
    assert Path("table.csv").read_text().splitlines()[1].startswith("'=1+1.png,red,")
    assert "exists" in run_cli("predict", "run", image_directory, "--out=table.csv", status=2).err


def test_predict_rejects_missing_corrupt_or_newer_model(run_cli, trained_run, image_directory):
    assert "no finished model" in run_cli("predict", "colours", image_directory, status=2).err
    assert "Did you mean 'main'" in run_cli("predict", "run", image_directory, "--stage=mian", status=2).err
    model_path = Path("run/main/model.safetensors")
    model_path.write_bytes(model_path.read_bytes().replace(b'version\\": 1', b'version\\": 9'))
    assert "Upgrade nflkit" in run_cli("predict", "run", image_directory, status=2).err
    model_path.write_bytes(model_path.read_bytes()[:-9])
    assert "damaged" in run_cli("predict", "run", image_directory, status=2).err
