"""One calling convention for torch modules, scikit-learn estimators and functions.

`open_predictor` selects the method to call for the loss, and sets up inference. The resulting `Predictor`
maps any batch of inputs to a NumPy array with one row per example.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nflkit import _compat
from nflkit.certification.evaluation import call_module, use_float32_inference
from nflkit.certification.holdout.data import convert_to_array
from nflkit.certification.losses import BoundedLoss, HammingLoss, ZeroOneLoss
from nflkit.exceptions import InputError, UnsupportedModelError
from nflkit.utils.validation import get_first_line


@dataclass(frozen=True)
class Predictor:
    """A `function` from a batch of inputs to outputs, with the `classes` of its columns if they are known."""

    function: Callable[[Any], Any]
    classes: list[Any] | None = None

    def compute_outputs(self, inputs: Any, example_count: int) -> np.ndarray:
        """Return the outputs for `inputs`, of shape `(example_count, output_count)`."""
        try:
            outputs = self.function(inputs)
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedModelError(
                f"model cannot be called on a batch of type {type(inputs).__name__} "
                f"({get_first_line(error)}). Pass a trained model, or a function from a batch to its outputs."
            ) from error
        if isinstance(outputs, Mapping) and "logits" in outputs:
            outputs = outputs["logits"]
        elif isinstance(outputs, tuple) and outputs and isinstance(outputs[0], Tensor):
            outputs = outputs[0]
        array = convert_to_array(outputs)
        if example_count == 1 and array.ndim < 2:  # `squeeze()` removes the batch dimension too
            array = array.reshape(1, -1)
        if array.ndim not in (1, 2) or len(array) != example_count or array.size == 0:
            raise UnsupportedModelError(
                f"model must return shape ({example_count},) or ({example_count}, outputs) for "
                f"{example_count} examples, got {type(outputs).__name__} of shape {array.shape}."
            )
        return array.reshape(example_count, -1)


@contextmanager
def open_predictor(model: Any, loss: BoundedLoss, classes: Sequence[Any] | None) -> Iterator[Predictor]:
    """Yield the predictor of `model` that `loss` needs. A module is in eval mode during the block."""
    class_list = None if classes is None else convert_to_array(classes).tolist()
    if isinstance(model, nn.Module):
        with _use_inference_mode(model):
            yield Predictor(partial(_call_on_device, model), class_list)
    elif hasattr(model, "predict") and not isinstance(model, type):
        yield _create_estimator_predictor(model, loss, class_list)
    elif callable(model):
        with torch.no_grad():
            yield Predictor(model, class_list)
    else:
        raise UnsupportedModelError(
            "model must be a torch module, a scikit-learn estimator, a function or a run, got "
            f"{type(model).__name__}."
        )


def _create_estimator_predictor(estimator: Any, loss: BoundedLoss, classes: list[Any] | None) -> Predictor:
    """Select `predict` for labels and values, or else the method that gives the scores that `loss` needs."""
    if isinstance(loss, HammingLoss):
        if loss.threshold == HammingLoss.threshold:
            return Predictor(estimator.predict)
        return Predictor(partial(_predict_label_probabilities, estimator))
    if not hasattr(estimator, "classes_"):
        return Predictor(estimator.predict, classes)
    classes = convert_to_array(estimator.classes_).tolist()
    # The error is that of `predict`, which can differ from the most probable class.
    if type(loss) is ZeroOneLoss:
        return Predictor(estimator.predict, classes)
    for method_name in ("predict_proba", "decision_function"):
        if hasattr(estimator, method_name):
            return Predictor(getattr(estimator, method_name), classes)
    return Predictor(estimator.predict, classes)


def _predict_label_probabilities(estimator: Any, inputs: Any) -> Any:
    """Return the probability of each label of a multi-label estimator, of shape `(examples, labels)`."""
    if not hasattr(estimator, "predict_proba"):
        raise UnsupportedModelError(
            f"A loss with a threshold needs predict_proba, which {type(estimator).__name__} lacks. "
            "Omit the threshold."
        )
    probabilities = estimator.predict_proba(inputs)
    if isinstance(probabilities, list):  # one matrix per label
        return np.column_stack([matrix[:, -1] for matrix in probabilities])
    return probabilities


@contextmanager
def _use_inference_mode(module: nn.Module) -> Iterator[None]:
    """Call `eval()`, which TorchScript needs and a module may override, and restore each mode afterwards."""
    for name, submodule in module.named_modules():
        if isinstance(submodule, _compat.BatchNormBase) and submodule.running_mean is None:
            raise UnsupportedModelError(
                f"The BatchNorm layer {name!r} has no running statistics, so a prediction depends on the "
                "other examples of its batch. Train it with track_running_stats=True."
            )
    modes = {submodule: submodule.training for submodule in module.modules()}
    has_parameters = next(module.parameters(), None) is not None
    _set_mode(module, training=False)
    try:
        with use_float32_inference(module) if has_parameters else torch.no_grad():
            yield
    finally:
        for submodule, training in modes.items():  # parents come first
            if submodule.training != training:
                _set_mode(submodule, training)


def _set_mode(module: nn.Module, training: bool) -> None:
    with suppress(NotImplementedError):  # the mode of an exported program is fixed
        module.train(training)


def _call_on_device(module: nn.Module, inputs: Any) -> Any:
    """Call `module` with `inputs` converted to the device and dtype of its first floating-point tensor."""
    tensors = chain(module.parameters(), module.buffers())
    reference = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
    return call_module(module, _convert_inputs(inputs, reference))


def _convert_inputs(inputs: Any, reference: Tensor) -> Any:
    """Convert arrays to tensors on the device of `reference`, and floating-point ones to its dtype."""
    if isinstance(inputs, Mapping):
        return {key: _convert_inputs(value, reference) for key, value in inputs.items()}
    if isinstance(inputs, list | tuple) and isinstance(inputs[0], Tensor):
        return [_convert_inputs(item, reference) for item in inputs]
    if isinstance(inputs, pd.DataFrame):
        inputs = inputs.to_numpy(dtype=np.float64)
    if isinstance(inputs, np.ndarray):
        inputs = torch.from_numpy(inputs.copy())
    if not isinstance(inputs, Tensor):
        return inputs
    dtype = reference.dtype if inputs.is_floating_point() else None
    return inputs.to(reference.device, dtype, copy=True)  # a module may modify its inputs in place
