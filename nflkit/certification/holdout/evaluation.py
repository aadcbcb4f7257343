"""A streamed evaluation of any model, which keeps a few numbers per example and none of the inputs.

A model can return labels, probabilities or logits, and one batch may fit several of these. The data is read
only once, so there is one `_LossAccumulator` for each possible output type. Those that a batch rules out are
dropped, and the most restrictive one that remains gives the result.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nflkit.certification.holdout.data import HoldoutData, hash_rows
from nflkit.certification.holdout.outputs import (
    NO_PREDICTION,
    ClassIndex,
    Label,
    OutputTypeError,
    convert_outputs,
    convert_to_numbers,
    has_class_targets,
    list_output_types,
)
from nflkit.certification.holdout.predictors import Predictor, open_predictor
from nflkit.certification.losses import (
    BoundedLoss,
    HammingLoss,
    LossSpec,
    NearTieLoss,
    RangeCheckedLoss,
    ZeroOneLoss,
    convert_to_logits,
    create_loss,
    get_class_count,
)
from nflkit.exceptions import DataError, InputError, UnsupportedModelError


@dataclass(frozen=True)
class ClassPredictions:
    """Each example's true and predicted index in `labels`. An invalid prediction is `NO_PREDICTION`.

    `alternatives` has the runner-up where rounding could change the prediction, and else the prediction.
    """

    labels: list[Label]
    targets: np.ndarray
    predictions: np.ndarray
    alternatives: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    """The result of a model on each held-out example, in the order of `HoldoutData`.

    Attributes:
        loss: The loss that was evaluated.
        loss_range: Its minimum and maximum.
        losses: The loss of each example.
        output_type: How the outputs were read: "labels", "probabilities", "logits" or "values".
        input_hashes: A uint64 hash of each example's inputs, from which a check can find exact copies.
        sha256: Hexadecimal digest of the inputs' and the targets' hashes.
        classes: The true and predicted classes for the loss "error", and otherwise None.
    """

    loss: BoundedLoss
    loss_range: tuple[float, float]
    losses: np.ndarray
    output_type: str
    input_hashes: np.ndarray
    sha256: str
    classes: ClassPredictions | None


def evaluate_model(
    model: Any,
    data: Any,
    loss: LossSpec = "error",
    classes: Sequence[Label] | None = None,
    on_batch: Callable[[Any, np.ndarray], None] | None = None,
) -> Evaluation:
    """Evaluate `model` once on each example of `data`.

    The outputs are read as the first of `list_output_types` that fits every batch.

    Args:
        model: A torch module, a scikit-learn estimator, or a function from a batch of inputs to outputs.
        data: A `HoldoutData`, or anything that `HoldoutData.from_data` accepts.
        loss: Anything that `create_loss` accepts.
        classes: The label of each output column. The default is an estimator's `classes_`, or the indices.
        on_batch: Function that receives the inputs and the targets of each batch before the model does.
    """
    bounded_loss = create_loss(loss)
    examples = HoldoutData.from_data(data)
    input_hashes = []
    target_hasher = hashlib.sha256()
    with open_predictor(model, bounded_loss, classes) as predictor:
        accumulators = [
            _LossAccumulator(predictor, bounded_loss, output_type)
            for output_type in list_output_types(bounded_loss)
        ]
        for inputs, targets in examples.iterate_batches():
            input_hashes.append(hash_rows(inputs, len(targets)))
            target_hasher.update(hash_rows(targets, len(targets)).tobytes())
            if on_batch is not None:
                on_batch(inputs, targets)
            outputs = predictor.compute_outputs(inputs, len(targets))
            accumulators = _update_accumulators(accumulators, outputs, targets)
    all_hashes = np.concatenate(input_hashes)
    sha256 = hashlib.sha256(all_hashes.tobytes() + target_hasher.digest()).hexdigest()
    return accumulators[0].create_evaluation(all_hashes, sha256)


def _update_accumulators(
    accumulators: list["_LossAccumulator"], outputs: np.ndarray, targets: np.ndarray
) -> list["_LossAccumulator"]:
    """Add a batch, and return the accumulators whose output type still fits. Only the first one may raise."""
    for accumulator in accumulators:
        accumulator.update(outputs, targets)
    remaining = [item for item in accumulators if not isinstance(item.error, OutputTypeError)]
    if remaining[0].error is not None:
        raise remaining[0].error
    return remaining


class _LossAccumulator:
    """The losses that result from reading the outputs as `output_type`, or the first `error` in doing so.

    Attributes:
        error: The first `InputError` in `update`, after which batches are ignored. It is stored, because it
            matters only if this output type is selected.
        output_count: Number of outputs per example, which the first `update` sets.
        losses: One array per batch, appended by `update`.
        targets: True class indices, appended likewise for the loss "error" only, as are `predictions` and
            `alternatives`.
    """

    def __init__(self, predictor: Predictor, loss: BoundedLoss, output_type: str) -> None:
        self.predictor = predictor
        self.loss = loss
        self.checked_loss = RangeCheckedLoss(loss)
        self.output_type = output_type
        self.class_index = ClassIndex(predictor.classes)
        self.output_count: int | None = None
        self.error: InputError | None = None
        self.losses: list[np.ndarray] = []
        self.targets: list[np.ndarray] = []
        self.predictions: list[np.ndarray] = []
        self.alternatives: list[np.ndarray] = []

    def update(self, outputs: np.ndarray, targets: np.ndarray) -> None:
        if self.error is not None:
            return
        try:
            self._check_output_count(outputs.shape[1])
            self.losses.append(self._compute_losses(outputs, targets))
        except InputError as error:
            self.error = error

    def create_evaluation(self, input_hashes: np.ndarray, sha256: str) -> Evaluation:
        return Evaluation(
            loss=self.loss,
            loss_range=self.checked_loss.get_range(self.output_count or 1),
            losses=np.concatenate(self.losses),
            output_type=self.output_type,
            input_hashes=input_hashes,
            sha256=sha256,
            classes=self._collect_classes() if self.targets else None,
        )

    def _check_output_count(self, output_count: int) -> None:
        if self.output_count not in (None, output_count):
            raise UnsupportedModelError(
                f"model must return equally many outputs for each batch, got {self.output_count} and then "
                f"{output_count}."
            )
        self.output_count = output_count

    def _compute_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the loss of each example, and record its classes if the loss is the error."""
        if self.output_type == "labels":
            predictions = self.class_index.encode_predictions(outputs)
            return self._record_classes(self.class_index.encode_targets(targets), predictions, predictions)
        output_count = outputs.shape[1]
        numbers = convert_outputs(outputs, self.output_type, isinstance(self.loss, HammingLoss))
        output_tensor = torch.from_numpy(numbers)
        if has_class_targets(self.loss, self.predictor.classes):
            targets = self.class_index.encode_columns(targets, get_class_count(output_count))
        if type(self.loss) is ZeroOneLoss:
            return self._record_classes(targets, *_predict_classes(output_tensor))
        target_tensor = torch.from_numpy(convert_to_numbers(targets, "targets"))
        scores = self.checked_loss.score_batch(output_tensor, target_tensor).double()
        target_rows = target_tensor.double().reshape(len(targets), -1)
        return self.checked_loss.compute_losses(scores, target_rows, output_count).numpy(force=True)

    def _record_classes(
        self, targets: np.ndarray, predictions: np.ndarray, alternatives: np.ndarray
    ) -> np.ndarray:
        """Append a batch's class indices, and return its 0-1 losses."""
        self.targets.append(targets)
        self.alternatives.append(alternatives)
        self.predictions.append(predictions)
        return (targets != predictions).astype(np.float64)

    def _collect_classes(self) -> ClassPredictions:
        labels = self.class_index.labels
        targets = np.concatenate(self.targets)
        predictions = np.concatenate(self.predictions)
        if self.output_type == "labels":
            predicted_labels = [labels[index] for index in set(predictions) - {NO_PREDICTION}]
            target_labels = [labels[index] for index in set(targets)]
            _check_label_overlap(self.predictor.classes or predicted_labels, target_labels)
        stored_labels = [_convert_label(label) for label in labels]
        return ClassPredictions(stored_labels, targets, predictions, np.concatenate(self.alternatives))


def _predict_classes(outputs: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the `predictions` and the `alternatives` of `ClassPredictions`."""
    logits = convert_to_logits(outputs)
    is_finite = logits.isfinite().all(1)
    best_indices = logits.argmax(1)
    runner_up_indices = logits.scatter(1, best_indices[:, None], -torch.inf).argmax(1)
    predictions = best_indices.masked_fill(~is_finite, NO_PREDICTION)
    is_near_tie = is_finite & NearTieLoss().score_batch(outputs, best_indices)
    return predictions.numpy(), torch.where(is_near_tie, runner_up_indices, predictions).numpy()


def _check_label_overlap(model_labels: list[Label], target_labels: list[Label]) -> None:
    """Raise if the model can predict none of the targets, which indicates another label encoding."""
    if model_labels and set(model_labels).isdisjoint(target_labels):
        raise DataError(
            f"The targets, such as {target_labels[:5]}, include none of the model's classes, such as "
            f"{model_labels[:5]}. Encode the targets as in training."
        )


def _convert_label(label: Any) -> Label:
    """Convert `label` to a type that JSON can store."""
    if isinstance(label, np.generic):
        label = label.item()
    return label if isinstance(label, Label) else str(label)
