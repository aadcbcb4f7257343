"""Logging configuration and rank detection for the processes that nflkit controls."""

import logging
import warnings
from typing import Any

# Arguments of `LightningModule.log` for a value that needs no reduction across ranks. Together, they skip
# the synchronization and avoid Lightning's warning that recommends it.
UNSYNCED_LOG_OPTIONS: dict[str, Any] = {"rank_zero_only": True, "sync_dist": True}

_IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*module\\(s\\) in eval mode at the start of training",
    ".*LeafSpec",
    "You have overridden `on_before_batch_transfer` in `LightningModule`",  # the model tokenizes
    "Total length of `list` across ranks is zero",  # no validation set
    "Using `DistributedSampler` with the dataloaders. During `trainer.test",
)


def is_main_process() -> bool:
    from lightning.pytorch.utilities import rank_zero_only  # imported lazily, because it is slow

    return getattr(rank_zero_only, "rank", 0) == 0


def configure_logging(progress: bool = True) -> None:
    """Suppress Lightning's info messages and irrelevant warnings, and set nflkit's log level.

    The level is INFO on the main process if `progress` is true, and WARNING otherwise.
    """
    level = logging.INFO if is_main_process() and progress else logging.WARNING
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("nflkit", "lightning.pytorch.nflkit"):
        logging.getLogger(name).setLevel(level)
    logging.getLogger("nflkit").handlers = [logging.StreamHandler()]
    for pattern in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
