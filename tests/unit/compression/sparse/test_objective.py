import pytest
import torch

from nflkit.compression.sparse.codec import HeadShape
from nflkit.compression.sparse.objective import Objective
from tests.helpers.sparse_heads import create_sparse_problem


@pytest.mark.parametrize("weight_indices", [[], [14, 2, 9, 0, 5, 15]])
def test_head_logits_match_dense_layer(weight_indices):
    inputs, labels = create_sparse_problem(50)
    values = torch.linspace(-1, 2, 3 + len(weight_indices))
    weight = torch.zeros(40 * 3)
    weight[weight_indices] = values[3:]
    expected = (inputs - inputs.mean(0)) @ weight.view(40, 3) + values[:3]
    objective = Objective(inputs.T.contiguous(), labels, HeadShape(3, 40))
    torch.testing.assert_close(
        objective.create_head(torch.tensor(weight_indices).long(), values).logits, expected.T
    )
