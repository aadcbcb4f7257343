"""Shared benchmark utilities: a quiet trainer, timers and table output."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from nflkit.utils.logging import configure_logging

MEASUREMENT_SECONDS = 1.5


class TrainingTimer(Callback):
    """Accumulates the duration of training epochs in `seconds`, including data loading."""

    seconds = 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds += time.perf_counter() - self.start_time


def create_quiet_trainer(**options: Any) -> Trainer:
    configure_logging()
    disabled_options = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(devices=1, num_sanity_val_steps=0, **dict.fromkeys(disabled_options, False), **options)


def measure_seconds(function: Callable[..., Any], *args: Any) -> float:
    start_time = time.perf_counter()
    function(*args)
    return time.perf_counter() - start_time


def measure_python_process(*argv: object) -> tuple[float, float]:
    """Run Python with `argv`. Return its duration in seconds and the largest peak RSS of a process in GB."""
    start_time = time.perf_counter()
    # A child inherits its parent's peak RSS, so it is launched from a small intermediate process.
    launcher_script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak_rss = int(
        subprocess.check_output([sys.executable, "-c", launcher_script, sys.executable, *map(str, argv)])
    )
    return time.perf_counter() - start_time, peak_rss / (2**30 if sys.platform == "darwin" else 2**20)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table in the format of the docs."""
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


class StepTimer(Callback):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.strategy.root_device.type != "cpu":
            torch.accelerator.synchronize()
        self.timestamps.append(time.perf_counter())
        trainer.should_stop = (
            len(self.timestamps) > 4 and self.timestamps[-1] - self.timestamps[0] > MEASUREMENT_SECONDS
        )


def measure_step_durations(
    module: LightningModule, shape: tuple[int, ...], callbacks: list[Callback]
) -> list[float]:
    """Seconds between the ends of successive steps, on random data that is already in memory."""
    batches = [(torch.rand(shape), torch.randint(10, shape[:1]))] * 10_000
    create_quiet_trainer(max_epochs=1, callbacks=[timer := StepTimer(), *callbacks]).fit(
        module, DataLoader(batches, None)
    )
    return [end - start for start, end in zip(timer.timestamps[1:], timer.timestamps[2:], strict=False)]
