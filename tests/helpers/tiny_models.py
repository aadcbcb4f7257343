"""Randomly initialized models in the formats of pretrained ones, so that tests need no download."""

import json

import open_clip
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from nflkit.probes.trees import DIGITS

CLIP_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 16, "layers": 3, "width": 32, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 8, "heads": 1, "layers": 1},
}
WORDS = ["good", "bad", "the", "film", "was", "very", "long"]
VOCABULARY = ["<end>", "?", ",", *DIGITS, *(f" {digit}" for digit in DIGITS)]


def save_clip(directory):
    """Register the architectures `tiny` and `tiny-resnet` with open_clip. Returns the weights of `tiny`."""
    directory.mkdir(exist_ok=True)
    for name, vision in [
        ("tiny", {}),
        ("tiny-resnet", {"layers": [1, 1, 1, 1], "width": 8, "image_size": 32}),
    ]:
        config = CLIP_CONFIG | {"vision_cfg": CLIP_CONFIG["vision_cfg"] | vision}
        (directory / f"{name}.json").write_text(json.dumps(config))
    open_clip.add_model_config(directory.resolve())
    torch.manual_seed(0)
    save_file(open_clip.create_model("tiny").state_dict(), directory / "tiny.safetensors")
    return str(directory / "tiny.safetensors")


def save_bert(directory):
    directory.mkdir(exist_ok=True)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", '"', *WORDS]
    (directory / "vocab.txt").write_text("\n".join(vocabulary))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=len(vocabulary), initializer_range=0.2, **sizes, **dropout)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(directory)
    return str(directory)


def save_language_model(directory, config, vocabulary=VOCABULARY):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(" ?."), "isolated")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", unk_token="?")
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return str(directory)
