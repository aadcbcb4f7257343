"""Inference with a stored classifier on images or on a table.

A run is the output directory of training, with one model per stage. Each is stored with a card, the metadata
that has its class names and its input format: an `ImageFormat`, a `TableEncoder`, or the `Layout` of a text
table's columns. A certified model is stored as a prior (its initial state) and a message (its encoded
weights).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from nflkit.certification.evaluation import call_module
from nflkit.certification.holdout.storage import is_holdout_certificate
from nflkit.certification.serialization import CERTIFICATE_FILE, CertificateBundle
from nflkit.config import instantiation
from nflkit.data.image.augmentation import convert_to_float
from nflkit.data.image.datasets import ImageDataset
from nflkit.data.image.decoding import ImageFormat
from nflkit.data.image.sources import read_images
from nflkit.data.tabular.classes import ClassEncoder
from nflkit.data.tabular.datamodule import locate_table
from nflkit.data.tabular.encoding import TableEncoder
from nflkit.data.tabular.layout import Layout
from nflkit.data.text.datamodule import extract_texts
from nflkit.exceptions import UnsupportedModelError
from nflkit.models.serialization import ModelCard, find_model, load, read_card
from nflkit.runs.reconstruction import build_certified_classifier
from nflkit.utils.io import from_record
from nflkit.utils.module_state import get_default_device
from nflkit.utils.results import find_selected_run, read_finished_stages

PIXELS_PER_BATCH = 2**19
MIN_BATCH_SIZE = 16
MAX_BATCH_SIZE = 256
TEXT_BATCH_SIZE = 32
Batch = tuple[list, Tensor | dict[str, Tensor], Sequence[str | None]]  # names, inputs and labels


class StoredClassifier:
    """A model on the default device, with its class names and its input format."""

    def __init__(
        self, model: nn.Module, classes: list[str], input_format: ImageFormat | TableEncoder | Layout
    ) -> None:
        self.device = get_default_device()
        self.model = model.to(self.device)
        self.classes = classes
        self.input_format = input_format
        self.batch_size = _select_batch_size(input_format)

    @classmethod
    def open(cls, run: str | Path, stage: str | None = None) -> "StoredClassifier":
        """Load the classifier of `stage` in `run`, by default that of the last stage.

        A certified classifier is decoded, where possible, from its message and its prior.
        """
        model, card = load_classifier(run, stage)
        return cls.from_card(model, card, str(run))

    @classmethod
    def from_card(cls, model: nn.Module, card: ModelCard, name: str = "the model") -> "StoredClassifier":
        """Combine `model` with the classes and the input format in `card`. `name` is for error messages."""
        if card.table_encoding and card.classes:
            return cls(model, card.classes, TableEncoder.from_dict(card.table_encoding))
        if card.text_layout and card.classes:
            return cls(model, card.classes, from_record(Layout, card.text_layout))
        if card.classes is None or card.image_format is None:
            raise UnsupportedModelError(
                f"Expected a classifier trained on ImageData, TableData or TextData, but {name} stores no "
                "classes or no input format. Use it from Python with nflkit.load."
            )
        return cls(model, card.classes, from_record(ImageFormat, card.image_format))


def _select_batch_size(input_format: ImageFormat | TableEncoder | Layout) -> int:
    if isinstance(input_format, ImageFormat):
        image_count = PIXELS_PER_BATCH // (input_format.height * input_format.width)
        return max(MIN_BATCH_SIZE, min(MAX_BATCH_SIZE, image_count))
    return TEXT_BATCH_SIZE if isinstance(input_format, Layout) else MAX_BATCH_SIZE


def load_classifier(run: str | Path, stage: str | None = None) -> tuple[nn.Module, ModelCard]:
    decoded = _decode_certified_model(run) if stage is None else None
    return decoded or _load_model_file(run, stage)


def _decode_certified_model(run: str | Path) -> tuple[nn.Module, ModelCard] | None:
    """Decode the last stage's classifier, or return None if it is not certified or needs its model file."""
    directory = find_selected_run(Path(run).expanduser())
    last_stage = next(reversed(read_finished_stages(directory)), "")
    if not all((path / CERTIFICATE_FILE).is_file() for path in (directory, directory / last_stage)):
        return None
    if is_holdout_certificate(directory):
        return None
    bundle = CertificateBundle.read(directory)
    model = build_certified_classifier(bundle)
    return None if model is None else (model, ModelCard.from_dict(bundle.prior.card))


def _load_model_file(run: str | Path, stage: str | None) -> tuple[nn.Module, ModelCard]:
    instantiation.add_import_directory(Path.cwd())
    file = find_model(run, stage)
    return load(file), read_card(file)


@dataclass(frozen=True)
class Prediction:
    """The predicted class of one example.

    Attributes:
        example: An image's file or index, or a row's line number.
        prediction: The name of the predicted class.
        confidence: The softmax probability of the predicted class.
        label: The name of the true class, or `None` if it is unknown.
    """

    example: str
    prediction: str
    confidence: float
    label: str | None


def predict(classifier: StoredClassifier, data: str | Path) -> Iterator[Prediction]:
    """Classify a table's rows, or the test images of `data` or, where it has no splits, all of its images."""
    input_format = classifier.input_format
    classes = classifier.classes
    batches = (
        _iterate_image_batches(classifier, input_format, data)
        if isinstance(input_format, ImageFormat)
        else _iterate_table_batches(classifier, input_format, data)
    )
    for names, inputs, labels in batches:
        with torch.inference_mode():
            inputs = move_data_to_device(inputs, classifier.device)
            logits = call_module(classifier.model, inputs)[:, : len(classes)]
        indices = logits.argmax(1)
        confidences = logits.softmax(1).amax(1).tolist()
        for name, index, confidence, label in zip(names, indices.tolist(), confidences, labels, strict=True):
            yield Prediction(str(name), classes[index], confidence, label)


def _iterate_image_batches(
    classifier: StoredClassifier, input_format: ImageFormat, data: str | Path
) -> Iterator[Batch]:
    image_source = read_images(data)
    label_names = image_source.match_class_names(classifier.classes)
    examples = image_source.select_prediction_images()
    names = iter(range(len(examples)) if isinstance(examples.images, Tensor) else examples.images)
    for pixels, labels in ImageDataset(examples, input_format).create_loader(classifier.batch_size):
        yield (
            [next(names) for _ in labels],
            convert_to_float(pixels),
            [label_names.get(label) for label in labels.tolist()],
        )


def _iterate_table_batches(
    classifier: StoredClassifier, input_format: TableEncoder | Layout, data: str | Path
) -> Iterator[Batch]:
    """Yield batches of encoded rows or, for a `Layout`, of tokenized texts."""
    layout = input_format.layout if isinstance(input_format, TableEncoder) else input_format
    table = layout.read_table(locate_table(data))
    column_indices = layout.locate_columns(table)
    model = cast(Any, classifier.model)
    if isinstance(input_format, TableEncoder):
        create_inputs = input_format.encode(table).create_inputs
    else:
        texts = extract_texts(table, [column_indices[column] for column in layout.inputs])

        def create_inputs(rows: Any) -> Any:
            return model.tokenize(texts[rows].T.tolist())

    has_labels = layout.target in column_indices
    labels = (
        ClassEncoder(classifier.classes).get_class_names(table, column_indices[layout.target])
        if has_labels
        else [None] * len(table)
    )
    for start in range(0, len(table), classifier.batch_size):
        rows = slice(start, start + classifier.batch_size)
        yield table.lines[rows].tolist(), create_inputs(rows), labels[rows]
