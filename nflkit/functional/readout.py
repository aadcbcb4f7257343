"""Conversion of raw predictions to the values whose degree is measured, and of targets to anchors."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nflkit.functional.paths import copy_to_device

Outputs = Literal["softmax", "sigmoid", "probabilities", "identity"]


@dataclass(frozen=True)
class Readout:
    """The activation and layout that convert predictions to `(examples, positions, classes)` values.

    Degrees are summed over classes and averaged over positions, as cross-entropy is. Unless `outputs` is
    "softmax", each output is a separate position.
    """

    outputs: Outputs
    class_axis: int = -1

    def compute_values(self, predictions: Tensor, batch_size: int) -> Tensor:
        """Map the predictions for `batch_size` examples to `(examples, positions, classes)` values."""
        predictions = predictions.to(torch.promote_types(predictions.dtype, torch.float32))
        if self.outputs == "softmax":
            predictions = predictions.softmax(self.class_axis)
        elif self.outputs == "sigmoid":
            predictions = predictions.sigmoid()
        return self._reshape_values(predictions, batch_size)

    def compute_path_values(self, predictions: Tensor, nodes: Tensor) -> Tensor:
        """Map predictions at `(paths, nodes)` points to `(paths, nodes, positions, classes)` values."""
        return self.compute_values(predictions, nodes.numel()).unflatten(0, nodes.shape)

    def compute_anchors(
        self, targets: Tensor, batch_size: int, row_indices: Tensor, adjacent_values: Tensor
    ) -> Tensor:
        """Return the target values at `row_indices` of a batch of `batch_size` examples.

        Where a label is not a valid class index, such as -100, `adjacent_values` is used instead.
        """
        row_indices = copy_to_device(row_indices, targets)
        if self.outputs != "softmax" or targets.is_floating_point():
            return self._reshape_values(targets.detach().to(adjacent_values.dtype), batch_size)[row_indices]
        labels = targets.reshape(batch_size, -1, 1)[row_indices]  # (rows, positions, 1)
        class_indices = torch.arange(adjacent_values.shape[-1], device=targets.device)
        one_hot = labels == class_indices  # (rows, positions, classes)
        return torch.where(one_hot.any(-1, keepdim=True), one_hot, adjacent_values)

    def _reshape_values(self, values: Tensor, batch_size: int) -> Tensor:
        if self.outputs == "softmax":
            return values.movedim(self.class_axis, -1).reshape(batch_size, -1, values.shape[self.class_axis])
        values = values.reshape(batch_size, -1, 1)
        # Appending the complement gives one probability the same degree as a two-class softmax.
        return values if self.outputs == "identity" else torch.cat([values, 1 - values], dim=-1)
