import pytest

from nflkit.compression.sparse.codec import HeadMessage, HeadShape
from nflkit.compression.sparse.local_search import refine_message
from nflkit.compression.sparse.objective import Objective
from tests.helpers.sparse_heads import create_sparse_problem, to_int64_array


@pytest.mark.parametrize("multiples", [[2, -2, 3, -2, 2, -2], [2, -2, 2, -2, 2, -2, 1]])
def test_refinement_recovers_true_weights(multiples):
    inputs, labels = create_sparse_problem(2000)
    objective = Objective(inputs.T.clone(), labels, HeadShape(3, 40))
    weight_indices = [0, 3, 7, 10, 14, 17, 61]
    perturbed = HeadMessage(
        objective.shape,
        to_int64_array(weight_indices[: len(multiples)]),
        to_int64_array(multiples),
        to_int64_array([0, 0]),
    )
    refined = refine_message(objective, perturbed, errors_per_bit=1, position_bits=5)
    assert objective.compute_error_rate(objective.compute_logits(perturbed)) > 0.1
    assert refined.multiples.tolist() == [2, -2] * 3 and refined.biases.tolist() == [0, 0]
