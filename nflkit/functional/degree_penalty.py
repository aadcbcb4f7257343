"""Effective Degree as a term of a training loss.

A *path* `x(α)` runs from one example at α = 0 to another at α = 1, and a *node* is a value of α at which the
network is evaluated. A least-squares fit to the outputs at the nodes gives the coefficients `c_k` of
`Σ c_k·T_k(2α − 1)`, where `T_k` is the Chebyshev (or Legendre) polynomial of degree k. The path's *Effective
Degree* is `Σ k·|c_k|` (Zhang et al. 2026), and the penalty is its mean over random paths.

An *anchor* is the value at an endpoint that is taken from the example's target instead of the network, such
as a one-hot label. A *readout* converts predictions to the fitted values, as a softmax does. These have the
shape `(..., positions, classes)`, where a *position* is one token or pixel of an example.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn

from nflkit.functional.paths import Paths, PathShape, create_cosine_nodes, resample_rows, sample_pairs
from nflkit.functional.polynomial_fit import Basis, PolynomialFit, compute_spectrum_degree
from nflkit.functional.readout import Readout
from nflkit.utils.module_state import disable_side_effects
from nflkit.utils.validation import require, require_choice

# Regression outputs are not bounded like probabilities, so their penalty is a tenth as strong.
REGRESSION_SCALE = 0.1
MIN_PROBABILITY = 1e-12


class PathSample(NamedTuple):
    """The random inputs of one step's penalty, sampled on the CPU.

    Attributes:
        starts: The `(paths,)` row indices at which the paths start.
        ends: The `(paths,)` row indices at which the paths end.
        nodes: The `(paths, nodes)` values of α at which the network is evaluated.
        solver: The least-squares matrices for `nodes` and any anchored endpoints.
        box_positions: The `(paths, 2)` origins of box paths, or None for straight paths.
    """

    starts: Tensor
    ends: Tensor
    nodes: Tensor
    solver: Tensor
    box_positions: Tensor | None

    @property
    def paths(self) -> Paths:
        return Paths(self.starts, self.ends, self.nodes, self.box_positions)


class PathTargets(NamedTuple):
    """What the task's loss implies for the paths.

    Attributes:
        anchor_targets: `(weight, target)` pairs, as in mixup, with `(examples, ...)` targets, from which the
            anchors are computed. If there are none, the network is evaluated near the endpoints instead.
        weights: The `(examples, ...)` weight that the loss gives each target, or None if all are equal.
        label_smoothing: Share of the uniform distribution in the anchors.
    """

    anchor_targets: Sequence[tuple[float, Tensor]] = ()
    weights: Tensor | None = None
    label_smoothing: float = 0.0

    def compute_anchors(
        self, readout: Readout, batch_size: int, row_indices: Tensor, adjacent_values: Tensor
    ) -> Tensor:
        """Return the `(paths, 1, positions, classes)` anchors at one end of each path.

        Args:
            readout: Conversion of the targets to the fitted values.
            batch_size: Number of examples in the batch.
            row_indices: The `(paths,)` indices of the examples at that end.
            adjacent_values: The `(paths, positions, classes)` values at the nearest node, which replace
                ignored labels.
        """
        weighted_anchors = [
            weight * readout.compute_anchors(target, batch_size, row_indices, adjacent_values)
            for weight, target in self.anchor_targets
        ]
        anchors = sum(weighted_anchors[1:], weighted_anchors[0])
        if self.label_smoothing:
            anchors = (1 - self.label_smoothing) * anchors + self.label_smoothing / anchors.shape[-1]
        return anchors.unsqueeze(1)

    @torch.no_grad()
    def compute_log_loss(self, predictions: Tensor, batch_size: int, readout: Readout) -> Tensor:
        """Return the weighted cross-entropy per position, in nats."""
        probabilities = readout.compute_values(predictions, batch_size)
        row_indices = torch.arange(batch_size, device=probabilities.device)
        labels = self.compute_anchors(readout, batch_size, row_indices, probabilities)
        losses = -(labels.squeeze(1) * probabilities.clamp(min=MIN_PROBABILITY).log()).sum(-1)
        if self.weights is None:
            return losses.mean()
        weights = self.weights.reshape(batch_size, -1).float()
        return (weights * losses).sum() / weights.sum()

    def resample_endpoints(self, sample: PathSample, batch_size: int) -> PathSample:
        """Draw the endpoints in proportion to `weights`, if there is one weight per example."""
        if self.weights is None or self.weights.numel() != batch_size:
            return sample
        row_weights = self.weights.flatten()
        return sample._replace(
            starts=resample_rows(sample.starts, row_weights), ends=resample_rows(sample.ends, row_weights)
        )

    def weigh_positions(self, values: Tensor, paths: Paths, batch_size: int) -> Tensor:
        """Scale `(paths, nodes, positions, classes)` values by the weights at both ends of each position.

        The factors have mean 1, and are 0 where the loss ignores either end. Examples with a single target
        are weighted by `resample_endpoints` instead.
        """
        if self.weights is None or self.weights.numel() == batch_size:
            return values
        start_weights, end_weights = paths.gather_endpoints(self.weights.reshape(batch_size, -1).float())
        factors = start_weights * end_weights
        factors = factors / factors.mean().clamp(min=torch.finfo(factors.dtype).tiny)
        return values * factors[:, None, :, None]


NO_TARGETS = PathTargets()


@dataclass(frozen=True)
class DegreePenalty:
    """The mean Effective Degree along random paths between the examples of a batch.

    Args:
        num_paths: Number of paths per batch (int) or fraction of the batch size (float), greater than 0.
        num_nodes: Number of nodes per path, at least 3. It includes anchored endpoints, which need no forward
            pass.
        max_degree: Degree of the fitted polynomial, from 1 to `num_nodes - 1`. Defaults to `min(num_nodes -
            1, 40)`.
        normalized: Whether to divide each path's `Σ k·|c_k|` by `Σ |c_k|`.
        basis: Polynomial basis of the fit, "chebyshev" or "legendre".
        random_nodes: Whether to sample new nodes for each path instead of using the Chebyshev nodes.
        components: Number of principal components of each path's outputs to keep, at least 1. None keeps the
            outputs unprojected.
        path: "linear" for straight paths, or "box" to grow a rectangle of one image inside the other.
    """

    num_paths: int | float = 0.25
    num_nodes: int = 4
    max_degree: int | None = None
    normalized: bool = False
    basis: Basis = "chebyshev"
    random_nodes: bool = True
    components: int | None = None
    path: PathShape = "linear"

    def __post_init__(self) -> None:
        require(self.num_paths > 0, "num_paths", f"must be greater than 0, got {self.num_paths}.")
        require(
            self.num_nodes >= 3,
            "num_nodes",
            f"must be at least 3 to measure curvature, got {self.num_nodes}.",
        )
        require_choice(self.path, get_args(PathShape), "path")
        _ = self.fit  # validates max_degree, basis and components at construction

    @cached_property
    def fit(self) -> PolynomialFit:
        return PolynomialFit.create(
            self.num_nodes, self.max_degree, self.basis, self.random_nodes, self.components
        )

    def __call__(
        self,
        predict_along_paths: Callable[[Paths], Tensor],
        batch_size: int,
        readout: Readout,
        targets: PathTargets,
    ) -> Tensor:
        """Sample paths between `batch_size` examples and return their mean degree.

        Args:
            predict_along_paths: Function that returns the predictions at the points of the paths.
            batch_size: Number of examples in the batch.
            readout: Conversion of the predictions to the fitted values.
            targets: The anchors and weights of the examples.
        """
        sample = self.sample_paths(batch_size, anchored=bool(targets.anchor_targets))
        sample = targets.resample_endpoints(sample, batch_size)
        return self.compute_degree(predict_along_paths(sample.paths), sample, batch_size, readout, targets)

    def sample_paths(
        self, batch_size: int, anchored: bool, generator: torch.Generator | None = None
    ) -> PathSample:
        """Sample paths between `batch_size` examples. With `anchored`, `nodes` omits the endpoints."""
        is_fraction = isinstance(self.num_paths, float)
        path_count = max(2, round(self.num_paths * batch_size)) if is_fraction else int(self.num_paths)
        starts, ends = sample_pairs(batch_size, path_count, generator)
        nodes = create_cosine_nodes(self.num_nodes, path_count if self.random_nodes else None, generator)
        if anchored:
            nodes[:, 0] = 0
            nodes[:, -1] = 1
        evaluated_nodes = nodes[:, 1:-1] if anchored else nodes
        box_positions = None
        if self.path == "box":
            box_positions = torch.rand(path_count, 2, generator=generator, dtype=torch.float32, device="cpu")
        solver = self.fit.compute_solver(nodes)
        return PathSample(starts, ends, evaluated_nodes.expand(path_count, -1), solver, box_positions)

    def compute_degree(
        self,
        predictions: Tensor,
        sample: PathSample,
        batch_size: int,
        readout: Readout,
        targets: PathTargets,
    ) -> Tensor:
        """Return the mean degree from the `predictions` at the points of `sample`, without using an RNG.

        Args:
            predictions: The `(paths * nodes, ...)` network outputs, ordered by path and then by node.
            sample: The paths and their least-squares matrices.
            batch_size: Number of examples in the batch.
            readout: Conversion of `predictions` to the fitted values.
            targets: The anchors and weights of the examples.
        """
        values = readout.compute_path_values(predictions, sample.nodes)  # (paths, nodes, positions, classes)
        if targets.anchor_targets:
            start_anchors = targets.compute_anchors(readout, batch_size, sample.starts, values[:, 0])
            end_anchors = targets.compute_anchors(readout, batch_size, sample.ends, values[:, -1])
            values = torch.cat([start_anchors, values, end_anchors], dim=1)
        values = targets.weigh_positions(values, sample.paths, batch_size)
        spectrum = self.fit.solve_spectrum(sample.solver, values.flatten(2))  # (paths, degrees)
        degree = compute_spectrum_degree(spectrum, self.normalized).mean()
        position_count = values.shape[2]
        return degree if self.normalized else degree / position_count

    def compute_network_degree(
        self,
        network: Callable[[Tensor], Tensor],
        inputs: Tensor,
        readout: Readout,
        targets: PathTargets = NO_TARGETS,
    ) -> Tensor:
        """Return the mean degree of `network` between the rows of `inputs`, or 0 for fewer than 2 rows."""
        batch_size = len(inputs)
        if batch_size < 2:
            return torch.zeros((), device=inputs.device)
        with disable_side_effects(network) if isinstance(network, nn.Module) else nullcontext():
            return self(lambda paths: network(paths.interpolate_rows(inputs)), batch_size, readout, targets)

    @property
    def regression_scale(self) -> float:
        """The factor on the degree of regression outputs. A normalized degree has no units to scale."""
        return 1.0 if self.normalized else REGRESSION_SCALE

    @torch.no_grad()
    def compute_squared_error_scale(
        self, predictions: Tensor, targets: Sequence[tuple[float, Tensor]]
    ) -> Tensor | float:
        """Return the factor on the degree of regression outputs that are trained with the squared error.

        The degree has the units of the outputs, and the squared error has their square. Multiplying by the
        current RMSE makes the penalty's weight invariant to the scale of the targets.
        """
        if self.normalized:
            return self.regression_scale
        residual = predictions.float() - sum(target_weight * target for target_weight, target in targets)
        return self.regression_scale * residual.square().mean().sqrt()
