"""Measurement of Effective Degree, per path or as a mean with its standard error.

A *path* is the segment `(1 − α)·start + α·end`, and a *node* is a value of α in [0, 1] at which the function
is evaluated. A least-squares fit gives the coefficients `c_k` of `Σ c_k·T_k(2α − 1)`, where `T_k` is the
Chebyshev (or Legendre) polynomial of degree k. The path's *spectrum* is `|c_k|`, summed over the outputs, and
its *Effective Degree* is `Σ k·|c_k|` (Zhang et al. 2026).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nflkit.exceptions import DataError, UnsupportedModelError
from nflkit.functional.paths import Paths, copy_to_device, create_cosine_nodes, interpolate_points
from nflkit.functional.polynomial_fit import Basis, PolynomialFit, compute_spectrum_degree
from nflkit.functional.readout import Readout
from nflkit.utils.validation import require

Function = Callable[[Tensor], Tensor]


def iterate_path_spectra(
    predict_along_paths: Callable[[Paths], Tensor],
    pairs: Tensor,
    nodes: Tensor,
    readout: Readout,
    fit: PolynomialFit,
    batch_size: int,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Evaluate paths in chunks, with at most `batch_size` points per call of `predict_along_paths`.

    Args:
        predict_along_paths: Function that returns the predictions at the points of the given paths.
        pairs: The `(2, paths)` row indices of the endpoints.
        nodes: The `(paths or 1, nodes)` positions on the paths.
        readout: Conversion of the predictions to the fitted values.
        fit: The polynomial fit.
        batch_size: Maximum number of points per call, at least 1.

    Yields:
        The `(paths, degrees)` spectra and the `(paths, nodes, positions, classes)` values of each chunk.
    """
    paths_per_chunk = max(1, batch_size // nodes.shape[1])
    for chunk_index, (starts, ends) in enumerate(pairs.split(paths_per_chunk, dim=1)):
        chunk_nodes = nodes
        if len(nodes) > 1:
            first_path = chunk_index * paths_per_chunk
            chunk_nodes = nodes[first_path : first_path + len(starts)]
        # A path with more than `batch_size` nodes is evaluated in several parts.
        value_parts = []
        for part_nodes in chunk_nodes.expand(len(starts), -1).split(batch_size, dim=1):
            predictions = predict_along_paths(Paths(starts, ends, part_nodes))
            value_parts.append(readout.compute_path_values(predictions, part_nodes))
        values = torch.cat(value_parts, dim=1)
        yield fit.compute_spectrum(values.flatten(2), chunk_nodes), values


def compute_path_spectra(
    fn: Function,
    start: Tensor,
    end: Tensor,
    num_nodes: int = 200,
    max_degree: int | None = None,
    *,
    basis: Basis = "chebyshev",
    random_nodes: bool = False,
    components: int | None = None,
    batch_size: int = 1024,
) -> Tensor:
    """Return `(paths, max_degree + 1)` coefficient magnitudes. See `effective_degree` for the arguments."""
    fit = PolynomialFit.create(num_nodes, max_degree, basis, random_nodes, components)
    require(batch_size > 0, "batch_size", f"must be at least 1, got {batch_size}.")
    if start.shape != end.shape or start.ndim == 0 or len(start) == 0:
        raise DataError(
            "start and end must have the same shape (paths, ...) with at least one path, "
            f"got {tuple(start.shape)} and {tuple(end.shape)}."
        )

    def predict_along_paths(paths: Paths) -> Tensor:
        path_starts = start[copy_to_device(paths.starts, start)]
        path_ends = end[copy_to_device(paths.ends, end)]
        points = interpolate_points(path_starts, path_ends, paths.nodes)
        values = fn(points)
        if not isinstance(values, Tensor) or values.shape[:1] != points.shape[:1]:
            received = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise UnsupportedModelError(
                f"fn must return a tensor with one row per input, got {received} for {len(points)} inputs."
            )
        return values

    pairs = torch.arange(len(start), device="cpu").expand(2, -1)
    nodes = create_cosine_nodes(num_nodes, len(start) if random_nodes else None)
    chunks = iterate_path_spectra(predict_along_paths, pairs, nodes, Readout("identity"), fit, batch_size)
    return torch.cat([spectra for spectra, _ in chunks])


def effective_degree(
    fn: Function,
    start: Tensor,
    end: Tensor,
    num_nodes: int = 200,
    max_degree: int | None = None,
    normalized: bool = False,
    *,
    basis: Basis = "chebyshev",
    random_nodes: bool = False,
    components: int | None = None,
    batch_size: int = 1024,
) -> Tensor:
    """Compute the Effective Degree of `fn` along each straight path from `start` to `end`.

    The result is differentiable. Under `torch.no_grad()`, peak memory is that of one batch.

    Args:
        fn: Function that maps `(n, ...)` inputs to `(n, ...)` outputs. No activation is applied to them.
        start: Start points of shape `(paths, ...)`, with at least one path.
        end: End points, with the same shape as `start`.
        num_nodes: Number of points per path at which `fn` is evaluated, at least 2.
        max_degree: Degree of the fitted polynomial, from 1 to `num_nodes - 1`. Defaults to `min(num_nodes -
            1, 40)`.
        normalized: Whether to divide `Σ k·|c_k|` by `Σ |c_k|`.
        basis: Polynomial basis of the fit, "chebyshev" or "legendre".
        random_nodes: Whether to sample nodes for each path instead of using the Chebyshev nodes.
        components: Number of principal components of each path's outputs to keep, at least 1. None keeps the
            outputs unprojected.
        batch_size: Maximum number of inputs per call of `fn`, at least 1.

    Returns:
        The degree of each path, with shape `(paths,)`.

    Raises:
        SettingError: If an argument is out of range.
        DataError: If `start` and `end` are empty or differ in shape.
        UnsupportedModelError: If `fn` does not return a tensor with one row per input.

    Examples:
        >>> import torch
        >>> from nflkit import effective_degree
        >>> start = torch.tensor([[-1.0]])
        >>> end = torch.tensor([[1.0]])
        >>> round(effective_degree(lambda x: 4 * x**3 - 3 * x, start, end, normalized=True).item(), 2)
        3.0
    """
    spectra = compute_path_spectra(
        fn,
        start,
        end,
        num_nodes,
        max_degree,
        basis=basis,
        random_nodes=random_nodes,
        components=components,
        batch_size=batch_size,
    )
    return compute_spectrum_degree(spectra, normalized)


@dataclass(frozen=True)
class Estimate:
    """The mean of independent values and its standard error, which is NaN for a single value."""

    mean: float
    standard_error: float

    @classmethod
    def from_samples(cls, values: Tensor) -> "Estimate":
        std = values.std().item() if len(values) > 1 else math.nan
        return cls(values.mean().item(), std / math.sqrt(len(values)))
