"""A reference implementation of subspace training with an explicit projection matrix."""

import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.nn import functional as F

from nflkit import SubspaceCompression
from nflkit.compression.subspace.projectors import create_projector
from tests.helpers import create_quiet_trainer
from tests.helpers.mlp_modules import create_mlp_loader

RANDOM_PROJECTORS = ["kronecker", "kronecker_film", "dense", "sparse"]
SUBSPACE_DIM = 20
SHAPES = [torch.Size(shape) for shape in [(4, 3, 2, 2), (4,), (30, 41), (30,), (3, 30), ()]]


def compute_projection_matrix(projector):
    return torch.stack(
        [projector.expand(column) for column in torch.eye(projector.dim, dtype=torch.float64)], 1
    )


class TiedModule(LightningModule):
    def __init__(self, optimizer=torch.optim.SGD):
        super().__init__()
        torch.manual_seed(0)
        self.optimizer = optimizer
        self.net = nn.Sequential(
            nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3)
        )
        self.net[4].weight = self.net[2].weight
        self.net[0].bias.requires_grad_(False)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def get_parameter_groups(self):
        parameters = list(self.parameters())
        return [
            {"params": [p for p in parameters if p.ndim == 1], "lr": 9.0},
            {"params": [p for p in parameters if p.ndim > 1]},
        ]

    def configure_optimizers(self):
        optimizer = self.optimizer(self.get_parameter_groups(), lr=0.05, weight_decay=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class ReferenceSubspaceModule(TiedModule):
    """Trains the coordinates `w` by differentiating through an explicit `θ0 + P w`."""

    def __init__(self, projector, optimizer):
        super().__init__(optimizer)
        self.initial_weights = {
            name: p.detach() for name, p in self.net.named_parameters() if p.requires_grad
        }
        self.net.requires_grad_(False)
        shapes = [p.shape for p in self.initial_weights.values()]
        dim = sum(shape.numel() for shape in shapes) if projector == "identity" else SUBSPACE_DIM
        self.projection = compute_projection_matrix(
            create_projector(projector, shapes, dim, 0).double()
        ).float()
        self.w = nn.Parameter(torch.zeros(dim))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            offsets = (self.projection @ self.w).split([p.numel() for p in self.initial_weights.values()])
        weights = {
            name: p + offset.view(p.shape)
            for (name, p), offset in zip(self.initial_weights.items(), offsets, strict=True)
        }
        return torch.func.functional_call(self.net, weights, x)

    def get_parameter_groups(self):
        return [self.w]


def assert_coordinates_match_reference(
    projector="kronecker", optimizer=torch.optim.SGD, cls=TiedModule, options=dict, tolerance=1e-5
):
    dim = None if projector == "identity" else SUBSPACE_DIM
    callbacks = [SubspaceCompression(dim, projector, quantized_share=0), SaveCoordinates()]
    trainer = create_quiet_trainer(max_epochs=3, callbacks=callbacks, **options())
    trainer.fit(cls(optimizer), create_mlp_loader())
    reference = ReferenceSubspaceModule(projector, optimizer)
    create_quiet_trainer(max_epochs=3, **options()).fit(reference, create_mlp_loader())
    assert reference.w.abs().max() > 20 * tolerance
    torch.testing.assert_close(torch.load("coordinates.pt"), reference.w.data, atol=tolerance, rtol=0)


class SaveCoordinates(Callback):
    def on_train_end(self, trainer, pl_module):
        if trainer.is_global_zero:
            torch.save(trainer.optimizers[0].param_groups[1]["params"][0].data, "coordinates.pt")
