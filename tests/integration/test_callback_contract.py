"""Beside each of Lightning's callbacks, an exported callback is exact or refuses, and leaves no trace.

A reference is a module that implements the method in its own hooks, trained beside the same callback.
"""

import copy
import gc
import pickle
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, TensorDataset

import nflkit
from nflkit import _compat
from tests.helpers import create_quiet_trainer
from tests.helpers.reference_penalty import NUM_PATHS, WEIGHT, compute_reference_penalty
from tests.helpers.step_modules import compute_mixup_loss

IMAGES = torch.randn(16, 1, 6, 6, generator=torch.Generator().manual_seed(1))
LABELS = IMAGES.flatten(1)[:, :3].argmax(1)
EPOCH_COUNT = 3
ASAM_OFFSET = 0.01


class PlainModule(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.batch_size = 4
        self.lr = 0.1
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(36, 6), nn.Tanh())
        self.head = nn.Linear(6, 3)

    def forward(self, images):
        return self.head(self.backbone(images))

    def compute_loss(self, images, labels):
        return F.cross_entropy(self(images), labels)

    def training_step(self, batch):
        return self.compute_loss(*batch)

    def validation_step(self, batch):
        self.log("val_loss", PlainModule.compute_loss(self, *batch))

    def train_dataloader(self):
        return DataLoader(TensorDataset(IMAGES, LABELS), self.batch_size)

    def val_dataloader(self):
        return DataLoader(TensorDataset(IMAGES, LABELS), len(LABELS))

    def list_trainable_parameters(self):
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def configure_optimizers(self):
        return torch.optim.SGD(self.list_trainable_parameters(), self.lr, momentum=0.5)


class MixupModule(PlainModule):
    def training_step(self, batch):
        return compute_mixup_loss(nflkit.Mixup(), self, self.compute_loss, *batch)


class CutMixModule(PlainModule):
    def training_step(self, batch):
        images, labels = batch
        with nflkit.CutMix().fork_batch_rng(self):
            half_side = (1 - torch.distributions.Beta(1.0, 1.0).sample()).sqrt() / 2
            center = torch.rand(2, 1)
        in_rows, in_columns = ((torch.arange(6) + 0.5) / 6 - center).abs() < half_side
        mask = in_rows[:, None] & in_columns
        one_hot = F.one_hot(labels, 3).float()
        targets = one_hot.lerp(one_hot.flip(0), mask.float().mean())
        return self.compute_loss(torch.where(mask, images.flip(0), images), targets)


class SAMModule(PlainModule):
    rho = 0.05
    adaptive = False

    def training_step(self, batch):
        parameters = self.list_trainable_parameters()
        gradients = torch.autograd.grad(self.compute_loss(*batch), parameters)
        self.saved_weights = [parameter.detach().clone() for parameter in parameters]
        scales = [weight.abs() + ASAM_OFFSET if self.adaptive else 1.0 for weight in self.saved_weights]
        scaled_gradients = [scale * gradient for scale, gradient in zip(scales, gradients, strict=True)]
        norm = nn.utils.get_total_norm(scaled_gradients)
        for parameter, scale, gradient in zip(parameters, scales, scaled_gradients, strict=True):
            parameter.data += self.rho * scale * gradient / norm
        return self.compute_loss(*batch)

    def on_after_backward(self):
        for parameter, weight in zip(self.list_trainable_parameters(), self.saved_weights, strict=True):
            parameter.data.copy_(weight)
        self(IMAGES)  # pruning derives the masked weights in a forward pass


class ASAMModule(SAMModule):
    rho = 0.5
    adaptive = True


class LogitNorm(nflkit.Regularizer):
    def penalty(self, step):
        return step.network(2 * step.inputs).square().mean()


class LogitNormModule(PlainModule):
    def training_step(self, batch):
        return self.compute_loss(*batch) + 0.1 * self(2 * batch[0]).square().mean()


class JacobianModule(PlainModule):
    def training_step(self, batch):
        images = batch[0].clone().requires_grad_()
        outputs = self(images)
        with nflkit.JacobianRegularizer().fork_batch_rng(self):
            directions = torch.randn_like(outputs).sign()
        (gradient,) = torch.autograd.grad(outputs, images, directions, create_graph=True)
        return self.compute_loss(*batch) + 0.5 * gradient.square().sum() / (2 * len(images))


class DegreeModule(PlainModule):
    def training_step(self, batch):
        images, labels = batch
        penalty = compute_reference_penalty(
            self, lambda points, *_: self(points).softmax(1), images, F.one_hot(labels, 3)
        )
        return self.compute_loss(images, labels) + 0.8 * penalty / WEIGHT


def create_subspace():
    """With the identity projector and no quantized steps, subspace training is ordinary training."""
    return nflkit.SubspaceCompression(projector="identity", quantized_share=0)


def create_bound():
    return nflkit.PACBayesBound(prior="untrained")


AVERAGING_AND_PRUNING = ("StochasticWeightAveraging", "WeightAveraging", "EMAWeightAveraging", "ModelPruning")
FINETUNING = ("BaseFinetuning", "BackboneFinetuning")
COMPRESSION_REFUSALS = (*AVERAGING_AND_PRUNING, "BatchSizeFinder", "LearningRateFinder")
SUBSPACE_REFUSALS = (*COMPRESSION_REFUSALS, *FINETUNING)


@dataclass(frozen=True)
class Contract:
    """`reference_class` is None if nothing is trained. `refusals` names Lightning's callbacks."""

    create_callbacks: Callable[[], list]
    reference_class: type | None = PlainModule
    refusals: tuple[str, ...] = ()


CONTRACTS = {
    "ASAM": Contract(lambda: [nflkit.ASAM()], ASAMModule),
    "CutMix": Contract(lambda: [nflkit.CutMix()], CutMixModule),
    "EDMonitor": Contract(lambda: [nflkit.EDMonitor(2, 4, every_n_epochs=2)]),
    "EDRegularizer": Contract(
        lambda: [nflkit.EDRegularizer(weight=0.8, num_paths=NUM_PATHS, start=0, ramp=0)], DegreeModule
    ),
    "JacobianRegularizer": Contract(lambda: [nflkit.JacobianRegularizer(0.5)], JacobianModule),
    "Mixup": Contract(lambda: [nflkit.Mixup()], MixupModule),
    "PACBayesBound": Contract(lambda: [create_subspace(), create_bound()], refusals=SUBSPACE_REFUSALS),
    "Regularizer": Contract(lambda: [LogitNorm(0.1)], LogitNormModule),
    "SAM": Contract(lambda: [nflkit.SAM()], SAMModule),
    "SharpnessMonitor": Contract(lambda: [nflkit.SharpnessMonitor(every_n_epochs=2)]),
    "SparseCompression": Contract(
        lambda: [nflkit.SparseCompression(rounds=1, max_weights=2), create_bound()],
        None,
        COMPRESSION_REFUSALS,
    ),
    "StepCompiler": Contract(lambda: [nflkit.StepCompiler(True)], refusals=(*FINETUNING, "ModelPruning")),
    "SubspaceCompression": Contract(lambda: [create_subspace()], refusals=SUBSPACE_REFUSALS),
}


class BackboneUnfreezing(lightning_callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer)


COMPANION_FACTORIES = {
    "BackboneFinetuning": lambda: lightning_callbacks.BackboneFinetuning(1),
    "BaseFinetuning": BackboneUnfreezing,
    "BatchSizeFinder": lambda: lightning_callbacks.BatchSizeFinder(
        steps_per_trial=1, init_val=2, max_trials=1
    ),
    "EMAWeightAveraging": lambda: lightning_callbacks.EMAWeightAveraging(decay=0.5),
    "EarlyStopping": lambda: lightning_callbacks.EarlyStopping("val_loss", min_delta=10, patience=1),
    "GradientAccumulationScheduler": lambda: lightning_callbacks.GradientAccumulationScheduler({1: 2}),
    "LearningRateFinder": lambda: lightning_callbacks.LearningRateFinder(0.01, 0.1, 3, update_attr=False),
    "LearningRateMonitor": lightning_callbacks.LearningRateMonitor,
    "ModelCheckpoint": lambda: lightning_callbacks.ModelCheckpoint(monitor="val_loss", save_last=True),
    "ModelPruning": lambda: lightning_callbacks.ModelPruning("l1_unstructured", amount=0.1),
    "OnExceptionCheckpoint": lambda: lightning_callbacks.OnExceptionCheckpoint("."),
    "SpikeDetection": lambda: lightning_callbacks.SpikeDetection(warmup=100),
    "StochasticWeightAveraging": lambda: lightning_callbacks.StochasticWeightAveraging(0.05, 2),
    "WeightAveraging": lightning_callbacks.WeightAveraging,
}


class WeightRecorder(Callback):
    """Records the weights before a compression callback replaces them by their quantized values."""

    def on_train_end(self, trainer, pl_module):
        self.weights = copy.deepcopy(pl_module.state_dict())


@pytest.fixture(autouse=True)
def use_eager_compiler_backend(monkeypatch):
    compile_module = nn.Module.compile
    monkeypatch.setattr(nn.Module, "compile", lambda module: compile_module(module, backend="eager"))


@pytest.fixture(autouse=True)
def disable_garbage_collection(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # BatchSizeFinder's calls take seconds


def fit_module(module, callbacks):
    """Return the weights at the end of training."""
    recorder = WeightRecorder()

    def has_callback(callback_class):
        return any(isinstance(callback, callback_class) for callback in callbacks)

    trainer = create_quiet_trainer(
        max_epochs=EPOCH_COUNT,
        max_steps=100,  # never reached, but it disables the ramp of `compute_reference_penalty`
        callbacks=[*callbacks, recorder],
        logger=has_callback(lightning_callbacks.LearningRateMonitor) and DummyLogger(),
        enable_checkpointing=has_callback(lightning_callbacks.Checkpoint),
        # A validation pass would refresh the weights that pruning ranks, and hide a stale value.
        limit_val_batches=0 if has_callback(lightning_callbacks.ModelPruning) else 1,
        num_sanity_val_steps=0,
    )
    trainer.fit(module)
    return recorder.weights


def assert_module_is_restored(module):
    for submodule in module.modules():
        assert not _compat.is_compiled_in_place(submodule)
        assert not {"forward", "log", "manual_backward", "training_step"} & vars(submodule).keys()
        assert not parametrize.is_parametrized(submodule)
        assert not _compat.has_hooks(submodule)
    for duplicate in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(duplicate(IMAGES), module(IMAGES))


def assert_optimizer_trains_module(module):
    """Compare one step of the Trainer's optimizer, without its momentum, with plain gradient descent."""
    (optimizer,) = module.trainer.optimizers
    optimizer.state.clear()
    optimizer.zero_grad()
    PlainModule.compute_loss(module, IMAGES, LABELS).backward()
    bias = module.head.bias
    expected = bias.detach() - optimizer.param_groups[0]["lr"] * bias.grad
    optimizer.step()
    torch.testing.assert_close(bias.detach(), expected)
    pickle.dumps(optimizer)


def test_every_exported_callback_has_contract():
    exports = {name: getattr(nflkit, name) for name in nflkit.__all__}
    classes = {name: value for name, value in exports.items() if isinstance(value, type)}
    assert {name for name, value in classes.items() if issubclass(value, Callback)} == CONTRACTS.keys()


@pytest.mark.parametrize("companion_name", COMPANION_FACTORIES)
@pytest.mark.parametrize("name", CONTRACTS)
def test_callback_is_exact_or_refuses_beside_lightning_callback(name, companion_name):
    contract = CONTRACTS[name]
    create_companion = COMPANION_FACTORIES[companion_name]
    companion = create_companion()
    callbacks = [*contract.create_callbacks(), companion]
    module = PlainModule()
    if companion_name in contract.refusals:
        with pytest.raises(nflkit.InputError, match=type(companion).__name__):
            fit_module(module, callbacks)
        assert_module_is_restored(module)
        return

    actual = fit_module(module, callbacks)
    if contract.reference_class is None:
        torch.testing.assert_close(module.backbone.state_dict(), PlainModule().backbone.state_dict())
    else:
        torch.testing.assert_close(actual, fit_module(contract.reference_class(), [create_companion()]))
    if isinstance(callbacks[-2], nflkit.PACBayesBound):
        error_rate = (module(IMAGES).argmax(1) != LABELS).float().mean().item()
        assert callbacks[-2].certificate.empirical_error == pytest.approx(error_rate)
    assert_module_is_restored(module)
    assert_optimizer_trains_module(module)


@pytest.mark.parametrize("hook_name", ["on_train_start", "on_before_backward", "on_validation_end"])
@pytest.mark.parametrize("name", CONTRACTS)
def test_module_and_optimizer_are_restored_after_failed_fit(name, hook_name):
    def raise_error(*args):
        raise ConnectionAbortedError

    module = PlainModule()
    failure = lightning_callbacks.LambdaCallback(**{hook_name: raise_error, "on_train_end": raise_error})
    with pytest.raises(ConnectionAbortedError):
        fit_module(module, [*CONTRACTS[name].create_callbacks(), failure])
    if hook_name == "on_before_backward" and name != "SparseCompression":  # no step has been taken
        torch.testing.assert_close(module.state_dict(), PlainModule().state_dict())
    assert_module_is_restored(module)
    assert_optimizer_trains_module(module)
