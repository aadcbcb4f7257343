"""The trainable coordinates `w` of a network with the weights `θ0 + P w`, for a fixed random matrix `P`.

After `start_quantization`, the weights are computed from each coordinate's nearest level, one of a few shared
values. The gradient still updates the unrounded coordinates (the straight-through estimator). A learned level
gets the sum of the gradients of its coordinates.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nflkit.compression.quantization import find_nearest_level
from nflkit.compression.subspace.parametrization import Subspace

LEVEL_LEARNING_RATE = 0.003  # in units of the levels' spacing
LEVEL_EPS = 1e-16  # Adam's default would damp the updates for very small gradients


class Coordinates:
    """Coordinates that replace the parameters in the user's optimizer, and their quantization levels.

    In each step, the caller runs `accumulate_gradient` and then the optimizer, whose post-step hook updates
    the levels and writes the new weights into the module.

    Args:
        subspace: The map from coordinates of shape `(dim,)` to the module's weights.
        optimizer: The optimizer whose parameters are replaced.
        gain: Factor between `values`, which the optimizer updates, and `scaled`, which are projected.
        state: The result of an earlier `get_state`, or an empty dict to start from zero.

    Attributes:
        values: The optimizer's only parameter, of shape `(dim,)`.
        levels: The ascending quantization levels, or None until `start_quantization`.
        level_optimizer: The optimizer of `levels`, or None if they are not learned.
    """

    def __init__(
        self, subspace: Subspace, optimizer: torch.optim.Optimizer, gain: float, state: dict[str, Any]
    ) -> None:
        self.subspace = subspace
        self.gain = gain
        initial = state.get("coordinates", torch.zeros(subspace.projector.dim))
        self.values = nn.Parameter(initial.to(subspace.device, subspace.dtype, copy=True))
        self.levels: Tensor | None = None
        self._level_indices = torch.zeros_like(self.values, dtype=torch.long)
        self.level_optimizer: torch.optim.Optimizer | None = None
        if state.get("levels") is not None:
            self._restore_quantization(state["levels"], state["level_optimizer"])
        self._replace_parameters(optimizer)
        self._hook = optimizer.register_step_post_hook(self._finish_step)
        self._write_weights()

    def _restore_quantization(self, levels: Tensor, optimizer_state: dict[str, Any] | None) -> None:
        """Resume quantized training. `optimizer_state` is None if the levels are not learned."""
        self.start_quantization(levels.to(self.values, copy=True), learn=optimizer_state is not None)
        if self.level_optimizer is not None and optimizer_state is not None:
            groups = [group | {"fused": True} for group in optimizer_state["param_groups"]]
            self.level_optimizer.load_state_dict(optimizer_state | {"param_groups": groups})

    def _replace_parameters(self, optimizer: torch.optim.Optimizer) -> None:
        """Make `values` the only parameter of `optimizer`."""
        # Keep all groups, because schedulers index them. The coordinates use the largest group's settings.
        largest_group = max(optimizer.param_groups, key=_count_group_weights)
        for group in optimizer.param_groups:
            group["params"] = [self.values] if group is largest_group else []
            group.pop("param_names", None)
        optimizer.state.clear()

    @property
    def scaled(self) -> Tensor:
        """The coordinates `w` before rounding, detached from the graph."""
        return self.values.detach() * self.gain

    def start_quantization(self, levels: Tensor, learn: bool) -> None:
        """Round the coordinates to `levels` from now on. With `learn`, the levels are trained too."""
        self.levels = levels
        if learn:
            spacing = (levels[-1] - levels[0]).item() / (len(levels) - 1)
            self.level_optimizer = torch.optim.Adam(
                [levels], LEVEL_LEARNING_RATE * spacing, eps=LEVEL_EPS, fused=True
            )
        self._write_weights()

    def _write_weights(self) -> None:
        """Set the module's weights from the coordinates, which are rounded if there are levels."""
        if self.levels is None:
            self.subspace.write_weights(self.scaled)
        else:
            nearest_indices = find_nearest_level(self.scaled, self.levels)
            self._level_indices.copy_(nearest_indices)  # in place, for a CUDA graph
            self.subspace.write_weights(self.levels[self._level_indices])

    def accumulate_gradient(self, gradient: Tensor) -> None:
        """Add a gradient with respect to the `scaled` coordinates."""
        gradient = gradient.mul_(self.gain)
        self.values.grad = gradient if self.values.grad is None else self.values.grad.add_(gradient)

    def _finish_step(self, *_: Any) -> None:
        """Update the levels and the module's weights after each step of the user's optimizer."""
        if self.level_optimizer is not None and self.levels is not None and self.values.grad is not None:
            gradient = self.values.grad.nan_to_num(nan=0, posinf=0, neginf=0)
            self.levels.grad = torch.zeros_like(self.levels).index_add_(0, self._level_indices, gradient)
            self.level_optimizer.step()
            self.levels.copy_(self.levels.sort().values)
        self.values.grad = None  # `module.zero_grad()` does not clear it
        self._write_weights()

    def get_state(self) -> dict[str, Any]:
        return {
            "coordinates": self.values.detach().cpu().clone(),
            "levels": None if self.levels is None else self.levels.cpu().clone(),
            "level_optimizer": self.level_optimizer and self.level_optimizer.state_dict(),
        }

    def remove_hook(self) -> None:
        """Stop updating the module's weights after the optimizer's steps."""
        self._hook.remove()


def _count_group_weights(group: dict[str, Any]) -> int:
    return sum(parameter.numel() for parameter in group["params"])
