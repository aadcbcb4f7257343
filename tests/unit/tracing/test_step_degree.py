"""The penalty honours the options of the loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nflkit import EDRegularizedLoss


def compute_penalty(network, inputs, labels, **loss_options):
    torch.manual_seed(0)

    def compute_loss(batch):
        return F.cross_entropy(network(batch[0]), batch[1], **loss_options)

    regularized_loss = EDRegularizedLoss(network, compute_loss, 10, weight=1.0, num_paths=32)
    regularized_loss((inputs, labels), 0)
    return regularized_loss.last_penalty.item()


def create_constant_network(probabilities):
    network = nn.Linear(4, len(probabilities))
    nn.init.zeros_(network.weight)
    network.bias.data = torch.tensor(probabilities).log()
    return network


def test_prediction_of_smoothed_label_has_no_penalty():
    network = create_constant_network([0.8, 0.1, 0.1])
    batch = torch.randn(8, 4), torch.zeros(8, dtype=torch.long)
    assert compute_penalty(network, *batch, label_smoothing=0.3) == pytest.approx(0, abs=1e-5)
    assert compute_penalty(network, *batch) > 0.1


def test_class_with_zero_weight_is_no_endpoint():
    network = create_constant_network([1.0, 1e-9])
    batch = torch.randn(8, 4), torch.arange(8) % 2
    assert compute_penalty(network, *batch, weight=torch.tensor([1.0, 0.0])) == pytest.approx(0, abs=1e-5)
    assert compute_penalty(network, *batch) > 0.1


def test_ignored_positions_do_not_change_penalty():
    torch.manual_seed(0)
    network = nn.Conv1d(4, 3, 1)
    inputs = torch.randn(8, 4, 5)
    labels = torch.randint(3, (8, 5))
    padded_inputs = torch.cat([inputs, 10 * torch.randn(8, 4, 3)], dim=2)
    padded_labels = F.pad(labels, (0, 3), value=255)
    actual = compute_penalty(network, padded_inputs, padded_labels, ignore_index=255)
    assert actual == pytest.approx(compute_penalty(network, inputs, labels), rel=1e-5)
