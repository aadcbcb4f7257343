"""Hugging Face text encoders with a classification or regression head.

The head is the output layer on top of the encoder. In the BERT family it reads only the first token, `[CLS]`,
so the last feed-forward layer can skip all others without changing the result. transformers is an optional
dependency, so its objects are annotated as `Any`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from nflkit.exceptions import DataUnavailableError, SettingError
from nflkit.models.huggingface import LOADING_ERRORS, ModelRepository, silence_transformers
from nflkit.utils.validation import get_first_line, import_extra, require

_FIRST_TOKEN_MODEL_TYPES = ("bert", "electra", "roberta", "xlm-roberta")
_DEFAULT_MAX_POSITIONS = 2**20  # for a model without position embeddings


def restrict_to_first_token(model: Any) -> AbstractContextManager:
    """Return a context in which the last feed-forward layer skips tokens that the head does not read."""
    if model.config.model_type not in _FIRST_TOKEN_MODEL_TYPES or model.config.chunk_size_feed_forward:
        return nullcontext()
    layer = model.base_model.encoder.layer[-1]
    if layer.training and layer.gradient_checkpointing:  # recomputed outside this context
        return nullcontext()
    # The returned handle is a context manager that removes the hook on exit.
    return layer.attention.register_forward_hook(_keep_first_token)


def _keep_first_token(attention: Any, inputs: tuple, outputs: tuple) -> tuple:
    """Reduce the attention's `(n, tokens, width)` hidden states to `(n, 1, width)`."""
    hidden_states, *other_outputs = outputs
    return hidden_states[:, :1], *other_outputs


def get_max_input_length(model: Any, tokenizer: Any) -> int:
    """Return the largest number of tokens that both `model` and `tokenizer` support."""
    position_count = getattr(model.config, "max_position_embeddings", _DEFAULT_MAX_POSITIONS)
    embeddings = getattr(model.base_model, "embeddings", None)
    position_embeddings = getattr(embeddings, "position_embeddings", None)
    padding_index = getattr(position_embeddings, "padding_idx", None)
    if padding_index is not None:  # as in RoBERTa, whose positions start after the padding index
        position_count -= padding_index + 1
    return min(tokenizer.model_max_length, position_count)


def load_encoder(network: str, labels: list[str], pretrained: bool, download: bool) -> tuple[Any, Any]:
    """Load an encoder with one output per label.

    Args:
        network: Name of a model on the Hugging Face Hub, or its local directory.
        labels: Name of each output.
        pretrained: Whether to load the encoder's weights.
        download: Whether to download files that are not cached.

    Returns:
        The model, in training mode, and its tokenizer.
    """
    model_class = import_extra("transformers", "text").AutoModelForSequenceClassification
    repository = ModelRepository(network, download)
    label_maps = {
        "id2label": dict(enumerate(labels)),
        "label2id": {name: index for index, name in enumerate(labels)},
    }
    missing_keys: list[str] = []
    try:
        with silence_transformers():
            config = repository.load_config()
            config.update(label_maps)
            tokenizer = repository.load_tokenizer()
            if pretrained:
                model, missing_keys = repository.load_model(model_class, config, ignore_mismatched_sizes=True)
            else:
                model = model_class.from_config(config, dtype=torch.float32)
    except LOADING_ERRORS as error:
        if not download:
            raise DataUnavailableError(f"The network {network!r} is not downloaded yet.") from error
        raise SettingError(
            "network",
            f"{network!r} could not be fetched or loaded ({get_first_line(error)[:160]}). "
            "The path of a directory with a local copy is also accepted.",
        ) from error
    for key in missing_keys:
        is_encoder_key = key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key
        require(not is_encoder_key, "network", f"must have all encoder weights, but {network!r} lacks {key}.")
    require(
        tokenizer.pad_token is not None,
        "network",
        f"{network!r} has no padding token. Choose an encoder, such as BERT.",
    )
    return model.train(), tokenizer
