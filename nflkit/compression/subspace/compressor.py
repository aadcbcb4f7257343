"""Training in a random subspace with any torch optimizer, and encoding of the result as a message.

The weights are `θ = θ0 + P w`, where the prior `θ0` is their initial value, the projector `P` is a fixed
random matrix, and only the few coordinates `w` are trained (Lotfi et al. 2022). Late in training, `w` is
rounded to a few values, the levels. The message is a bit string with the seed of `P` and the entropy-coded
`w`. A shorter message gives a tighter generalization bound.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from nflkit.compression.codec import MAX_LEVELS, SubspaceMessage
from nflkit.compression.quantization import (
    cluster_levels,
    create_uniform_levels,
    estimate_step,
    quantize_coordinates,
)
from nflkit.compression.subspace.coordinates import Coordinates
from nflkit.compression.subspace.parametrization import Subspace
from nflkit.compression.subspace.projectors import MAX_DIM, ProjectorName, create_projector
from nflkit.exceptions import DivergenceError, StorageError, UnsupportedModelError
from nflkit.utils.validation import format_list, require, require_choice

Grid = Literal["learned", "uniform"]


@dataclass(frozen=True)
class SubspaceConfig:
    """Settings of a `SubspaceCompressor`.

    Args:
        dim: Number of coordinates, from 1 to 2²⁴. It may be None only for the "identity" projector, which has
            one coordinate per weight.
        projector: Structure of `P`: "kronecker", "kronecker_film", "dense", "sparse" or "identity".
        levels: Number of quantization levels, from 2 to 256.
        grid: Whether the levels are "learned" or "uniform", that is, evenly spaced around zero.
        step: Spacing of a uniform grid, greater than 0. It requires `grid="uniform"`. By default, it is
            estimated from the scale of the coordinates.
        rate: Coefficient of the rate penalty in the loss, at least 0. The penalty is the estimated message
            length in nats per training example.
        quantized_share: Fraction of training that uses quantized coordinates, in [0, 1].
        gain: Factor on the coordinates, greater than 0, which acts as a learning rate multiplier.
            "unit-columns" scales `P` as Lotfi et al. do, so that their learning rates apply.
        seed: Random seed of `P`, from 0 to 2³² − 1.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> import nflkit
        >>> nflkit.SubspaceConfig(dim=500, grid="uniform").levels
        7
    """

    dim: int | None = None
    projector: ProjectorName = "kronecker"
    levels: int = 7
    grid: Grid = "learned"
    step: float | None = None
    rate: float = 0.0
    quantized_share: float = 0.3
    gain: float | Literal["unit-columns"] = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice(self.projector, get_args(ProjectorName), "projector")
        require_choice(self.grid, get_args(Grid), "grid")
        has_valid_dim = self.projector == "identity" if self.dim is None else 0 < self.dim <= MAX_DIM
        require(has_valid_dim, "dim", f"must be from 1 to {MAX_DIM:,}, got {self.dim}.")
        require(
            2 <= self.levels <= MAX_LEVELS, "levels", f"must be from 2 to {MAX_LEVELS}, got {self.levels}."
        )
        require(
            self.step is None or (self.step > 0 and self.grid == "uniform"),
            "step",
            f"must be greater than 0 and requires grid='uniform', got {self.step} with grid={self.grid!r}.",
        )
        require(self.rate >= 0, "rate", f"must be at least 0, got {self.rate}.")
        require(
            0 <= self.quantized_share <= 1,
            "quantized_share",
            f"must be in [0, 1], got {self.quantized_share}.",
        )
        require(
            self.gain == "unit-columns" or self.gain > 0,
            "gain",
            f"must be greater than 0 or 'unit-columns', got {self.gain!r}.",
        )
        require(0 <= self.seed < 2**32, "seed", f"must be from 0 to 2³² − 1, got {self.seed}.")


class SubspaceCompressor:
    """Makes `optimizer` train coordinates `w` instead of the module's weights `θ = θ0 + P w`.

    Call `start_step` before each forward pass, and `project_gradient` between the backward pass and the
    optimizer step. The optimizer step itself writes the new weights. After training, call `create_message`.

    Args:
        module: The network, already on its device.
        optimizer: An optimizer of the module's parameters, other than LBFGS. Its parameters are replaced.
        config: Settings of the subspace and the quantization.
        state: The result of an earlier `state_dict`, to resume from.

    Attributes:
        prior: `θ0` on the CPU, keyed by parameter name. It never changes.
        coordinates: `w` and its levels. `start_step` creates the levels, `project_gradient` sets the
            gradient, and the optimizer step updates both `w` and learned levels.

    Raises:
        InputError: If the optimizer is LBFGS or trains no parameter, the module has lazy layers, or `state`
            has different settings.

    Examples:
        >>> import torch, nflkit
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = torch.optim.Adam(model.parameters(), 0.05)
        >>> compressor = nflkit.SubspaceCompressor(model, optimizer, nflkit.SubspaceConfig(dim=6))
        >>> for step in range(10):
        ...     compressor.start_step(step, step_count=10)
        ...     model(torch.ones(8)).square().sum().backward()
        ...     compressor.project_gradient()
        ...     optimizer.step()
        >>> len(compressor.create_message().to_bytes()) < 30
        True
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        config: SubspaceConfig,
        state: dict[str, Any] | None = None,
    ) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise UnsupportedModelError("Subspace training needs an optimizer that is not LBFGS, got LBFGS.")
        check_no_lazy_parameters(module)
        parameters = _get_trained_parameters(module, optimizer)
        state = state or {}
        self.config = config
        self._optimizer = optimizer
        self._settings = [config.dim, config.projector, config.gain, config.seed]
        self.prior: dict[str, Tensor] = state.get("prior") or _copy_to_cpu(parameters)
        stored_settings = state.get("settings", self._settings)
        if list(self.prior) != list(parameters) or stored_settings != self._settings:
            raise StorageError(
                "Subspace training cannot resume with other parameters, dim, projector, gain or seed. "
                f"Expected {stored_settings} for {format_list(list(self.prior), 5)}, "
                f"got {self._settings} for {format_list(list(parameters), 5)}."
            )
        weight_count = sum(parameter.numel() for parameter in parameters.values())
        shapes = [parameter.shape for parameter in parameters.values()]
        projector = create_projector(config.projector, shapes, config.dim or weight_count, config.seed)
        gain = math.sqrt(projector.dim / weight_count) if config.gain == "unit-columns" else config.gain
        subspace = Subspace(parameters, self.prior, projector)
        self.coordinates = Coordinates(subspace, optimizer, gain=gain, state=state)

    def start_step(self, step: int, step_count: int) -> None:
        """Start quantizing if `step`, from 0, is in the last `quantized_share` of `step_count` steps."""
        optimized_count = sum(len(group["params"]) for group in self._optimizer.param_groups)
        added_count = optimized_count - 1  # the coordinates are one parameter
        if added_count:
            raise UnsupportedModelError(
                "Subspace training cannot add parameters that are unfrozen during training, "
                f"got {added_count}."
            )
        first_quantized_step = round((1 - self.config.quantized_share) * step_count)
        is_quantized = self.coordinates.levels is not None
        if step < first_quantized_step or is_quantized:
            return
        # All-zero coordinates give no scale from which to estimate the levels.
        if self.config.step is not None or self.coordinates.scaled.any():
            self.coordinates.start_quantization(self._create_levels(), learn=self.config.grid == "learned")

    def project_gradient(
        self,
        example_count: int | None = None,
        scaler: torch.amp.GradScaler | None = None,
        all_reduce: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Move the weights' gradient to the coordinates, and add that of the rate penalty.

        Call it once per optimizer step, after the last backward pass and before any gradient clipping.

        Args:
            example_count: Number of training examples, required if `rate` is greater than 0.
            scaler: The gradient scaler, if the loss was scaled.
            all_reduce: Function that averages a tensor over the processes, unless DDP has done so.
        """
        gradient = self.coordinates.subspace.take_gradient()
        if all_reduce is not None:
            gradient = all_reduce(gradient)
        if self.config.rate:
            rate_gradient = self._compute_rate_gradient(example_count)
            gradient += rate_gradient if scaler is None else scaler.scale(rate_gradient)
        self.coordinates.accumulate_gradient(gradient)

    def _compute_rate_gradient(self, example_count: int | None) -> Tensor:
        """Return the gradient of `rate` times the estimated message length in nats per example."""
        rate = self.config.rate
        require(
            bool(example_count), "example_count", f"must be at least 1 with rate={rate}, got {example_count}."
        )
        assert example_count is not None
        # Encoding a coordinate `w` takes about ln(1 + |w|/quantization_step) nats more than encoding a zero.
        coordinates = self.coordinates.scaled
        quantization_step = self.config.step or estimate_step(coordinates, self.config.levels)
        return rate / example_count * coordinates.sign() / (quantization_step + coordinates.abs())

    def create_message(self) -> SubspaceMessage:
        """Return the message that encodes the current coordinates after quantization."""
        coordinates = self.coordinates.scaled
        non_finite_count = int((~coordinates.isfinite()).sum())
        if non_finite_count:
            raise DivergenceError(
                f"{non_finite_count:,} of {len(coordinates):,} coordinates are no longer finite. "
                "Try a lower learning rate."
            )
        levels = self._create_levels() if self.coordinates.levels is None else self.coordinates.levels
        quantized = quantize_coordinates(coordinates, levels, uniform=self.config.grid == "uniform")
        return SubspaceMessage(self.config.projector, self.config.seed, quantized)

    def _create_levels(self) -> Tensor:
        """Fit levels to the current coordinates: by k-means for a learned grid, or else evenly spaced."""
        coordinates = self.coordinates.scaled
        if self.config.grid == "learned":
            return cluster_levels(coordinates, self.config.levels)
        step = self.config.step or estimate_step(coordinates, self.config.levels).item()
        return create_uniform_levels(self.config.levels, step).to(coordinates)

    def state_dict(self) -> dict[str, Any]:
        """Return the prior, the coordinates and the levels, for a checkpoint."""
        return {"prior": self.prior, "settings": self._settings} | self.coordinates.get_state()


def _copy_to_cpu(parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    return {name: parameter.detach().cpu().clone() for name, parameter in parameters.items()}


def _get_trained_parameters(module: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, nn.Parameter]:
    """Return the parameters that require grad and are in `optimizer`, by name, in the module's order."""
    optimized_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    parameters = {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and id(parameter) in optimized_ids
    }
    if not parameters:
        raise UnsupportedModelError(
            f"The optimizer must train a parameter of {type(module).__name__}, "
            "but it has none that requires grad."
        )
    return parameters


def check_no_lazy_parameters(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise UnsupportedModelError(
                f"Lazy layers must be initialized, but {name} is not. Call the module once, on zeros, "
                "before training."
            )
