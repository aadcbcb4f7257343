"""Quantization of coordinates to a few levels that are integer multiples of one step size.

The coordinates are the trained vector of a random subspace. Each is rounded to the nearest level and stored
as that level's index, its symbol. A level is stored as an integer, its multiple of the step, and the step as
an 8-bit code. Decoding therefore involves no rounding.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

STEP_CODE_BITS = 8
STEP_CODE_COUNT = 2**STEP_CODE_BITS
_MIN_EXPONENT = -44
STEPS_PER_SPACING = 4  # learned levels are stored at a resolution of 1/4 of their mean spacing
MAX_LEARNED_MULTIPLE = 2**14  # keeps the multiples small if the levels have collapsed far from zero
KMEANS_ITERATIONS = 20
# Power law for the optimal spacing of uniform levels, in standard deviations, as a function of their number.
_SPACING_COEFFICIENT = 2.7
_SPACING_EXPONENT = -0.73


def decode_step(code: int) -> float:
    """Return the step size for an 8-bit `code`: 4, 5, 6 or 7 times a power of two, which is exact."""
    return math.ldexp(4 + code % 4, code // 4 + _MIN_EXPONENT)


def encode_step(step: float) -> int:
    """Return the 8-bit code whose step size is closest to `step` on a logarithmic scale."""
    step = max(step, decode_step(0))
    return min(range(STEP_CODE_COUNT), key=lambda code: abs(math.log(decode_step(code) / step)))


@dataclass(frozen=True)
class QuantizedCoordinates:
    """Coordinate i equals `decode_step(step_code) · levels[symbols[i]]`. `levels` is ascending."""

    step_code: int
    levels: tuple[int, ...]
    symbols: Tensor

    @property
    def multiples(self) -> Tensor:
        return torch.tensor(self.levels)[self.symbols]


def find_nearest_level(coordinates: Tensor, levels: Tensor) -> Tensor:
    """Return the index of the nearest level for each coordinate. `levels` must be ascending."""
    return torch.bucketize(coordinates, (levels[1:] + levels[:-1]) / 2)


def estimate_step(coordinates: Tensor, level_count: int) -> Tensor:
    """Estimate the optimal spacing of `level_count` uniform levels for a Gaussian (Max 1960)."""
    std = coordinates.square().mean().sqrt()
    step = _SPACING_COEFFICIENT * level_count**_SPACING_EXPONENT * std
    return step.clamp(min=decode_step(0))


def create_uniform_levels(level_count: int, step: float) -> Tensor:
    """Return uniform levels that include zero, because most coordinates are cheapest to encode as zero."""
    multiples = torch.arange(level_count) - level_count // 2
    storable_step = decode_step(encode_step(step))
    return multiples * storable_step


def cluster_levels(coordinates: Tensor, level_count: int) -> Tensor:
    """Run one-dimensional k-means, initialized with uniform levels."""
    step = estimate_step(coordinates, level_count).item()
    levels = create_uniform_levels(level_count, step).to(coordinates)
    for _ in range(KMEANS_ITERATIONS):
        assignments = find_nearest_level(coordinates, levels)
        levels = levels.scatter_reduce(0, assignments, coordinates, reduce="mean", include_self=False)
    return levels


def quantize_coordinates(coordinates: Tensor, levels: Tensor, uniform: bool) -> QuantizedCoordinates:
    """Round each coordinate to its nearest level, and each level to a multiple of a storable step.

    Args:
        coordinates: Tensor of shape `(dim,)`.
        levels: Quantization levels of shape `(levels,)`, in any order.
        uniform: Whether `levels` are evenly spaced. Unused levels between used ones are then stored too.
    """
    coordinates = coordinates.detach().cpu().double()
    levels = levels.detach().cpu().double().sort().values
    spacing = (levels[-1] - levels[0]).item() / (len(levels) - 1)
    if uniform:
        step_code = encode_step(spacing)
    else:
        min_step = levels.abs().max().item() / MAX_LEARNED_MULTIPLE
        step_code = encode_step(max(spacing / STEPS_PER_SPACING, min_step))
    level_multiples = (levels / decode_step(step_code)).round().long()
    multiples = level_multiples[find_nearest_level(coordinates, levels)]
    if uniform:
        stored_levels = torch.arange(int(multiples.min()), int(multiples.max()) + 1)
    else:
        stored_levels = multiples.unique()
    symbols = torch.searchsorted(stored_levels, multiples)
    return QuantizedCoordinates(step_code, tuple(stored_levels.tolist()), symbols)
