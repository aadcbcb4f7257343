"""An optimizer's update as a replayable function."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nflkit.capture.graphs import GraphedFunction


class UpdateFunction:
    """Calls `step`, the update of a fused `optimizer` with its step hooks, and replays it as a CUDA graph.

    The gradients must lie at the same addresses in every call. Outside a call the parameter groups are
    unchanged, so that schedulers and checkpoints see an ordinary optimizer.

    Args:
        optimizer: The optimizer, whose learning rates may change between calls.
        step: Its `step` method.
        device: The device of its parameters.
    """

    def __init__(self, optimizer: Optimizer, step: Callable[[], Any], device: torch.device) -> None:
        self.optimizer = optimizer
        self._step_optimizer = step
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        self.graphed = GraphedFunction(self._run_update, device, is_fused)

    def __call__(self, hook_optimizers: Sequence[Optimizer] = (), hook_state: Hashable = None) -> None:
        """Update the parameters.

        Args:
            hook_optimizers: Fused optimizers that the step hooks call, at constant learning rates.
            hook_state: A value that changes whenever the step hooks would launch other kernels.
        """
        if not self.graphed.enabled:
            self._step_optimizer()
            return
        groups = self.optimizer.param_groups
        learning_rates = torch.tensor([group["lr"] for group in groups], dtype=torch.float32)
        # A graph has these values built in, so they are part of the signature that selects it.
        constants = repr([_list_constant_options(group) for group in groups])
        self.graphed(learning_rates, tuple(hook_optimizers), (constants, hook_state))

    def _run_update(
        self, learning_rates: Tensor, hook_optimizers: Sequence[Optimizer], signature: Hashable
    ) -> None:
        """Step with tensor learning rates, which a replay can change. `signature` only selects the graph."""
        with ExitStack() as stack:
            for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
                _override_item(stack, group, "lr", learning_rate)
            if torch.cuda.is_current_stream_capturing():
                for optimizer in (self.optimizer, *hook_optimizers):
                    for group in optimizer.param_groups:
                        if "capturable" in group:
                            _override_item(stack, group, "capturable", True)
            self._step_optimizer()


def _list_constant_options(group: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in group.items() if key not in ("lr", "params")]


def _override_item(stack: ExitStack, group: dict[str, Any], key: str, value: Any) -> None:
    """Set `group[key]` to `value` until `stack` is closed."""
    stack.callback(group.__setitem__, key, group[key])
    group[key] = value
