import copy
import io

import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from torch.nn import functional as F

from nflkit import EDRegularizer, Regularizer
from tests.helpers import create_quiet_trainer
from tests.helpers.mlp_modules import MLPModule, assert_same_weights, create_mlp_loader, train_mlp


def test_module_copied_during_training_has_no_penalty():
    copies = []

    def copy_module(trainer, module):
        torch.save(module, file := io.BytesIO())
        copies.extend([copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)])

    train_mlp(EDRegularizer(), LambdaCallback(on_train_epoch_start=copy_module), max_epochs=1)
    batch = next(iter(create_mlp_loader()))
    for module in copies:
        assert module.eval().training_step(batch, 0) == F.cross_entropy(module.net(batch[0]), batch[1])


def test_ramp_starts_immediately_with_early_stopping():
    stopping = EarlyStopping("penalty/ed", patience=0, min_delta=100)
    trainer = create_quiet_trainer(max_epochs=10**6, callbacks=[ed := EDRegularizer(1.0), stopping])
    trainer.fit(MLPModule(), create_mlp_loader())
    assert 0 < ed.get_current_weight(trainer) < 1
    trainer.fit_loop.epoch_loop.batch_progress.total.ready = 500
    assert ed.get_current_weight(trainer) == 1


def test_custom_regularizer_matches_reference():
    class SymmetryRegularizer(Regularizer):
        def penalty(self, step):
            return (step.network(-step.inputs) - step.outputs).square().mean()

    class ReferenceModule(MLPModule):
        def compute_loss(self, batch):
            logits = self.net(batch[0])
            reflected = self.net.eval()(-batch[0])
            self.net.train()[1].eval()
            return F.cross_entropy(logits, batch[1]) + 0.5 * (reflected - logits).square().mean()

    freeze = LambdaCallback(on_fit_start=lambda trainer, module: module.net[1].eval())
    assert_same_weights(
        train_mlp(SymmetryRegularizer(0.5), freeze), train_mlp(freeze, cls=ReferenceModule), 1e-6
    )
