"""The loss functions from which the tracer reads a step's prediction and targets.

The tracer records a training step by intercepting torch functions with a `TorchFunctionMode`, and treats the
keys of `LOSS_SPECS` as losses. A user's Python function is not intercepted, so `register_loss` wraps it in
one that takes part in the `__torch_function__` protocol.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function

from nflkit.functional.readout import Outputs, Readout
from nflkit.utils.validation import require_choice

TargetConverter = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LossSpec:
    """How a loss function interprets its prediction and its target.

    Attributes:
        readout: The activation and the class axis of the prediction.
        convert_target: Converts the target to class indices or to values shaped like the prediction. None if
            it has one of these forms already.
    """

    readout: Readout
    convert_target: TargetConverter | None = None


def _convert_signs(target: Tensor) -> Tensor:
    """Convert targets in {-1, 1} to {0, 1}."""
    return (target > 0).float()


def _convert_index_lists(target: Tensor) -> Tensor:
    """Convert lists of class indices, each terminated by its first negative entry, to multi-hot rows."""
    is_valid = (target >= 0).cumprod(-1).float()
    return torch.zeros_like(is_valid).scatter_add_(-1, target.clamp(min=0), is_valid).clamp(max=1)


LOSS_SPECS: dict[Callable, LossSpec] = {
    **dict.fromkeys([F.cross_entropy, F.nll_loss, F.multi_margin_loss], LossSpec(Readout("softmax", 1))),
    **dict.fromkeys(
        [F.binary_cross_entropy_with_logits, F.multilabel_soft_margin_loss], LossSpec(Readout("sigmoid"))
    ),
    F.soft_margin_loss: LossSpec(Readout("sigmoid"), _convert_signs),
    F.multilabel_margin_loss: LossSpec(Readout("sigmoid"), _convert_index_lists),
    F.binary_cross_entropy: LossSpec(Readout("probabilities")),
    **dict.fromkeys([F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss], LossSpec(Readout("identity"))),
}


def register_loss(
    function: Callable[..., Tensor],
    outputs: Outputs,
    class_axis: int = 1,
    convert_target: TargetConverter | None = None,
) -> Callable[..., Tensor]:
    """Declare a loss function, so that the regularizers and `Mixup` find its prediction and its target.

    Args:
        function: Loss function whose first two parameters are the prediction and the target.
        outputs: Interpretation of the prediction: "softmax" or "sigmoid" for logits, "probabilities" for
            independent probabilities, or "identity" for regression.
        class_axis: Axis of the prediction that indexes the classes, if `outputs` is "softmax".
        convert_target: Function that converts the target to class indices, or to values with the shape of the
            prediction. By default, the target must already be one of these to serve as an anchor.

    Returns:
        The function to call in the training step. It computes the same value as `function`, and is visible to
        the tracer. A function of `torch.nn.functional` is also recognized when it is called directly.

    Raises:
        SettingError: If `outputs` is unknown.

    Examples:
        >>> import torch
        >>> from nflkit import register_loss
        >>> def compute_perceptron_loss(logits, labels):
        ...     return (logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]).mean()
        >>> perceptron_loss = register_loss(compute_perceptron_loss, "softmax")
        >>> perceptron_loss(torch.tensor([[1.0, 3.0]]), torch.tensor([0]))
        tensor(2.)
    """
    require_choice(outputs, get_args(Outputs), "outputs")
    signature = inspect.signature(function)

    @wraps(function)
    def dispatch_loss(*args: Any, **kwargs: Any) -> Tensor:
        arguments = signature.bind(*args, **kwargs)  # the tracer reads the first two by position
        if has_torch_function(arguments.args[:2]):
            return handle_torch_function(
                dispatch_loss, arguments.args[:2], *arguments.args, **arguments.kwargs
            )
        return function(*args, **kwargs)

    spec = LossSpec(Readout(outputs, class_axis), convert_target)
    LOSS_SPECS[function] = spec
    LOSS_SPECS[dispatch_loss] = spec
    return dispatch_loss
