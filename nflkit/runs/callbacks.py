"""The callbacks added to every stage: checkpointing, divergence detection, timing and throughput."""

import io
import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.data import extract_batch_size

from nflkit import _compat
from nflkit.exceptions import DivergenceError, StorageError
from nflkit.utils.io import write_atomically
from nflkit.utils.precision import get_gradient_scaler


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint to a temporary file in the target's directory, and renames it.

    The base class uses the system's temporary directory. On another file system, that needs space for a
    second copy, and a killed process can leave a truncated checkpoint.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()
        # Given a path, `torch.save` reports a full disk as a RuntimeError without an errno.
        torch.save(checkpoint, content)
        Path(path).parent.mkdir(exist_ok=True)
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_bytes(content.getbuffer())


class AtomicCheckpoint(Checkpoint):
    """Atomically saves the state after each complete epoch to one file, with the `metrics` logged so far.

    The checkpoint also has the random number generators' states, so that a resumed run continues as an
    uninterrupted one would. `load_state_dict` only stores them. `on_train_epoch_start` restores them, because
    Lightning's setup draws random numbers in between.

    Attributes:
        path: The checkpoint file, which `on_train_epoch_end` overwrites.
        metrics: The last value of each logged metric. `on_train_epoch_end` updates it, and `load_state_dict`
            restores it.
    """

    state_key = "ResumePoint"  # the key in existing checkpoints

    def __init__(self, directory: Path) -> None:
        self.path = directory / "checkpoints" / "resume.ckpt"
        self.metrics: dict[str, float] = {}
        self._random_states: dict[str, Any] = {}

    def find_checkpoint(self) -> Path | None:
        """Return `path` if the file exists, or else None. A damaged file raises `StorageError`."""
        if self.path.is_file() and not zipfile.is_zipfile(self.path):
            raise StorageError(
                f"{self.path} is damaged: a checkpoint must be a zip archive. Delete it to restart this "
                "stage."
            )
        return self.path if self.path.is_file() else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "cpu": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
            "metrics": self.metrics,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._random_states = state_dict
        self.metrics = state_dict.get("metrics", {})

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if states := self._random_states:
            self._random_states = {}
            torch.set_rng_state(states["cpu"])
            torch.empty((), dtype=torch.int64).random_()  # repeat the DataLoader iterator's seed draw
            if states["cuda"] is not None and pl_module.device.type == "cuda":
                torch.cuda.set_rng_state(states["cuda"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.metrics |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        # The user's own checkpoint callbacks keep the Trainer's plugin, which may write to remote storage.
        original_checkpoint_io = trainer.strategy.checkpoint_io
        trainer.strategy.checkpoint_io = _AtomicCheckpointIO()
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            trainer.strategy.checkpoint_io = original_checkpoint_io


class DivergenceDetector(Callback):
    """Stops a run whose loss or weights are not finite, before they can be saved in a checkpoint.

    Each check synchronizes with the device, so losses are checked only at logging steps and at the end of an
    epoch, and weights only at the end of an epoch.
    """

    def __init__(self) -> None:
        self._losses: list[torch.Tensor] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # A gradient scaler expects overflows, and skips those steps.
        has_scaler = get_gradient_scaler(trainer) is not None
        if isinstance(outputs, dict) and "loss" in outputs and not has_scaler:
            self._losses.append(outputs["loss"].detach().sum())
        if _compat.is_logging_step(trainer):
            self._check_losses(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_losses(trainer)
        _require_finite(trainer, "weights", list(pl_module.parameters()))

    def _check_losses(self, trainer: Trainer) -> None:
        _require_finite(trainer, "loss", [torch.stack(self._losses)] if self._losses else [])
        self._losses.clear()


def _require_finite(trainer: Trainer, quantity_name: str, tensors: list[torch.Tensor]) -> None:
    """Raise `DivergenceError` in every process if `tensors` has a NaN or an infinity in any process."""
    is_finite = not tensors or bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
    if not trainer.strategy.reduce_boolean_decision(is_finite):
        raise DivergenceError(
            f"The {quantity_name} stopped being finite by step {trainer.global_step:,}, in epoch "
            f"{trainer.current_epoch}. That state was not saved. Try a lower lr, or a gradient_clip_val."
        )


class TrainingTimer(Callback):
    """Measures the wall time of training, including validation and the epochs before an interruption."""

    def __init__(self) -> None:
        self._earlier_seconds: float | None = 0.0
        self._start_time: float | None = None

    def get_elapsed_seconds(self) -> float | None:
        """Return the time so far, or None after resuming from a checkpoint that did not record it."""
        if self._earlier_seconds is None or self._start_time is None:
            return self._earlier_seconds
        return self._earlier_seconds + time.perf_counter() - self._start_time

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = time.perf_counter()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._earlier_seconds = None  # `load_state_dict` follows if the checkpoint has a time

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.get_elapsed_seconds()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier_seconds = state_dict["seconds"]


class ThroughputLogger(Callback):
    """Logs the learning rates, and the training throughput of all processes, excluding validation time."""

    def __init__(self) -> None:
        self._reset_timer()

    def _reset_timer(self) -> None:
        self._start_time = time.perf_counter()
        self._sample_count = 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset_timer()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset_timer()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._sample_count += extract_batch_size(batch) * trainer.world_size
        if not _compat.is_logging_step(trainer):
            return
        metrics = {"train/samples_per_second": self._sample_count / (time.perf_counter() - self._start_time)}
        for index, optimizer in enumerate(trainer.optimizers):
            suffix = f"_{index}" if index else ""
            metrics[f"train/learning_rate{suffix}"] = optimizer.param_groups[0]["lr"]
        pl_module.log_dict(metrics)
