import pytest
import torch

from nflkit.compression.sparse import approximation as approximation_module
from nflkit.compression.sparse.approximation import QuadraticApproximation
from nflkit.compression.sparse.codec import HeadShape
from nflkit.compression.sparse.objective import Objective
from tests.helpers.sparse_heads import create_sparse_problem


@pytest.mark.parametrize("chunk_size", [1, 2**18])
def test_derivatives_follow_order_of_weight_indices(chunk_size, monkeypatch):
    monkeypatch.setattr(approximation_module, "CPU_CHUNK_SIZE", chunk_size)
    inputs, labels = create_sparse_problem(300)
    objective = Objective(inputs.T.contiguous(), labels, HeadShape(3, 40))
    approximation = QuadraticApproximation(objective, objective.create_empty_head())
    weight_indices = torch.tensor([14, 2, 9, 0, 5, 15])
    gradient, hessian = approximation.compute_derivatives(weight_indices)
    expected_gradient = (objective.features @ approximation.residuals.T).flatten()[weight_indices]
    torch.testing.assert_close(gradient[3:].float(), expected_gradient, atol=1e-3, rtol=1e-4)
    order = torch.cat([torch.arange(3), 3 + weight_indices.argsort()])
    expected_hessian = approximation.compute_derivatives(weight_indices.sort().values)[1]
    torch.testing.assert_close(hessian[order][:, order], expected_hessian, atol=1e-3, rtol=1e-4)


def test_derivatives_match_autograd(monkeypatch):
    monkeypatch.setattr(approximation_module, "HESSIAN_SAMPLE_SIZE", 10**9)
    inputs, labels = create_sparse_problem(300)
    objective = Objective(inputs.T.clone(), labels, HeadShape(3, 40))
    weight_indices = torch.tensor([0, 7, 14])
    head = objective.create_head(weight_indices, torch.tensor([0.0, 0.1, -0.1, 0.5, 0.4, 0.6]))

    def compute_loss(values):
        logits = (inputs - inputs.mean(0))[:, [0, 2, 4]] * values[3:] + values[:3]
        probabilities = logits.softmax(1)[range(300), labels]
        return (1 - probabilities**0.7).sum() / 0.7 + (objective.ridge[[0, 2, 4]] * values[3:] ** 2).sum() / 2

    gradient, hessian = QuadraticApproximation(objective, head).compute_derivatives(weight_indices)
    assert objective.compute_loss(head) == pytest.approx(compute_loss(head.values).item(), rel=1e-5)
    torch.testing.assert_close(
        gradient.float(), torch.func.grad(compute_loss)(head.values), atol=1e-3, rtol=1e-3
    )
    torch.testing.assert_close(
        hessian[3:].float(), torch.func.hessian(compute_loss)(head.values)[3:], atol=0.02, rtol=1e-3
    )
