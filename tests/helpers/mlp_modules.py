"""A small MLP with BatchNorm and dropout, and functions that train it with callbacks."""

import lightning.pytorch
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F

from nflkit import EDRegularizer
from tests.helpers import QUIET
from tests.helpers.reference_penalty import REGULARIZER_OPTIONS, compute_reference_penalty, create_loader


class MLPMixin:
    def __init__(self, penalized=False, optimizer=torch.optim.SGD, lr=0.1):
        super().__init__()
        self.penalized = penalized
        self.optimizer = optimizer
        self.lr = lr
        self.net = nn.Sequential(
            nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3)
        )

    def compute_loss(self, batch):
        x, y = batch
        loss = F.cross_entropy(self.net(x), y)
        if self.penalized:
            anchors = F.one_hot(y, 3)
            loss = loss + compute_reference_penalty(
                self, lambda p, *_: self.net(p).float().softmax(1), x, anchors
            )
        return loss

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.lr)


class MLPModule(MLPMixin, lightning.pytorch.LightningModule):
    pass


class ManualMLPModule(MLPModule):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.compute_loss(batch))
        self.optimizers().step()


def create_mlp_loader(example_count=32):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(example_count, 5, generator=generator)
    return create_loader(list(zip(inputs, inputs[:, :3].argmax(1), strict=True)))


def fit_module(module, callbacks, package=lightning.pytorch, batches=None, **options):
    trainer = package.Trainer(**QUIET | {"max_epochs": 2} | options, callbacks=callbacks)
    trainer.fit(module, batches or create_mlp_loader())
    return trainer


def train_penalty_variants(train, cls=MLPModule, **arguments):
    """Return the final state dicts with the callback, with the reference penalty, and with no penalty."""
    states = []
    for callbacks, penalized in [([EDRegularizer(**REGULARIZER_OPTIONS)], False), ([], True), ([], False)]:
        torch.manual_seed(0)
        train(module := cls(penalized, **arguments), callbacks)
        states.append(module.state_dict())
    return states


def create_float16_options():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    return {"plugins": [plugin]}


class NetworkWrapper(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


def train_mlp(*callbacks, cls=MLPModule, lr=0.1, **options):
    torch.manual_seed(0)
    module = cls(lr=lr)
    fit_module(module, list(callbacks), **options)
    return module


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)
