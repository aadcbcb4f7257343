"""What `PACBayesBound` stores and logs, for other losses too, and when the test data contradicts it."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import nflkit
from nflkit.certification.contradiction import ContradictedBoundError
from nflkit.certification.losses import AbsoluteErrorLoss
from tests.helpers import create_quiet_trainer, load_events
from tests.helpers.hypercube_task import (
    FEATURE_COUNT,
    VERTICES,
    HypercubeModule,
    certify_module,
    compute_true_risk,
    sample_dataset,
)


class RegressionModule(HypercubeModule):
    def __init__(self, output_count=1, activation=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Linear(FEATURE_COUNT, output_count)

    def training_step(self, batch):
        outputs = self(batch[0])
        return F.mse_loss(outputs, batch[1].view_as(outputs))


class MultiLabelModule(RegressionModule):
    def training_step(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])


class RankingModule(RegressionModule):
    training_step = HypercubeModule.training_step


class CustomLoss(AbsoluteErrorLoss):
    pass


def create_dataset(compute_targets):
    inputs, _ = sample_dataset(1000)[:]
    return TensorDataset(inputs, compute_targets(inputs))


def compute_regression_targets(inputs):
    return 0.7 * inputs[:, 0]


@pytest.fixture
def contradicted_module():
    torch.manual_seed(0)
    module = HypercubeModule()
    bound_options = {"test_data": sample_dataset(seed=1, noise=0.9)}
    trainer = {"logger": TensorBoardLogger(".", name="", version="")}
    with pytest.raises(ContradictedBoundError, match="The trained model is in"):
        certify_module(module, sample_dataset(2000), dim=40, bound_options=bound_options, trainer=trainer)
    return module


def test_contradicted_bound_is_not_stored(contradicted_module):
    assert {file.name for file in Path("certificate").iterdir()} == {"model.safetensors", "refusal.json"}


def test_contradicted_bound_is_not_logged(contradicted_module):
    tags = load_events(".").Tags()["scalars"]
    assert "certificate/bits" in tags
    assert "certificate/bound" not in tags


def test_contradicted_model_is_kept(contradicted_module):
    assert compute_true_risk(nflkit.load("certificate")) == compute_true_risk(contradicted_module) < 0.3


def test_verify_gives_reason_for_refusal(contradicted_module):
    with pytest.raises(nflkit.VerificationError, match="contradicts"):
        nflkit.verify("certificate", sample_dataset(2000), HypercubeModule())


def test_estimates_are_logged_if_test_data_agrees():
    trainer = {"logger": TensorBoardLogger(".", name="", version="")}
    certify_module(HypercubeModule(), bound_options={"test_data": sample_dataset(seed=1)}, trainer=trainer)
    assert len(load_events(".").Scalars("certificate/bound")) == 4 + 1


def test_load_rebuilds_module_from_hyperparameters():
    module = RankingModule(output_count=3)
    certify_module(module, dim=10)
    torch.testing.assert_close(nflkit.load("certificate")(VERTICES), module(VERTICES))


def test_load_rejects_module_with_unserializable_hyperparameter():
    certify_module(RankingModule(output_count=2, activation=nn.GELU), dim=10)
    with pytest.raises(nflkit.InputError, match="unserializable_args"):
        nflkit.load("certificate")


def test_existing_model_file_is_not_overwritten():
    Path("model.safetensors").touch()
    with pytest.raises(nflkit.InputError, match="already holds model"):
        certify_module(HypercubeModule(), bound_options={"dirpath": "."})


@pytest.mark.parametrize("order", [1, -1])
def test_last_checkpoint_holds_certified_state(order):
    module = HypercubeModule(nn.BatchNorm1d(16))
    checkpoint = ModelCheckpoint(save_last=True)
    callbacks = [nflkit.SubspaceCompression(20), nflkit.PACBayesBound("untrained"), checkpoint]
    trainer = create_quiet_trainer(max_epochs=2, callbacks=callbacks[::order], enable_checkpointing=True)
    trainer.fit(module, DataLoader(sample_dataset(), 64))
    for path in (checkpoint.best_model_path, checkpoint.last_model_path):
        actual = torch.load(path, weights_only=False)["state_dict"]
        torch.testing.assert_close(actual, module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("module_class", "output_count", "loss", "compute_targets", "compute_losses"),
    [
        (
            RegressionModule,
            1,
            AbsoluteErrorLoss(clip=2),
            compute_regression_targets,
            lambda outputs, targets: (outputs[:, 0] - targets).abs().clamp(max=2),
        ),
        (
            MultiLabelModule,
            3,
            "hamming",
            lambda inputs: (inputs[:, :3] > 0).float(),
            lambda outputs, targets: (outputs > 0) != targets,
        ),
        (
            RankingModule,
            4,
            {"name": "top_k", "k": 2},
            lambda inputs: (inputs[:, :3] > 0).sum(1),
            lambda outputs, targets: (outputs.topk(2).indices != targets[:, None]).all(1),
        ),
    ],
    ids=["regression", "multi-label", "top-k"],
)
def test_bounded_loss_is_certified_and_verified(
    module_class, output_count, loss, compute_targets, compute_losses
):
    torch.manual_seed(0)
    module = module_class(output_count)
    data = create_dataset(compute_targets)
    bound_options = {"loss": loss, "test_data": TensorDataset(VERTICES, compute_targets(VERTICES))}
    certificate = certify_module(module, data, dim=None, projector="identity", bound_options=bound_options)
    true_risk = compute_losses(module(VERTICES), compute_targets(VERTICES)).float().mean().item()
    assert certificate.test_error == pytest.approx(true_risk)
    assert true_risk < certificate.bound < certificate.loss_range[1] / 3
    assert (
        nflkit.verify("certificate", data, module_class(output_count), bound_options["test_data"])
        == certificate
    )


def test_verify_requires_custom_loss():
    data = create_dataset(compute_regression_targets)
    certificate = certify_module(RegressionModule(), data, dim=5, bound_options={"loss": CustomLoss(2)})
    with pytest.raises(nflkit.InputError, match="custom loss 'CustomLoss'"):
        nflkit.verify("certificate", data, RegressionModule())
    assert nflkit.verify("certificate", data, RegressionModule(), loss=CustomLoss(2)) == certificate


def test_trained_regression_prior_is_rejected():
    module = RegressionModule()
    module.net.bias.data.zero_()
    data = create_dataset(lambda inputs: inputs @ torch.arange(8.0))
    module.net.weight.data = torch.arange(8.0)[None]
    with pytest.raises(nflkit.InputError, match="starting weights have a loss of only"):
        certify_module(module, data, dim=5, bound_options={"loss": AbsoluteErrorLoss(2)})
