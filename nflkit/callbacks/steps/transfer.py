"""Application of Lightning's batch transfer hooks outside the Trainer's loops, with or without a Trainer."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import DataLoader, Dataset

from nflkit import _compat
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.utils.module_state import patch_attributes, use_eval_mode

_HOOK_NAMES = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _find_hook(owners: Sequence[Any], name: str) -> Callable | None:
    """Return the hook of the first owner that overrides it. In Lightning, the DataModule comes first."""
    hooks = (getattr(owner, name, None) for owner in owners)
    return next((hook for hook in hooks if hook and not _compat.is_lightning_default(hook)), None)


def _apply_hooks(owners: Sequence[Any], device: torch.device, batch: Any) -> Any:
    before, transfer, after = (_find_hook(owners, name) for name in _HOOK_NAMES)
    batch = before(batch, 0) if before else batch
    batch = transfer(batch, device, 0) if transfer else move_data_to_device(batch, device)
    return after(batch, 0) if after else batch


def transfer_batch(module: Any, batch: Any, convert: bool = True) -> Any:
    """Apply the transfer hooks to `batch`, with `trainer.training` False so that they skip augmentation."""
    trainer = module.trainer
    with patch_attributes([(trainer.state, "stage", RunningStage.VALIDATING)]):
        batch = trainer.precision_plugin.convert_input(deepcopy(batch)) if convert else batch
        return _apply_hooks([trainer.datamodule, module], trainer.strategy.root_device, batch)


def create_standalone_transfer(owners: Sequence[Any], device: torch.device) -> Callable[[Any], Any]:
    """Return the equivalent of `transfer_batch` for `owners` that have no Trainer.

    Each owner that overrides a hook gets a `trainer` attribute that reports the validating state.
    """
    for owner in owners:
        if any(_find_hook([owner], name) for name in _HOOK_NAMES):
            owner.trainer = SimpleNamespace(training=False, validating=True, testing=False, predicting=False)
    return partial(_apply_hooks, owners, device)


def create_evaluation_set(module: Any, data: Dataset | DataLoader) -> EvaluationSet:
    def prepare_batch(batch: Any) -> Any:
        with use_eval_mode(module):
            return transfer_batch(module, batch, convert=False)

    return EvaluationSet.from_data(data, prepare=prepare_batch)
