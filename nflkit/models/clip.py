"""open_clip models: loading, zero-shot heads, and splitting the image tower into frozen and tuned parts.

CLIP (Radford et al. 2021) has two encoders, or towers, which embed images and texts in one space. A zero-shot
head is a linear classifier whose row for a class is the normalized mean embedding of its prompts, such as "a
photo of a cat", times CLIP's logit scale. A template is a prompt with `{}` for the class name.

open_clip is an optional dependency, so its objects are annotated as `Any`.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from nflkit.exceptions import DataUnavailableError, SettingError
from nflkit.models.preprocessing import Preprocessing
from nflkit.utils.module_state import use_eval_mode
from nflkit.utils.validation import get_first_line, import_extra, require, require_choice

Tune = Literal["full", "linear"] | int
Templates = Literal["simple", "imagenet"] | list[str]
PROMPTS_PER_BATCH = 256


def load_clip(network: str, pretrained: str | bool) -> tuple[str, Any]:
    """Load an open_clip model, and return the name that builds its architecture and the model."""
    open_clip = import_extra("open_clip", "clip")
    tag = "openai" if pretrained is True else pretrained or None
    if ":" in network:  # a hub repository or a directory, which includes its weights
        tag = None
    else:
        network = network.replace("/", "-")
        require_choice(network, open_clip.list_models(), "network")
        if tag and not Path(tag).is_file():
            require_choice(tag, open_clip.list_pretrained_tags_by_model(network), "pretrained")
            # open_clip only warns when QuickGELU weights are loaded into a network with GELU.
            if open_clip.get_pretrained_cfg(network, tag).get("quick_gelu") and "quickgelu" not in network:
                network += "-quickgelu"
    try:
        with _suppress_open_clip_logs():
            return network, open_clip.create_model(network, tag)
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise SettingError(
            "pretrained" if tag else "network",
            f"{network!r} could not be fetched or loaded ({get_first_line(error)[:160]}). "
            "The path of a local weights file is also accepted as pretrained.",
        ) from error


@contextmanager
def _suppress_open_clip_logs() -> Iterator[None]:
    """Disable logging: open_clip logs each error that it raises, and warns about untrained models."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(previous_level)


def create_preprocessing(clip: Any) -> Preprocessing:
    """Return the resizing and normalization that the image tower of `clip` was trained with."""
    config = clip.visual.preprocess_cfg
    size = config["size"]
    height, width = size if isinstance(size, Sequence) else (size, size)
    return Preprocessing((height, width), config["mean"], config["std"], interpolation="pillow", stored=True)


@torch.no_grad()
def get_feature_count(clip: Any) -> int:
    if hasattr(clip.visual, "output_dim"):
        return clip.visual.output_dim
    image_size = clip.visual.image_size  # timm towers have no `output_dim`, so run a forward pass
    with use_eval_mode(clip):
        return clip.encode_image(torch.zeros(1, 3, *image_size)).shape[1]


def get_prompt_names(classes: Sequence[str], name_overrides: Mapping[str, str]) -> list[str]:
    """Return the name of each class as it appears in prompts.

    `name_overrides` takes precedence. Otherwise ImageNet synset IDs map to the names that CLIP was evaluated
    with, and underscores in other names become spaces.
    """
    for name in name_overrides:
        require_choice(name, classes, "class_names")
    synset_ids = timm.data.ImageNetInfo().label_names()
    clip_names = import_extra("open_clip", "clip").IMAGENET_CLASSNAMES
    imagenet_names = dict(zip(synset_ids, clip_names, strict=True))
    return [
        name_overrides.get(name) or imagenet_names.get(name) or name.replace("_", " ") for name in classes
    ]


def get_prompt_templates(templates: Templates) -> Sequence[Any]:
    """Return one function per template, which maps a class name to a prompt."""
    open_clip = import_extra("open_clip", "clip")
    if isinstance(templates, str):
        presets = {
            "simple": open_clip.SIMPLE_IMAGENET_TEMPLATES,
            "imagenet": open_clip.OPENAI_IMAGENET_TEMPLATES,
        }
        require_choice(templates, presets, "templates")
        return presets[templates]
    require(
        bool(templates) and all("{}" in text for text in templates),
        "templates",
        f"must be a non-empty list, and each needs {{}} for the class name, got {templates!r}.",
    )
    return [partial(_fill_template, template) for template in templates]


def _fill_template(template: str, class_name: str) -> str:
    return template.replace("{}", class_name)


@torch.no_grad()
def compute_zero_shot_weights(
    clip: Any, network: str, names: Sequence[str], templates: Sequence[Any]
) -> Tensor:
    """Return the `(classes, features)` matrix that maps normalized image features to CLIP's logits."""
    open_clip = import_extra("open_clip", "clip")
    device = clip.logit_scale.device
    try:
        tokenizer = open_clip.get_tokenizer(network)
    except (ImportError, OSError) as error:  # some tokenizers are downloaded from the Hugging Face hub
        raise DataUnavailableError(
            f"The tokenizer of {network!r} could not be fetched ({get_first_line(error)[:160]})."
        ) from error
    classes_per_batch = max(1, PROMPTS_PER_BATCH // len(templates))
    with torch.autocast(device.type, enabled=False):
        weights = open_clip.build_zero_shot_classifier(
            clip, tokenizer, names, templates, classes_per_batch, device
        )
    return clip.logit_scale.exp() * weights.T


@dataclass(frozen=True)
class ImageTower:
    """Splits `visual` so that `run_tuned_part(run_frozen_part(images))` equals `visual(images)`.

    Args:
        visual: The image tower of an open_clip model.
        tune: The tuned part: "full" for all layers, "linear" for none, or a number of final blocks.
    """

    visual: Any
    tune: Tune

    def __post_init__(self) -> None:
        if self.tune not in ("full", "linear"):
            require(
                self._is_transformer,
                "tune",
                f'must be "full" or "linear" for an image tower with no blocks to select, got {self.tune!r}.',
            )
            block_count = len(self._residual_blocks)
            require(
                type(self.tune) is int and 0 < self.tune <= block_count,
                "tune",
                f'must be "full", "linear" or a block count from 1 to {block_count}, got {self.tune!r}.',
            )

    @property
    def _is_transformer(self) -> bool:
        """Whether the tower is open_clip's own ViT without attention pooling, which can be split by block."""
        return type(self.visual).__name__ == "VisionTransformer" and self.visual.attn_pool is None

    @property
    def _residual_blocks(self) -> Any:
        return self.visual.transformer.resblocks

    def get_tuned_parameters(self) -> list[nn.Parameter]:
        if isinstance(self.tune, str):
            return list(self.visual.parameters()) if self.tune == "full" else []
        tuned_blocks = self._residual_blocks[-self.tune :]
        return [*tuned_blocks.parameters(), *self.visual.ln_post.parameters(), self.visual.proj]

    def get_mutable_tensors(self) -> list[Tensor]:
        """Return the tuned parameters and, if `tune` is "full", the BatchNorm running statistics."""
        tensors: list[Tensor] = list(self.get_tuned_parameters())
        if self.tune == "full":
            tensors.extend(buffer for buffer in self.visual.buffers() if buffer.is_floating_point())
        return tensors

    def run_frozen_part(self, images: Tensor) -> Tensor:
        """Return the images for "full", their features for "linear", or else `(n, tokens, width)` tokens."""
        if isinstance(self.tune, str):
            return images if self.tune == "full" else self._encode_images(images)
        tokens = self._embed_patches(images)
        for block in self._residual_blocks[: -self.tune]:
            tokens = block(tokens)
        return tokens

    def run_tuned_part(self, hidden: Tensor) -> Tensor:
        """Map the result of `run_frozen_part` to image features of shape `(n, features)`."""
        if isinstance(self.tune, str):
            return self._encode_images(hidden) if self.tune == "full" else hidden
        return self._run_from_block(-self.tune, hidden)

    def _encode_images(self, images: Tensor) -> Tensor:
        """Map `(n, 3, height, width)` images to `(n, features)` with the whole tower."""
        if self._is_transformer and not self.visual.transformer.grad_checkpointing:
            return self._run_from_block(0, self._embed_patches(images))
        features = self.visual(images)
        return features[0] if isinstance(features, tuple) else features

    def _embed_patches(self, images: Tensor) -> Tensor:
        """Return the `(n, 1 + patches, width)` input of the first block. open_clip has no public method."""
        return self.visual._embeds(images)

    def _run_from_block(self, start_index: int, tokens: Tensor) -> Tensor:
        """Map the `(n, tokens, width)` input of block `start_index` to `(n, features)`."""
        *blocks, last_block = self._residual_blocks[start_index:]
        for block in blocks:
            tokens = block(tokens)
        # Token pooling reads only the class token, so the last block need not compute the others.
        if self.visual.pool_type == "tok" and type(last_block).__name__ == "ResidualAttentionBlock":
            tokens = _run_block_on_class_token(last_block, tokens)
        else:
            tokens = last_block(tokens)
        pooled, _ = self.visual._pool(tokens)  # open_clip has no public method
        return pooled @ self.visual.proj


def _run_block_on_class_token(block: Any, tokens: Tensor) -> Tensor:
    """Return the `(n, 1, width)` output of `block` at the class token. The others are keys and values."""
    normalized = block.ln_1(tokens)
    attended = block.attention(normalized[:, :1], normalized, normalized)
    class_token = tokens[:, :1] + block.ls_1(attended)
    mlp_output = block.mlp(block.ln_2(class_token))
    return class_token + block.ls_2(mlp_output)
