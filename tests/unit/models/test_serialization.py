import json
from pathlib import Path

import pytest
from safetensors import safe_open

from nflkit.models.serialization import ModelCard, read_card

RELEASED_RUNS = Path(__file__).parents[2] / "fixtures/v0_1_0/runs"


def read_metadata(file):
    with safe_open(file, "pt") as reader:
        return json.loads(reader.metadata()["nflkit"])


@pytest.mark.parametrize("stage", ["scattering/main", "staged/mix", "table/main"])
def test_card_reproduces_released_model_metadata(stage):
    file = RELEASED_RUNS / stage / "model.safetensors"
    assert {"version": 1} | read_card(file).to_model_metadata() == read_metadata(file)


@pytest.mark.parametrize("run", ["scattering", "table"])
def test_card_reproduces_released_prior_metadata(run):
    expected = read_metadata(RELEASED_RUNS / run / "prior.safetensors")["card"]
    assert ModelCard.from_dict(expected).to_prior_metadata() == expected


@pytest.mark.parametrize("split", [0, "train", {"train": 0.8}])
def test_stored_split_attribute_of_custom_datamodule_is_ignored(split):
    assert ModelCard.from_dict({"spec": {}, "split": split}).provenance is None
