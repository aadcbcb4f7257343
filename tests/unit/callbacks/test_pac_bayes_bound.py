"""Soundness of certificates, checked against known risks and random labels."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from scipy.stats import binom
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import nflkit
from nflkit import InputError, PACBayesBound, SubspaceCompression, occam_bound
from nflkit.certification.serialization import read_certificate
from nflkit.utils import portable_rng
from tests.helpers import create_quiet_trainer, load_events
from tests.helpers.hypercube_task import (
    FEATURE_COUNT,
    LABEL_NOISE,
    VERTICES,
    AugmentedDataset,
    HypercubeModule,
    certify_module,
    compute_true_labels,
    compute_true_risk,
    count_reference_errors,
    sample_dataset,
    train_module,
)


def test_certificate_matches_final_module_and_written_files():
    data = sample_dataset(2000)
    test = sample_dataset(500, seed=1)
    certificate = certify_module(module := HypercubeModule(), data, bound_options={"test_data": test}, dim=40)
    bits = 8 * Path("certificate/model.nfl").stat().st_size + 32
    assert (certificate.n, certificate.errors, certificate.bits) == (
        2000,
        count_reference_errors(module, data),
        bits,
    )
    assert certificate.bound == occam_bound(certificate.errors, 2000, bits, 0.05)
    assert certificate.test_error == count_reference_errors(module, test) / 500
    assert compute_true_risk(module) < certificate.bound < 0.35
    assert (
        nflkit.verify("certificate", data, HypercubeModule(), test)
        == certificate
        == read_certificate(Path("certificate"))
    )


@pytest.mark.parametrize("variant", [{}, {"subsample": 60}])
def test_violation_rate_is_consistent_with_delta(variant):
    trial_count = 25
    delta = 0.2
    violation_count = 0
    zero_bit_violation_count = 0
    for seed in range(trial_count):
        torch.manual_seed(seed)
        bound_options = {"delta": delta, "allowance": 0} | variant
        certificate = certify_module(
            module := HypercubeModule(),
            sample_dataset(64, seed),
            dim=60,
            bound_options=bound_options,
            trainer={"max_epochs": 20},
        )
        violation_count += compute_true_risk(module) > certificate.bound
        zero_bit_violation_count += compute_true_risk(module) > occam_bound(
            certificate.errors, variant.get("subsample", 64), 0, delta
        )
    max_violation_count = binom.isf(0.01, trial_count, delta)
    assert (
        violation_count <= max_violation_count < zero_bit_violation_count
    )  # negative control: the trials overfit


def test_bound_on_fitted_random_labels_is_at_least_chance():
    data = TensorDataset(torch.randn(128, FEATURE_COUNT), torch.randint(2, (128,)))
    certificate = certify_module(
        HypercubeModule(width=64), data, dim=400, levels=15, trainer={"max_epochs": 80}
    )
    assert certificate.empirical_error < 0.25 and certificate.bound >= 0.5


def test_log_loss_bound_exceeds_true_log_loss():
    certificate = certify_module(
        module := HypercubeModule(), data := sample_dataset(2000), bound_options={"smoothing": 0.2}, dim=40
    )
    probabilities = 0.8 * module(VERTICES).softmax(1) + 0.1
    clean_label_loss, flipped_label_loss = (
        -probabilities.gather(1, labels[:, None]).log().mean()
        for labels in (compute_true_labels(VERTICES), 1 - compute_true_labels(VERTICES))
    )
    assert (
        (1 - LABEL_NOISE) * clean_label_loss + LABEL_NOISE * flipped_label_loss
        < certificate.log_loss_bound
        < 1
    )
    assert certificate.log_loss == pytest.approx(
        F.nll_loss((0.8 * module(data[:][0]).softmax(1) + 0.1).log(), data[:][1]).item()
    )


def test_batchnorm_statistics_come_from_held_out_examples():
    data = sample_dataset()
    certificate = certify_module(module := HypercubeModule(nn.BatchNorm1d(16)), data)
    order = portable_rng.draw_permutation("set-aside", 300)
    expected = module.net[0](data[order[:30]][0]).mean(0)
    torch.testing.assert_close(module.net[1].running_mean, expected)
    assert (certificate.n, certificate.errors) == (
        270,
        count_reference_errors(module, TensorDataset(*data[order[30:]])),
    )
    assert nflkit.verify("certificate", data, HypercubeModule(nn.BatchNorm1d(16))) == certificate


def test_frozen_batchnorm_keeps_prior_statistics_in_train_mode():
    class SwitchesToTrainMode(HypercubeModule):
        def on_train_epoch_start(self):
            self.train()

    assert certify_module(module := SwitchesToTrainMode(nn.BatchNorm1d(16).eval())).n == 300
    assert not module.net[1].running_mean.any()


def test_batchnorm_holdout_keeps_classes_balanced():
    data = TensorDataset(VERTICES, compute_true_labels(VERTICES))
    certificate = certify_module(HypercubeModule(nn.BatchNorm1d(16)), data, bound_options={"balanced": True})
    assert certificate.n == 256 - 2 * 12
    assert certificate.bound == certificate.other_bounds["kl"]
    assert "averaged over the classes" in certificate.statement


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 32, "sampler": list(range(200, 300))},
        {"batch_sampler": BatchSampler(SubsetRandomSampler(range(200, 300)), 32, drop_last=True)},
        {"batch_size": 32, "sampler": WeightedRandomSampler([0] * 200 + [1] * 100, 500)},
    ],
)
def test_only_rows_of_sampler_are_counted(options):
    certificate = certify_module(module := HypercubeModule(), DataLoader(data := sample_dataset(), **options))
    assert (certificate.n, certificate.errors) == (
        100,
        count_reference_errors(module, TensorDataset(*data[200:])),
    )


def test_training_only_augmentation_hooks_are_accepted():
    class AugmentingDataModule(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(sample_dataset(), 64)

        def on_before_batch_transfer(self, batch, index):
            return batch[0] + self.trainer.training * torch.randn_like(batch[0]), batch[1]

    class ScalesInputs(HypercubeModule):
        def on_after_batch_transfer(self, batch, index):
            return batch[0] * (torch.rand(()) if self.training else 0.5), batch[1]

    callbacks = [SubspaceCompression(20), bound := PACBayesBound("untrained")]
    module = ScalesInputs()
    module.net = torch.compile(module.net, backend="eager")
    create_quiet_trainer(max_epochs=2, callbacks=callbacks).fit(module, AugmentingDataModule())
    assert nflkit.verify("certificate", AugmentingDataModule(), ScalesInputs()) == bound.certificate


def test_errors_are_counted_on_unaugmented_data():
    plain = sample_dataset()
    certificate = certify_module(
        module := HypercubeModule(), AugmentedDataset(*plain[:]), bound_options={"data": plain}
    )
    assert certificate.errors == count_reference_errors(module, plain)


def test_second_fit_keeps_first_prior():
    module = HypercubeModule()
    data = sample_dataset()
    initial_module = copy.deepcopy(module)
    callbacks = [SubspaceCompression(20), PACBayesBound("other-data")]
    for _ in range(2):
        create_quiet_trainer(max_epochs=4, callbacks=list(callbacks)).fit(module, DataLoader(data, 64))
    assert (
        Path("certificate/prior.safetensors").read_bytes()
        == Path("certificate-2/prior.safetensors").read_bytes()
    )
    assert callbacks[1].certificate.prior_bound == occam_bound(
        count_reference_errors(initial_module, data), 300, 0
    )
    with pytest.raises(InputError, match="both of its callbacks"):
        create_quiet_trainer(callbacks=[callbacks[0], PACBayesBound("other-data")]).fit(
            module, DataLoader(data, 64)
        )


def test_held_out_prior_reports_holdout_bound():
    module = train_module(sample_dataset(seed=1))
    evaluation_data = sample_dataset(seed=2)
    holdout_bound = occam_bound(count_reference_errors(module, evaluation_data), 300, 0)
    certificate = certify_module(module, evaluation_data, "held-out")
    assert certificate.prior_bound == holdout_bound < certificate.bound


def test_bfloat16_training_logs_float32_certificate():
    logger = TensorBoardLogger(".", name="", version="")
    certificate = certify_module(
        module := HypercubeModule(),
        data := sample_dataset(),
        trainer={"precision": "bf16-mixed", "logger": logger},
    )
    assert certificate.errors == count_reference_errors(module, data)
    logged = load_events(".").Scalars("certificate/bound")
    assert len(logged) == 4 + 1 and logged[-1].value == pytest.approx(certificate.bound)


def test_binary_module_with_dict_batches_and_no_forward_is_certified():
    class ModuleWithoutForward(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = nn.Linear(FEATURE_COUNT, 1)

        def training_step(self, batch):
            return F.binary_cross_entropy_with_logits(self.model(batch["x"])[:, 0], batch["label"])

        configure_optimizers = HypercubeModule.configure_optimizers

    inputs, labels = sample_dataset()[:]
    loader = DataLoader([{"x": x, "label": y.float()} for x, y in zip(inputs, labels, strict=True)], 32)
    certificate = certify_module(module := ModuleWithoutForward(), loader, dim=None, projector="identity")
    assert certificate.errors == ((module.model(inputs)[:, 0] > 0) != labels).sum()
