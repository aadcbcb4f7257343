"""Paths between examples, and the nodes along them.

A *path* runs from one example of a batch to another. A *node* is a position in [0, 1] on it, and a *point* is
the input at that position. A *linear* path blends the two examples, and a *box* path grows a rectangle of the
second image inside the first.

Paths and nodes are sampled on the CPU, so a seed gives the same paths on any device and sampling needs no
device synchronization.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

PathShape = Literal["linear", "box"]
MIN_IMAGE_SIDE = 8  # a shorter trailing axis more probably holds channels


def create_cosine_nodes(
    num_nodes: int, num_paths: int | None = None, generator: torch.Generator | None = None
) -> Tensor:
    """Return increasing positions `(1 − cos θ)/2` in [0, 1], one per equal subinterval of θ in [0, π].

    If `num_paths` is None, each θ is the midpoint of its subinterval, which gives the Chebyshev nodes with
    shape `(1, num_nodes)`. Otherwise each θ is sampled uniformly from its subinterval for each path, and the
    shape is `(num_paths, num_nodes)`.
    """
    offsets = torch.full((num_paths or 1, num_nodes), 0.5, dtype=torch.float64, device="cpu")
    if num_paths:
        offsets.uniform_(generator=generator)
    angles = (torch.arange(num_nodes, device="cpu") + offsets) * (math.pi / num_nodes)
    return (1 - torch.cos(angles)) / 2


def sample_pairs(row_count: int, num_paths: int, generator: torch.Generator | None = None) -> Tensor:
    """Sample `(2, num_paths)` indices below `row_count` by pairing the entries of random permutations.

    An index repeats only after a permutation is exhausted. An odd `row_count` drops one index from each.
    """
    pairs_per_permutation = row_count // 2
    pairs = []
    for _ in range(math.ceil(num_paths / pairs_per_permutation)):
        permutation = torch.randperm(row_count, generator=generator, device="cpu")
        pairs.append(permutation[: 2 * pairs_per_permutation].view(2, pairs_per_permutation))
    return torch.cat(pairs, dim=1)[:, :num_paths]


def resample_rows(row_indices: Tensor, row_weights: Tensor) -> Tensor:
    """Map uniformly drawn `row_indices` to indices that are drawn in proportion to `row_weights`.

    This is systematic resampling: equal weights leave the indices unchanged. The result is on the device of
    `row_weights`.
    """
    row_count = len(row_weights)
    cumulative_weights = row_weights.float().cumsum(0)
    quantiles = (copy_to_device(row_indices, row_weights) + 0.5) / row_count
    resampled = torch.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    return resampled.clamp(max=row_count - 1)


def copy_to_device(tensor: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copy `tensor` to the device of `like` without blocking. Cast first, since MPS has no float64."""
    return tensor.to(dtype or tensor.dtype).to(like.device, non_blocking=True)


def interpolate_points(start: Tensor, end: Tensor, nodes: Tensor) -> Tensor:
    """Return `(paths · nodes, ...)` points from `(paths, ...)` endpoints and `(paths or 1, nodes)` nodes."""
    if not start.is_floating_point():
        start = start.float()
        end = end.float()
    trailing_axes = [1] * (start.ndim - 1)
    fractions = copy_to_device(nodes, start, start.dtype).view(*nodes.shape, *trailing_axes)
    points = torch.lerp(start.unsqueeze(1), end.unsqueeze(1), fractions)  # (paths, nodes, ...)
    return points.flatten(0, 1)


def is_image_batch(batch: Tensor) -> bool:
    """Whether `batch` has the shape `(examples, channels, height, width)`."""
    return batch.ndim == 4 and min(batch.shape[2:]) >= MIN_IMAGE_SIDE


def _compute_axis_coverage(length: int, side_fractions: Tensor, positions: Tensor) -> Tensor:
    """Return the `(paths, nodes, length)` fraction of each pixel of an axis that lies inside a box."""
    box_sides = (side_fractions * length).unsqueeze(-1)  # (paths, nodes, 1)
    box_starts = positions.view(-1, 1, 1) * (length - box_sides)
    pixel_starts = torch.arange(length, device=side_fractions.device)
    overlap_starts = torch.maximum(pixel_starts, box_starts)
    overlap_ends = torch.minimum(pixel_starts + 1, box_starts + box_sides)
    return (overlap_ends - overlap_starts).clamp(min=0)


def interpolate_boxes(start: Tensor, end: Tensor, nodes: Tensor, box_positions: Tensor) -> Tensor:
    """Grow a rectangle of `end` inside `start`, whose share of the area is the node.

    Args:
        start: The `(paths, channels, height, width)` images at node 0.
        end: The images at node 1, with the same shape.
        nodes: The `(paths, nodes)` areas in [0, 1].
        box_positions: The `(paths, 2)` points from which the rectangles grow, as fractions of the height and
            the width.

    Returns:
        The `(paths · nodes, channels, height, width)` images. Pixels on an edge are blended, so that the path
        is continuous.
    """
    if not start.is_floating_point():
        start = start.float()
        end = end.float()
    side_fractions = copy_to_device(nodes, start, torch.float32).sqrt()
    vertical, horizontal = copy_to_device(box_positions, start).unbind(1)
    row_coverage = _compute_axis_coverage(start.shape[2], side_fractions, vertical)
    column_coverage = _compute_axis_coverage(start.shape[3], side_fractions, horizontal)
    # (paths, nodes, 1, height, width), which broadcasts over the channels
    coverage = row_coverage[:, :, None, :, None] * column_coverage[:, :, None, None, :]
    return torch.lerp(start.unsqueeze(1), end.unsqueeze(1), coverage.to(start.dtype)).flatten(0, 1)


@dataclass(frozen=True)
class Paths:
    """Paths between the rows of a batch.

    Attributes:
        starts: The `(paths,)` row indices at which the paths start.
        ends: The `(paths,)` row indices at which the paths end.
        nodes: The `(paths, nodes)` positions in [0, 1] of the points on each path.
        box_positions: The `(paths, 2)` origins of box paths between images. If it is None, and between
            tensors that are not images, the paths are straight.
    """

    starts: Tensor
    ends: Tensor
    nodes: Tensor
    box_positions: Tensor | None = None

    def gather_endpoints(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows of `batch` at the starts and at the ends."""
        return batch[copy_to_device(self.starts, batch)], batch[copy_to_device(self.ends, batch)]

    def interpolate_rows(self, batch: Tensor) -> Tensor:
        """Return the `(paths · nodes, ...)` points, ordered by path and then by node."""
        start, end = self.gather_endpoints(batch)
        if self.box_positions is not None and is_image_batch(batch):
            return interpolate_boxes(start, end, self.nodes, self.box_positions)
        return interpolate_points(start, end, self.nodes)

    def gather_nearest_rows(self, batch: Tensor) -> Tensor:
        """Return the row at the nearer endpoint of each point, for values that cannot be interpolated."""
        is_near_start = copy_to_device(self.nodes < 0.5, self.starts)
        row_indices = torch.where(is_near_start, self.starts[:, None], self.ends[:, None])
        return batch[copy_to_device(row_indices.flatten(), batch)]
