"""Each way in which the evaluation data can leak into a certified model is rejected."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from nflkit import InputError, PACBayesBound, SubspaceCompression
from tests.helpers import create_quiet_trainer
from tests.helpers.hypercube_task import (
    FEATURE_COUNT,
    AugmentedDataset,
    HypercubeModule,
    certify_module,
    sample_dataset,
    train_module,
)


class CentringLayer(nn.Module):
    def __init__(self, size, mean=None):
        super().__init__()
        self.learns = mean is None
        self.register_buffer("mean", torch.zeros(size) if mean is None else mean, persistent=False)

    def forward(self, x):
        if self.training and self.learns:
            self.mean.lerp_(x.detach().mean(0), 0.1)
        return x - self.mean


def create_module_with_fitted_scaler():
    module = HypercubeModule()
    module.net.insert(0, CentringLayer(FEATURE_COUNT, sample_dataset()[:][0].mean(0)))
    return module


class FitsInSetup(HypercubeModule):
    def __init__(self):
        super().__init__(CentringLayer(16, torch.zeros(16)))

    def setup(self, stage):
        self.net[1].mean += self.net[0](sample_dataset()[:][0]).detach().amax(0)


class InitializesInSetup(HypercubeModule):
    def setup(self, stage):
        self.scale = sample_dataset()[:][0].std(0)
        self.net[0].weight.data[0] = sample_dataset()[:][0][0]


class CallsLayerThroughClosure(HypercubeModule):
    def __init__(self):
        super().__init__()
        self.first = lambda x: self.net[0](x)

    def forward(self, x):
        return self.net[1:](self.first(x))


class ReturnsProbability(HypercubeModule):
    def forward(self, x):
        return self.net(x)[:, 0].sigmoid()


def create_module_with_updated_statistics():
    module = HypercubeModule(nn.BatchNorm1d(16))
    module(sample_dataset()[:][0])
    return module.eval()


class AugmentsOnDevice(HypercubeModule):
    def on_after_batch_transfer(self, batch, index):
        return batch[0] + torch.randn_like(batch[0]), batch[1]


class UnconditionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x)


def create_standardized_dataset():
    inputs, labels = sample_dataset()[:]
    return TensorDataset((inputs - inputs.mean(0)) / inputs.std(0), labels)


@pytest.mark.parametrize(
    ("create_module", "create_data", "options", "expected"),
    [
        (
            lambda: HypercubeModule(nn.BatchNorm1d(16, track_running_stats=False)),
            sample_dataset,
            {},
            "other examples in its batch",
        ),
        (lambda: HypercubeModule(CentringLayer(16)), sample_dataset, {}, "Training changes net.1.mean"),
        (create_module_with_fitted_scaler, sample_dataset, {}, "net.0.mean is the mean of the counted"),
        (FitsInSetup, sample_dataset, {}, "setup changed net.1.mean"),
        (InitializesInSetup, sample_dataset, {}, "setup changed net.0.weight, scale"),
        (CallsLayerThroughClosure, sample_dataset, {}, "still calls the original"),
        (ReturnsProbability, sample_dataset, {}, "one probability"),
        (create_module_with_updated_statistics, sample_dataset, {}, "statistics of some data"),
        (
            HypercubeModule,
            lambda: DataLoader(sample_dataset(), batch_sampler=[[0, 1], [2, 3]]),
            {},
            "draws from is not known",
        ),
        (HypercubeModule, create_standardized_dataset, {}, "standardized with the counted"),
        (HypercubeModule, lambda: AugmentedDataset(*sample_dataset()[:]), {}, "random transform"),
        (AugmentsOnDevice, sample_dataset, {}, "random transform"),
        (lambda: HypercubeModule(UnconditionalDropout()), sample_dataset, {}, "random even in eval mode"),
        (
            HypercubeModule,
            lambda: ConcatDataset([data := sample_dataset(), Subset(data, [0])]),
            {},
            "repeats examples",
        ),
        (train_module, sample_dataset, {}, "already classify"),
        (HypercubeModule, sample_dataset, {"bound_options": {"balanced": True}}, "classes differ in size"),
        (
            HypercubeModule,
            sample_dataset,
            {"bound_options": {"predict": lambda module, x: x[:, :2]}},
            "do not depend on the module",
        ),
        (
            HypercubeModule,
            sample_dataset,
            {"prior": "held-out", "bound_options": {"prior_data": Subset(sample_dataset(), [7])}},
            "also in prior_data",
        ),
    ],
)
def test_leak_is_rejected_before_first_update(create_module, create_data, options, expected):
    module = create_module()
    for _ in range(2):  # a retry must also be rejected
        with pytest.raises(InputError, match=expected):
            certify_module(module, create_data(), **options)
        assert module.trainer.global_step == 0


def test_state_loaded_from_checkpoint_is_rejected():
    class LoadsStateFromCheckpoint(HypercubeModule):
        shift = 0.0

        def forward(self, x):
            return self.net(x + self.shift)

        def on_load_checkpoint(self, checkpoint):
            self.shift = 1.0

    certify_module(module := LoadsStateFromCheckpoint())
    module.trainer.save_checkpoint("end.ckpt")
    trainer = create_quiet_trainer(
        max_epochs=5, callbacks=[SubspaceCompression(20), PACBayesBound("untrained")]
    )
    with pytest.raises(InputError, match="changed since training began"):
        trainer.fit(LoadsStateFromCheckpoint(), DataLoader(sample_dataset(), 64), ckpt_path="end.ckpt")


def test_error_lists_all_leaks():
    with pytest.raises(InputError) as error_info:
        certify_module(
            HypercubeModule(CentringLayer(16), UnconditionalDropout()), AugmentedDataset(*sample_dataset()[:])
        )
    assert str(error_info.value).count("\n- ") == 3


def test_accurate_random_initialization_is_accepted_as_untrained():
    inputs = torch.randn(400, 1).expand(-1, FEATURE_COUNT) + 0.01 * torch.randn(400, FEATURE_COUNT)
    for seed in range(12):
        torch.manual_seed(seed)
        assert (
            certify_module(
                HypercubeModule(), TensorDataset(inputs, (inputs[:, 0] > 0).long()), trainer={"max_epochs": 1}
            ).n
            == 400
        )


def test_state_learned_outside_weights_is_rejected():
    class MemorizesLabels(HypercubeModule):
        def __init__(self):
            super().__init__()
            self.labels_by_input = {}

        def training_step(self, batch):
            self.labels_by_input.update(zip(map(str, batch[0].tolist()), batch[1].tolist(), strict=True))
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def forward(self, x):
            recalled = torch.tensor([self.labels_by_input.get(str(row), 0.5) - 0.5 for row in x.tolist()])
            return self.net(x) + 100 * torch.stack([-recalled, recalled], 1)

    noise = TensorDataset(torch.randn(256, FEATURE_COUNT), torch.randint(2, (256,)))
    with pytest.raises(InputError, match=r"outside its weights.*Changed attributes: labels_by_input\. Make"):
        certify_module(MemorizesLabels(), noise, prior="other-data")
    assert not Path("certificate").exists()


def test_batch_hook_that_changes_during_training_is_rejected():
    class ShiftsByGlobalStep(HypercubeModule):
        def on_after_batch_transfer(self, batch, index):
            return batch[0] + self.global_step, batch[1]

    with pytest.raises(InputError, match=r"hook changed during training.*on_after_batch_transfer"):
        certify_module(ShiftsByGlobalStep())
