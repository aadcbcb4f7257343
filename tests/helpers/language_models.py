"""Tiny causal language models of several architectures."""

import transformers

from tests.helpers.tiny_models import VOCABULARY, save_language_model

MODEL_ARGUMENTS = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "initializer_range": 0.1,
}
MODEL_CONFIGS = {
    "gpt2": transformers.GPT2Config(**MODEL_ARGUMENTS),
    "llama": transformers.LlamaConfig(**MODEL_ARGUMENTS, intermediate_size=48),
    "bloom": transformers.BloomConfig(**MODEL_ARGUMENTS),
}


def save_tiny_model(architecture="gpt2", vocabulary=VOCABULARY, config=None):
    return save_language_model(architecture, config or MODEL_CONFIGS[architecture], vocabulary)
