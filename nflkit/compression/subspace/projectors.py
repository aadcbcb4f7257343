"""Random linear maps from low-dimensional coordinates to all of a network's weights.

Every entry is 0 or ±1, up to one scale factor per block. For integer coordinates, the sums are therefore
exact in float64 in any order, and decoding gives the same weights on every machine.

Training only the coordinates `w` of `θ = θ0 + P w` leaves few numbers to store (Lotfi et al. 2022). A
projector is the matrix `P`, which is regenerated from a string, its `label`. `size` is the number of weights,
and `dim` the number of coordinates. `expand` maps coordinates to weights in the forward pass, and `reduce`
maps a gradient back.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nflkit.exceptions import SettingError
from nflkit.utils import portable_rng

ProjectorName = Literal["kronecker", "kronecker_film", "dense", "sparse", "identity"]
MAX_DIM = 2**24
MAX_DENSE_ENTRIES = 2**28
MAX_FILM_ENTRIES = 2**22  # limit on a dense second map, which keeps memory linear in the weight count
MAX_REMAPPED_TENSOR_SIZE = 2**15


class Projector(nn.Module):
    """Linear map `P` of shape `(size, dim)`. Rows have norm 1, so weights and coordinates scale alike."""

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.size = size
        self.dim = dim

    def expand(self, coordinates: Tensor, scratch: Tensor | None = None) -> Tensor:
        """Return `P w`. It may be written to `scratch`, because allocation costs more than the products."""
        raise NotImplementedError

    def reduce(self, gradient: Tensor) -> Tensor:
        """Return `Pᵀ g`. `gradient` may be overwritten."""
        raise NotImplementedError


class IdentityProjector(Projector):
    def expand(self, coordinates: Tensor, scratch: Tensor | None = None) -> Tensor:
        return coordinates.clone()

    def reduce(self, gradient: Tensor) -> Tensor:
        return gradient.clone()


class DenseProjector(Projector):
    def __init__(self, size: int, dim: int, label: str) -> None:
        super().__init__(size, dim)
        if size * dim > MAX_DENSE_ENTRIES:
            raise SettingError(
                "projector",
                f"'dense' allows at most {MAX_DENSE_ENTRIES:,} entries, got {size:,}×{dim:,}, "
                "which is too large.",
            )
        self.matrix = nn.Buffer(portable_rng.draw_signs(label, size, dim))

    def expand(self, coordinates: Tensor, scratch: Tensor | None = None) -> Tensor:
        return (self.matrix @ coordinates).mul_(1 / math.sqrt(self.dim))

    def reduce(self, gradient: Tensor) -> Tensor:
        return (gradient @ self.matrix).mul_(1 / math.sqrt(self.dim))


class SparseProjector(Projector):
    """Maps each weight to one random coordinate, with a random sign."""

    def __init__(self, size: int, dim: int, label: str) -> None:
        super().__init__(size, dim)
        self.columns = nn.Buffer(portable_rng.draw_integers(f"{label}/columns", size, dim))
        self.signs = nn.Buffer(portable_rng.draw_signs(f"{label}/signs", size))

    def expand(self, coordinates: Tensor, scratch: Tensor | None = None) -> Tensor:
        return coordinates.index_select(0, self.columns).mul_(self.signs)

    def reduce(self, gradient: Tensor) -> Tensor:
        return gradient.new_zeros(self.dim).index_add_(0, self.columns, gradient.mul_(self.signs))


class KroneckerProjector(Projector):
    """Computes `(A ⊗ B) w` as `A W Bᵀ`, with the weights reshaped to a square matrix.

    A tensor that spans fewer rows of that matrix than `W` has would depend on only part of the subspace.
    Permuting all weights, as Lotfi et al. do, would cost more than the products. Only the smallest such
    tensors are therefore remapped: the weights at `remapped_indices` are read from `source_indices`, which
    are distributed over the whole matrix.

    Args:
        sizes: Number of weights in each tensor.
        dim: Number of coordinates. They are zero-padded to `W`, of shape `(rank, rank)`.
        label: Seed of `A` and `B`, each of shape `(⌈√size⌉, rank)`.
    """

    def __init__(self, sizes: Sequence[int], dim: int, label: str) -> None:
        super().__init__(sum(sizes), dim)
        side_length = _compute_ceil_sqrt(self.size)
        self.rank = _compute_ceil_sqrt(dim)
        self.left = nn.Buffer(portable_rng.draw_signs(f"{label}/left", side_length, self.rank))
        self.right = nn.Buffer(portable_rng.draw_signs(f"{label}/right", side_length, self.rank))
        size_limit = min(side_length * self.rank, MAX_REMAPPED_TENSOR_SIZE)
        remapped_indices = _get_flat_indices(sizes, [size < size_limit for size in sizes])
        self.remapped_indices = nn.Buffer(remapped_indices)
        self.source_indices = nn.Buffer(remapped_indices * _find_coprime_stride(self.size) % self.size)
        self.remaps_all = len(remapped_indices) == self.size

    def expand(self, coordinates: Tensor, scratch: Tensor | None = None) -> Tensor:
        square = F.pad(coordinates, (0, self.rank**2 - self.dim)).view(self.rank, self.rank)
        partial = self.left @ square  # `A W`, of shape (side_length, rank)
        side_length = len(self.left)
        # `size` is not a square, in general: `row_count` full rows are followed by `remainder` weights.
        row_count, remainder = divmod(self.size, side_length)
        weights = coordinates.new_empty(self.size) if scratch is None else scratch
        full_rows = weights[: row_count * side_length].view(row_count, side_length)
        torch.mm(partial[:row_count], self.right.T, out=full_rows)
        if remainder:
            torch.mv(self.right[:remainder], partial[row_count], out=weights[row_count * side_length :])
        weights.mul_(1 / math.sqrt(self.dim))
        remapped = weights.index_select(0, self.source_indices)
        return remapped if self.remaps_all else weights.index_copy_(0, self.remapped_indices, remapped)

    def reduce(self, gradient: Tensor) -> Tensor:
        # The transpose of `expand`: undo the remapping, and then compute `Aᵀ G B`.
        if self.remaps_all:
            gradient = torch.empty_like(gradient).index_copy_(0, self.source_indices, gradient)
        else:
            remapped = gradient.index_select(0, self.remapped_indices)
            gradient.index_fill_(0, self.remapped_indices, 0)
            gradient.index_add_(0, self.source_indices, remapped)
        side_length = len(self.left)
        row_count, remainder = divmod(self.size, side_length)
        full_rows = gradient[: row_count * side_length].view(row_count, side_length)
        partial = self.left[:row_count].T @ full_rows  # `Aᵀ G`, of shape (rank, side_length)
        if remainder:
            partial[:, :remainder].addr_(self.left[row_count], gradient[row_count * side_length :])
        padded = (partial @ self.right).view(-1)  # (rank²,)
        return padded[: self.dim].mul_(1 / math.sqrt(self.dim))


class KroneckerFilmProjector(Projector):
    """Sum of a Kronecker map and a second map onto the biases, the normalization layers and the head.

    As in Lotfi et al., the columns of the two maps have equal norm, so those few weights get much larger
    updates. They call the second map FiLM, after feature-wise linear modulation.

    Args:
        shapes: Shape of each tensor. The last one with more than one dimension is the head, or output layer.
        dim: Number of coordinates.
        label: Seed of both maps.
    """

    def __init__(self, shapes: Sequence[torch.Size], dim: int, label: str) -> None:
        sizes = [shape.numel() for shape in shapes]
        super().__init__(sum(sizes), dim)
        head_index = max((index for index, shape in enumerate(shapes) if len(shape) > 1), default=None)
        is_film_tensor = [len(shape) <= 1 or index == head_index for index, shape in enumerate(shapes)]
        self.film_indices = nn.Buffer(_get_flat_indices(sizes, is_film_tensor))
        film_size = len(self.film_indices)
        self.base_projector = KroneckerProjector(sizes, dim, label)
        self.film_gain = math.sqrt(self.size / film_size)
        self.film_projector: Projector
        if film_size * dim <= MAX_FILM_ENTRIES:
            self.film_projector = DenseProjector(film_size, dim, f"{label}/film")
        else:
            self.film_projector = KroneckerProjector([film_size], dim, f"{label}/film")

    def expand(self, coordinates: Tensor, scratch: Tensor | None = None) -> Tensor:
        weights = self.base_projector.expand(coordinates, scratch)
        film_weights = self.film_projector.expand(coordinates).mul_(self.film_gain)
        return weights.index_add_(0, self.film_indices, film_weights)

    def reduce(self, gradient: Tensor) -> Tensor:
        film_gradient = gradient.index_select(0, self.film_indices)
        reduced_film_gradient = self.film_projector.reduce(film_gradient).mul_(self.film_gain)
        return self.base_projector.reduce(gradient).add_(reduced_film_gradient)


def create_projector(name: ProjectorName, shapes: Sequence[torch.Size], dim: int, seed: int) -> Projector:
    """Create the map `P` from `dim` coordinates to flattened weights.

    Args:
        name: Structure of `P`.
        shapes: Shape of each weight tensor, in order.
        dim: Number of coordinates.
        seed: Random seed, which determines `P` on every machine.

    Raises:
        SettingError: If `dim` does not suit the "identity" or the "dense" projector.
    """
    sizes = [shape.numel() for shape in shapes]
    label = f"projector/{seed}"
    size = sum(sizes)
    if name == "identity":
        if dim != size:
            raise SettingError(
                "dim", f"must equal the {size:,} weights for the identity projector, got {dim:,}."
            )
        return IdentityProjector(size, dim)
    if name == "kronecker_film":
        return KroneckerFilmProjector(shapes, dim, label)
    if name == "kronecker":
        return KroneckerProjector(sizes, dim, label)
    if name == "dense":
        return DenseProjector(size, dim, label)
    return SparseProjector(size, dim, label)


def _find_coprime_stride(size: int) -> int:
    """Return a stride near `size` divided by the golden ratio, whose multiples permute `range(size)`."""
    stride = math.isqrt(5 * size**2) // 2 - size // 2
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride


def _compute_ceil_sqrt(number: int) -> int:
    return math.isqrt(number - 1) + 1


def _get_flat_indices(sizes: Sequence[int], tensor_mask: Sequence[bool]) -> Tensor:
    """Return the indices, in the flattened weights, of the tensors that `tensor_mask` selects."""
    indices = [torch.arange(0)]  # `torch.cat` rejects an empty list
    for end, size, is_selected in zip(accumulate(sizes), sizes, tensor_mask, strict=True):
        if is_selected:
            indices.append(torch.arange(end - size, end))
    return torch.cat(indices)
