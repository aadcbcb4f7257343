"""The regimes on generated tables."""

import torch
from sklearn.datasets import make_friedman1
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.regimes.problem import (
    Problem,
    Source,
    Task,
    compute_outputs,
    create_classification_problem,
    create_loader,
    create_mlp,
)

DATA_SEEDS = {"train": 0, "val": 1, "test": 2}
SCORED_SIZE = 10_000


def generate_checkerboard(row_count: int, split: str) -> tuple[Tensor, Tensor]:
    """Return points in a square of 4 × 4 cells, labelled with the parity of their cell."""
    points = 4 * torch.rand(row_count, 2, generator=torch.Generator().manual_seed(DATA_SEEDS[split])) - 2
    return points, points.floor().sum(1).long() % 2


def create_few_columns(source: Source) -> Problem:
    train = generate_checkerboard(1024, "train")
    scored = generate_checkerboard(SCORED_SIZE, source.split)
    return create_classification_problem(
        create_mlp(2, 2, width=64), train, scored, epoch_count=80, lr=1e-2, batch_size=64
    )


def generate_friedman(row_count: int, split: str) -> tuple[Tensor, Tensor]:
    """Return Friedman's first problem with unit noise, with roughly standardized inputs and targets."""
    inputs, targets = make_friedman1(row_count, noise=1.0, random_state=DATA_SEEDS[split])
    return torch.tensor(inputs - 0.5).float() * 3.5, torch.tensor(targets - 14.4).float().unsqueeze(1) / 5


def create_regression(source: Source) -> Problem:
    scored_inputs, scored_targets = generate_friedman(SCORED_SIZE, source.split)
    network = create_mlp(10, 1, width=128)

    def compute_loss(network: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(network(inputs), targets)

    def compute_squared_error() -> float:
        return F.mse_loss(compute_outputs(network, scored_inputs), scored_targets).item()

    loader = create_loader(*generate_friedman(1024, "train"), batch_size=64)
    return Problem(Task(network, compute_loss, lr=3e-3), loader, 60, compute_squared_error)
