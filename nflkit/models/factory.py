"""Construction of torchvision, timm and built-in networks by name.

A backbone is a network together with the image size and the per-channel `(mean, std)` that it expects. Its
head is the last layer, which has one output per class. `image_size` is the requested side length, and
`data_image_size` is the shorter side of the data's images. The latter is used only if a network needs a fixed
size and nothing else determines one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import timm
from torch import nn
from torchvision import models

from nflkit.exceptions import SettingError
from nflkit.models import small_networks
from nflkit.models.class_token import skip_unread_tokens
from nflkit.models.fast_convnet import create_fast_convnet
from nflkit.models.scattering import Scattering
from nflkit.models.small_map_convolution import speed_up_convolutions
from nflkit.models.table_ensemble import TableEnsemble
from nflkit.models.thresholds import Thresholds
from nflkit.utils.validation import get_first_line, require, suggest_choice

Normalization = tuple[list[float], list[float]]
CENTRED_NORMALIZATION: Normalization = [0.5] * 3, [0.5] * 3
IDENTITY_NORMALIZATION: Normalization = [0.0], [1.0]
TIMM_PREFIX = "timm/"
TABLE_ONLY_NETWORKS = ("thresholds", "table_ensemble")
TABULAR_NETWORKS = ("convnet", "mlp", *TABLE_ONLY_NETWORKS)
BUILTIN_NETWORKS = (*TABULAR_NETWORKS, "scattering", "fast_convnet")
DEFAULT_INPUT_SHAPE = (3, 32, 32)


@dataclass(frozen=True)
class Backbone:
    """A network and its input format. If `image_size` is None, images are not resized."""

    network: nn.Module
    image_size: int | None
    normalization: Normalization


def create_backbone(
    name: str,
    num_classes: int,
    pretrained: bool = False,
    image_size: int | None = None,
    input_shape: Sequence[int] | None = None,
    network_args: dict[str, Any] | None = None,
    numeric_inputs: int | None = None,
) -> Backbone:
    """Build the built-in, torchvision or timm network `name`, searched in that order.

    Args:
        name: Name of the network. The prefix "timm/" selects timm.
        num_classes: Number of outputs.
        pretrained: Whether to load the published weights.
        image_size: Side length of the input images. None uses that of the pretrained weights. Without
            either, a network that needs a fixed size is built for `input_shape`.
        input_shape: Shape of one example, `(channels, height, width)` or `(features,)`.
        network_args: Keyword arguments for the network's constructor.
        numeric_inputs: Number of a table's features that are numeric. None means all.

    Raises:
        SettingError: If the network is unknown, does not suit the data, or cannot be built or downloaded.
    """
    is_tabular = input_shape is not None and len(input_shape) == 1
    _check_network_name(name)
    _check_network_options(name, input_shape, is_tabular, pretrained)
    data_image_size = min(input_shape[1:]) if input_shape and not is_tabular else None
    network_args = network_args or {}
    try:
        if input_shape and is_tabular:
            backbone = _create_tabular_backbone(
                name,
                num_classes,
                input_count=input_shape[0],
                numeric_count=numeric_inputs,
                network_args=network_args,
            )
        elif name in BUILTIN_NETWORKS:
            backbone = _create_builtin_backbone(
                name, num_classes, image_size, input_shape or DEFAULT_INPUT_SHAPE, network_args
            )
        else:
            is_torchvision_name = name in models.list_models(models)
            create_from_library = (
                _create_torchvision_backbone if is_torchvision_name else _create_timm_backbone
            )
            backbone = create_from_library(
                name,
                num_classes=num_classes,
                pretrained=pretrained,
                image_size=image_size,
                data_image_size=data_image_size,
                network_args=network_args,
            )
    except OSError as error:
        raise SettingError(
            "pretrained", f"the weights of {name!r} could not be fetched ({get_first_line(error)})."
        ) from error
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        key = "network_args" if network_args else "network"
        arguments = f" with {network_args}" if network_args else ""
        raise SettingError(key, f"{name!r} cannot be built{arguments} ({get_first_line(error)}).") from error
    # Both replace layers in place with faster equivalents.
    speed_up_convolutions(backbone.network)
    skip_unread_tokens(backbone.network)
    return backbone


def _check_network_name(name: str) -> None:
    known_names = [*BUILTIN_NETWORKS, *models.list_models(models)]
    timm_name = name.removeprefix(TIMM_PREFIX)
    if name not in known_names and not timm.is_model(timm_name):
        suggestion = suggest_choice(timm_name, [*known_names, *timm.list_models()])
        raise SettingError("network", f"neither torchvision nor timm has a network {name!r}.{suggestion}")


def _check_network_options(
    name: str, input_shape: Sequence[int] | None, is_tabular: bool, pretrained: bool
) -> None:
    """Check that `name` suits the kind of data, and has published weights if `pretrained` is true."""
    require(
        name in TABULAR_NETWORKS or not is_tabular,
        "network",
        f"must be one of {', '.join(TABULAR_NETWORKS)} for tabular data, got {name!r}.",
    )
    require(
        name not in TABLE_ONLY_NETWORKS or is_tabular,
        "network",
        f"{name!r} requires tabular data with a one-dimensional input_shape, got {input_shape}.",
    )
    require(
        not (pretrained and name in BUILTIN_NETWORKS),
        "pretrained",
        f"must be false, because the built-in network {name!r} has no pretrained weights.",
    )


def _create_builtin_backbone(
    name: str,
    num_classes: int,
    image_size: int | None,
    input_shape: Sequence[int],
    network_args: dict[str, Any],
) -> Backbone:
    """Build one of `BUILTIN_NETWORKS` for images of shape `(channels, height, width)`."""
    channels, height, width = input_shape
    if name == "scattering":
        probe_shape = (channels, 8, 8)  # the number of features is independent of the image size
        network = small_networks.create_linear_classifier(
            Scattering(**network_args), probe_shape, num_classes
        )
        return Backbone(network, image_size, IDENTITY_NORMALIZATION)
    if name == "convnet":
        network = small_networks.create_convnet(channels, num_classes, **network_args)
    elif name == "fast_convnet":
        network = create_fast_convnet(channels, num_classes, **network_args)
    else:
        in_features = channels * (image_size or height) * (image_size or width)
        network = small_networks.create_mlp(in_features, num_classes, **network_args)
    return Backbone(network, image_size, ([0.5] * channels, [0.5] * channels))


def _create_tabular_backbone(
    name: str, num_classes: int, input_count: int, numeric_count: int | None, network_args: dict[str, Any]
) -> Backbone:
    """Build one of `TABULAR_NETWORKS` for rows of `input_count` values, the numeric ones first."""
    network: nn.Module
    if name == "table_ensemble":
        network = TableEnsemble(input_count, num_classes, **network_args)
    elif name == "thresholds":
        if numeric_count is None:
            numeric_count = input_count
        features = Thresholds(input_count, numeric_count, **network_args)
        network = small_networks.create_linear_classifier(features, (input_count,), num_classes)
    elif name == "convnet":
        convnet = small_networks.create_convnet(1, num_classes, **network_args)
        network = nn.Sequential(small_networks.RowToImage(), *convnet)
    else:
        network = small_networks.create_mlp(input_count, num_classes, **network_args)
    return Backbone(network, None, IDENTITY_NORMALIZATION)


def _create_timm_backbone(
    name: str,
    num_classes: int,
    pretrained: bool,
    image_size: int | None,
    data_image_size: int | None,
    network_args: dict[str, Any],
) -> Backbone:
    """Build a timm network. One with a fixed input size is built for the resolved image size."""
    name = name.removeprefix(TIMM_PREFIX)
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    pretrained_size = config.input_size[-1] if pretrained else None
    image_size = image_size or network_args.get("img_size") or pretrained_size
    if config.fixed_input_size:
        image_size = image_size or data_image_size or config.input_size[-1]
        network_args = {"img_size": image_size} | network_args
    network = timm.create_model(name, pretrained, num_classes=num_classes, **network_args)
    normalization = (list(config.mean), list(config.std)) if pretrained else CENTRED_NORMALIZATION
    return Backbone(network, image_size, normalization)


def _create_torchvision_backbone(
    name: str,
    num_classes: int,
    pretrained: bool,
    image_size: int | None,
    data_image_size: int | None,
    network_args: dict[str, Any],
) -> Backbone:
    """Build a torchvision network.

    torchvision loads weights only into a network with the original number of classes, so they are loaded into
    a second network and copied from there.
    """
    weights = models.get_model_weights(name).DEFAULT
    preset = weights.transforms()
    image_size = image_size or (preset.crop_size[0] if pretrained else None)
    if name.startswith(("vit_", "maxvit_")):
        image_size = image_size or data_image_size or preset.crop_size[0]
        if name.startswith("vit_"):
            network_args = {"image_size": image_size} | network_args
        else:
            network_args = {"input_size": (image_size, image_size)} | network_args
    if name in ("googlenet", "inception_v3"):
        network_args = {"aux_logits": False, "init_weights": True} | network_args
    network = models.get_model(name, num_classes=num_classes, **network_args)
    if not pretrained:
        return Backbone(network, image_size, CENTRED_NORMALIZATION)

    source = models.get_model(name, weights=weights)
    _copy_weights(source, network)
    # The Inception family converts its input to the centred normalization inside `forward`.
    if getattr(source, "transform_input", False):
        return Backbone(network, image_size, CENTRED_NORMALIZATION)
    return Backbone(network, image_size, (list(preset.mean), list(preset.std)))


def _copy_weights(source: nn.Module, network: nn.Module) -> None:
    """Copy all weights from `source`, except those of a head with a different number of classes."""
    target_state = network.state_dict()
    source_state = source.state_dict()
    last_key = next(reversed(target_state))
    head_name, _, _ = last_key.rpartition(".")
    compatible_state = {}
    for key in target_state:
        module_name, _, _ = key.rpartition(".")
        if key in source_state and source_state[key].shape == target_state[key].shape:
            compatible_state[key] = source_state[key]
        elif module_name != head_name:
            raise ValueError(
                f"the pretrained weights have no {key} of shape {tuple(target_state[key].shape)}"
            )
    network.load_state_dict(compatible_state, strict=False)
