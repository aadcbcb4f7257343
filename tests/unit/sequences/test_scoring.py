import math

import pytest
import torch
import transformers

from nflkit.probes.bits import compute_string_probabilities
from nflkit.probes.trees import compute_digit_log_probabilities
from nflkit.sequences import scoring
from nflkit.sequences.models import LanguageModel
from nflkit.sequences.trees import sequences_by_complexity, spelled
from tests.helpers.language_models import MODEL_CONFIGS, save_tiny_model
from tests.helpers.tiny_models import VOCABULARY


@pytest.mark.parametrize("architecture", MODEL_CONFIGS)
@pytest.mark.parametrize("full_vocabulary", [False, True])
def test_batched_scoring_matches_unbatched_scoring(architecture, full_vocabulary, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_TRIE_TOKENS", 100)
    texts = [spelled(sequence, 12) for level in sequences_by_complexity(2) for sequence in level.tolist()]
    batched = compute_digit_log_probabilities(
        LanguageModel.load(save_tiny_model(architecture)), texts, full_vocabulary
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(architecture)
    for text, actual in zip(texts, batched, strict=True):
        tokens = torch.tensor(
            [0, *(VOCABULARY.index(character if character == "," else f" {character}") for character in text)]
        )
        logits = reference(tokens[None]).logits[0, :-1].detach()
        if not full_vocabulary:
            logits[:, :-10] = -math.inf
        expected = logits.log_softmax(1).gather(1, tokens[1:, None]).flatten()[tokens[1:] != 2]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_shared_prefixes_are_evaluated_about_once():
    model = LanguageModel.load(save_tiny_model())
    token_counts = []
    model.network.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: token_counts.append(inputs[0].numel())
    )
    assert compute_string_probabilities(model, 10).sum() == pytest.approx(1, abs=1e-5)
    assert sum(token_counts) < 1500  # 10,240 without prefix sharing
