"""The suite of regimes runs on tiny generated data, without downloads."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.regimes import __main__ as suite
from benchmarks.regimes import images, text
from benchmarks.regimes.problem import Source
from tests.helpers.tiny_models import VOCABULARY, save_bert, save_language_model


def generate_splits(path):
    shape = (3, 32, 32) if path.name == images.CIFAR else (1, 28, 28)
    split = torch.randint(256, (260, *shape), dtype=torch.uint8), torch.arange(260) % 10
    return dict.fromkeys(["train", "val", "test"], split)


@pytest.fixture(autouse=True)
def use_tiny_data(monkeypatch):
    monkeypatch.setattr(images, "read_splits", generate_splits)
    monkeypatch.setattr(images, "IS_PRETRAINED", False)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)  # the setting is process-wide


@pytest.mark.parametrize("name", suite.REGIMES)
def test_regime_trains_with_default_penalty_and_is_scored(name, monkeypatch):
    if name in ("lora", "text-classifier"):
        config = transformers.GPT2Config(vocab_size=len(VOCABULARY), n_embd=16, n_layer=1, n_head=2)
        monkeypatch.setattr(text, "LANGUAGE_MODEL", save_language_model(Path("gpt"), config))
        monkeypatch.setattr(text, "ENCODER", save_bert(Path("bert")))
        Path(text.TEXT_FILE).write_text("the film was very long, the film was bad\n" * 4400)
    problem = suite.REGIMES[name].create_problem(Source(Path(), "val"))
    trainer = suite.create_quiet_trainer(
        callbacks=suite.CALLBACKS["default"](),
        max_steps=2,
        max_epochs=1,
        limit_val_batches=0,
        accelerator="cpu",
    )
    trainer.fit(problem.module, problem.data)
    assert trainer.callback_metrics["penalty/ed"] > 0
    assert math.isfinite(problem.evaluate())


def test_tables_hold_stored_scores(monkeypatch, capsys):
    def create_short_problem(source):
        return replace(images.create_noisy_labels(source), epoch_count=2)

    regime = suite.Regime(create_short_problem, "accuracy", seed_count=2, has_baselines=True)
    monkeypatch.setattr(suite, "REGIMES", {"short": regime})
    suite.main([".", "results"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "short" in line]
    scores = [json.loads(file.read_text())["score"] for file in Path("results").glob("* default *.json")]
    assert float(rows[0][4]) == pytest.approx(sum(scores) / 2, abs=0.05)
    assert rows[0][5] == "identical"
    assert [row[1][:6] for row in rows[1:]] == ["mixup", "CutMix", "weight"]
