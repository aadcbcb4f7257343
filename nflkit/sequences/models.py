"""A Hugging Face causal language model whose output can be restricted to a few tokens.

The studies of simplicity bias feed a model one token per character, and normalize its predictions over a
small alphabet such as the digits. Computing only those rows of the output layer also saves most of that
layer's time. transformers is an optional dependency, so its objects have the type `Any`.
"""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nflkit.exceptions import DataUnavailableError, UnsupportedModelError
from nflkit.models.huggingface import LOADING_ERRORS, ModelRepository, silence_transformers
from nflkit.sequences.onednn import make_weights_row_major
from nflkit.utils.module_state import get_default_device, patch_attributes
from nflkit.utils.validation import get_first_line, import_extra

DEFAULT_MODEL = "openai-community/gpt2"
CAUSALITY_TOLERANCE = 1e-3  # on logits


@dataclass(frozen=True)
class LanguageModel:
    """A transformers `network` and its `tokenizer`, with the `name` that they were loaded from."""

    name: str
    network: Any
    tokenizer: Any

    @classmethod
    def load(cls, name: str = DEFAULT_MODEL) -> "LanguageModel":
        """Load a model from the hub or a directory, in float32 on the default device.

        Remote code is never executed.
        """
        model_class = import_extra("transformers", "text").AutoModelForCausalLM
        repository = ModelRepository(name)
        try:
            with silence_transformers():
                config = repository.load_config()
                if getattr(config, "activation_function", None) == "gelu_new":
                    config.activation_function = "gelu_pytorch_tanh"  # the same function, in one kernel
                tokenizer = repository.load_tokenizer()
                network, missing_keys = repository.load_model(model_class, config)
        except LOADING_ERRORS as error:
            raise DataUnavailableError(
                f"{name!r} cannot be loaded as a causal language model: {get_first_line(error)}"
            ) from error
        if missing_keys:
            raise UnsupportedModelError(
                f"{name!r} is not a pretrained causal model: its weights lack {missing_keys[0]}."
            )
        model = cls(name, network.eval().to(get_default_device()), tokenizer)
        make_weights_row_major(model.network)
        model._check_causal()
        return model

    def _check_causal(self) -> None:
        """Reject bidirectional encoders such as BERT, which `AutoModelForCausalLM` also loads."""
        input_ids = torch.tensor([[0, 1], [0, 2]], device=self.network.device)  # the first tokens are equal
        with torch.no_grad():
            first_logits = self.network(input_ids).logits[:, 0]
        if not torch.allclose(first_logits[0], first_logits[1], atol=CAUSALITY_TOLERANCE):
            raise UnsupportedModelError(
                f"{self.name!r} is not a causal model: its logits depend on later tokens."
            )

    @property
    def start(self) -> int:
        """The ID of the token that precedes a text: BOS if defined, and otherwise EOS."""
        for token_id in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token_id is not None:
                return token_id
        raise UnsupportedModelError(
            f"The tokenizer of {self.name!r} must define a BOS or EOS token, but has neither."
        )

    def get_token_ids(self, characters: str, spaced: bool = False) -> list[int]:
        """Return one token ID per character. With `spaced`, prefer tokens with a leading space.

        The first of these that gives each character a distinct, known token is used: the encoding with a
        leading space (only with `spaced`), the encoding without one, and a direct lookup in the vocabulary.
        """
        candidates = [self._encode_single_tokens(characters, prefix="")]
        if spaced:
            candidates.insert(0, self._encode_single_tokens(characters, prefix=" "))
        vocabulary = self.tokenizer.get_vocab()
        candidates.append([vocabulary.get(character) for character in characters])
        for token_ids in candidates:
            known_ids = set(token_ids) - {None, self.tokenizer.unk_token_id}
            if len(known_ids) == len(characters):
                return token_ids
        raise UnsupportedModelError(
            f"The tokenizer of {self.name!r} has no single token for each of {' '.join(characters)}, "
            "so it cannot encode a sequence with one token per character."
        )

    def _encode_single_tokens(self, characters: str, prefix: str) -> list[int]:
        """Return the ID of each `prefix + character` that is encoded as exactly one token."""
        token_ids = []
        for character in characters:
            encoding = self.tokenizer.encode(prefix + character, add_special_tokens=False)
            if len(encoding) == 1:
                token_ids.append(encoding[0])
        return token_ids

    def restrict_vocabulary(self, token_ids: Sequence[int]) -> AbstractContextManager:
        """Return a context in which the network computes only the logits of `token_ids`."""
        head = self.network.get_output_embeddings()
        rows = list(token_ids)
        bias = None if head.bias is None else head.bias[rows]
        forward = partial(F.linear, weight=head.weight[rows], bias=bias)
        return patch_attributes([(head, "forward", forward)])


@torch.no_grad()
def sample_tokens(
    network: Any, start_token_id: int, token_ids: Tensor, sample_count: int, length: int
) -> Tensor:
    """Sample sequences autoregressively.

    Args:
        network: A causal language model that outputs only the logits of `token_ids`.
        start_token_id: ID of the token that precedes each sequence.
        token_ids: IDs of the tokens to sample from, of shape `(tokens,)`, on the network's device.
        sample_count: Number of sequences.
        length: Number of tokens per sequence.

    Returns:
        Indices into `token_ids`, of shape `(sample_count, length)`, on the CPU.
    """
    parameters = inspect.signature(network.forward).parameters
    cache_argument = "cache" if "cache" in parameters else "past_key_values"  # transformers is renaming it
    sampled_indices = []
    cache = None
    input_ids = torch.full((sample_count, 1), start_token_id, device=token_ids.device)
    for _ in range(length):
        output = network(input_ids, use_cache=True, **{cache_argument: cache})
        cache = output.get(cache_argument)
        if cache is None:
            raise UnsupportedModelError(
                f"Sampling requires a key-value cache, but {type(network).__name__} returned none."
            )
        probabilities = output.logits[:, -1].softmax(dim=1)
        next_indices = torch.multinomial(probabilities, num_samples=1)
        sampled_indices.append(next_indices)
        input_ids = token_ids[next_indices]
    return torch.cat(sampled_indices, 1).cpu()
