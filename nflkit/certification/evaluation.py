"""Evaluation of a classifier's errors in eval mode and float32.

Every metric is a `BoundedLoss`, which gives a score per example on the device and converts the scores to
losses on the host. `predict` is a function from the module and the inputs of a batch to its outputs. A near
tie is an example whose two highest logits are so close that another machine could predict another class.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nflkit import _compat
from nflkit.certification.bound_config import ErrorCounts
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.losses import (
    BoundedLoss,
    NearTieLoss,
    RangeCheckedLoss,
    SmoothedLogLoss,
    ZeroOneLoss,
    convert_to_logits,
    get_class_count,
)
from nflkit.exceptions import DataError, UnsupportedModelError
from nflkit.utils.validation import get_first_line

Predict = Callable[[Any, Any], Any]


def call_module(module: Any, inputs: Any) -> Any:
    """Call `module` or, if it does not override Lightning's `forward`, its only child with parameters."""
    parameterized_children = [
        child for child in module.children() if next(child.parameters(), None) is not None
    ]
    if _compat.is_lightning_default(type(module).forward) and len(parameterized_children) == 1:
        module = parameterized_children[0]
    return module(**inputs) if isinstance(inputs, Mapping) else module(inputs)


@contextmanager
def use_float32_inference(module: nn.Module) -> Iterator[None]:
    """Disable gradients, autocast and TF32, so that inference runs in IEEE float32."""
    with _disable_tf32(), torch.no_grad(), torch.autocast(get_device(module).type, enabled=False):
        yield


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Set both `fp32_precision` and the legacy flags, whose getters raise while the two disagree."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    # `cudnn` comes first: it is the setting that CUDA's operations inherit.
    backends = [cudnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]
    backends += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn_allows_tf32 = cudnn.allow_tf32
    except RuntimeError:  # the legacy flag disagrees with "ieee"
        cudnn_allows_tf32 = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.allow_tf32 = cudnn_allows_tf32
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = "none"  # inherit, if that gives the saved value
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def get_device(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def compute_output(module: nn.Module, predict: Predict, inputs: Any) -> Any:
    """Call `predict`, and extract the logits from a mapping or a tuple."""
    try:
        output = predict(module, inputs)
    except (NotImplementedError, RuntimeError, TypeError) as error:
        hint = "Pass predict=, a function of the module and the inputs that returns logits."
        raise UnsupportedModelError(
            f"The module cannot be called on its inputs ({get_first_line(error)}). {hint}"
        ) from error
    if isinstance(output, Mapping):
        return output["logits"]
    return output[0] if isinstance(output, tuple) else output


def compute_output_matrix(module: nn.Module, predict: Predict, inputs: Any, batch_size: int) -> Tensor:
    """Return float32 outputs of shape `(batch_size, output_count)`."""
    output = compute_output(module, predict, inputs)
    if not isinstance(output, Tensor) or output.ndim not in (1, 2) or len(output) != batch_size:
        received = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise UnsupportedModelError(
            f"The module must return one row of logits for each of {batch_size} examples, got {received}. "
            "Pass predict= if forward does not."
        )
    return output.float().view(batch_size, -1)


def compute_logits(module: nn.Module, predict: Predict, inputs: Any, batch_size: int) -> Tensor:
    """Return logits of shape `(batch_size, classes)`. A single logit is expanded to two classes."""
    return convert_to_logits(compute_output_matrix(module, predict, inputs, batch_size))


@dataclass(frozen=True)
class LossTotals:
    """The sum of each loss over the examples, and their flattened `targets` as one row per example."""

    totals: list[float]
    targets: Tensor
    output_count: int


def evaluate_losses(
    module: nn.Module, predict: Predict, data: EvaluationSet, losses: Sequence[BoundedLoss]
) -> LossTotals:
    """Sum each of `losses` over `data` for `module`, which must be in eval mode.

    The scores stay on the module's device until the last batch, and are copied to the host in one transfer.
    """
    output_count = 0
    batches = []
    with use_float32_inference(module):
        for inputs, targets in data.iterate_target_batches(get_device(module)):
            outputs = compute_output_matrix(module, predict, inputs, len(targets))
            output_count = outputs.shape[1]
            scores = torch.stack([loss.score_batch(outputs, targets).float() for loss in losses], 1)
            target_rows = targets.float().reshape(len(targets), -1)  # (batch_size, target_count)
            batches.append(torch.cat([scores, target_rows], dim=1))  # (batch_size, loss_count + target_count)
    host_rows = torch.cat(batches).cpu().double()
    scores, targets = host_rows.tensor_split([len(losses)], dim=1)
    if len(targets) != len(data):
        raise DataError(
            "The collate function must keep each example once, "
            f"but turned {len(data):,} into {len(targets):,}."
        )
    totals = [0.0] * len(losses)
    for index, loss in enumerate(losses):
        values = loss.compute_losses(scores[:, index].contiguous(), targets, output_count)
        for batch_values in values.split([len(batch) for batch in batches]):
            totals[index] += math.fsum(batch_values.tolist())
    return LossTotals(totals, targets, output_count)


def count_errors(
    module: nn.Module, predict: Predict, data: EvaluationSet, smoothing: float | None = None
) -> ErrorCounts:
    """Count the errors of the classifier `module`, which must be in eval mode, on `data`."""
    losses: list[BoundedLoss] = [ZeroOneLoss(), NearTieLoss()]
    if smoothing is not None:
        losses.append(SmoothedLogLoss(smoothing))
    result = evaluate_losses(module, predict, data, losses)
    error_count, near_tie_count, *log_loss_totals = result.totals
    class_sizes = result.targets.flatten().long().bincount()
    return ErrorCounts(
        example_count=len(data),
        error_count=int(error_count),
        near_tie_count=int(near_tie_count),
        class_count=get_class_count(result.output_count),
        log_loss=log_loss_totals[0] / len(data) if log_loss_totals else None,
        largest_class_size=int(class_sizes.max()),
        is_balanced=_are_targets_balanced(result.targets),
    )


def evaluate_model(
    module: nn.Module,
    predict: Predict,
    data: EvaluationSet,
    loss: BoundedLoss | None,
    smoothing: float | None = None,
) -> ErrorCounts:
    """Sum `loss` over `data`, or count the classification errors if `loss` is None."""
    if loss is None:
        return count_errors(module, predict, data, smoothing)
    result = evaluate_losses(module, predict, data, [RangeCheckedLoss(loss)])
    min_loss, max_loss = loss.get_range(result.output_count)
    return ErrorCounts(
        example_count=len(data),
        error_count=result.totals[0],
        near_tie_count=0,
        class_count=get_class_count(result.output_count),
        log_loss=None,
        largest_class_size=None,
        loss_range=(float(min_loss), float(max_loss)),
        is_balanced=_are_targets_balanced(result.targets),
    )


def _are_targets_balanced(targets: Tensor) -> bool:
    _, class_sizes = targets[:, 0].unique(return_counts=True)
    return len(class_sizes.unique()) == 1
