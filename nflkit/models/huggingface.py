"""Loading of Hugging Face configurations, tokenizers and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from nflkit.utils.validation import import_extra

# What transformers raises for a repository that is missing, incomplete or of another model type.
LOADING_ERRORS = (OSError, SafetensorError, TypeError, ValueError)


class ModelRepository:
    """A model on the Hugging Face hub or in a directory. Its remote code is never executed.

    The methods raise one of `LOADING_ERRORS` on failure.

    Args:
        name: Name on the hub, or path of a directory.
        download: Whether to download files that are not in the local cache.
    """

    def __init__(self, name: str, download: bool = True) -> None:
        self._transformers = import_extra("transformers", "text")
        self._source = str(Path(name).expanduser()) if name.startswith("~") else name
        self._options = {"local_files_only": not download, "trust_remote_code": False}

    def load_config(self) -> Any:
        return self._transformers.AutoConfig.from_pretrained(self._source, **self._options)

    def load_tokenizer(self) -> Any:
        tokenizer = self._transformers.AutoTokenizer.from_pretrained(self._source, **self._options)
        # Without vocabulary files, transformers returns a tokenizer that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise OSError("the tokenizer's vocabulary files are missing")
        return tokenizer

    def load_model(
        self, model_class: Any, config: Any, ignore_mismatched_sizes: bool = False
    ) -> tuple[Any, list[str]]:
        """Return the model in float32, and the sorted state-dict keys that the stored weights lack."""
        model, loading_info = model_class.from_pretrained(
            self._source,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=ignore_mismatched_sizes,
            output_loading_info=True,
            **self._options,
        )
        return model, sorted(loading_info["missing_keys"])


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable transformers' per-file progress bars and its warning about the new head's missing keys."""
    hf_logging = import_extra("transformers", "text").logging
    verbosity = hf_logging.get_verbosity()
    progress_bars_enabled = hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if progress_bars_enabled:
            hf_logging.enable_progress_bar()
