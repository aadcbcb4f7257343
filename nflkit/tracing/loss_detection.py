"""Detection of the prediction, its readout and its targets in a trace.

A *trace* lists the module, function and loss calls of one training step. A *readout* is the activation and
the class axis with which a loss interprets the prediction. The prediction is the first of these that the
trace has:

1. The input of a registered loss, that is, one in `LOSS_SPECS`.
2. The input of a softmax or sigmoid after the last trained module.
3. The output of that module.

A module that returns logits with their own loss takes precedence over losses without a softmax. If the
prediction is a matrix of similarities between examples, the underlying embedding replaces it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nflkit.functional.readout import Readout
from nflkit.tracing.loss_registry import LOSS_SPECS
from nflkit.tracing.replay import find_ancestor_calls
from nflkit.tracing.similarity import find_embedding
from nflkit.tracing.supervision import MixedTargets, Supervision, normalize_target
from nflkit.tracing.tracer import TracedCall, TracedLoss, Tracer
from nflkit.utils.pytree import LABEL_KEYS, get_main_output, iterate_named_tensors, list_tensors

_LABEL_KEYS = [(key,) for key in (*LABEL_KEYS, 1)]  # 1 is the index in an `(inputs, labels)` batch
# These take log-probabilities, but their targets are not labels, so a registered loss takes precedence.
_LOG_PROBABILITY_LOSSES = ("ctc_loss", "kl_div")


@dataclass(frozen=True)
class DetectedPrediction:
    """A prediction found in a trace.

    Attributes:
        prediction: The tensor that the step's loss receives, or the embedding under a contrastive loss.
        calls: The calls that produce it.
        supervision: Its readout and its targets, as far as the trace shows them.
        inner_loss_call: The module call that returns the prediction, if it also returns a loss.
    """

    prediction: Tensor
    calls: list[TracedCall]
    supervision: Supervision
    inner_loss_call: TracedCall | None = None


def detect_prediction(tracer: Tracer) -> DetectedPrediction | None:
    """Return the prediction of the step's main loss, or None if the step calls no trained module."""
    detected = _detect_loss_input(tracer)
    if detected is None:
        return None
    has_batch_targets = any(_has_batch_target(tracer, loss) for loss in tracer.losses)
    has_synthetic_labels = detected.supervision.has_class_indices and not has_batch_targets
    embedding = find_embedding(detected.calls, tracer.batch_tensors, has_synthetic_labels)
    if embedding is None:
        return detected
    return DetectedPrediction(*embedding, Supervision(Readout("identity")))


def detect_from_call(
    tracer: Tracer, call: TracedCall, is_classifier: bool = False
) -> DetectedPrediction | None:
    """Detect the prediction among the outputs of a module, without a traced loss.

    Args:
        tracer: The tracer that recorded the step.
        call: The module's call.
        is_classifier: Whether the output is known to hold class scores.

    Returns:
        The prediction, or None if the call returns no non-scalar floating-point tensor.
    """
    prediction = get_main_output(call.output)
    if prediction is None:
        return None
    calls = find_ancestor_calls(prediction, tracer.calls) or [call]
    supervision = _infer_supervision(tracer, call, prediction, is_classifier)
    return DetectedPrediction(prediction, calls, supervision, call if _returns_loss(call) else None)


def create_softmax_readout(prediction: Tensor) -> Readout:
    """Return the conventional readout: the class axis is 1 for images, and the last for sequences."""
    return Readout("softmax", class_axis=1 if prediction.ndim > 3 else -1)


def _detect_loss_input(tracer: Tracer) -> DetectedPrediction | None:
    """Detect the prediction from a registered loss, else from a softmax or sigmoid, else the last module."""
    if not tracer.losses:
        return _detect_without_loss(tracer)
    if not any(map(_is_softmax_loss, tracer.losses)):
        # Beside a module that returns logits and their loss, a traced loss is auxiliary.
        for call in tracer.calls:
            if _is_trained_module_call(call) and _returns_loss(call) and _returns_logits(call):
                return detect_from_call(tracer, call)
    return _detect_from_loss(tracer, _select_main_loss(tracer))


def _detect_without_loss(tracer: Tracer) -> DetectedPrediction | None:
    """Detect the input of a softmax or sigmoid after the last trained module, else that module's output."""
    module_indices = [index for index, call in enumerate(tracer.calls) if _is_trained_module_call(call)]
    if not module_indices:
        return None
    last_index = module_indices[-1]
    for index, call in enumerate(tracer.calls[last_index:], start=last_index):
        readout = _detect_output_activation(call)
        if readout is not None and call.args[0].requires_grad:
            logits = call.args[0]
            supervision = Supervision(readout, _find_batch_labels(tracer, logits, readout))
            return DetectedPrediction(logits, find_ancestor_calls(logits, tracer.calls[:index]), supervision)
    is_classifier = any(call.name in _LOG_PROBABILITY_LOSSES for call in tracer.calls[last_index:])
    return detect_from_call(tracer, tracer.calls[last_index], is_classifier)


def _select_main_loss(tracer: Tracer) -> TracedLoss:
    """Select the first softmax loss, if any, and then the highest-ranked loss of the same prediction."""
    softmax_losses = [loss for loss in tracer.losses if _is_softmax_loss(loss)]
    supervised_losses = [loss for loss in softmax_losses if _has_batch_target(tracer, loss)]
    prediction = (supervised_losses or softmax_losses or tracer.losses)[0].prediction
    candidates = [loss for loss in tracer.losses if loss.prediction is prediction]
    return max(candidates, key=lambda loss: _rank_loss(tracer, loss))


def _rank_loss(tracer: Tracer, loss: TracedLoss) -> tuple[bool, ...]:
    """Rank classification above regression, data above other targets, and hard above soft labels."""
    is_classification = LOSS_SPECS[loss.function].readout.outputs != "identity"
    has_hard_labels = not loss.targets[0][1].is_floating_point()
    return _is_softmax_loss(loss), is_classification, _has_batch_target(tracer, loss), has_hard_labels


def _is_softmax_loss(loss: TracedLoss) -> bool:
    return LOSS_SPECS[loss.function].readout.outputs == "softmax"


def _has_batch_target(tracer: Tracer, loss: TracedLoss) -> bool:
    """Whether the first target of `loss` derives from the batch, as opposed to being generated."""
    return id(loss.targets[0][1]) in tracer.batch_tensors


def _detect_from_loss(tracer: Tracer, loss: TracedLoss) -> DetectedPrediction:
    """Detect the input of `loss` as the prediction, with the targets that it determines unambiguously."""
    readout = LOSS_SPECS[loss.function].readout
    calls = find_ancestor_calls(loss.prediction, tracer.calls[: loss.call_index])
    if calls and calls[-1].name == "__getitem__" and list_tensors(calls[-1].args[1:]):
        # The row count of `logits[mask]` depends on the data, so the prediction is `logits`.
        logits = calls[-1].args[0]
        supervision = Supervision(Readout(readout.outputs))
        return DetectedPrediction(logits, find_ancestor_calls(logits, calls[:-1]), supervision)
    targets = [] if _has_competing_target(tracer, loss) else _get_aligned_targets(loss)
    supervision = Supervision(readout, targets, loss.function, loss.options, loss.output)
    return DetectedPrediction(loss.prediction, calls, supervision)


def _has_competing_target(tracer: Tracer, loss: TracedLoss) -> bool:
    """Whether a loss of equal rank gives the prediction another target, as in a custom mixup."""
    for other in tracer.losses:
        if other is loss or other.prediction is not loss.prediction:
            continue
        has_same_target = other.targets[0][1].is_set_to(loss.targets[0][1])
        if not has_same_target and _rank_loss(tracer, other) == _rank_loss(tracer, loss):
            return True
    return False


def _get_aligned_targets(loss: TracedLoss) -> MixedTargets:
    """Return the loss's targets, unless they are neither class indices nor shaped like the prediction."""
    targets = [
        (weight, normalize_target(target, loss.function, loss.options)) for weight, target in loss.targets
    ]
    first_target = targets[0][1]
    has_class_indices = _is_softmax_loss(loss) and not first_target.is_floating_point()
    return targets if has_class_indices or first_target.shape == loss.prediction.shape else []


def _infer_supervision(
    tracer: Tracer, call: TracedCall, prediction: Tensor, is_classifier: bool
) -> Supervision:
    """Infer the readout and the targets of a module's output from names and shapes."""
    if prediction.ndim < 2 or prediction.shape[-1] < 2:
        return Supervision(Readout("identity"))
    labels = call.kwargs.get("labels")
    if isinstance(labels, Tensor) and labels.is_floating_point() and labels.shape == prediction.shape:
        return Supervision(Readout("sigmoid"), [(1.0, labels)])
    readout = create_softmax_readout(prediction)
    targets = _find_batch_labels(tracer, prediction, readout)
    if is_classifier or _returns_logits(call) or (targets and _returns_loss(call)):
        return Supervision(readout, targets)
    return Supervision(Readout("identity"))


def _is_trained_module_call(call: TracedCall) -> bool:
    output = None if call.module is None else get_main_output(call.output)
    return output is not None and output.requires_grad


def _returns_loss(call: TracedCall) -> bool:
    return any(tensor.ndim == 0 for tensor in list_tensors(call.output))


def _returns_logits(call: TracedCall) -> bool:
    return any(key == ("logits",) for key, _ in iterate_named_tensors(call.output))


def _detect_output_activation(call: TracedCall) -> Readout | None:
    """Return the readout that `call` applies if it is a softmax or a sigmoid, or else None."""
    if call.name in ("sigmoid", "logsigmoid", "log_sigmoid") and call.args:
        return Readout("sigmoid")
    if call.name in ("softmax", "log_softmax") and call.args:
        axis = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
        return Readout("softmax", class_axis=1 if axis is None else axis)
    return None


def _find_batch_labels(tracer: Tracer, prediction: Tensor, readout: Readout) -> MixedTargets:
    """Find one class index per example under a common key. Token labels may be shifted, so skip them."""
    if readout.outputs != "softmax" or prediction.ndim != 2:
        return []
    for key, tensor in iterate_named_tensors(tracer.batch):
        has_class_indices = tensor.dtype == torch.long and tensor.shape == prediction.shape[:1]
        if has_class_indices and key[-1:] in _LABEL_KEYS:
            return tracer.rewriter.get_weighted_targets(tensor)
    return []
