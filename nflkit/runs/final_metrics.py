"""Collection of a stage's final validation, test and fold metrics."""

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from nflkit.callbacks.steps.transfer import create_evaluation_set
from nflkit.certification.evaluation import call_module, count_errors
from nflkit.protocols import FoldProvider
from nflkit.runs.callbacks import AtomicCheckpoint
from nflkit.utils.module_state import use_eval_mode


def collect_final_metrics(
    trainer: Trainer, model: LightningModule, data: LightningDataModule
) -> dict[str, float]:
    """Return the last value of each logged metric, after running any outstanding validation and the test."""
    metrics: dict[str, Any] = dict(trainer.callback_metrics)
    # No metrics were logged if no epoch ran: `max_epochs` is 0, or the run resumed after its last epoch.
    has_epoch_metrics = any(not name.startswith(("certificate/", "labels/")) for name in metrics)
    if not has_epoch_metrics and _can_validate(trainer, data):
        trainer.validate(model, datamodule=data, verbose=False)
        metrics |= trainer.callback_metrics
    if _can_test(model, data):
        trainer.test(model, datamodule=data, verbose=False)
        metrics |= trainer.callback_metrics
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, AtomicCheckpoint):  # has the metrics from before an interruption
            metrics = callback.metrics | metrics
    return {
        name: float(value)
        for name, value in metrics.items()
        if not name.startswith(("train/", "penalty/")) and name != "step"
    }


def _can_validate(trainer: Trainer, data: LightningDataModule) -> bool:
    if not trainer.enable_validation:
        return False
    return not _is_nflkit_datamodule(data) or bool(data.val_dataloader())


def _can_test(model: LightningModule, data: LightningDataModule) -> bool:
    if not is_overridden("test_step", model) or not is_overridden("test_dataloader", data):
        return False
    return not _is_nflkit_datamodule(data) or data.test_dataloader() != []


def _is_nflkit_datamodule(data: object) -> bool:
    """Return whether `data` derives from an nflkit class.

    Those return empty loaders for missing splits, and their loaders can be requested before `setup`.
    """
    return any(cls.__module__.startswith("nflkit.") for cls in type(data).__mro__)


def get_fold_loader(data: object) -> DataLoader | None:
    """Return the loader of the fold held out for model selection, or `None` if `data` has none."""
    return data.fold_dataloader() if isinstance(data, FoldProvider) else None


def has_fold(data: object) -> bool:
    return isinstance(data, FoldProvider) and (
        not _is_nflkit_datamodule(data) or get_fold_loader(data) is not None
    )


def compute_fold_metrics(
    trainer: Trainer, model: LightningModule, data: LightningDataModule
) -> dict[str, float]:
    if (fold_loader := get_fold_loader(data)) is None:
        return {}
    with use_eval_mode(model.to(trainer.strategy.root_device)):
        error_counts = count_errors(model, call_module, create_evaluation_set(model, fold_loader))
    return {"fold/error": error_counts.error_rate, "fold/examples": error_counts.example_count}
