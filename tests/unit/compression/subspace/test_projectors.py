import hashlib

import pytest
import torch

from nflkit.compression.subspace.projectors import KroneckerProjector, create_projector
from nflkit.utils import portable_rng
from tests.helpers.reference_subspace import RANDOM_PROJECTORS, SHAPES, compute_projection_matrix


def test_random_signs_are_bits_of_shake_128():
    first_byte = hashlib.shake_128(b"nflkit/1/label").digest(1)[0]
    assert portable_rng.draw_signs("label", 8).tolist() == [
        1 if bit == "1" else -1 for bit in f"{first_byte:08b}"
    ]


def test_projectors_are_independent_of_global_rng():
    matrices = []
    for seed in (0, 1):
        state = torch.manual_seed(seed).get_state()
        matrices.append(
            [
                compute_projection_matrix(create_projector(name, SHAPES, 10, 0).double())
                for name in RANDOM_PROJECTORS
            ]
        )
        assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(*matrices, atol=0, rtol=0)


@pytest.mark.parametrize("name", RANDOM_PROJECTORS)
@pytest.mark.parametrize("dim", [1, 10, 49])
def test_reduce_is_transpose_of_expand(name, dim):
    projector = create_projector(name, SHAPES, dim, 0).double()
    gradient = torch.randn(projector.size, dtype=torch.float64)
    torch.testing.assert_close(
        gradient @ compute_projection_matrix(projector), projector.reduce(gradient.clone())
    )


@pytest.mark.parametrize("name", RANDOM_PROJECTORS)
@pytest.mark.parametrize("dim", [1, 10, 49])
def test_projection_has_full_column_rank(name, dim):
    projector = create_projector(name, SHAPES, dim, 0).double()
    assert torch.linalg.matrix_rank(compute_projection_matrix(projector)) == dim


def test_kronecker_projector_matches_torch_kron():
    projector = KroneckerProjector([900], 16, "label").double()
    torch.testing.assert_close(
        compute_projection_matrix(projector), torch.kron(projector.left, projector.right) / 4
    )


def test_kronecker_rows_of_small_tensor_have_full_rank():
    assert (
        torch.linalg.matrix_rank(
            compute_projection_matrix(KroneckerProjector([60, 9940], 25, "label").double())[:60]
        )
        == 25
    )


@pytest.mark.parametrize("name", ["kronecker", "kronecker_film", "sparse"])
def test_projector_memory_is_linear_in_parameter_count(name):
    shapes = [torch.Size([1000, 1000]), torch.Size([1000]), torch.Size([100, 1000])]
    stored = sum(buffer.numel() for buffer in create_projector(name, shapes, 10_000, 0).buffers())
    assert stored < 2.1 * sum(shape.numel() for shape in shapes)
