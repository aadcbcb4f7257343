"""Detection of a loss that a module computes in its own `forward`, as Hugging Face models do.

The tracer does not see the body of a module. The module's call is therefore repeated once per fit with its
losses recorded, to find which argument holds the labels and how they are aligned with the prediction.
Each combination of argument, class axis and shift is tried, until one reproduces a recorded loss's terms.

A *registered* loss is one in `LOSS_SPECS`. A *readout* is the activation and the class axis with which a loss
interprets the prediction.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nflkit.functional.readout import Readout
from nflkit.tracing.loss_registry import LOSS_SPECS
from nflkit.tracing.supervision import Supervision, normalize_target
from nflkit.tracing.tracer import IGNORE_INDEX, TracedCall
from nflkit.utils.module_state import disable_logging, disable_side_effects
from nflkit.utils.pytree import LABEL_KEYS, KeyPath, get_main_output, iterate_named_tensors
from nflkit.utils.random import fork_torch_rng


class _LossCall(NamedTuple):
    function: Callable
    prediction: Tensor
    target: Tensor
    options: dict[str, Any]


class _LossRecorder(TorchFunctionMode):
    """Appends each call of a registered loss within the block to `loss_calls`."""

    def __init__(self) -> None:
        super().__init__()
        self.loss_calls: list[_LossCall] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in LOSS_SPECS:
            self.loss_calls.append(_LossCall(func, args[0], args[1], kwargs))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class InnerLoss:
    """A loss inside a module, described in terms of the module's arguments and its main output.

    Attributes:
        function: The registered loss function.
        options: Its keyword arguments.
        readout: The activation and the class axis of the module's main output.
        label_key: Key path of the labels in the `(args, kwargs)` of the module's call.
        is_shifted: Whether each position predicts the label of the next, as in a causal language model.
    """

    function: Callable
    options: dict[str, Any]
    readout: Readout
    label_key: KeyPath
    is_shifted: bool

    def align_target(self, call: TracedCall, prediction: Tensor) -> Tensor | None:
        """Return the labels of `call` aligned with `prediction`, or None if it has none of that size."""
        labels = dict(iterate_named_tensors((call.args, call.kwargs))).get(self.label_key)
        if labels is None:
            return None
        target = normalize_target(labels.to(prediction.device), self.function, self.options)
        shape = list(prediction.shape)
        if self.readout.outputs == "softmax" and not target.is_floating_point():
            del shape[self.readout.class_axis]
        if target.numel() != torch.Size(shape).numel():
            return None
        target = target.reshape(shape)
        return F.pad(target[..., 1:], (0, 1), value=IGNORE_INDEX) if self.is_shifted else target

    def create_supervision(self, call: TracedCall, prediction: Tensor) -> Supervision:
        """Describe this loss with the labels of `call` as its targets."""
        target = self.align_target(call, prediction)
        targets = [] if target is None else [(1.0, target)]
        return Supervision(self.readout, targets, self.function, self.options)


class InnerLossCache:
    """The inner loss of each module, which is detected on the first batch that has a valid label."""

    def __init__(self) -> None:
        self._losses: dict[int, InnerLoss | None] = {}

    def find_loss(self, call: TracedCall, prediction: Tensor) -> InnerLoss | None:
        """Return the loss that the module of `call` applies to `prediction`, or None if it has none."""
        key = id(call.module)
        if key in self._losses:
            return self._losses[key]
        loss_calls, repeated_prediction = _record_losses(call, prediction.device)
        if loss_calls and not any(map(_has_valid_target, loss_calls)):
            return None
        self._losses[key] = _match_loss(call, loss_calls, repeated_prediction)
        return self._losses[key]


def _record_losses(call: TracedCall, device: torch.device) -> tuple[list[_LossCall], Tensor | None]:
    """Repeat `call` without side effects. Return its loss calls and its main output."""
    assert call.module is not None
    with (
        torch.no_grad(),
        fork_torch_rng(0, device),
        disable_side_effects(call.module),
        disable_logging(call.module),
        torch.compiler.set_stance("force_eager"),
        _LossRecorder() as recorder,
    ):
        output = call.function(*call.args, **call.kwargs)
    return recorder.loss_calls, get_main_output(output)


def _has_valid_target(loss_call: _LossCall) -> bool:
    target = normalize_target(loss_call.target, loss_call.function, loss_call.options)
    return bool((target != IGNORE_INDEX).any())


def _match_loss(call: TracedCall, loss_calls: list[_LossCall], prediction: Tensor | None) -> InnerLoss | None:
    """Return the first candidate whose labels and `prediction` give the terms of one of `loss_calls`."""
    if prediction is None:
        return None
    for loss_call in filter(_has_valid_target, loss_calls):
        target = normalize_target(loss_call.target, loss_call.function, loss_call.options)
        expected = _list_loss_terms(loss_call.prediction, target, LOSS_SPECS[loss_call.function].readout)
        for candidate in _iterate_candidates(call, loss_call, prediction):
            aligned_target = candidate.align_target(call, prediction)
            if aligned_target is None or aligned_target.is_floating_point() != target.is_floating_point():
                continue
            actual = _list_loss_terms(prediction, aligned_target, candidate.readout)
            if actual.shape == expected.shape and torch.allclose(actual, expected, rtol=0, atol=1e-4):
                return candidate
    return None


def _iterate_candidates(call: TracedCall, loss_call: _LossCall, prediction: Tensor) -> Iterator[InnerLoss]:
    """Yield each combination of label argument, class axis and shift."""
    keys = [key for key, _ in iterate_named_tensors((call.args, call.kwargs))]
    # In a batch without padding, `input_ids` may equal `labels`.
    keys.sort(key=lambda key: key[-1] not in LABEL_KEYS)
    readout = LOSS_SPECS[loss_call.function].readout
    layouts = [(readout, False)]
    if readout.outputs == "softmax":
        layouts = [(Readout("softmax", -1), False)]
        if prediction.ndim > 2:
            layouts += [(Readout("softmax", 1), False), (Readout("softmax", -1), True)]
    for key in keys:
        for candidate_readout, is_shifted in layouts:
            yield InnerLoss(loss_call.function, loss_call.options, candidate_readout, key, is_shifted)


def _list_loss_terms(prediction: Tensor, target: Tensor, readout: Readout) -> Tensor:
    """Return a `(prediction, target)` row for each term of a loss, whatever the layout of its arguments.

    With class indices, ignored positions are omitted and a prediction is represented by its largest
    log-probability, which is the same for logits and for their `log_softmax`.
    """
    prediction = prediction.float()
    if readout.outputs == "softmax" and not target.is_floating_point():
        axis = min(readout.class_axis, prediction.ndim - 1)
        prediction = prediction.amax(axis) - prediction.logsumexp(axis)
    if prediction.numel() != target.numel():  # the loss broadcasts its arguments
        return prediction.new_empty(0)
    terms = torch.stack([prediction.flatten(), target.flatten().float()], dim=1)
    return terms[target.flatten() != IGNORE_INDEX]
