"""Certification without a Trainer."""

import copy
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from scipy.optimize import brentq
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import nflkit
from nflkit.certification.bound_config import BoundConfig
from nflkit.certification.certifier import Certifier
from nflkit.certification.head_search import SparseHeadSearch
from nflkit.certification.losses import SmoothedLogLoss
from nflkit.compression import bitstream, codec
from nflkit.compression.subspace.compressor import SubspaceCompressor, SubspaceConfig
from nflkit.exceptions import CertificationError, SettingError, StorageError
from tests.helpers import create_quiet_trainer
from tests.helpers.hypercube_task import (
    AugmentedDataset,
    HypercubeModule,
    certify_module,
    count_reference_errors,
    sample_dataset,
)


def omit_prior_digest(certificate):
    """The callback's prior also describes the module, so its digest differs."""
    return replace(certificate, sha256=certificate.sha256 | {"prior": None})


def certify_sparse_head(module, data):
    search = SparseHeadSearch(module, rounds=2)
    certifier = Certifier(module, search.prior, BoundConfig("untrained"))
    certifier.check_leaks(data)
    return certifier.issue_certificate(search.find_message(certifier))


@pytest.mark.parametrize("use_fabric", [False, True])
def test_plain_subspace_loop_gives_callback_certificate_and_verifies(use_fabric):
    module = HypercubeModule(nn.BatchNorm1d(16))
    data = sample_dataset()
    loader = DataLoader(data, 60)
    expected = certify_module(copy.deepcopy(module), loader, rate=1.0, trainer={"accelerator": "cpu"})

    optimizer = module.configure_optimizers()
    compressor = SubspaceCompressor(module, optimizer, SubspaceConfig(20, rate=1.0))
    certifier = Certifier(module, compressor.prior, BoundConfig("untrained"))
    certifier.check_leaks(loader)
    model = module
    if use_fabric:
        model, optimizer = Fabric(accelerator="cpu", devices=1).setup(module, optimizer)
    for step, (inputs, labels) in enumerate(4 * list(loader)):
        compressor.start_step(step, 20)
        F.cross_entropy(model(inputs), labels).backward()
        compressor.project_gradient(len(data))
        optimizer.step()
    assert omit_prior_digest(certifier.issue_certificate(compressor.create_message())) == omit_prior_digest(
        expected
    )
    certifier.save_certificate("plain")
    verified = nflkit.verify("plain", data, HypercubeModule(nn.BatchNorm1d(16)))
    assert omit_prior_digest(verified) == omit_prior_digest(expected)


def test_plain_sparse_search_gives_callback_certificate():
    module = HypercubeModule()
    loader = DataLoader(sample_dataset(), 64)
    bound = nflkit.PACBayesBound("untrained")
    trainer = create_quiet_trainer(
        max_epochs=0, accelerator="cpu", callbacks=[nflkit.SparseCompression(2), bound]
    )
    trainer.fit(copy.deepcopy(module), loader)
    assert omit_prior_digest(certify_sparse_head(module, loader)) == omit_prior_digest(bound.certificate)


def test_failed_leak_check_prevents_issuing():
    certifier = Certifier(HypercubeModule(), ["net.2.weight"], BoundConfig("untrained"))
    with pytest.raises(CertificationError, match="random transform"):
        certifier.check_leaks(AugmentedDataset(*sample_dataset()[:]))
    with pytest.raises(CertificationError, match="Call check_leaks"):
        certifier.issue_certificate(b"")


def test_search_rejects_certifier_created_in_train_mode():
    module = HypercubeModule(nn.BatchNorm1d(16))
    certifier = Certifier(module, ["net.3.weight", "net.3.bias"], BoundConfig("untrained"))
    with pytest.raises(SettingError, match="eval mode"):
        SparseHeadSearch(module).find_message(certifier)


def test_only_declared_assumptions_are_recorded():
    class AnnotatedDataset(TensorDataset):
        assumptions = ("unrelated",)

    class DeclaringDataset(TensorDataset):
        def get_certificate_assumptions(self):
            return ["declared"]

    tensors = sample_dataset()[:]
    assumptions = certify_sparse_head(HypercubeModule(), AnnotatedDataset(*tensors)).assumptions
    assert "unrelated" not in assumptions
    assert certify_sparse_head(HypercubeModule(), DeclaringDataset(*tensors)).assumptions == [
        *assumptions,
        "declared",
    ]


class SignMessage:
    """One bit per weight, for the values 0 and 1."""

    uses_prior_weights = False

    def __init__(self, bits):
        self.bits = bits

    @classmethod
    def read_message(cls, reader, prior):
        return cls([reader.read_fixed(1) for _ in range(prior["weight"].numel())])

    def encode_parts(self):
        return bitstream.pad_to_bytes(
            {"header": bitstream.encode_header(7), "signs": "".join(map(str, self.bits))}
        )

    def to_bytes(self):
        return bitstream.pack_bits(self.encode_parts())

    def decode_weights(self, prior):
        return {"weight": torch.tensor(self.bits).float().view_as(prior["weight"])}


def test_registered_codec_is_certified_and_verified(monkeypatch):
    module = nn.Linear(8, 2, bias=False)
    data = sample_dataset()
    message = SignMessage([0] * 8 + [1, 1, 1] + [0] * 5)
    certifier = Certifier(module, ["weight"], BoundConfig("other-data"))
    certifier.check_leaks(data)
    with pytest.raises(StorageError, match="kind 7"):
        certifier.issue_certificate(message)
    monkeypatch.setattr(codec, "_CODECS", dict(codec._CODECS))
    codec.register_codec(7, SignMessage)
    certificate = certifier.issue_certificate(message)
    certifier.save_certificate("signs")
    assert Path("signs/model.nfl").read_bytes() == bytes([0b00011110, 0b00000001, 0b11000000])
    assert certificate.errors == count_reference_errors(module, data) < 50
    assert nflkit.verify("signs", data, nn.Linear(8, 2, bias=False)) == certificate


@pytest.mark.parametrize("kind", [0, 5, 8])
def test_used_or_oversized_kind_is_rejected(kind):
    with pytest.raises(SettingError, match=f"got {kind}"):
        codec.register_codec(kind, SignMessage)


class CostSensitiveLoss:
    """Costs 1 for a correct prediction, 2 for a false positive and 6 for a false negative."""

    def __init__(self, loss_range=(1.0, 6.0)):
        self.loss_range = loss_range

    def get_range(self, output_count):
        return self.loss_range

    def score_batch(self, outputs, targets):
        return torch.tensor([[1.0, 2.0], [6.0, 1.0]])[targets, outputs.argmax(1)]

    def compute_losses(self, scores, targets, output_count):
        return scores


def issue_subspace_certificate(module, data, **settings):
    """Return the certifier, the certificate, and the message from before training."""
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    compressor = SubspaceCompressor(module, optimizer, SubspaceConfig(20))
    certifier = Certifier(module, compressor.prior, BoundConfig("other-data", **settings))
    certifier.check_leaks(data)
    initial_message = compressor.create_message()
    inputs, labels = data[:]
    for step in range(20):
        compressor.start_step(step, 20)
        F.cross_entropy(module(inputs), labels).backward()
        compressor.project_gradient()
        optimizer.step()
    return certifier, certifier.issue_certificate(compressor.create_message()), initial_message


def test_custom_loss_bound_matches_reference_and_ignores_later_estimates():
    module = HypercubeModule()
    data = sample_dataset()
    certifier, certificate, initial_message = issue_subspace_certificate(module, data)
    inputs, labels = data[:]
    predictions = module(inputs).argmax(1)
    false_positive_count = int((predictions > labels).sum())
    false_negative_count = int((predictions < labels).sum())
    unit_mean = (false_positive_count + 5 * false_negative_count) / (5 * len(data))
    max_divergence = (certificate.bits * math.log(2) + math.log(1 / 0.01)) / len(data)

    def compute_excess_divergence(risk):
        divergence = unit_mean * math.log(unit_mean / risk)
        divergence += (1 - unit_mean) * math.log((1 - unit_mean) / (1 - risk))
        return divergence - max_divergence

    expected = 1 + 5 * brentq(compute_excess_divergence, unit_mean, 1 - 1e-12)
    assert certifier.compute_loss_bound(CostSensitiveLoss(), delta=0.01) == pytest.approx(expected)
    assert certifier.estimate_bound(initial_message).empirical_error != certificate.empirical_error
    assert certifier.compute_loss_bound(CostSensitiveLoss(), delta=0.01) == pytest.approx(expected)
    certifier.save_certificate("certificate")
    assert nflkit.verify("certificate", data, HypercubeModule()) == certificate


@pytest.mark.parametrize("subsample", [None, 200])
def test_custom_loss_bound_uses_counted_examples_and_bits_of_certificate(subsample):
    certifier, certificate, _ = issue_subspace_certificate(
        HypercubeModule(nn.BatchNorm1d(16)),
        sample_dataset(),
        smoothing=0.1,
        subsample=subsample,
        candidates=4,
    )
    actual = certifier.compute_loss_bound(SmoothedLogLoss(0.1), certificate.delta)
    assert actual == pytest.approx(certificate.log_loss_bound)


def test_custom_loss_bound_rejects_invalid_arguments():
    class NanLoss(CostSensitiveLoss):
        def compute_losses(self, scores, targets, output_count):
            return scores * math.nan

    class BroadcastingLoss(CostSensitiveLoss):
        def compute_losses(self, scores, targets, output_count):
            return scores * targets

    certifier, _, _ = issue_subspace_certificate(HypercubeModule(), sample_dataset())
    for loss, delta, message in [
        (CostSensitiveLoss(), 1.0, "delta"),
        (CostSensitiveLoss((0.0, 0.5)), 0.05, "must be in its range"),
        (CostSensitiveLoss((1.0, math.inf)), 0.05, "finite maximum"),
        (NanLoss(), 0.05, "from nan"),
        (BroadcastingLoss(), 0.05, "compute_losses must return shape"),
    ]:
        with pytest.raises(SettingError, match=message):
            certifier.compute_loss_bound(loss, delta)


def test_custom_loss_bound_requires_certificate_for_checked_data():
    certifier = Certifier(HypercubeModule(), ["net.2.weight"], BoundConfig("untrained"))
    with pytest.raises(CertificationError, match="no certificate"):
        certifier.compute_loss_bound(CostSensitiveLoss(), delta=0.05)
    data = sample_dataset()
    certifier, _, _ = issue_subspace_certificate(HypercubeModule(), data)
    certifier.check_leaks(TensorDataset(*data[:280]))  # the first batch is the same
    with pytest.raises(CertificationError, match="other data"):
        certifier.compute_loss_bound(CostSensitiveLoss(), delta=0.05)


def test_certifier_created_after_training_is_rejected():
    module = HypercubeModule()
    optimizer = module.configure_optimizers()
    compressor = SubspaceCompressor(module, optimizer, SubspaceConfig(20))
    data = sample_dataset()
    inputs, labels = next(iter(DataLoader(data, 60)))
    F.cross_entropy(module(inputs), labels).backward()
    compressor.project_gradient(len(data))
    optimizer.step()
    with pytest.raises(CertificationError, match="before training"):
        Certifier(module, compressor.prior, BoundConfig("held-out"))
