"""Following the remedy of an error removes the error, and an error without a remedy offers none."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nflkit import EDRegularizedLoss
from nflkit.exceptions import UnsupportedModelError


class Model(nn.Module):
    """A classifier whose `forward` is the given function of the model and the batch."""

    def __init__(self, forward=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
        self.forward_fn = forward

    def forward(self, *args):
        return self.forward_fn(self, *args)


def create_batch():
    return torch.randn(8, 6), torch.randint(3, (8,))


def compute_penalty_gradient(model, batch, compute_loss=None, **options):
    """Return the norm of the gradient of the regularized loss, with the task loss multiplied by 0."""
    compute_loss = compute_loss or (lambda batch: F.cross_entropy(model(batch[0]), batch[1]))
    regularized_loss = EDRegularizedLoss(model, lambda batch: 0 * compute_loss(batch), 10, 0.8, **options)
    regularized_loss(batch, 9).backward()
    return model.net[2].weight.grad.norm()


def predict_nodes(model, features, edge_index):
    return model.net(features.index_add(0, edge_index[1], features[edge_index[0]]))


def predict_graphs(model, features, edge_index):
    return predict_nodes(model, features, edge_index).unflatten(0, (3, -1)).mean(1)


@pytest.mark.parametrize("predict", [predict_nodes, predict_graphs])
@pytest.mark.parametrize("passes_object", [False, True])
@pytest.mark.parametrize("has_network", [False, True])
def test_graph_network_is_rejected_without_remedy(predict, passes_object, has_network):
    graph = SimpleNamespace(x=torch.randn(12, 6), edge_index=torch.randint(12, (2, 30)))
    model = (
        Model(lambda model, graph: predict(model, graph.x, graph.edge_index))
        if passes_object
        else Model(predict)
    )

    def call_model(model, graph):
        return model(graph) if passes_object else model(graph.x, graph.edge_index)

    def compute_loss(graph):
        logits = call_model(model, graph)
        return F.cross_entropy(logits, torch.arange(len(logits)) % 3)

    with pytest.raises(UnsupportedModelError, match="undefined for a graph network") as error:
        compute_penalty_gradient(model, graph, compute_loss, network=call_model if has_network else None)
    assert "network=" not in str(error.value)


def test_interacting_examples_are_not_told_to_pass_network_again():
    model = Model(lambda model, inputs: model.net(inputs.cumsum(0)))
    with pytest.raises(UnsupportedModelError, match="undefined for the given network") as error:
        compute_penalty_gradient(model, create_batch(), network=lambda model, batch: model(batch[0]))
    assert "network=" not in str(error.value)


def test_custom_batch_object_is_served_by_submodule_name():
    model = Model(lambda model, batch: model.net(batch.inputs))
    batch = SimpleNamespace(inputs=torch.randn(8, 6)), torch.randint(3, (8,))
    with pytest.raises(UnsupportedModelError, match=r"in a SimpleNamespace.*name of a submodule"):
        compute_penalty_gradient(model, batch)
    assert compute_penalty_gradient(model, batch, network="net") > 0


def test_module_that_returns_only_its_loss_is_served_by_network_and_outputs():
    model = Model(lambda model, batch: F.cross_entropy(model.net(batch[0]), batch[1]))
    with pytest.raises(UnsupportedModelError, match=r"Pass network=.*outputs='softmax'"):
        compute_penalty_gradient(model, create_batch(), model)
    assert compute_penalty_gradient(model, create_batch(), model, network="net", outputs="softmax") > 0


def test_probabilities_in_eval_mode_are_served_by_submodule_name():
    model = Model(lambda model, inputs: model.net(inputs) if model.training else model.net(inputs).softmax(1))
    nn.init.constant_(model.net[2].bias, -1)
    with pytest.raises(UnsupportedModelError, match="name of the submodule"):
        compute_penalty_gradient(model, create_batch())
    assert compute_penalty_gradient(model, create_batch(), network="net") > 0


def test_uniform_noise_is_served_in_train_mode_only():
    def add_noise(model, inputs):
        return model.net(inputs + 3 * torch.rand_like(inputs))

    with pytest.raises(UnsupportedModelError, match=r"only `if self\.training`"):
        compute_penalty_gradient(Model(add_noise), create_batch())
    model = Model(lambda model, inputs: add_noise(model, inputs) if model.training else model.net(inputs))
    assert compute_penalty_gradient(model, create_batch()) > 0


def test_checkpointed_layer_is_served_if_checkpointed_in_train_mode_only():
    def run_checkpoint(model, inputs):
        return checkpoint(model.net, inputs, use_reentrant=False)

    with pytest.raises(UnsupportedModelError, match=r"only `if self\.training`"):
        compute_penalty_gradient(Model(run_checkpoint), create_batch(), layer="net.0")
    model = Model(
        lambda model, inputs: run_checkpoint(model, inputs) if model.training else model.net(inputs)
    )
    assert compute_penalty_gradient(model, create_batch(), layer="net.0") > 0


def test_checkpointed_layer_is_served_if_only_subsequent_layers_are_checkpointed():
    model = Model(lambda model, inputs: checkpoint(model.net[1:], model.net[0](inputs), use_reentrant=False))
    assert compute_penalty_gradient(model, create_batch(), layer="net.0") > 0
