"""Interpretation of a model's outputs as labels, probabilities or logits, and of targets as class indices.

The output type is not declared. The caller tries each of `list_output_types`, and `OutputTypeError` rules one
out. Probabilities are converted to logits, which the losses expect. A column is an index into the outputs of
one example.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nflkit.certification.losses import (
    AbsoluteErrorLoss,
    BoundedLoss,
    HammingLoss,
    SmoothedLogLoss,
    ToleranceLoss,
    TopKLoss,
    ZeroOneLoss,
)
from nflkit.exceptions import DataError, UnsupportedModelError
from nflkit.utils.validation import format_list, require

NO_PREDICTION = -1
MAX_CLASS_COUNT = 100_000
PROBABILITY_SUM_TOLERANCE = 1e-2  # allows for half precision
MIN_PROBABILITY = 1e-300  # keeps the logit of a zero probability finite
Label = str | int | float | bool


class OutputTypeError(UnsupportedModelError):
    """A batch of outputs is not of the type that it is being read as."""


def list_output_types(loss: BoundedLoss) -> tuple[str, ...]:
    """Return the types of output that `loss` accepts, from the most to the least restrictive."""
    if type(loss) is ZeroOneLoss:
        return "labels", "probabilities", "logits"
    if isinstance(loss, TopKLoss | SmoothedLogLoss | HammingLoss):
        return "probabilities", "logits"
    return ("values",)


def has_class_targets(loss: BoundedLoss, classes: Sequence[Label] | None) -> bool:
    """Return whether the targets are class labels, which `loss` receives as indices."""
    if isinstance(loss, HammingLoss | AbsoluteErrorLoss | ToleranceLoss):
        return False
    return classes is not None or isinstance(loss, ZeroOneLoss | SmoothedLogLoss)


def convert_to_numbers(values: np.ndarray, description: str) -> np.ndarray:
    """Return a writable numeric copy of `values`."""
    if values.dtype.kind in "fib":
        return values.copy()
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The loss needs numeric {description}, got dtype {values.dtype}. For class labels, use "
            "loss='error'."
        ) from error


def convert_outputs(outputs: np.ndarray, output_type: str, is_multilabel: bool) -> np.ndarray:
    """Return `outputs` as floating-point numbers, with probabilities converted to logits."""
    numbers = convert_to_numbers(outputs, "outputs")
    if output_type == "values" and numbers.dtype.kind == "f":
        return numbers
    numbers = numbers.astype(np.float64)
    if output_type != "probabilities":
        return numbers
    if np.any((numbers < 0) | (numbers > 1)):
        raise OutputTypeError("Expected probabilities in [0, 1].")
    log_probabilities = np.log(numbers.clip(min=MIN_PROBABILITY))
    if is_multilabel or numbers.shape[1] == 1:
        complements = (1 - numbers).clip(min=MIN_PROBABILITY)
        return log_probabilities - np.log(complements)
    if np.any(abs(numbers.sum(axis=1) - 1) > PROBABILITY_SUM_TOLERANCE):
        raise OutputTypeError("Expected probabilities that sum to 1.")
    return log_probabilities


class ClassIndex:
    """The index of each class label. The model's classes come first, and other labels are appended.

    Attributes:
        model_classes: The label of each output column, or None if they are not known.
        labels: The labels in index order. `encode_targets` appends new ones. Without `model_classes`, so does
            `encode_predictions`, and `encode_columns` initializes them to the column indices.
    """

    def __init__(self, model_classes: Sequence[Label] | None) -> None:
        self.model_classes = model_classes
        self._indices = {label: index for index, label in enumerate(model_classes or ())}
        require(
            len(self._indices) == len(model_classes or ()),
            "classes",
            f"must be distinct, got {format_list(model_classes or (), 10)}.",
        )

    @property
    def labels(self) -> list[Label]:
        return list(self._indices)

    def encode_predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Return the index of each predicted label, and `NO_PREDICTION` for a missing one."""
        codes, labels = pd.factorize(outputs[:, 0])
        if outputs.shape[1] != 1 or any(map(_is_fractional, labels.tolist())):
            raise OutputTypeError("Expected one class label per example.")
        find_index = self._add_label if self.model_classes is None else self._find_column
        try:
            indices = [find_index(label) for label in labels.tolist()]
        except DataError as error:
            raise OutputTypeError("Expected labels from the model's classes.") from error
        return np.array([*indices, NO_PREDICTION])[codes]  # the code of a missing value is -1

    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the index of each target label. A label that the model lacks gets a new index."""
        codes, labels = _factorize_targets(targets)
        return np.array([self._add_label(label) for label in labels])[codes]

    def encode_columns(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return the output column of each target, which is a class label or else a column index."""
        if not self._indices:
            self._indices = {index: index for index in range(class_count)}
        if len(self._indices) != class_count:
            raise UnsupportedModelError(
                f"model must return one score for each of {len(self._indices):,} classes, got scores for "
                f"{class_count:,}."
            )
        codes, labels = _factorize_targets(targets)
        return np.array([self._find_column(label) for label in labels])[codes]

    def _find_column(self, label: Label) -> int:
        """Return the index of `label`. If the classes are strings, an integer is itself an index."""
        if label in self._indices:
            return self._indices[label]
        model_classes = self.model_classes or ()
        if label in range(len(model_classes)) and all(isinstance(name, str) for name in model_classes):
            return int(label)
        raise DataError(
            f"Each target must be one of the model's classes ({format_list(self.labels, 10)}), got "
            f"{label!r}. Pass classes= with the label of each output column."
        )

    def _add_label(self, label: Label) -> int:
        if label not in self._indices and len(self._indices) >= MAX_CLASS_COUNT:
            raise DataError(f"Expected at most {MAX_CLASS_COUNT:,} classes. For regression, pass loss=.")
        return self._indices.setdefault(label, len(self._indices))


def _is_fractional(label: Any) -> bool:
    return isinstance(label, float) and not label.is_integer()


def _factorize_targets(targets: np.ndarray) -> tuple[np.ndarray, list[Label]]:
    """Validate `targets`, and return the index of each in their distinct labels, and those labels."""
    if targets.size != len(targets):
        raise DataError(
            f"Expected one class label per example, got targets of shape {targets.shape}. For multi-label "
            "targets pass loss='hamming', and convert one-hot targets to indices."
        )
    codes, unique_labels = pd.factorize(targets.ravel())
    if np.any(codes < 0):
        raise DataError("Every example needs a target, got a missing value. Remove those examples.")
    labels = unique_labels.tolist()
    for label in labels:
        if _is_fractional(label):
            raise DataError(
                f"Expected class labels, got the target {label!r}. For regression, pass a loss such as "
                "loss={'name': 'absolute_error', 'clip': 10}."
            )
    return codes, labels
