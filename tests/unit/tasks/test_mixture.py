import copy

import pytest
import torch

from nflkit import ImageData, InputError, LogitMixture
from nflkit.functional.mixture_weights import fit_mixing_weights, minimize_log_loss
from tests.helpers import TinyNet, create_quiet_trainer


@pytest.fixture
def members():
    torch.manual_seed(0)
    return {"a": TinyNet(3), "b": TinyNet(3, 8), "c": TinyNet(3, 16)}


def test_default_procedure_uses_each_validation_image_once(members, image_directory):
    data = ImageData(image_directory, batch_size=4, val_fraction=0.3)
    member_inputs = []
    members["a"].register_forward_pre_hook(lambda module, args: member_inputs.append(args[0]))
    mixture = LogitMixture(members)
    create_quiet_trainer(max_epochs=10, num_sanity_val_steps=0).fit(mixture, data)
    val_dataset = data.datasets["val"]
    torch.testing.assert_close(torch.cat(member_inputs), val_dataset.images / 255)
    logits = torch.stack([member(val_dataset.images / 255) for member in members.values()], -1).detach()
    torch.testing.assert_close(
        mixture.weights.data, fit_mixing_weights(logits, val_dataset.labels, 0.01), atol=1e-3, rtol=0
    )


def test_paper_procedure_reaches_training_optimum_with_frozen_members(members, image_directory):
    data = ImageData(image_directory, val_fraction=0)
    mixture = LogitMixture(members, 0.5, "paper", lr=0.3)
    initial_state = copy.deepcopy(mixture.members.state_dict())
    create_quiet_trainer(max_epochs=120).fit(mixture.train(), data)
    train_dataset = data.datasets["train"]
    expected = minimize_log_loss(
        mixture.compute_member_logits(train_dataset.images / 255), train_dataset.labels, 0.5
    )
    torch.testing.assert_close(mixture.weights.data, expected, atol=0.01, rtol=0)
    torch.testing.assert_close(mixture.members.state_dict(), initial_state, atol=0, rtol=0)


def test_fit_requires_validation_data(members, image_directory):
    with pytest.raises(InputError, match="no validation data"):
        create_quiet_trainer(max_epochs=1).fit(
            LogitMixture(members), ImageData(image_directory, val_fraction=0)
        )


@pytest.mark.parametrize("lr", [-0.1, float("nan")])
def test_invalid_learning_rate_is_rejected(members, lr):
    with pytest.raises(InputError, match=f"lr.*at least 0, got {lr}"):
        LogitMixture(members, lr=lr)
