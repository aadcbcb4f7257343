import json
from pathlib import Path

import pytest
import transformers

from tests.helpers.language_models import MODEL_ARGUMENTS, save_tiny_model
from tests.helpers.tiny_models import VOCABULARY


def test_bits_skips_random_initialization_for_unsupported_architecture(run_cli):
    save_tiny_model("falcon", config=transformers.FalconConfig(**MODEL_ARGUMENTS))
    output = run_cli("probe", "bits", "--model=falcon", "--long-samples=2").out
    assert "falcon, trained" in output
    assert "Skipped the random initialization of falcon" in output


def test_trees_writes_result_and_figure(run_cli):
    run_cli(
        "probe",
        "trees",
        "--model",
        save_tiny_model(),
        "--model",
        save_tiny_model("llama"),
        "--max-complexity=3",
        "--samples=9",
    )
    result = json.loads(Path("runs/trees/result.json").read_text())
    assert result["sequences_per_complexity"] == [2, 8, 40, 189]
    assert result["scored_per_complexity"] == [2, 8, 9, 9]
    assert list(result["log_probability"]) == ["gpt2", "llama"]
    assert Path("runs/trees/figures/trees.png").is_file()


def test_bits_writes_result_and_figure(run_cli):
    output = run_cli(
        "probe", "bits", "--model", save_tiny_model(), "--samples=50", "--long-samples=20", "--out=out"
    ).out
    result = json.loads(Path("out/result.json").read_text())
    assert result["uniform_mean_complexity"] == pytest.approx(98.36, abs=0.02)
    trained = result["sources"]["gpt2, trained"]
    assert trained["t"] == pytest.approx(
        (trained["mean_complexity"] - 98.36) / trained["standard_error"], abs=0.1
    )
    assert "gpt2, initialized" in output
    assert Path("out/figures/bits.png").is_file()


def test_trees_rejects_vocabulary_without_digit_tokens(run_cli):
    output = run_cli(
        "probe", "trees", "--model", save_tiny_model("llama", VOCABULARY[:8]), "--max-complexity=1", status=2
    )
    assert "has no single token for each of 0 1 2" in output.err
