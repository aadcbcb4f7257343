"""For each style of module, the callback reaches the same weights as the reference penalty."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nflkit import SAM, EDRegularizer, InputError, JacobianRegularizer, Mixup
from tests.helpers.module_styles import (
    MODULE_STYLES,
    Checkpointed,
    FrozenBackbone,
    NamedLayer,
    NamedNetwork,
    OneLogit,
    PlainModule,
    Reentrant,
    SequenceFirst,
    TokensTransposedInside,
    create_mlp,
    train_style,
)
from tests.helpers.reference_penalty import REGULARIZER_OPTIONS, assert_matches_reference


@pytest.mark.parametrize("cls", MODULE_STYLES)
def test_penalty_matches_reference_for_module_style(cls, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    with caplog.at_level(logging.INFO, "lightning.pytorch.nflkit"):
        actual = train_style(
            cls, callbacks=[EDRegularizer(**REGULARIZER_OPTIONS, **dict(cls.regularizer_options or ()))]
        )
    assert_matches_reference(actual, train_style(cls, penalized=True), train_style(cls))
    [line] = {message for message in caplog.messages if message.startswith("EDRegularizer")}
    assert cls.expected_log in line


def test_token_penalty_matches_reference_under_torch_compile():
    torch.compiler.reset()
    actual = train_style(
        TokensTransposedInside,
        callbacks=[EDRegularizer(**REGULARIZER_OPTIONS)],
        wrap=lambda module: torch.compile(module, backend="aot_eager"),
    )
    assert_matches_reference(
        actual, train_style(TokensTransposedInside, penalized=True), train_style(TokensTransposedInside)
    )


@pytest.mark.parametrize("cls", [Checkpointed, Reentrant])
def test_penalty_matches_reference_with_checkpointed_dropout_and_batchnorm(cls):
    class WithBatchNorm(cls):
        def build_layers(self):
            self.net = create_mlp().insert(1, nn.BatchNorm1d(12))

    # The reference checkpoints its loss but not its penalty, so it also updates the statistics twice.
    actual = train_style(WithBatchNorm, callbacks=[EDRegularizer(**REGULARIZER_OPTIONS)])
    assert_matches_reference(actual, train_style(WithBatchNorm, penalized=True), train_style(WithBatchNorm))


class ReentrantInStep(PlainModule):
    def compute_loss(self, batch):
        hidden = checkpoint(self.net[0], batch[0].requires_grad_(), use_reentrant=True)
        return F.cross_entropy(self.net[3](hidden), batch[1])


class CheckpointedInStep(PlainModule):
    def compute_loss(self, batch):
        return F.cross_entropy(checkpoint(self.net, batch[0], use_reentrant=False), batch[1])


@pytest.mark.parametrize(
    ("cls", "callback_class"),
    [(CheckpointedInStep, Mixup), (Checkpointed, JacobianRegularizer), (Reentrant, SAM)],
)
def test_baseline_rejects_unsupported_activation_checkpointing(cls, callback_class):
    with pytest.raises(InputError, match="ctivation checkpointing"):
        train_style(cls, callbacks=[callback_class()])


def test_sam_supports_non_reentrant_checkpointing():
    class WithBatchNorm(Checkpointed):
        def build_layers(self):
            self.net = create_mlp().insert(1, nn.BatchNorm1d(12))

    class NotCheckpointed(WithBatchNorm):
        compute_loss = PlainModule.compute_loss

    actual, expected = (
        train_style(cls, callbacks=[SAM()])["net.0.weight"] for cls in (WithBatchNorm, NotCheckpointed)
    )
    torch.testing.assert_close(actual, expected)


class SoftmaxInEval(PlainModule):
    def forward(self, x):
        return self.net(x) if self.training else self.net(x).softmax(1)

    compute_loss = Checkpointed.compute_loss


class BareBackward(PlainModule):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.compute_loss(batch).backward()
        self.optimizers().step()


class Adversarial(PlainModule):
    automatic_optimization = False

    def build_layers(self):
        self.net = create_mlp()
        self.generator = create_mlp(6, 6)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.compute_loss((self.generator(batch[0]).detach(), batch[1])))
        self.optimizers()[0].step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.net, self.generator)]


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (NamedLayer, {}, "Pass layer="),
        (NamedLayer, {"layer": "lokup"}, "Did you mean 'lookup'"),
        (SequenceFirst, {}, "Pass network="),
        (NamedNetwork, {"network": "net", "anchor": True}, "anchor=False"),
        (FrozenBackbone, {"network": lambda module, batch: module.net(batch[0]).detach()}, "no gradient"),
        (Checkpointed, {"layer": "net.0"}, "Activation checkpointing"),
        (Reentrant, {"layer": "net.0"}, "Activation checkpointing"),
        (ReentrantInStep, {}, "reentrant checkpoint"),
        (SoftmaxInEval, {}, "probabilities in eval mode"),
        (BareBackward, {}, "manual_backward"),
        (Adversarial, {}, "several optimizers"),
    ],
)
def test_unsupported_module_is_rejected_before_first_update(cls, options, message):
    modules = []
    with pytest.raises(InputError, match=message):
        train_style(
            cls,
            callbacks=[EDRegularizer(weight=0.8, **options)],
            wrap=lambda module: modules.append(module) or module,
        )
    torch.manual_seed(0)
    torch.testing.assert_close(
        dict(modules[0].named_parameters()), dict(cls().named_parameters()), atol=0, rtol=0
    )


def test_penalty_applies_when_last_batch_of_one_is_squeezed():
    class Squeezes(OneLogit):
        def compute_loss(self, batch):
            return (self.net(batch[0]).squeeze() - batch[1]).square().mean()

    actual = train_style(Squeezes, callbacks=[EDRegularizer(weight=0.8)], batch_size=23)
    assert not torch.equal(actual["net.0.weight"], train_style(Squeezes, batch_size=23)["net.0.weight"])


def test_torchscript_module_is_rejected():
    class Scripted(PlainModule):
        def build_layers(self):
            self.net = torch.jit._script.script(create_mlp())

    with pytest.raises(InputError, match="TorchScript"):
        train_style(Scripted, callbacks=[EDRegularizer(weight=0.8)])
