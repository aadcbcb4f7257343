from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nflkit.exceptions import SettingError
from nflkit.models.huggingface import ModelRepository
from nflkit.models.text_encoders import load_encoder
from tests.helpers.tiny_models import save_bert

WEIGHT_KEY = "encoder.layer.0.output.dense.weight"


@pytest.fixture
def model_directory(tmp_path):
    return Path(save_bert(tmp_path / "bert"))


def test_repository_expands_home_directory(model_directory, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(model_directory.parent))
    assert ModelRepository("~/bert", download=False).load_config().hidden_size == 16


def test_encoder_has_stored_weights(model_directory):
    model, _ = load_encoder(str(model_directory), ["no", "yes"], pretrained=True, download=False)
    expected = load_file(model_directory / "model.safetensors")[WEIGHT_KEY]
    assert torch.equal(model.base_model.state_dict()[WEIGHT_KEY], expected)


def test_encoder_without_vocabulary_is_rejected(model_directory):
    (model_directory / "vocab.txt").unlink()
    with pytest.raises(SettingError, match="vocabulary files are missing"):
        load_encoder(str(model_directory), ["no", "yes"], pretrained=True, download=True)


def test_encoder_with_missing_weight_is_rejected(model_directory):
    path = model_directory / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if key != WEIGHT_KEY}, path)
    with pytest.raises(SettingError, match=f"lacks bert.{WEIGHT_KEY}"):
        load_encoder(str(model_directory), ["no", "yes"], pretrained=True, download=False)
