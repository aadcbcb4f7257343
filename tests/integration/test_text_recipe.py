import csv
import io
import json
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import transformers

from tests.helpers.glue import create_reviews
from tests.helpers.tiny_models import save_bert


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def fit_argv(bert_directory):
    texts, labels = create_reviews(300)
    frame = pd.DataFrame(
        {"id": range(300), "mood": np.array(["up", "down"])[labels], "review": texts, "shop": "a"}
    )
    frame["when"] = [f"2020-01-03 at 10:{row}" for row in range(300)]
    frame.to_csv("reviews.csv", index=False)
    return [
        "fit",
        "bert_glue",
        "--data.path=reviews.csv",
        "--data.target=mood",
        f"--model.network={bert_directory}",
        "--trainer.accelerator=cpu",
    ]


def test_recipe_predictions_match_exported_transformers_model(run_cli, fit_argv):
    assert "'review' to predict 'mood'" in run_cli(*fit_argv, "--model.lr=1e-2", "--out=run").err
    assert json.loads(Path("run/result.json").read_text())["stages"]["main"]["test/accuracy"] > 0.95
    texts, labels = create_reviews(5, seed=2)
    pd.DataFrame({"Review": texts}).to_csv("new.csv", index=False)
    actual = list(csv.DictReader(io.StringIO(run_cli("predict", "run", "new.csv").out)))
    expected = transformers.pipeline("text-classification", "run/main/transformers", device="cpu")(texts)
    assert (
        [row["prediction"] for row in actual]
        == [row["label"] for row in expected]
        == [["up", "down"][label] for label in labels]
    )
    assert [float(row["confidence"]) for row in actual] == pytest.approx(
        [row["score"] for row in expected], abs=1e-4
    )


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--data.path=rtee", "Did you mean 'rte'"),
        ("--data.text=reviews", "Did you mean 'review'"),
        ("--data.text=mood", "names the target column"),
        ("--model.network=./nowhere/at/all", "could not be fetched or loaded"),
        ("--model.max_length=9999", "must be from 8 to 512"),
    ],
)
def test_fit_rejects_invalid_input_before_training(run_cli, fit_argv, flag, expected):
    assert expected in run_cli(*fit_argv, flag, status=2).err.splitlines()[-1]
    assert not Path("runs").exists()


def test_fit_reports_failed_download(run_cli, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    assert "A directory with its train.tsv and dev.tsv" in run_cli("fit", "bert_glue", status=2).err


def test_fit_reports_missing_text_extra(run_cli, fit_argv, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install '.[text]'" in run_cli(*fit_argv, status=2).err
