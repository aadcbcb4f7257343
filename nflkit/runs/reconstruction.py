"""Reconstruction of a certificate's classifier and data from its prior.

The prior is the module's state before training, and the message encodes the trained weights. The prior's card
is metadata with the `spec` (class and arguments) of the module, and the `selection` (arguments) of its data.

The prior is untrusted: no code or file that it names is loaded.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from nflkit.certification.prior import PriorState, set_module_state
from nflkit.certification.serialization import CertificateBundle
from nflkit.compression.codec import read_message
from nflkit.data.base import BatchedDataModule
from nflkit.data.file_cache import read_cached
from nflkit.data.image.datamodule import ImageData
from nflkit.data.image.decoding import ImageFormat
from nflkit.data.tabular.cells import Notation
from nflkit.data.tabular.classes import normalize_label
from nflkit.data.tabular.datamodule import TableData, locate_table
from nflkit.data.tabular.encoding import TableEncoder
from nflkit.data.tabular.table import Table
from nflkit.exceptions import DataError, InputError, StorageError, UnsupportedModelError, VerificationError
from nflkit.models.serialization import ModelCard
from nflkit.tasks.classifier import Classifier
from nflkit.utils.io import from_record
from nflkit.utils.validation import format_list, get_first_line

log = logging.getLogger(__name__)

MAX_IMAGE_SIZE = 4096
MAX_TABLE_INPUTS = 2**15
_CLASSIFIER_PATHS = ("nflkit.Classifier", "nflkit.tasks.classifier.Classifier")
_MODEL_ARGUMENTS = (
    "network",
    "num_classes",
    "input_shape",
    "numeric_inputs",
    "network_args",
    "image_size",
    "interpolation",
    "normalization",
)
_IMAGE_ARGUMENTS = ("max_size", "augment", "test_fraction", "train_size", "train_part")
_TABLE_ARGUMENTS = ("target", "ignore", "balance", "test_fraction", "header", "decimal", "day_first")
_CUSTOM_MODULE_HINT = "Verify it from Python, with nflkit.verify(directory, data, module=...)."


def _contains_no_strings(value: Any) -> bool:
    """Return whether no nested value is a string, which could name a pickle file or a model to download."""
    if isinstance(value, dict):
        return all(_contains_no_strings(item) for item in value.values())
    if isinstance(value, list):
        return all(_contains_no_strings(item) for item in value)
    return not isinstance(value, str)


def build_named_classifier(prior: PriorState) -> Classifier:
    """Build the untrained `Classifier` that `prior` describes, if its network is known by name."""
    spec = ModelCard.from_dict(prior.card).spec
    try:
        arguments = _get_named_network_arguments(spec)
        if arguments is not None:
            _check_input_size(arguments)
    except (AttributeError, TypeError):
        arguments = None
    if arguments is None:
        raise UnsupportedModelError(
            f"This certificate is not for a Classifier on a network known by name. {_CUSTOM_MODULE_HINT}"
        )
    try:
        with _limit_parameters(prior):
            return Classifier(**arguments)
    except (TypeError, ValueError) as error:
        raise StorageError(f"The prior's network cannot be built: {get_first_line(error)}") from error


def _get_named_network_arguments(spec: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of `Classifier`, or None if building it could import, read or download."""
    if spec.get("class_path") not in _CLASSIFIER_PATHS:
        return None
    arguments = {name: value for name, value in spec.get("init_args", {}).items() if name in _MODEL_ARGUMENTS}
    network = arguments.get("network")
    if not isinstance(network, str) or ":" in network:
        return None
    other_values = [value for name, value in arguments.items() if name not in ("network", "interpolation")]
    network_keys = arguments.get("network_args") or {}
    loads_weights = any("pretrained" in key or "weights" in key for key in network_keys)
    return arguments if _contains_no_strings(other_values) and not loads_weights else None


def _check_input_size(arguments: dict[str, Any]) -> None:
    shape = arguments.get("input_shape") or []
    largest_dimension = max([arguments.get("image_size") or 0, *shape])
    limit = MAX_TABLE_INPUTS if len(shape) == 1 else MAX_IMAGE_SIZE
    if largest_dimension > limit:
        raise StorageError(
            f"The prior specifies inputs of size {largest_dimension:,}; the limit is {limit:,}."
        )


def _limit_parameters(prior: PriorState) -> RemovableHandle:
    """Stop the construction of a module far larger than `prior`, which a short spec can request."""
    remaining_elements = 2 * sum(tensor.numel() for tensor in prior.tensors.values())
    remaining_tensors = 2 * len(prior.tensors)

    def check_parameter_budget(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal remaining_elements, remaining_tensors
        remaining_elements -= parameter.numel()
        remaining_tensors -= 1
        if remaining_elements < 0 or remaining_tensors < 0:
            raise ValueError("it is larger than its prior")

    return register_module_parameter_registration_hook(check_parameter_budget)


def build_certified_classifier(bundle: CertificateBundle) -> Classifier | None:
    """Decode the classifier from only the prior and the message.

    Returns:
        The classifier, or `None` if it needs a custom class, or data to calibrate BatchNorm.
    """
    if bundle.prior.calibrated_layers:
        return None
    try:
        model = build_named_classifier(bundle.prior)
        encoded_tensors = bundle.prior.encoded_tensors
    except InputError:
        return None
    decoded_weights = read_message(bundle.message, encoded_tensors).decode_weights(encoded_tensors)
    set_module_state(bundle.prior.restore_module(model), decoded_weights)
    return model


def build_certified_data(
    card: ModelCard, path: str | Path, test_path: str | Path | None
) -> BatchedDataModule:
    """Build a DataModule for `path` with the settings that were used for the certificate."""
    selection = card.selection
    if not isinstance(selection, dict):
        raise DataError(
            "This certificate was not made with nflkit's own data modules, so its data cannot be rebuilt "
            f"from the path {path}. Pass the data set itself to nflkit.verify."
        )
    with _convert_description_errors():
        if not card.table_encoding:
            return ImageData(
                path, test_path=test_path, **{name: selection[name] for name in _IMAGE_ARGUMENTS}
            )
        return TableData(
            path,
            test_path=test_path,
            group=selection.get("group"),
            time=selection.get("time"),
            encoding_version=selection.get("encoding_version", 1),
            **{name: selection[name] for name in _TABLE_ARGUMENTS},
        )


def check_input_format(prior: PriorState, datamodule: object) -> None:
    """Compare the classes and the input format that `predict` uses with those derived from `datamodule`."""
    card = ModelCard.from_dict(prior.card)
    if card.selection is None or not isinstance(datamodule, TableData | ImageData):
        return
    is_table = isinstance(datamodule, TableData)
    description = "table that was" if is_table else "images that were"
    actual_classes = list(map(normalize_label, datamodule.classes))
    difference: str | None
    with _convert_description_errors():
        if list(map(normalize_label, card.classes or [])) != actual_classes:
            difference = f"its classes are {format_list(datamodule.classes, 5)}"
        elif isinstance(datamodule, TableData):
            difference = _find_table_difference(card, datamodule)
        else:
            difference = _find_image_difference(card, datamodule)
    if difference:
        raise VerificationError(f"{datamodule.path} is not the {description} certified: {difference}.")


def _find_table_difference(card: ModelCard, data: TableData) -> str | None:
    """Describe how the stored encoding differs from the one fitted to `data`, or return None."""
    stored_encoder = TableEncoder.from_dict(card.table_encoding or {})
    if stored_encoder.get_signature() != data.encoding.get_signature():
        return "the types, values or positions of its columns differ"
    stored_layout = stored_encoder.layout
    layout = data.encoding.layout
    if (stored_layout.has_header, stored_layout.names) != (layout.has_header, layout.names):
        return f"its header differs from the stored one, {format_list(stored_layout.names, 10)}"
    # The notation of numbers and dates may differ between files, provided that they are read alike.
    actual = stored_encoder.encode(read_cached(Table.read, locate_table(data.path), data.header))
    expected = data.datasets["counted"].encoded
    if not torch.equal(actual.ranks, expected.ranks):
        return "the stored notation reads its numbers or dates differently"
    if _list_notations(stored_encoder) != _list_notations(data.encoding):
        log.warning(
            "Not verified: the stored decimal marks and date orders, which predict applies to ambiguous "
            "values. They differ from those of %s.",
            data.path,
        )
    return None


def _list_notations(encoder: TableEncoder) -> list[Notation]:
    return [encoder.notation, *(rule.notation for rule in encoder.rules)]


def _find_image_difference(card: ModelCard, data: ImageData) -> str | None:
    image_format = data.get_dataset_info().image_format
    if card.table_encoding or card.text_layout:
        return "the certificate describes a table"
    if from_record(ImageFormat, card.image_format or {}) != image_format:
        return f"its format is {image_format}"
    return None


@contextmanager
def _convert_description_errors() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise StorageError(
            f"The prior's description of its data is damaged ({get_first_line(error)})."
        ) from error
