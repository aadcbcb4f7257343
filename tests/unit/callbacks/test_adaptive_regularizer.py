"""`EDRegularizer()` with its default weight, on a task that a network memorizes."""

import logging

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from nflkit import Classifier, EDRegularizedLoss, EDRegularizer, SettingError
from tests.helpers import create_quiet_trainer
from tests.helpers.mlp_modules import assert_same_weights

EPOCH_COUNT = 14
BATCH_COUNT = 4
IMAGE_SHAPE = (1, 8, 8)


def create_loader(shape=IMAGE_SHAPE):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(16 * BATCH_COUNT, *shape, generator=generator)
    return DataLoader(TensorDataset(inputs, torch.randint(3, (len(inputs),), generator=generator)), 16)


class Module(LightningModule):
    def __init__(self, input_size=64, noise=0.0, loss_fn=F.cross_entropy):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(input_size, 64), nn.Tanh(), nn.Linear(64, 3))
        self.noise = noise
        self.loss_fn = loss_fn

    def training_step(self, batch):
        inputs, labels = batch
        return self.loss_fn(self.network(inputs + self.noise * torch.randn_like(inputs)), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


class WeightLog(Callback):
    def __init__(self):
        self.weights = []

    def on_train_epoch_end(self, trainer, pl_module):
        self.weights.append(float(trainer.callback_metrics["penalty/ed_weight"]))


def fit_module(module, callbacks, loader=None, ckpt_path=None, **options):
    trainer = create_quiet_trainer(max_epochs=EPOCH_COUNT, callbacks=callbacks, **options)
    trainer.fit(module, loader or create_loader(), ckpt_path=ckpt_path)
    return module


def compute_squared_error(outputs, labels):
    return F.mse_loss(outputs, F.one_hot(labels, 3).float())


def test_logged_weight_rises_when_network_memorizes():
    log = WeightLog()
    fit_module(Module(), [EDRegularizer(), log])
    assert log.weights[:5] == [0] * 5
    assert max(log.weights) > 0.1


def test_penalty_slows_memorization():
    inputs, labels = create_loader().dataset.tensors
    plain = F.cross_entropy(fit_module(Module(), []).network(inputs), labels)
    regularized = F.cross_entropy(fit_module(Module(), [EDRegularizer()]).network(inputs), labels)
    assert regularized > 1.1 * plain


@pytest.mark.parametrize(
    ("options", "shape", "reason"),
    [
        ({"noise": 0.1}, IMAGE_SHAPE, "no input was seen often enough"),
        ({}, (64,), "whole images"),
        ({"loss_fn": compute_squared_error}, IMAGE_SHAPE, "whole images"),
    ],
    ids=["augmented", "table", "regression"],
)
def test_training_is_unchanged_and_reason_is_logged(options, shape, reason, caplog):
    expected = fit_module(Module(**options), [], create_loader(shape))
    with caplog.at_level(logging.INFO, logger="lightning.pytorch.nflkit"):
        actual = fit_module(Module(**options), [EDRegularizer()], create_loader(shape))
    assert_same_weights(actual, expected)
    assert reason in caplog.text
    assert actual.trainer.callback_metrics["penalty/ed"] > 0


@pytest.mark.parametrize("saved_epoch", [0, 1, 8])
def test_resumed_run_ends_at_same_weights(saved_epoch, tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = fit_module(Module(), [EDRegularizer(), checkpoint], enable_checkpointing=True)
    actual = fit_module(Module(), [EDRegularizer()], ckpt_path=tmp_path / f"epoch={saved_epoch}.ckpt")
    assert_same_weights(actual, expected)


@pytest.mark.parametrize(
    ("loss_fn", "expected"),
    [
        (lambda logits, labels: F.cross_entropy(logits, labels) / 8, 1 / 8),
        (lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum"), 16),
        (lambda logits, labels: F.nll_loss(logits.log_softmax(1), labels), 1),
        (lambda logits, labels: F.cross_entropy(logits, labels) + 100 * logits.square().mean(), 1),
        (lambda logits, labels: -logits.log_softmax(1)[range(16), labels].mean() / 4, 1 / 4),
    ],
    ids=["divided", "summed", "nll", "auxiliary term", "custom"],
)
def test_scale_of_loss_is_detected(loss_fn, expected):
    module = Module(loss_fn=loss_fn)
    regularized_loss = EDRegularizedLoss(module, module.training_step, 10, batches_per_epoch=5)
    regularized_loss(next(iter(create_loader())), 0)
    assert regularized_loss.state_dict()["loss_scale"] == pytest.approx(expected, rel=1e-4)


def test_scaled_loss_with_compensating_learning_rate_ends_at_same_weights():
    scaled = Module(loss_fn=lambda logits, labels: F.cross_entropy(logits, labels) / 8)
    scaled.configure_optimizers = lambda: torch.optim.SGD(scaled.parameters(), lr=8 * 0.3)
    assert_same_weights(fit_module(scaled, [EDRegularizer()]), fit_module(Module(), [EDRegularizer()]), 1e-3)


def test_continued_fit_keeps_weight():
    log = WeightLog()
    module = fit_module(Module(), [EDRegularizer(), log])
    module.trainer.fit_loop.max_epochs += 1
    module.trainer.fit(module, create_loader())
    assert log.weights[-1] == pytest.approx(log.weights[-2], rel=0.5)


def test_second_fit_starts_from_zero_weight():
    regularizer = EDRegularizer()
    expected = fit_module(Module(), [regularizer])
    assert_same_weights(fit_module(Module(), [regularizer]), expected)


def test_plain_loop_matches_callback():
    expected = fit_module(Module(), [EDRegularizer()])
    module = Module()
    optimizer = module.configure_optimizers()
    regularized_loss = EDRegularizedLoss(
        module, module.training_step, EPOCH_COUNT * BATCH_COUNT, batches_per_epoch=BATCH_COUNT
    )
    for batch_index, batch in enumerate(list(create_loader()) * EPOCH_COUNT):
        optimizer.zero_grad()
        regularized_loss(batch, batch_index).backward()
        optimizer.step()
    assert regularized_loss.last_weight > 0
    assert_same_weights(module, expected, 1e-6)


def test_untraced_steps_give_same_weights_as_traced_steps():
    logs = [WeightLog(), WeightLog()]
    for is_traced, log in enumerate(logs):
        torch.manual_seed(0)
        module = Classifier("mlp", 3, IMAGE_SHAPE, optimizer="sgd", lr=0.05, weight_decay=0)
        if is_traced:
            module.training_step = module.training_step
        fit_module(module, [EDRegularizer(), log])
    assert max(logs[0].weights) > 0
    assert logs[0].weights == pytest.approx(logs[1].weights, abs=1e-4)


def test_explicit_weight_keeps_linear_paths():
    actual = fit_module(Module(), [EDRegularizer(0.8)])
    assert_same_weights(actual, fit_module(Module(), [EDRegularizer(0.8, path="linear")]))
    box_weights = fit_module(Module(), [EDRegularizer(0.8, path="box")]).network[1].weight
    assert not torch.allclose(actual.network[1].weight, box_weights, atol=1e-3)


def test_box_paths_are_refused_for_tables():
    with pytest.raises(SettingError, match=r"path.*\(16, 64\)"):
        fit_module(Module(), [EDRegularizer(path="box")], create_loader((64,)))


@pytest.mark.parametrize("options", [{"weight": "adaptive"}, {"path": "cutmix"}])
def test_unknown_choice_is_rejected(options):
    with pytest.raises(SettingError, match=next(iter(options.values()))):
        EDRegularizer(**options)
