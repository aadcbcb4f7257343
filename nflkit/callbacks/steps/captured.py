"""Connecting a replayed gradient and a replayed update to Lightning's closure.

A *replay* launches the recorded kernels of a CUDA graph without running Python. Each step runs as follows:

1. Lightning calls the optimizer's `step`, now `_step_optimizer`, which calls the closure.
2. `training_step` calls `compute_loss`, which replays the forward and backward passes.
3. Lightning's `backward` triggers `_store_gradient`, which accumulates and assigns the gradient.
4. `_step_optimizer` replays the update.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nflkit import _compat
from nflkit.capture.gradients import GradientFunction
from nflkit.capture.loss import PenaltyInputs, StepLoss
from nflkit.capture.optimizer import UpdateFunction
from nflkit.compression.subspace.coordinates import Coordinates
from nflkit.utils.module_state import patch_attributes


class CapturedStep:
    """Computes the gradient within `training_step`, and hands it over when Lightning calls `backward`.

    Lightning's loop runs as usual around the two functions, so its hooks, gradient clipping, accumulation
    and schedulers need no special handling. `close` restores the optimizer and frees the graphs.

    Args:
        module: A `FunctionalTask`, which declares its step as functions of tensors. Its Trainer must have
            completed an optimizer step.
        coordinates: The subspace coordinates that the optimizer trains in place of the weights, if any.

    Attributes:
        gradient_function: The replayed forward and backward passes.
        update_function: The replayed optimizer update.
    """

    def __init__(self, module: Any, coordinates: Coordinates | None) -> None:
        self._trainer = module.trainer
        self._coordinates = coordinates
        if coordinates is None:
            parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
            self.gradient_function = GradientFunction(module, parameters, project=None)
            weight_count = sum(parameter.numel() for parameter in parameters)
            self._accumulated_gradient = parameters[0].new_empty(weight_count)
            self._parameter_gradients = self.gradient_function.split_gradient(self._accumulated_gradient)
        else:
            subspace = coordinates.subspace
            self.gradient_function = GradientFunction(module, subspace.parameters, subspace.project_gradients)
            self._accumulated_gradient = torch.empty_like(coordinates.values)
        self._is_accumulating = False

        optimizer = self._trainer.optimizers[0]
        self.update_function = UpdateFunction(optimizer, optimizer.step, module.device)
        # `wraps` sets attributes, which a `partial` accepts and a bound method does not.
        replayed_step = wraps(optimizer.step)(partial(self._step_optimizer))
        self._cleanup = ExitStack()
        self._cleanup.enter_context(patch_attributes([(optimizer, "step", replayed_step)]))
        self._cleanup.callback(self.gradient_function.graphed.release_graphs)
        self._cleanup.callback(self.update_function.graphed.release_graphs)

    def close(self) -> None:
        self._cleanup.close()

    def compute_loss(self, batch: Any, penalty_inputs: PenaltyInputs | None) -> StepLoss:
        """Return a loss whose `backward` stores the gradient that was computed with it."""
        step_loss, gradient = self.gradient_function(batch, penalty_inputs)
        step_loss.loss.requires_grad_().register_hook(partial(self._store_gradient, gradient))
        return step_loss

    def _store_gradient(self, gradient: Tensor, loss_scale: Tensor) -> None:
        """Accumulate `loss_scale * gradient`, where `loss_scale` is the gradient that the loss received."""
        if self._is_accumulating:
            self._accumulated_gradient.addcmul_(gradient, loss_scale)
        else:
            torch.mul(gradient, loss_scale, out=self._accumulated_gradient)
        self._is_accumulating = _compat.is_accumulating(self._trainer)
        if self._coordinates is not None:  # SubspaceCompression averages it over the processes
            self._coordinates.subspace.projected_gradient = self._accumulated_gradient
            return
        if not self._is_accumulating:
            self._average_over_processes()
        for parameter, view in zip(self.gradient_function.parameters, self._parameter_gradients, strict=True):
            parameter.grad = view

    def _average_over_processes(self) -> None:
        """All-reduce the gradient, since DDP's own hooks do not see the replayed backward pass."""
        model = self._trainer.strategy.model
        if isinstance(model, DistributedDataParallel):
            self._accumulated_gradient.div_(self._trainer.world_size)
            torch.distributed.all_reduce(self._accumulated_gradient, group=model.process_group)

    def _step_optimizer(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        coordinates = self._coordinates
        if coordinates is None:
            self.update_function()
            return loss
        hook_optimizers = [coordinates.level_optimizer] if coordinates.level_optimizer else []
        self.update_function(hook_optimizers, hook_state=coordinates.levels is None)
        coordinates.values.grad = None
        return loss
