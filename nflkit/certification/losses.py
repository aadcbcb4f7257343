"""The losses whose expectation a certificate bounds.

A bound needs a loss with a known range. Each loss first maps outputs to one score per example on the device
(`score_batch`), and then validates the targets and converts all scores to losses on the host
(`compute_losses`). A certificate stores a built-in loss as its name and arguments.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from nflkit.certification import bounds
from nflkit.exceptions import DataError, SettingError
from nflkit.utils.validation import get_first_line, require, require_choice

NEAR_TIE_TOLERANCE = 1e-4
RANGE_TOLERANCE = 1e-6  # relative to the width of a loss's range, because scores are rounded to float32


@runtime_checkable
class BoundedLoss(Protocol):
    """A per-example loss whose range is known before the data is seen.

    Evaluation has two phases, so that the host does not synchronize with the device for each batch.
    """

    def get_range(self, output_count: int) -> tuple[float, float]:
        """Return the minimum and maximum loss for a model with `output_count` outputs."""

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Map `outputs` of shape `(examples, output_count)` to one score per example, on their device."""

    def compute_losses(self, scores: Tensor, targets: Tensor, output_count: int) -> Tensor:
        """Validate the `targets` of all examples and convert their `scores` to losses, in CPU float64.

        `scores` and the result have shape `(examples,)`, and `targets` has one row per example.
        """


class ZeroOneLoss:
    """The error of a single-label classifier. A non-finite prediction counts as an error."""

    def get_range(self, output_count: int) -> tuple[float, float]:
        return 0.0, 1.0

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = convert_to_logits(outputs)
        return ~logits.isfinite().all(1) | (logits.argmax(1) != flatten_labels(targets))

    def compute_losses(self, scores: Tensor, targets: Tensor, output_count: int) -> Tensor:
        check_labels(targets, get_class_count(output_count))
        return scores


class NearTieLoss(ZeroOneLoss):
    """Is 1 for an example whose predicted class could change with floating-point rounding, and else 0."""

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        top_logits, second_logits = convert_to_logits(outputs).topk(2).values.unbind(1)
        return top_logits - second_logits <= NEAR_TIE_TOLERANCE * top_logits.abs().clamp(min=1)


@dataclass(frozen=True)
class SmoothedLogLoss:
    """The log loss of `(1 − smoothing) · p + smoothing / classes`, maximal for a non-finite prediction."""

    smoothing: float = 0.01

    def __post_init__(self) -> None:
        is_valid = isinstance(self.smoothing, Real) and 0 < self.smoothing < 1
        require(is_valid, "smoothing", f"must be in the open interval (0, 1), got {self.smoothing!r}.")

    def get_range(self, output_count: int) -> tuple[float, float]:
        return bounds.compute_log_loss_range(get_class_count(output_count), self.smoothing)

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = convert_to_logits(outputs)
        # Labels are validated after the transfer, and an index out of range is fatal on CUDA.
        indices = flatten_labels(targets).long().clamp(0, logits.shape[1] - 1)
        probabilities = logits.softmax(1).gather(1, indices[:, None]).flatten()
        return probabilities.masked_fill(~logits.isfinite().all(1), 0)

    def compute_losses(self, scores: Tensor, targets: Tensor, output_count: int) -> Tensor:
        class_count = get_class_count(output_count)
        check_labels(targets, class_count)
        return -((1 - self.smoothing) * scores + self.smoothing / class_count).log()


@dataclass(frozen=True)
class TopKLoss(ZeroOneLoss):
    """Is 1 unless the label is among the `k` highest outputs. Ties and non-finite outputs count as errors."""

    k: int = 5

    def __post_init__(self) -> None:
        is_valid = isinstance(self.k, Integral) and self.k >= 1
        require(is_valid, "k", f"must be an integer of at least 1, got {self.k!r}.")

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = convert_to_logits(outputs)
        class_count = logits.shape[1]
        require(self.k < class_count, "k", f"must be below the class count {class_count}, got {self.k}.")
        indices = flatten_labels(targets).long().clamp(0, class_count - 1)
        label_logits = logits.gather(1, indices[:, None])
        ranks = (logits >= label_logits).sum(1)
        return ~logits.isfinite().all(1) | (ranks > self.k)


@dataclass(frozen=True)
class HammingLoss:
    """The fraction of an example's binary labels that are wrong, given one logit per label.

    A label is predicted if its probability exceeds `threshold`. A non-finite logit counts as wrong.
    """

    threshold: float = 0.5

    def __post_init__(self) -> None:
        is_valid = isinstance(self.threshold, Real) and 0 < self.threshold < 1
        require(is_valid, "threshold", f"must be in the open interval (0, 1), got {self.threshold!r}.")

    def get_range(self, output_count: int) -> tuple[float, float]:
        return 0.0, 1.0

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        predictions = outputs > math.log(self.threshold / (1 - self.threshold))
        is_wrong = predictions != _reshape_targets(targets, outputs).bool()
        return (is_wrong | ~outputs.isfinite()).sum(1)

    def compute_losses(self, scores: Tensor, targets: Tensor, output_count: int) -> Tensor:
        invalid_targets = targets[(targets != 0) & (targets != 1)]
        if len(invalid_targets):
            raise DataError(f"Multi-label targets must be 0 or 1, got {invalid_targets[0].item():g}.")
        return scores / output_count


@dataclass(frozen=True)
class SubsetLoss(HammingLoss):
    """Is 1 if any of an example's binary labels is wrong, as `HammingLoss` defines it, and else 0."""

    def compute_losses(self, scores: Tensor, targets: Tensor, output_count: int) -> Tensor:
        return (super().compute_losses(scores, targets, output_count) > 0).double()


@dataclass(frozen=True)
class AbsoluteErrorLoss:
    """`min(|output − target|, clip)`, averaged over the outputs. A non-finite output has the error `clip`."""

    clip: float

    def __post_init__(self) -> None:
        is_valid = isinstance(self.clip, Real) and 0 < self.clip < math.inf
        require(is_valid, "clip", f"must be finite and above 0, got {self.clip!r}.")

    def get_range(self, output_count: int) -> tuple[float, float]:
        return 0.0, float(self.clip)

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _compute_absolute_errors(outputs, targets).clamp(max=self.clip).mean(1)

    def compute_losses(self, scores: Tensor, targets: Tensor, output_count: int) -> Tensor:
        _check_finite_targets(targets)
        return scores


@dataclass(frozen=True)
class SquaredErrorLoss(AbsoluteErrorLoss):
    """`min(|output − target|, clip)²`, averaged over the outputs. `clip` is in the unit of the targets."""

    def get_range(self, output_count: int) -> tuple[float, float]:
        return 0.0, float(self.clip) ** 2

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _compute_absolute_errors(outputs, targets).clamp(max=self.clip).square().mean(1)


@dataclass(frozen=True)
class ToleranceLoss:
    """Is 1 if any output is non-finite or differs from its target by more than `tolerance`, and else 0."""

    tolerance: float

    def __post_init__(self) -> None:
        is_valid = isinstance(self.tolerance, Real) and 0 <= self.tolerance < math.inf
        require(is_valid, "tolerance", f"must be finite and at least 0, got {self.tolerance!r}.")

    def get_range(self, output_count: int) -> tuple[float, float]:
        return 0.0, 1.0

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (_compute_absolute_errors(outputs, targets) > self.tolerance).any(1)

    def compute_losses(self, scores: Tensor, targets: Tensor, output_count: int) -> Tensor:
        _check_finite_targets(targets)
        return scores


@dataclass(frozen=True)
class RangeCheckedLoss:
    """Wrapper that rejects values of `loss` outside its range, for which a bound would be invalid."""

    loss: BoundedLoss

    def get_range(self, output_count: int) -> tuple[float, float]:
        min_loss, max_loss = self.loss.get_range(output_count)
        require(
            -math.inf < min_loss < max_loss < math.inf,
            "loss",
            f"get_range must return a finite minimum below a finite maximum, got ({min_loss}, {max_loss}).",
        )
        return min_loss, max_loss

    def score_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scores = self.loss.score_batch(outputs, targets)
        _check_loss_shape("score_batch", scores, example_count=len(outputs))
        return scores

    def compute_losses(self, scores: Tensor, targets: Tensor, output_count: int) -> Tensor:
        min_loss, max_loss = self.get_range(output_count)
        losses = self.loss.compute_losses(scores, targets, output_count).double()
        _check_loss_shape("compute_losses", losses, example_count=len(scores))
        clamped_losses = losses.clamp(min_loss, max_loss)
        is_in_range = (losses - clamped_losses).abs() <= RANGE_TOLERANCE * (max_loss - min_loss)
        require(
            bool(is_in_range.all()),
            "loss",
            f"values must be in its range [{min_loss:g}, {max_loss:g}], got values from {losses.min():g} to "
            f"{losses.max():g}. Clamp them in compute_losses, or correct get_range.",
        )
        return clamped_losses


# For each stored name: the class, and its description in a claim, which is formatted with its arguments.
BUILTIN_LOSSES: dict[str, tuple[type, str]] = {
    "error": (ZeroOneLoss, "error"),
    "top_k": (TopKLoss, "top-{k} error"),
    "log_loss": (SmoothedLogLoss, "mean log loss (in nats, with smoothing {smoothing:g})"),
    "hamming": (HammingLoss, "fraction of wrong labels (at threshold {threshold:g})"),
    "subset": (SubsetLoss, "fraction of examples with a wrong label (at threshold {threshold:g})"),
    "absolute_error": (AbsoluteErrorLoss, "mean absolute error (each error clipped at {clip:g})"),
    "squared_error": (SquaredErrorLoss, "mean squared error (each error clipped at {clip:g})"),
    "tolerance": (ToleranceLoss, "fraction of predictions that are off by more than {tolerance:g}"),
}
CUSTOM_LOSS_NAME = "custom"
BINARY_LOSS_TYPES = (ZeroOneLoss, TopKLoss, SubsetLoss, ToleranceLoss)  # exact types, not their subclasses
LossSpec = str | Mapping[str, Any] | BoundedLoss


def create_loss(spec: LossSpec) -> BoundedLoss:
    """Create a loss from its name, or from a mapping such as `{"name": "top_k", "k": 3}`.

    Args:
        spec: A key of `BUILTIN_LOSSES`, a mapping with that `name` and the loss's arguments, or a
            `BoundedLoss`, which is returned unchanged.

    Raises:
        SettingError: If the name is unknown, or an argument is missing, unknown or out of range.
    """
    if isinstance(spec, BoundedLoss) and not isinstance(spec, type):
        return spec
    if not isinstance(spec, str | Mapping):
        raise SettingError(
            "loss",
            f"must be a BoundedLoss instance or one of {', '.join(BUILTIN_LOSSES)}, got {spec!r}. "
            "A bound needs a loss with a known range.",
        )
    arguments: dict[str, Any] = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = arguments.pop("name", None)
    require_choice(name, BUILTIN_LOSSES, "loss")
    loss_type, _ = BUILTIN_LOSSES[name]
    try:
        return loss_type(**arguments)
    except TypeError as error:
        raise SettingError(
            "loss",
            f"{name!r} got the arguments {arguments} ({get_first_line(error)}). Pass a mapping with the "
            "name and the arguments, such as {'name': 'absolute_error', 'clip': 10}.",
        ) from error


def serialize_loss(loss: BoundedLoss) -> dict[str, Any]:
    """Return the JSON record from which `create_loss` rebuilds a built-in loss.

    Any other loss gives `{"name": "custom", "class": ...}`, which cannot be rebuilt.
    """
    for name, (loss_type, _) in BUILTIN_LOSSES.items():
        if type(loss) is loss_type:
            arguments = vars(loss)
            return {"name": name} | {key: _convert_to_builtin(value) for key, value in arguments.items()}
    return {"name": CUSTOM_LOSS_NAME, "class": type(loss).__name__}


def describe_loss(record: Mapping[str, Any]) -> str:
    """Return the noun phrase for the expectation of the loss that `serialize_loss` stored as `record`."""
    if record["name"] == CUSTOM_LOSS_NAME:
        return f"mean {record['class']}"
    _, description = BUILTIN_LOSSES[record["name"]]
    return description.format_map(record)


def _convert_to_builtin(number: Any) -> int | float:
    return int(number) if isinstance(number, Integral) else float(number)


def _reshape_targets(targets: Tensor, outputs: Tensor) -> Tensor:
    """Return `targets` in the shape of `outputs`, without broadcasting."""
    target_rows = targets.reshape(len(targets), -1)
    if target_rows.shape != outputs.shape:
        raise DataError(
            f"Expected one target per output, of shape {tuple(outputs.shape)}, got targets of shape "
            f"{tuple(targets.shape)}."
        )
    return target_rows


def _compute_absolute_errors(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return `|outputs − targets|`, with infinity in place of NaN."""
    target_rows = _reshape_targets(targets, outputs)
    errors = (outputs - target_rows.to(torch.result_type(outputs, target_rows))).abs()
    return errors.masked_fill(errors.isnan(), math.inf)


def _check_finite_targets(targets: Tensor) -> None:
    invalid_targets = targets[~targets.isfinite()]
    if len(invalid_targets):
        raise DataError(
            f"Regression targets must be finite, got {invalid_targets[0].item():g}. Remove those examples."
        )


def _check_loss_shape(method_name: str, values: Tensor, example_count: int) -> None:
    require(
        values.shape == (example_count,),
        "loss",
        f"{method_name} must return shape ({example_count},), got {tuple(values.shape)}.",
    )


def get_class_count(output_count: int) -> int:
    """Return the number of classes. A single output is the logit of a binary classifier."""
    return max(2, output_count)


def convert_to_logits(outputs: Tensor) -> Tensor:
    """Expand a single logit per example to two classes."""
    return torch.cat([torch.zeros_like(outputs), outputs], 1) if outputs.shape[1] == 1 else outputs


def flatten_labels(targets: Tensor) -> Tensor:
    if targets.numel() != len(targets):
        raise DataError(
            f"Expected one class index per example, of shape ({len(targets)},), got labels of shape "
            f"{tuple(targets.shape)}."
        )
    return targets.flatten()


def check_labels(labels: Tensor, class_count: int) -> None:
    """Raise `DataError` unless all `labels` are integers from 0 to `class_count − 1`."""
    fractional = labels[labels != labels.round()]
    if len(fractional):
        raise DataError(f"Expected one class index per example, got the label {fractional[0].item():g}.")
    if labels.min() < 0 or labels.max() >= class_count:
        raise DataError(
            f"Labels must be from 0 to {class_count - 1} for a module with {class_count} classes, got labels "
            f"from {int(labels.min())} to {int(labels.max())}."
        )
