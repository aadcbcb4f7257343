import torch

from nflkit.compression.sparse.block_hessian import compute_block_derivatives
from nflkit.compression.sparse.codec import HeadShape
from nflkit.compression.sparse.objective import LOSS_EXPONENT, RIDGE, Objective
from tests.helpers.sparse_heads import create_sparse_problem


def test_block_derivatives_match_autograd_of_weighted_cross_entropy():
    inputs, labels = create_sparse_problem(300)
    objective = Objective(inputs.T.clone(), labels, HeadShape(3, 40))
    features = torch.tensor([4, 0, 2, 1])
    classes = torch.tensor([2, 0, 1, 0])
    weight_indices = 3 * features + classes
    head = objective.create_head(weight_indices, torch.tensor([0.0, 0.1, -0.1, 0.5, 0.4, 0.6, -0.3]))
    example_weights = head.logits.softmax(0)[labels, range(300)] ** LOSS_EXPONENT

    def compute_loss(values):
        products = (inputs - inputs.mean(0))[:, features] * values[3:]
        logits = products @ torch.eye(3)[classes] + values[:3]
        losses = -logits.log_softmax(1)[range(300), labels]
        return example_weights @ losses + objective.ridge[features] @ values[3:] ** 2 / 2

    row_classes = torch.cat([torch.arange(3), classes])
    expected_hessian = torch.func.hessian(compute_loss)(head.values) * (row_classes[:, None] == row_classes)
    expected_hessian[:3, :3] += RIDGE * torch.eye(3)
    expected_gradient = torch.func.grad(compute_loss)(head.values)
    gradient, hessian = compute_block_derivatives(objective, head, weight_indices)
    torch.testing.assert_close(gradient.float(), expected_gradient, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(hessian.float(), expected_hessian, atol=1e-3, rtol=1e-3)
