"""The batch of interpolated points that a replay receives in place of the recorded examples."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nflkit.functional.paths import Paths


@dataclass(frozen=True)
class PathBatch:
    """A batch with one row for each point of `paths`, ordered by path and then by node.

    The batch axis of a layer's output is unknown, and is detected as the axis whose length differs between
    the recording and the replay. If the two batch sizes would be equal, a padding row makes them differ.

    Attributes:
        paths: Row indices of the endpoints, and the positions of the points between them.
        recorded_batch_size: Number of examples in the recorded step.
        has_layer_outputs: Whether the outputs of layers, such as embeddings, are interpolated.
        second_batch: Maps the `id` of each recorded tensor to a tensor of the same shape, which holds the
            endpoints with indices from `recorded_batch_size` on. None if all endpoints were recorded.
    """

    paths: Paths
    recorded_batch_size: int
    has_layer_outputs: bool
    second_batch: Mapping[int, Tensor] | None = None

    @property
    def point_count(self) -> int:
        return self.paths.nodes.numel()

    @property
    def has_padding_row(self) -> bool:
        return self.has_layer_outputs and self.point_count == self.recorded_batch_size

    @property
    def row_count(self) -> int:
        return self.point_count + 1 if self.has_padding_row else self.point_count

    def get_endpoint_rows(self, recorded: Tensor, batch_axis: int = 0) -> Tensor:
        """Return the rows of `recorded` and then those of the second batch, with `batch_axis` first."""
        rows = recorded.movedim(batch_axis, 0)
        if self.second_batch is None:
            return rows
        return torch.cat([rows, self.second_batch[id(recorded)].movedim(batch_axis, 0)])

    def add_padding(self, points: Tensor) -> Tensor:
        """Extend `(point_count, ...)` points to `(row_count, ...)` by repeating the first."""
        return torch.cat([points, points[:1]]) if self.has_padding_row else points

    def remove_padding(self, predictions: Tensor) -> Tensor:
        """Drop the predictions of the padding row. A point may have several, such as one for each token."""
        if not self.has_padding_row:
            return predictions
        predictions_per_point = len(predictions) // self.row_count
        return predictions[: predictions_per_point * self.point_count]

    def interpolate_layer_output(self, recorded: Tensor, replayed: Tensor) -> Tensor:
        """Return the interpolation of a layer's `recorded` output, with the shape of its `replayed` one."""
        batch_axis = _find_changed_axis(recorded, replayed)
        if batch_axis is None:  # shared by all examples, like position embeddings
            return replayed
        # This exceeds 1 if the network has merged another axis, such as the tokens, into the batch axis.
        rows_per_example = recorded.shape[batch_axis] // self.recorded_batch_size
        rows = self.get_endpoint_rows(recorded, batch_axis)  # (examples * rows_per_example, ...)
        examples = rows.unflatten(0, (-1, rows_per_example))  # (examples, rows_per_example, ...)
        points = self.add_padding(self.paths.interpolate_rows(examples))  # (row_count, rows_per_example, ...)
        return points.flatten(0, 1).movedim(0, batch_axis)


def _find_changed_axis(recorded: Tensor, replayed: Tensor) -> int | None:
    for axis in range(replayed.ndim):
        if replayed.shape[axis] != recorded.shape[axis]:
            return axis
    return None
