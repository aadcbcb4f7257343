"""Every use of a private API of torch or Lightning. `tests/unit/test_compat.py` checks each of them.

This module does not import Lightning: the functions that need it receive its objects as arguments.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

BatchNormBase = _BatchNorm
NormBase = _NormBase  # the base of the layers that can track running statistics
flatten_tree = _pytree.tree_flatten
unflatten_tree = _pytree.tree_unflatten

# Names of instance attributes, for `patch_attributes`.
PARAMETERS_ATTRIBUTE = "_parameters"
BUFFERS_ATTRIBUTE = "_buffers"
COMPILED_CALL_ATTRIBUTE = "_compiled_call_impl"  # set by `Module.compile`
COMPILER_CONTEXT_ATTRIBUTE = "_compiler_ctx"  # set by Lightning for `torch.compile(lightning_module)`
COMPILED_MODULE_NAME = "_orig_mod"  # the submodule in which `torch.compile` keeps the original

LIGHTNING_DEFAULT_MAX_EPOCHS = 1000


def get_child_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the registry behind `module.children()`, which is several times as fast to iterate."""
    return module._modules


def get_own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return module._parameters


def get_own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` itself has forward or backward hooks."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_communication_hook(model: DistributedDataParallel) -> bool:
    return bool(model._comm_hooks)


def get_tensor_version(tensor: Tensor) -> int:
    """Return the number of in-place modifications of `tensor`."""
    return tensor._version


def copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its destination, in one kernel if all pairs have equal strides."""
    torch._foreach_copy_(list(destinations), list(sources))


def is_forward_ad_enabled() -> bool:
    return torch._C._is_fwd_grad_enabled()


def has_saved_tensor_hooks() -> bool:
    """Whether a `saved_tensors_hooks` context is active, as in a non-reentrant checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def iterate_unpack_hooks(node: Node) -> Iterator[Callable]:
    """Yield the unpack hooks of the tensors that `node` saved for the backward pass."""
    for name in dir(node):
        if name.startswith("_raw_saved_") and (hook := getattr(getattr(node, name), "unpack_hook", None)):
            yield hook


def get_leaf_tensor(node: Node) -> Tensor | None:
    """Return the tensor whose gradient `node` accumulates, or None if it is not an AccumulateGrad node."""
    return getattr(node, "variable", None)


def is_reentrant_checkpoint(node: Node) -> bool:
    return "CheckpointFunction" in node.name()


def call_after_backward(callback: Callable[[], Any]) -> None:
    """Schedule `callback` for the end of the running backward pass."""
    Variable._execution_engine.queue_callback(callback)


def patch_dynamo_config(settings: dict[str, Any]) -> AbstractContextManager:
    return torch._dynamo.config.patch(settings)


def is_onednn_bfloat16_supported() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def disable_fused_unscaling(optimizer: torch.optim.Optimizer) -> None:
    """Remove the mark of a fused optimizer for which Lightning refuses to clip under mixed precision."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def get_file_writer(summary_writer: Any) -> Any:
    """Return the event file writer of a TensorBoard `SummaryWriter`, reopening it if it was closed."""
    return summary_writer._get_file_writer()


def get_trainer(module: Any) -> Any:
    """Return the Trainer of a LightningModule, or None if it has none."""
    return module._trainer


def get_compile_wrapper(module: nn.Module) -> Callable[[Callable], Callable] | None:
    """Return the decorator of `torch.compile(module)`, if a Trainer has unwrapped that module."""
    context = getattr(module, COMPILER_CONTEXT_ATTRIBUTE, None)
    return context["dynamo_ctx"] if context else None


def is_logging_step(trainer: Any) -> bool:
    """Whether the loggers will receive the values that are logged in the current training step."""
    return trainer._logger_connector.should_update_logs


def is_accumulating(trainer: Any) -> bool:
    """Whether the current batch is followed by another one before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


def skips_backward(trainer: Any) -> bool:
    """Whether this is the forward-only epoch in which `StochasticWeightAveraging` updates BatchNorm."""
    return trainer.fit_loop._skip_backward


def has_default_length(trainer: Any) -> bool:
    """Whether a running Trainer has the length that Lightning sets when the user gives none."""
    return trainer.max_epochs == LIGHTNING_DEFAULT_MAX_EPOCHS and trainer.max_steps == -1


def spawns_processes(strategy: Any) -> bool:
    """Whether `strategy` starts its processes by spawn or fork, and not by running the script again."""
    return getattr(strategy, "_start_method", "popen") != "popen"


def get_wrapped_sampler(sampler: torch.utils.data.DistributedSampler) -> Any:
    """Return the user's sampler inside Lightning's `DistributedSamplerWrapper`, or None."""
    return getattr(sampler.dataset, "_sampler", None)


def is_lightning_default(method: Callable) -> bool:
    """Whether `method` is a hook or `forward` as Lightning's base classes define it, in either package."""
    return method.__module__.endswith((".core.hooks", ".core.module"))
