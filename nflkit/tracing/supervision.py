"""The targets that a loss assigns to a prediction, and the weight that it gives each of them.

A penalty should weight examples and positions as the training loss does. A target's weight is the product of
two factors: the loss function's options (`weight`, `pos_weight`, `ignore_index`), and whatever the step
multiplies an unreduced loss by. A *registered* loss is one in `LOSS_SPECS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nflkit.functional.readout import Readout
from nflkit.tracing.loss_registry import LOSS_SPECS
from nflkit.tracing.tracer import IGNORE_INDEX

MixedTargets = list[tuple[float, Tensor]]  # `(weight, target)` pairs, as in mixup


@dataclass(frozen=True)
class Supervision:
    """How a step's loss interprets its prediction.

    Attributes:
        readout: The activation and the class axis of the prediction.
        targets: The targets, aligned with the prediction. Empty if they are unknown.
        loss_function: The registered loss function, if one was called.
        options: The keyword arguments of that call.
        loss_output: The result of that call, if it is part of the step's autograd graph.
    """

    readout: Readout
    targets: MixedTargets = field(default_factory=list)
    loss_function: Callable | None = None
    options: dict[str, Any] = field(default_factory=dict)
    loss_output: Tensor | None = None

    @property
    def label_smoothing(self) -> float:
        return float(self.options.get("label_smoothing", 0.0))

    @property
    def has_class_indices(self) -> bool:
        if not self.targets or self.readout.outputs != "softmax":
            return False
        return not self.targets[0][1].is_floating_point()

    def compute_loss_term(self, step_loss: Tensor) -> float | None:
        """Return the part of `step_loss` that is proportional to `loss_output`, or None if it is unknown."""
        if self.loss_output is None or not (step_loss.requires_grad and self.loss_output.requires_grad):
            return None
        (gradient,) = torch.autograd.grad(
            step_loss.sum(), self.loss_output, retain_graph=True, allow_unused=True
        )
        return None if gradient is None else (gradient * self.loss_output.detach()).sum().item()

    def compute_target_weights(self, step_loss: Tensor | None) -> Tensor | None:
        """Return the relative weight of each target in `step_loss`, or None if all are known to be 1."""
        if not self.targets:
            return None
        with torch.no_grad():
            weights = sum(
                fraction * self._compute_option_weights(target) for fraction, target in self.targets
            )
        assert isinstance(weights, Tensor)
        reduction_weights = self._compute_reduction_weights(step_loss)
        if reduction_weights is not None:
            # The loss may have reduced some axes of the targets, over which its factors then broadcast.
            trailing_axes = [1] * (weights.ndim - reduction_weights.ndim)
            weights = weights * reduction_weights.view(*reduction_weights.shape, *trailing_axes)
        elif not self.has_class_indices and not self._has_weight_options():
            return None
        # Reading the values on another device would synchronize it.
        if weights.device.type == "cpu" and torch.allclose(weights, torch.ones_like(weights)):
            return None
        return weights

    def _get_tensor_option(self, name: str) -> Tensor | None:
        """Return an option of a loss of torch. In a user's loss, the same name may have another meaning."""
        module_name = getattr(self.loss_function, "__module__", None)
        return self.options.get(name) if module_name == "torch.nn.functional" else None

    def _has_weight_options(self) -> bool:
        return any(self._get_tensor_option(name) is not None for name in ("weight", "pos_weight"))

    def _compute_option_weights(self, target: Tensor) -> Tensor:
        """Return the weights that the loss's `weight`, `pos_weight` and `ignore_index` give to `target`."""
        weight = self._get_tensor_option("weight")
        if self.has_class_indices:
            is_valid = (target != IGNORE_INDEX).float()
            return is_valid if weight is None else is_valid * weight[target.long().clamp(min=0)]
        if self.readout.outputs == "softmax":
            probabilities = target.movedim(self.readout.class_axis, -1).float()
            if weight is None:
                return probabilities.new_ones(probabilities.shape[:-1])
            return (probabilities * weight).sum(-1)
        weights = torch.ones_like(target, dtype=torch.float32)
        positive_weight = self._get_tensor_option("pos_weight")
        if positive_weight is not None:
            weights = weights + (positive_weight - 1) * target
        return weights if weight is None else weights * weight

    def _compute_reduction_weights(self, step_loss: Tensor | None) -> Tensor | None:
        """Return the factors that the step applies to an unreduced loss, where `mean` applies 1.

        They are the gradient of `step_loss` with respect to that loss, whichever operations apply them.
        """
        losses = self.loss_output
        if step_loss is None or losses is None or losses.ndim == 0:
            return None
        if not (step_loss.requires_grad and losses.requires_grad):
            return None
        (gradient,) = torch.autograd.grad(
            step_loss, losses, torch.ones_like(step_loss), retain_graph=True, allow_unused=True
        )
        return None if gradient is None else gradient.float().clamp(min=0) * gradient.numel()


def normalize_target(target: Tensor, loss_function: Callable, options: dict[str, Any]) -> Tensor:
    """Convert the target of a registered loss to values, or to class indices with `IGNORE_INDEX`."""
    convert_target = LOSS_SPECS[loss_function].convert_target
    if convert_target is not None:
        target = convert_target(target)
    ignore_index = options.get("ignore_index", IGNORE_INDEX)
    if target.is_floating_point() or ignore_index == IGNORE_INDEX:
        return target
    return target.long().masked_fill(target == ignore_index, IGNORE_INDEX)
