"""Metric logging and class checks shared by the modules that map inputs to class logits.

`stage` is "train", "val" or "test", and prefixes the metric names. A `SplitProvenance` records how a dataset
was split for training. Its fold is the part that cross-validation held out.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional as F

from nflkit import _compat
from nflkit.protocols import SplitProvenance, get_model_arguments
from nflkit.utils.validation import format_list, require


def create_log_function(module: LightningModule, stage: str, batch_size: int) -> Callable[..., None]:
    """Return `module.log` with the options for a batch of `batch_size` examples in `stage`."""
    trainer = _compat.get_trainer(module)
    world_size = trainer.world_size if trainer else 1
    # Lightning averages batch sizes across processes as integers, so make their sum divide evenly.
    weight = batch_size * world_size
    return partial(module.log, batch_size=weight, sync_dist=stage != "train", add_dataloader_idx=False)


def log_loss(module: LightningModule, stage: str, loss: Tensor, batch_size: int) -> None:
    """Log `STAGE/loss`, and show the training loss in the progress bar whenever the loggers are updated.

    `log(prog_bar=True)` would synchronize with the device in every step, even without a progress bar.
    """
    log_metric = create_log_function(module, stage, batch_size)
    log_metric(f"{stage}/loss", loss)
    trainer = _compat.get_trainer(module)
    if stage != "train" or trainer is None or trainer.progress_bar_callback is None:
        return
    if _compat.is_logging_step(trainer) or trainer.is_last_batch:
        trainer.progress_bar_metrics["train/loss"] = loss.item()


def compute_accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def check_classes(classes: Sequence[str], data: object) -> None:
    """Check that `classes` has the length of `data.classes`. Names may differ, but not be reordered."""
    data_classes = get_model_arguments(data).get("classes")
    if not isinstance(data_classes, list | tuple):
        return
    is_reordered = any(
        model_name != data_name and model_name in data_classes
        for model_name, data_name in zip(classes, data_classes, strict=False)
    )
    listing = format_list(data_classes, max_items=10)
    require(
        len(classes) == len(data_classes) and not is_reordered,
        "classes",
        f"must be the DataModule's classes, in its order: {listing}. Got {format_list(classes, 10)}.",
    )


def get_datamodule(trainer: Any) -> Any:
    """Return the DataModule that is attached to `trainer`, or None if it was given DataLoaders."""
    return trainer.datamodule


def check_fold_leakage(trained_splits: Sequence[SplitProvenance], split: SplitProvenance, key: str) -> None:
    """Check that the weights at `key`, trained on `trained_splits`, did not use the fold of `split`."""
    for trained_split in trained_splits:
        require(
            not trained_split.may_overlap_fold(split),
            key,
            f"was trained on examples of the fold: it held out (fold, folds) = {trained_split.fold}, and the "
            f"data holds out {split.fold}. Train it with the same folds, fold and train_size.",
        )


class ClassificationTask(LightningModule):
    """Logs `STAGE/loss` and `STAGE/accuracy` for batches of `(inputs, labels)`."""

    def log_scores(self, stage: str, logits: Tensor, labels: Tensor, loss: Tensor | None = None) -> None:
        """Log the loss and accuracy of `(n, classes)` logits. `loss` defaults to their cross-entropy."""
        if loss is None:
            loss = F.cross_entropy(logits.float(), labels)
        self._log_loss_and_accuracy(stage, loss, compute_accuracy(logits, labels), len(labels))

    def _log_loss_and_accuracy(self, stage: str, loss: Tensor, accuracy: Tensor, batch_size: int) -> None:
        log_loss(self, stage, loss, batch_size)
        log_metric = create_log_function(self, stage, batch_size)
        log_metric(f"{stage}/accuracy", accuracy, prog_bar=stage == "val")

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self.log_scores("val", self(batch[0]), batch[1])

    def test_step(self, batch: Sequence[Tensor]) -> None:
        self.log_scores("test", self(batch[0]), batch[1])

    def predict_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self(batch[0]).float().softmax(1)
