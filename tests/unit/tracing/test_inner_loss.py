import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from nflkit import EDRegularizedLoss
from tests.helpers.traced_steps import create_causal_model, trace_step

BERT_SIZES = {"vocab_size": 20, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "num_labels": 20}
T5_SIZES = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}


def create_lora_model():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    return peft.get_peft_model(create_causal_model(), config)


def create_seq2seq_model():
    config = transformers.T5Config(**T5_SIZES, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def create_batch():
    tokens = torch.randint(1, 20, (4, 6))
    labels = tokens.clone()
    labels[0, :3] = -100
    return {"input_ids": tokens, "labels": labels}


@pytest.mark.parametrize(
    "create_model",
    [
        create_causal_model,
        create_lora_model,
        create_seq2seq_model,
        lambda: transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**BERT_SIZES)),
        lambda: transformers.DistilBertForTokenClassification(transformers.DistilBertConfig(**BERT_SIZES)),
    ],
)
def test_targets_reproduce_loss_of_hugging_face_model(create_model):
    model = create_model()
    step = trace_step(model, create_batch(), lambda batch: model(**batch).loss)
    [(_, target)] = step.targets
    losses = F.cross_entropy(step.outputs.mT, target.clamp(min=0), reduction="none")
    actual = (losses * step.target_weights).sum() / step.target_weights.sum()
    torch.testing.assert_close(actual, step.loss)


class WeightedTagger(nn.Embedding):
    def forward(self, tokens, tags):
        logits = super().forward(tokens)
        weight = torch.tensor([1.0, 4.0, 9.0])
        return logits, F.cross_entropy(logits.flatten(0, 1), tags.flatten(), weight, label_smoothing=0.1)


def test_options_of_inner_loss_are_found():
    model = WeightedTagger(20, 3)
    tags = torch.randint(3, (4, 6))
    step = trace_step(model, (torch.randint(20, (4, 6)), tags), lambda batch: model(*batch)[1])
    assert step.label_smoothing == 0.1
    torch.testing.assert_close(step.target_weights, (tags + 1.0) ** 2)


def test_inner_loss_is_detected_once_per_run():
    model = create_causal_model()
    grad_modes = []
    model.lm_head.register_forward_hook(lambda *_: grad_modes.append(torch.is_grad_enabled()))
    regularized_loss = EDRegularizedLoss(model, lambda batch: model(**batch).loss, 10, weight=0.8)
    regularized_loss(create_batch(), 8)
    grad_modes.clear()
    regularized_loss(create_batch(), 9)
    assert grad_modes == [True, True]  # the step and the points of the paths
