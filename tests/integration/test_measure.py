"""The `nflkit measure` command."""

import json
from pathlib import Path

import pytest
import timm
from torch import nn

import nflkit


def test_measure_matches_library_functions(run_cli, recipe, image_directory):
    nflkit.fit(recipe, "run")
    Path("two").mkdir()
    for name in ("red", "blue"):
        Path(f"two/{name}.png").write_bytes((image_directory / f"test/{name}/0.png").read_bytes())
    measured = json.loads(run_cli("measure", "run", "two", "--json").out)

    model = nflkit.load("run")
    test = nflkit.ImageData(image_directory).datasets["test"].images / 255
    expected = nflkit.effective_degree(lambda x: model(x).softmax(1), test[:1], test[10:11], 100)
    assert measured["ed_raw"] == {
        "value": pytest.approx(expected.item(), rel=1e-3),
        "standard_error": None,
    }
    norm = nn.utils.parameters_to_vector(model.parameters()).norm().item()
    assert measured["weight_norm"]["value"] == pytest.approx(norm)
    assert measured["sharpness"]["value"] > 0
    assert "adaptive sharpness" in run_cli("measure", "run", image_directory, "--split=test").out


def test_measure_loads_timm_model_by_name(run_cli, image_directory, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **kwargs: create_model(name, **kwargs))
    output = run_cli("measure", "test_resnet.r160_in1k", image_directory, "--num-paths=2", "--num-nodes=5")
    assert "Effective Degree" in output.out and "own labels" in output.err


def test_measure_suggests_similar_timm_model_name(run_cli, image_directory):
    assert (
        "Did you mean 'resnet18.a1_in1k'"
        in run_cli("measure", "resnet18.a1_in1kk", image_directory, status=2).err
    )
