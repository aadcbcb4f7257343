"""A LightningModule whose step is a given function, and mixup written out by hand."""

import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from tests.helpers import create_quiet_trainer


class StepModule(LightningModule):
    def __init__(self, create_network, compute_loss):
        super().__init__()
        torch.manual_seed(0)
        self.network = create_network()
        self.compute_loss = compute_loss

    def training_step(self, batch):
        return self.compute_loss(self, batch)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch  # Lightning's own transfer rejects frozen dataclasses

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train_on_batches(module, batches, *callbacks):
    loader = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    create_quiet_trainer(max_epochs=1, callbacks=list(callbacks)).fit(module, loader)
    return module


def compute_mixup_loss(mixup, module, compute_loss, inputs, targets):
    """Call `compute_loss(inputs, targets)` on mixed, batch-first inputs for both targets."""
    with mixup.fork_batch_rng(module):
        weight = torch.distributions.Beta(mixup.alpha, mixup.alpha).sample().item()
    weight = max(weight, 1 - weight)
    mixed = weight * inputs + (1 - weight) * inputs.flip(0)
    return weight * compute_loss(mixed, targets) + (1 - weight) * compute_loss(mixed, targets.flip(0))
