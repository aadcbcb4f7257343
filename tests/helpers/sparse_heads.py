"""Data for the tests of sparse heads."""

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F


def to_int64_array(values):
    return np.array(values, np.int64)


def create_sparse_problem(example_count, class_count=3, seed=0):
    """Return inputs with 40 features and labels for which each class's logit depends on two features."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(example_count, 40, generator=generator) + 1
    logits = inputs[:, 0 : 2 * class_count : 2] - inputs[:, 1 : 2 * class_count : 2]
    return inputs, logits.argmax(1)


class SequentialModule(LightningModule):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
