import pytest
import transformers

from nflkit.exceptions import DataUnavailableError, UnsupportedModelError
from nflkit.probes.trees import compute_digit_log_probabilities
from nflkit.sequences.models import LanguageModel
from tests.helpers.language_models import MODEL_ARGUMENTS, save_tiny_model
from tests.helpers.tiny_models import VOCABULARY


def test_token_ids_fall_back_to_digits_without_space():
    assert LanguageModel.load(save_tiny_model("llama", VOCABULARY[:13])).get_token_ids("01", spaced=True) == [
        3,
        4,
    ]


def test_load_rejects_encoder():
    with pytest.raises(UnsupportedModelError, match="not a causal model"):
        LanguageModel.load(
            save_tiny_model("bert", config=transformers.BertConfig(**MODEL_ARGUMENTS, intermediate_size=8))
        )


def test_load_rejects_directory_without_model(tmp_path):
    with pytest.raises(DataUnavailableError, match="cannot be loaded as a causal language model"):
        LanguageModel.load(str(tmp_path))


@pytest.mark.pretrained
def test_pretrained_gpt2_tokenizes_and_scores_as_in_paper():
    model = LanguageModel.load("distilbert/distilgpt2")
    assert [model.start, *model.get_token_ids("10", spaced=True), *model.get_token_ids(",")] == [
        50256,
        352,
        657,
        11,
    ]
    repeated, irregular = compute_digit_log_probabilities(model, ["2,2,2,2,2,2,2,2", "7,0,9,4,1,8,3,5"]).sum(
        1
    )
    assert repeated > irregular + 5
