"""The forward and backward passes of a `FunctionalTask` as one replayable function.

A `FunctionalTask` is a module that declares its training step as functions of tensors. Its loss and gradient
can therefore be recorded as a CUDA graph, whose *replay* launches the same kernels without running Python.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nflkit import _compat
from nflkit.capture.graphs import GraphedFunction
from nflkit.capture.loss import PenaltyInputs, StepLoss, compute_step_loss
from nflkit.capture.regions import CompiledRegions
from nflkit.utils.module_state import patch_attributes

GradientProjection = Callable[[Sequence[Tensor]], Tensor]


class GradientFunction:
    """Computes a step's loss and its gradient with respect to `parameters`, as one flat tensor.

    Args:
        task: The `FunctionalTask`.
        parameters: The parameters to differentiate. The loss must depend on each.
        project: Maps their gradients to the flat tensor. By default they are concatenated, each in the memory
            order of its parameter, which `split_gradient` undoes.

    Attributes:
        graphed: The function that is captured and replayed. `compile_regions` discards its graphs.
    """

    def __init__(
        self,
        task: Any,
        parameters: Sequence[nn.Parameter],
        project: GradientProjection | None,
    ) -> None:
        self.task = task
        self.parameters = list(parameters)
        self.graphed = GraphedFunction(self._compute_loss_and_gradient, self.parameters[0].device)
        self._project_gradients = project or self._concatenate_gradients
        self._compiled_regions: CompiledRegions | None = None
        self._compiled_batch_size = 0

    def __call__(self, batch: Any, penalty_inputs: PenaltyInputs | None) -> tuple[StepLoss, Tensor]:
        """Return the detached loss and the gradient. The next call may overwrite the gradient."""
        step_loss, gradient = self.graphed(batch, penalty_inputs)
        return StepLoss(*(None if part is None else part.clone() for part in step_loss)), gradient  # type: ignore[arg-type]

    def compile_regions(self, regions: CompiledRegions, batch_size: int) -> None:
        """Use `regions` for batches of `batch_size`. A smaller last batch would not repay its compilation."""
        self._compiled_regions = regions
        self._compiled_batch_size = batch_size
        self.graphed.release_graphs()

    def split_gradient(self, gradient: Tensor) -> list[Tensor]:
        """Return views of the concatenated `gradient` with the shapes and strides of the parameters."""
        parts = gradient.split([parameter.numel() for parameter in self.parameters])
        return [
            part.as_strided(parameter.shape, parameter.stride())
            for part, parameter in zip(parts, self.parameters, strict=True)
        ]

    def _concatenate_gradients(self, gradients: Sequence[Tensor]) -> Tensor:
        pairs = zip(gradients, self.parameters, strict=True)
        return torch.cat([gradient.permute(parameter.dim_order()).flatten() for gradient, parameter in pairs])

    def _compute_loss_and_gradient(
        self, batch: Any, penalty_inputs: PenaltyInputs | None
    ) -> tuple[StepLoss, Tensor]:
        """Run both passes on aliases of the parameters, which share storage but no autograd state."""
        # DDP keeps the parameters' own autograd nodes alive on another stream, which would break a capture.
        aliases: dict[Any, Any] = {
            parameter: nn.Parameter(parameter.detach()) for parameter in self.parameters
        }
        replacements = _list_parameter_patches(self.task, aliases)
        regions = self._compiled_regions if len(batch[0]) == self._compiled_batch_size else None
        with patch_attributes(replacements), regions.activate() if regions else nullcontext():
            step_loss = compute_step_loss(self.task, batch, penalty_inputs)
            loss = step_loss.loss
            with torch.autocast(loss.device.type, enabled=False):
                gradient = self._project_gradients(torch.autograd.grad(loss, list(aliases.values())))
        return step_loss._replace(loss=loss.detach()), gradient


def _list_parameter_patches(root: nn.Module, aliases: dict[Any, Any]) -> list[tuple[nn.Module, str, Any]]:
    """Return the `(module, attribute, value)` patches that replace parameters of `root` by their aliases."""
    patches: list[tuple[nn.Module, str, Any]] = []
    for module in root.modules():
        parameters = _compat.get_own_parameters(module)
        if parameters:
            aliased_parameters = {name: aliases.get(value, value) for name, value in parameters.items()}
            patches.append((module, _compat.PARAMETERS_ATTRIBUTE, aliased_parameters))
    return patches
