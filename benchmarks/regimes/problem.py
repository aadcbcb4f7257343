"""One training problem of the suite, and the LightningModule that a user would write for it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from nflkit.tasks.optimization import create_optimizer_and_scheduler

DEFAULT_WEIGHT_DECAY = 0.05
EVALUATION_BATCH_SIZE = 256


@dataclass(frozen=True)
class Source:
    """Where the data is, and which examples are scored. Choices are made on "val", and reported on "test"."""

    directory: Path
    split: Literal["val", "test"]


@dataclass(frozen=True)
class Problem:
    """`data` is what `Trainer.fit` takes, and `evaluate` scores the trained `module`."""

    module: LightningModule
    data: Any
    epoch_count: int
    evaluate: Callable[[], float]


class Task(LightningModule):
    """Minimizes `loss_fn(network, *batch)` with AdamW, and a warm-up and cosine decay if `has_schedule`."""

    def __init__(self, network: nn.Module, loss_fn: Callable[..., Tensor], lr: float) -> None:
        super().__init__()
        self.network = network
        self.loss_fn = loss_fn
        self.lr = lr
        self.weight_decay = DEFAULT_WEIGHT_DECAY
        self.has_schedule = True

    def training_step(self, batch: Any) -> Tensor:
        return self.loss_fn(self.network, *batch)

    def configure_optimizers(self) -> Any:
        if not self.has_schedule:
            return torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay)
        return create_optimizer_and_scheduler(
            self.trainer, self.parameters(), "adamw", self.lr, self.weight_decay, warmup=0.1
        )


def create_loader(*tensors: Tensor, batch_size: int) -> DataLoader:
    """Return shuffled batches, each of which is indexed in one operation."""
    dataset = TensorDataset(*tensors)
    sampler = BatchSampler(RandomSampler(dataset), batch_size, drop_last=True)
    return DataLoader(dataset, sampler=sampler, batch_size=None)


@torch.no_grad()
def compute_outputs(network: nn.Module, inputs: Tensor) -> Tensor:
    network.eval()
    return torch.cat([network(batch) for batch in inputs.split(EVALUATION_BATCH_SIZE)])


def create_classification_problem(
    network: nn.Module,
    train: tuple[Tensor, Tensor],
    scored: tuple[Tensor, Tensor],
    epoch_count: int,
    lr: float = 3e-3,
    batch_size: int = 128,
    augment: Callable[[Tensor], Tensor] = lambda inputs: inputs,
) -> Problem:
    """Return a problem that trains with cross-entropy, and is scored by its accuracy in percent."""

    def compute_loss(network: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(network(augment(inputs)), labels)

    def compute_accuracy() -> float:
        inputs, labels = scored
        is_correct = compute_outputs(network, inputs).argmax(1) == labels
        return 100 * is_correct.float().mean().item()

    loader = create_loader(*train, batch_size=batch_size)
    return Problem(Task(network, compute_loss, lr), loader, epoch_count, compute_accuracy)


def create_mlp(input_count: int, output_count: int, width: int = 256) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(input_count, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, output_count),
    )
