"""Tracing of a training step outside the training loop, with its side effects reverted."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any, NoReturn

import torch
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from nflkit import _compat
from nflkit.callbacks.steps.wrapper import get_loss, get_original_training_step
from nflkit.tracing.step import Step, TracingOverrides
from nflkit.tracing.tracer import StopStep, Tracer
from nflkit.utils.module_state import disable_logging, patch_attributes


def trace_dry_run(module: Any, batch: Any, overrides: TracingOverrides, disable_noise: bool) -> Step:
    """Trace `training_step` on a transferred `batch`, at most until its first softmax loss."""
    tracer = Tracer(module, batch)
    tracer.stop_at_loss = True
    step = Step(tracer, overrides, disable_noise)
    with revert_side_effects(module):
        run_until_backward(tracer)
        _ = step.replay
    return step


def run_until_backward(tracer: Tracer) -> Tensor | None:
    """Record `training_step` on the tracer's batch, and return its loss, or None if it reaches none."""
    module = tracer.root
    training_step = get_original_training_step(module)
    batch_index_args = [0] if is_param_in_hook_signature(training_step, "batch_idx", min_args=2) else []
    loss = None

    def stop_step(backward_loss: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        nonlocal loss
        loss = backward_loss
        raise StopStep

    with patch_attributes([(module, "manual_backward", stop_step)]), suppress(StopStep), tracer.record_step():
        loss = get_loss(training_step(tracer.batch, *batch_index_args))
    return loss


@contextmanager
def revert_side_effects(module: Any) -> Iterator[None]:
    """Let the block run `training_step` without logging, and restore the module's state afterwards."""
    with _preserve_module_state(module), disable_logging(module), torch.enable_grad():
        yield


def _clone_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    buffers = _compat.get_own_buffers(module)
    return {name: None if buffer is None else buffer.clone() for name, buffer in buffers.items()}


@contextmanager
def _preserve_module_state(module: Any) -> Iterator[None]:
    """On exit, restore the module's attributes, all buffers, and the flags that `toggle_optimizer` sets."""
    attributes = dict(vars(module))
    vars(module).update({name: copy(value) for name, value in attributes.items() if type(value) is list})
    requires_grad_flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    buffer_patches = [(owner, _compat.BUFFERS_ATTRIBUTE, _clone_buffers(owner)) for owner in module.modules()]
    try:
        with patch_attributes(buffer_patches):
            yield
    finally:
        vars(module).clear()
        vars(module).update(attributes)
        for parameter, requires_grad in requires_grad_flags:
            parameter.requires_grad_(requires_grad)
