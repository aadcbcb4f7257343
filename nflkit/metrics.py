"""Effective Degree as a TorchMetrics metric."""

from functools import partial

import torch
from torch import Tensor
from torchmetrics import Metric

from nflkit.functional.effective_degree import Function, effective_degree
from nflkit.functional.polynomial_fit import Basis


class EffectiveDegree(Metric):
    """The mean Effective Degree over all paths passed to `update`, across all processes.

    Along a path, `Σ c_k·T_k` is fitted to the outputs of a function. Its Effective Degree is `Σ k·|c_k|`.

    Args:
        num_nodes: Number of points per path at which `fn` is evaluated, at least 2.
        max_degree: Degree of the fitted polynomial, from 1 to `num_nodes - 1`. Defaults to `min(num_nodes -
            1, 40)`.
        normalized: Whether to divide `Σ k·|c_k|` by `Σ |c_k|`.
        basis: Polynomial basis of the fit, "chebyshev" or "legendre".
        random_nodes: Whether to sample nodes for each path instead of using the Chebyshev nodes.
        components: Number of principal components of each path's outputs to keep, at least 1. None keeps the
            outputs unprojected.
        batch_size: Maximum number of inputs per call of `fn`, at least 1.

    Examples:
        >>> import torch
        >>> from nflkit import EffectiveDegree
        >>> metric = EffectiveDegree(num_nodes=16)
        >>> metric.update(lambda x: x, torch.zeros(2, 1), torch.tensor([[2.0], [6.0]]))
        >>> round(metric.compute().item(), 2), round(metric.standard_error().item(), 2)
        (2.0, 1.0)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    count: Tensor
    total: Tensor
    total_of_squares: Tensor

    def __init__(
        self,
        num_nodes: int = 200,
        max_degree: int | None = None,
        normalized: bool = False,
        *,
        basis: Basis = "chebyshev",
        random_nodes: bool = False,
        components: int | None = None,
        batch_size: int = 1024,
    ) -> None:
        super().__init__()
        self._compute_degrees = partial(
            effective_degree,
            num_nodes=num_nodes,
            max_degree=max_degree,
            normalized=normalized,
            basis=basis,
            random_nodes=random_nodes,
            components=components,
            batch_size=batch_size,
        )
        for name in ("count", "total", "total_of_squares"):
            self.add_state(name, torch.tensor(0.0), dist_reduce_fx="sum")

    @torch.no_grad()
    def update(self, fn: Function, start: Tensor, end: Tensor) -> None:
        """Accumulate the degrees of `fn` along the straight paths from `start` to `end`.

        Args:
            fn: Function that maps `(n, ...)` inputs to `(n, ...)` outputs.
            start: Start points of shape `(paths, ...)`, with at least one path.
            end: End points, with the same shape as `start`.

        Raises:
            InputError: If `nflkit.effective_degree` rejects these arguments or the constructor's.
        """
        degrees = self._compute_degrees(fn, start, end)
        self.count += len(degrees)
        self.total += degrees.sum()
        self.total_of_squares += degrees.square().sum()

    def compute(self) -> Tensor:
        """Return the mean degree as a scalar tensor."""
        return self.total / self.count

    def standard_error(self) -> Tensor:
        """Return the standard error of the mean, which assumes that no two paths share an endpoint."""
        with self.sync_context():
            variance = (self.total_of_squares - self.total.square() / self.count).clamp(min=0) / (
                self.count - 1
            )
            return (variance / self.count).sqrt()
