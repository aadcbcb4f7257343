"""Suppression of side effects while activation checkpointing recomputes a penalty's forward passes.

The recomputation occurs in the backward pass, after the penalty's `disable_side_effects` block has exited.
The guard re-enters that block at each autograd node of the penalty, and exits it at any other node.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from nflkit import _compat
from nflkit.utils.module_state import disable_side_effects
from nflkit.utils.pytree import collect_autograd_nodes


def is_in_autograd_function() -> bool:
    """Return whether the caller is in an autograd Function's `forward`, as in a reentrant checkpoint.

    torch disables forward-mode gradients there.
    """
    return not (_compat.is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def is_in_checkpoint() -> bool:
    """Return whether the caller may be in an activation checkpoint of either kind."""
    return is_in_autograd_function() or _compat.has_saved_tensor_hooks()


def is_reentrant(node: Node) -> bool:
    return _compat.is_reentrant_checkpoint(node)


def may_recompute(node: Node) -> bool:
    """Return whether `node` may be checkpointed. Non-reentrant checkpoints show as saved-tensor hooks."""
    return is_reentrant(node) or any(_compat.iterate_unpack_hooks(node))


class RecomputationGuard:
    """Applies `disable_side_effects` during backward. All penalties of a step share one instance."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._exit_stack = ExitStack()
        self._is_active = False

    def register_hooks(self, loss: Tensor, penalty: Tensor) -> None:
        """Activate the guard at the autograd nodes of `penalty`, and deactivate it at those of `loss`."""
        loss_nodes = collect_autograd_nodes(loss)
        for node in loss_nodes | collect_autograd_nodes(penalty):
            metadata: Any = node.metadata
            # A parameter's AccumulateGrad node outlives the step and recomputes nothing.
            if _compat.get_leaf_tensor(node) is None and not metadata.get("switches_guard"):
                metadata["switches_guard"] = True  # a later penalty must not register a second hook
                node.register_prehook(partial(self._set_active, node not in loss_nodes))

    def _set_active(self, active: bool, gradients: Any) -> None:
        """Enter or exit `disable_side_effects`. This is a node's pre-hook, so it receives `gradients`."""
        if active and not self._is_active:
            self._exit_stack.enter_context(disable_side_effects(self.module))
            self._is_active = True
            _compat.call_after_backward(self.close)
        elif not active:
            self.close()

    def close(self) -> None:
        self._is_active = False
        self._exit_stack.close()
