"""For each Trainer setting, the callback reaches the same weights as the reference penalty."""

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.tuner import Tuner

from nflkit import EDRegularizer
from tests.helpers import QUIET
from tests.helpers.mlp_modules import (
    ManualMLPModule,
    MLPMixin,
    MLPModule,
    NetworkWrapper,
    create_float16_options,
    create_mlp_loader,
    fit_module,
    train_penalty_variants,
)
from tests.helpers.reference_penalty import REGULARIZER_OPTIONS, assert_matches_reference


class LegacyMLPModule(MLPMixin, pytorch_lightning.LightningModule):
    pass


class ClosureMLPModule(ManualMLPModule):
    def training_step(self, batch):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.compute_loss(batch))
            return loss

        self.optimizers().step(closure=closure)
        self.optimizers().step(closure=closure)


@pytest.mark.parametrize("cls", [MLPModule, ManualMLPModule])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (dict, 1e-5),
        (lambda: {"precision": "bf16-mixed"}, 2e-3),
        (create_float16_options, 5e-4),
        (lambda: {"precision": "64-true"}, 1e-6),
    ],
    ids=["float32", "bfloat16", "float16", "float64"],
)
def test_penalty_matches_reference_at_each_precision(cls, options, tolerance):
    assert_matches_reference(
        *train_penalty_variants(lambda module, callbacks: fit_module(module, callbacks, **options()), cls),
        tolerance,
    )


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 3}, {"gradient_clip_val": 0.3}])
def test_penalty_matches_reference_with_accumulation_or_clipping(options):
    assert_matches_reference(
        *train_penalty_variants(lambda module, callbacks: fit_module(module, callbacks, **options))
    )


def test_penalty_matches_reference_with_lbfgs():
    def create_lbfgs(parameters, lr):
        return torch.optim.LBFGS(parameters, lr, max_iter=2)

    assert_matches_reference(
        *train_penalty_variants(
            lambda module, callbacks: fit_module(module, callbacks, max_epochs=1), optimizer=create_lbfgs
        ),
        1e-4,
    )


def test_penalty_matches_reference_with_manual_closure():
    assert_matches_reference(*train_penalty_variants(fit_module, ClosureMLPModule))


def test_penalty_matches_reference_with_pytorch_lightning_package():
    assert_matches_reference(
        *train_penalty_variants(
            lambda module, callbacks: fit_module(module, callbacks, pytorch_lightning), LegacyMLPModule
        )
    )


def test_penalty_matches_reference_with_last_batch_of_one():
    def train(module, callbacks):
        module.net[1].eval()
        fit_module(module, callbacks, batches=create_mlp_loader(17))

    assert_matches_reference(*train_penalty_variants(train))


@pytest.mark.parametrize("compiled_part", ["module", "submodule", "in place"])
def test_penalty_uses_compiled_network(compiled_part):
    torch.compiler.reset()
    compiled_graphs = []
    executed_graphs = []

    def backend(graph, example_inputs):
        compiled_graphs.append(graph)
        return lambda *inputs: executed_graphs.append(graph) or graph(*inputs)

    def train(module, callbacks):
        net = module.net
        if callbacks and compiled_part == "submodule":
            module.net = torch.compile(net, backend=backend)
        elif callbacks and compiled_part == "in place":
            module.net = NetworkWrapper(net)
            module.net.compile(backend=backend)
        fit_module(
            torch.compile(module, backend=backend) if callbacks and compiled_part == "module" else module,
            callbacks,
        )
        module.net = net

    assert_matches_reference(*train_penalty_variants(train))
    assert len(executed_graphs) == 8 + 7  # a forward pass per batch, and a penalty pass in all but the second
    assert len(compiled_graphs) <= 3


def test_penalty_matches_reference_after_resuming_during_ramp():
    class StopAfterEpoch(lightning.pytorch.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            trainer.should_stop = True

    def train(module, callbacks):
        module.net[3].p = 0
        if callbacks:
            fit_module(module, [*callbacks, StopAfterEpoch()], max_epochs=6).save_checkpoint("first.ckpt")
        trainer = lightning.pytorch.Trainer(
            **QUIET, max_epochs=6, callbacks=[EDRegularizer(**REGULARIZER_OPTIONS)] * len(callbacks)
        )
        trainer.fit(module, create_mlp_loader(), ckpt_path="first.ckpt" if callbacks else None)

    assert_matches_reference(*train_penalty_variants(train))


def test_penalty_matches_reference_during_and_after_lr_find():
    losses = []

    def train(module, callbacks):
        trainer = lightning.pytorch.Trainer(**QUIET, max_epochs=2, callbacks=callbacks)
        losses.append(
            Tuner(trainer)
            .lr_find(module, create_mlp_loader(), num_training=8, update_attr=False)
            .results["loss"]
        )
        trainer.fit(module, create_mlp_loader())

    assert_matches_reference(*train_penalty_variants(train))
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
