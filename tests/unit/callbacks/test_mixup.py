from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F

from nflkit import CutMix, EDRegularizer, InputError, Mixup
from tests.helpers.mlp_modules import (
    ManualMLPModule,
    MLPModule,
    assert_same_weights,
    create_mlp_loader,
    train_mlp,
)
from tests.helpers.module_styles import Tokens, train_style
from tests.helpers.reference_penalty import create_loader
from tests.helpers.step_modules import StepModule, compute_mixup_loss, train_on_batches


@pytest.mark.parametrize("cls", [MLPModule, ManualMLPModule])
@pytest.mark.parametrize("penalized", [False, True])
def test_mixup_matches_training_on_interpolated_inputs_and_labels(cls, penalized):
    mixup = Mixup(0.4)

    def compute_loss(module, batch):
        with mixup.fork_batch_rng(module):
            mixing_weight = torch.distributions.Beta(0.4, 0.4).sample().item()
        mixing_weight = max(mixing_weight, 1 - mixing_weight)
        parts = batch[0], F.one_hot(batch[1], 3)
        return MLPModule.compute_loss(
            module, [mixing_weight * part + (1 - mixing_weight) * part.flip(0) for part in parts]
        )

    reference_class = type("ReferenceModule", (cls,), {"compute_loss": compute_loss})
    actual = train_mlp(*[EDRegularizer(0.8)] * penalized, mixup, cls=cls)
    assert_same_weights(actual, train_mlp(*[EDRegularizer(0.8)] * penalized, cls=reference_class), 1e-5)


def test_mixup_rejects_token_inputs():
    with pytest.raises(InputError, match="Tokens cannot be mixed"):
        train_style(Tokens, callbacks=[Mixup()])


CLASS_WEIGHTS = torch.tensor([1.0, 4.0, 9.0])


@dataclass(frozen=True)
class FrozenBatch:
    inputs: torch.Tensor
    targets: torch.Tensor


class TimeMajorNetwork(nn.Module):
    """Takes `(time, batch, 4)`, or a `FrozenBatch` of it. With `targets`, it returns the loss."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(4, 3)

    def forward(self, inputs, targets=None):
        if isinstance(inputs, FrozenBatch):
            inputs = inputs.inputs
        logits = self.recurrent(inputs)[0][-1]
        return logits if targets is None else F.cross_entropy(logits, targets)


def predict(module, inputs):
    return module.network(inputs.transpose(0, 1))


def compute_plain_loss(module, inputs, targets):
    return F.cross_entropy(predict(module, inputs), targets)


def compute_indexed_weight_loss(module, inputs, targets):
    losses = F.cross_entropy(predict(module, inputs), targets, reduction="none")
    return (CLASS_WEIGHTS[targets] * losses).sum() / CLASS_WEIGHTS[targets].sum()


def compute_multi_crop_loss(module, inputs, targets):
    crops = torch.cat([inputs[:, 1:], inputs[:, :-1]])
    return compute_plain_loss(module, crops, targets.repeat(2))


def compute_loss_with_margin_term(module, inputs, targets):
    logits = predict(module, inputs)
    loss = F.cross_entropy(logits, targets)
    loss += (1 - logits.gather(1, targets[:, None])).square().mean()
    return loss


def compute_scattered_target_loss(module, inputs, targets):
    logits = predict(module, inputs)
    one_hot = torch.zeros_like(logits)
    one_hot.scatter_(1, targets[:, None], 1.0)
    return -(one_hot * logits.log_softmax(1)).sum(1).mean().mul(2)


def compute_skip_connection_loss(module, inputs, targets):
    time_major = inputs.transpose(0, 1)
    return F.cross_entropy((module.network(time_major).sum(1, keepdim=True) * time_major)[-1], targets)


def compute_internal_loss(module, inputs, targets):
    return module.network(inputs.transpose(0, 1), targets=targets)


def create_sequence_batches(sequence_length):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(2, 8, sequence_length, 4, generator=generator)
    return list(zip(inputs, torch.randint(3, (2, 8), generator=generator), strict=True))


def train_reference(compute_loss, batches):
    def compute_mixed_loss(module, batch):
        return compute_mixup_loss(Mixup(), module, lambda *pair: compute_loss(module, *pair), *batch)

    return train_on_batches(StepModule(TimeMajorNetwork, compute_mixed_loss), batches)


def train_with_mixup(compute_loss, batches, *callbacks):
    module = StepModule(TimeMajorNetwork, lambda module, batch: compute_loss(module, *batch))
    return train_on_batches(module, batches, Mixup(), *callbacks)


@pytest.mark.parametrize(
    "compute_loss",
    [
        compute_plain_loss,
        compute_indexed_weight_loss,
        compute_multi_crop_loss,
        compute_loss_with_margin_term,
        compute_scattered_target_loss,
        compute_skip_connection_loss,
        compute_internal_loss,
    ],
)
def test_mixup_computes_whole_loss_for_both_targets(compute_loss):
    batches = create_sequence_batches(sequence_length=8)
    assert_same_weights(train_with_mixup(compute_loss, batches), train_reference(compute_loss, batches), 1e-6)


@pytest.mark.parametrize("sequence_length", [5, 8])
def test_mixup_finds_batch_axis_of_time_major_batch(sequence_length):
    batches = create_sequence_batches(sequence_length)
    time_major_batches = [(inputs.transpose(0, 1), targets) for inputs, targets in batches]
    actual = train_with_mixup(lambda module, *batch: module.network(*batch), time_major_batches)
    assert_same_weights(actual, train_reference(compute_plain_loss, batches), 1e-6)


def test_mixup_mixes_fields_of_frozen_dataclass():
    batches = create_sequence_batches(sequence_length=5)
    frozen_batches = [FrozenBatch(inputs.transpose(0, 1), targets) for inputs, targets in batches]
    module = StepModule(
        TimeMajorNetwork, lambda module, batch: F.cross_entropy(module.network(batch), batch.targets)
    )
    train_on_batches(module, frozen_batches, Mixup())
    assert_same_weights(module, train_reference(compute_plain_loss, batches), 1e-6)


def test_mixup_accepts_random_augmentation_within_step():
    def compute_noisy_loss(module, inputs, targets):
        return compute_plain_loss(module, inputs + 0.3 * torch.randn_like(inputs), targets)

    assert train_with_mixup(compute_noisy_loss, create_sequence_batches(8)).trainer.global_step == 2


def test_mixup_logs_loss_that_it_optimizes():
    def compute_logged_loss(module, inputs, targets):
        loss = compute_plain_loss(module, inputs, targets)
        module.log("loss", loss)
        return loss

    batches = create_sequence_batches(sequence_length=5)[:1]
    losses = []
    record = LambdaCallback(on_before_backward=lambda trainer, module, loss: losses.append(loss.item()))
    module = train_with_mixup(compute_logged_loss, batches, record)
    assert [module.trainer.callback_metrics["loss"].item()] == losses


def test_mixup_rejects_targets_that_pass_through_python_values():
    def compute_loss(module, inputs, targets):
        weights = CLASS_WEIGHTS[targets.tolist()]
        return (weights * F.cross_entropy(predict(module, inputs), targets, reduction="none")).mean()

    with pytest.raises(InputError, match="NumPy or Python values"):
        train_with_mixup(compute_loss, create_sequence_batches(sequence_length=5))


def test_mixup_rejects_loss_without_targets():
    with pytest.raises(InputError, match="no loss to mix"):
        train_with_mixup(lambda module, inputs, _: predict(module, inputs).mean(), create_sequence_batches(5))


def test_mixup_rejects_second_mixing_callback():
    with pytest.raises(InputError, match="Mixup cannot be combined with CutMix"):
        train_with_mixup(compute_plain_loss, create_sequence_batches(5), CutMix())


def test_batch_size_of_one_is_refused():
    with pytest.raises(InputError, match="batch_size of 2"):
        train_mlp(Mixup(), batches=create_loader(create_mlp_loader().dataset, batch_size=1))


def test_mixup_changes_training_in_pure_bfloat16():
    mixed = train_mlp(Mixup(), precision="bf16-true")
    assert not torch.equal(mixed.net[0].weight, train_mlp(precision="bf16-true").net[0].weight)
