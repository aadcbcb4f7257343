import pytest
import torch
from torch import nn

from nflkit import ed_loss


def test_anchored_loss_of_uniform_predictions_is_one():
    # Through (1, ½, 0) and (0, ½, 1) at both ends and the middle, each class is ½ ± T₁/2.
    evaluated_points = []
    loss = ed_loss(
        lambda x: evaluated_points.append(x) or torch.zeros(len(x), 2),
        torch.tensor([[0.0], [4.0]]),
        torch.tensor([0, 1]),
        num_nodes=3,
        random_nodes=False,
    )
    assert loss.item() == pytest.approx(1)
    assert [points.tolist() for points in evaluated_points] == [[[2.0], [2.0]]]


def test_ignored_labels_are_not_used_as_anchors():
    labels = torch.full((8,), -100)
    assert ed_loss(lambda x: torch.zeros(len(x), 3), torch.randn(8, 2), labels).item() == pytest.approx(
        0, abs=1e-6
    )


AFFINE_OPTIONS = {"outputs": "identity", "num_nodes": 6, "random_nodes": False}


def create_affine_network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.BatchNorm1d(8).eval())


def test_loss_of_affine_network_is_independent_of_max_degree():
    network = create_affine_network()
    inputs = torch.randn(16, 3)
    degrees = []
    for max_degree in (1, 5):
        torch.manual_seed(0)
        degrees.append(ed_loss(network, inputs, max_degree=max_degree, **AFFINE_OPTIONS).item())
    assert degrees[0] == pytest.approx(degrees[1], rel=1e-4)


def test_loss_preserves_training_flags_and_batchnorm_statistics():
    network = create_affine_network()
    for max_degree in (1, 5):
        ed_loss(network, torch.randn(16, 3), max_degree=max_degree, **AFFINE_OPTIONS)
    assert [module.training for module in network] == [True, True, True, False]
    assert network[1].num_batches_tracked == 0 and network[1].track_running_stats


def test_loss_does_not_synchronize_with_device():
    # Meta tensors have no values, so any transfer to the host raises.
    network = nn.Linear(3, 4, device="meta")
    inputs = torch.empty(8, 3, device="meta")
    labels = torch.empty(8, dtype=torch.long, device="meta")
    ed_loss(network, inputs, labels).backward()
    assert network.weight.grad.shape == (4, 3)
