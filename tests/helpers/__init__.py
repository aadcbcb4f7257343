"""Classes that recipes in the tests name by `class_path`, as a user's own would be."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def create_quiet_trainer(**options):
    return Trainer(**QUIET | options)


def start_python(*words, **options):
    """Python in a process of its own, with these tests importable."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.Popen([sys.executable, *map(str, words)], env=environment, text=True, **options)


def run_python(*words):
    process = start_python(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        printed = process.communicate(timeout=600)
    finally:
        process.kill()
    return subprocess.CompletedProcess(words, process.returncode, *printed)


def load_events(directory):
    return EventAccumulator(str(directory)).Reload()


class TinyNet(nn.Sequential):
    def __init__(self, num_classes: int, width: int = 4):
        super().__init__(
            nn.Conv2d(3, width, 3),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(width, num_classes),
        )


class KillOnce(Callback):
    """Notes each epoch that starts, and kills the process the first time that `epoch` does."""

    def __init__(self, epoch: int):
        self.epoch = epoch

    def on_train_epoch_start(self, trainer, pl_module):
        with Path("epochs.txt").open("a") as file:
            print(trainer.current_epoch, file=file)
        if trainer.current_epoch == self.epoch and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Line(LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr, self.layer = lr, nn.Linear(1, 1)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        self.log("test/error", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class LineData(LightningDataModule):
    def train_dataloader(self):
        x = torch.linspace(-2, 2, 64)[:, None]
        return DataLoader(TensorDataset(x, 3 * x + 1), batch_size=4, shuffle=True)

    def setup(self, stage):
        if stage == "test":
            self.tested = self.train_dataloader()

    def test_dataloader(self):
        return self.tested
