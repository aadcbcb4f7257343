"""Context managers for auxiliary forward passes that leave a network's training state unchanged.

An auxiliary pass is one that the user's training step did not ask for, such as that of a penalty or a
measurement. Most functions here list `(owner, attribute, value)` patches, which `patch_attributes` writes
into each owner's `__dict__` and reverts on exit. An instance attribute also shadows a method, so methods are
patched in the same way.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn

from nflkit import _compat

_UNSET = object()


@contextmanager
def patch_attributes(patches: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set each `(owner, attribute, value)` for the block, bypassing the slow `Module.__setattr__`."""
    originals = []
    try:
        for owner, name, value in patches:
            attributes = vars(owner)
            originals.append((attributes, name, attributes.get(name, _UNSET)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, value in reversed(originals):
            if value is _UNSET:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def list_submodules(root: nn.Module, module_type: type | tuple[type, ...] = object) -> list[Any]:
    """Return `root` and its submodules that are instances of `module_type`, in breadth-first order.

    This runs in every training step, and is several times as fast as `root.modules()`.
    """
    modules = [root]
    visited = {root}
    for module in modules:  # the list is also the queue, and grows during the loop
        for child in _compat.get_child_modules(module).values():
            if child is not None and child not in visited:
                visited.add(child)
                modules.append(child)
    if module_type is object:
        return modules
    return [module for module in modules if _is_subclass(type(module), module_type)]


_is_subclass: Callable[[Any, Any], bool] = cache(issubclass)


def use_eval_mode(network: nn.Module) -> AbstractContextManager[None]:
    """Put `network` in eval mode for the block, then restore each submodule's own `training` flag.

    Calling `.train()` afterwards would also switch the frozen submodules to train mode.
    """
    return patch_attributes((module, "training", False) for module in network.modules())


def disable_side_effects(network: nn.Module) -> AbstractContextManager[None]:
    """Disable dropout and running-statistics updates, for auxiliary passes that contribute to the loss.

    A penalty on nonlinearity would otherwise measure the dropout noise. BatchNorm layers in train mode still
    normalize with batch statistics, as they do for the task loss.
    """
    return patch_attributes(_iterate_side_effect_patches(network))


def _iterate_side_effect_patches(network: nn.Module) -> Iterator[tuple[object, str, Any]]:
    for module in list_submodules(network):
        if not module.training:
            continue
        if isinstance(module, _compat.BatchNormBase):
            yield module, "track_running_stats", False
        elif isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in eval mode
            yield module, "dropout", 0.0
        else:
            yield module, "training", False


def disable_logging(module: nn.Module) -> AbstractContextManager[None]:
    """Turn a LightningModule's `log` and the updates of TorchMetrics metrics into no-ops for the block."""

    def return_zero(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.zeros(())

    metrics = list_submodules(module, _get_imported_classes("Metric", "torchmetrics"))
    methods = [(metric, name) for metric in metrics for name in ("update", "forward")]
    if isinstance(module, _get_imported_classes("LightningModule", "lightning.pytorch", "pytorch_lightning")):
        methods.append((module, "log"))
    return patch_attributes((owner, name, return_zero) for owner, name in methods)


def _get_imported_classes(class_name: str, *packages: str) -> tuple[type, ...]:
    """Look up a class without importing `packages`. A package that is not imported has no instances."""
    return tuple(getattr(sys.modules[package], class_name) for package in packages if package in sys.modules)


def freeze_running_statistics(network: nn.Module) -> AbstractContextManager[None]:
    """Stop BatchNorm layers from updating their running statistics, without changing any module's mode."""
    batch_norms = (
        module
        for module in network.modules()
        if isinstance(module, _compat.BatchNormBase) and module.training
    )
    return patch_attributes((module, "track_running_stats", False) for module in batch_norms)


def disable_cudnn_for_rnns(network: nn.Module) -> AbstractContextManager:
    """Disable cuDNN for the block if `network` has recurrent layers.

    cuDNN's RNNs support no double backward, and no backward pass in eval mode.
    """
    if not list_submodules(network, nn.RNNBase):
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=False)


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
