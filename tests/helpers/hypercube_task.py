"""A classification task with an enumerable true risk, and a function that certifies modules on it."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from nflkit import PACBayesBound, SubspaceCompression
from tests.helpers import create_quiet_trainer

FEATURE_COUNT = 8
LABEL_NOISE = 0.1
VERTICES = (
    2
    * torch.tensor(
        [[(index >> bit) & 1 for bit in range(FEATURE_COUNT)] for index in range(2**FEATURE_COUNT)]
    )
    - 1.0
)


def compute_true_labels(inputs):
    return (inputs[:, :3].sum(1) > 0).long()


def sample_dataset(example_count=300, seed=0, noise=LABEL_NOISE):
    """Sample hypercube vertices with label noise, for which the true risk of a classifier is enumerable."""
    generator = torch.Generator().manual_seed(seed)
    inputs = VERTICES[torch.randint(len(VERTICES), (example_count,), generator=generator)]
    return TensorDataset(
        inputs, compute_true_labels(inputs) ^ (torch.rand(example_count, generator=generator) < noise)
    )


def compute_true_risk(module):
    disagreement = (module.eval()(VERTICES).argmax(1) != compute_true_labels(VERTICES)).float().mean().item()
    return LABEL_NOISE + (1 - 2 * LABEL_NOISE) * disagreement


class HypercubeModule(LightningModule):
    def __init__(self, *hidden_layers, width=16):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(FEATURE_COUNT, width), *hidden_layers, nn.ReLU(), nn.Linear(width, 2)
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def certify_module(
    module, data=None, prior="untrained", dim=20, trainer=None, bound_options=None, **compression
):
    data = sample_dataset() if data is None else data
    loader = data if isinstance(data, DataLoader) else DataLoader(data, 64, shuffle=True, drop_last=True)
    callbacks = [
        bound := PACBayesBound(prior, **bound_options or {}),
        SubspaceCompression(dim, **compression),
    ]
    create_quiet_trainer(**{"max_epochs": 4} | (trainer or {}), callbacks=callbacks).fit(module, loader)
    return bound.certificate


def count_reference_errors(module, data):
    inputs, labels = data[:]
    return int((module.eval()(inputs).argmax(1) != labels).sum())


class AugmentedDataset(TensorDataset):
    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        return inputs + 0.1 * torch.randn(FEATURE_COUNT), label


def train_module(data=None):
    create_quiet_trainer(max_epochs=5).fit(
        module := HypercubeModule(), DataLoader(data or sample_dataset(), 64)
    )
    return module
