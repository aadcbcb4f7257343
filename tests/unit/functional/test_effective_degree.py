import pytest
import torch

from nflkit import InputError, effective_degree

ZERO = torch.zeros(1, 1, dtype=torch.float64)
ONE = torch.ones(1, 1, dtype=torch.float64)


@pytest.mark.parametrize("k", [0, 1, 2, 7, 40])
def test_degree_of_chebyshev_polynomial_equals_its_order(k):
    def evaluate_polynomial(x):
        return 3 * torch.cos(k * torch.acos(2 * x - 1))

    assert effective_degree(evaluate_polynomial, ZERO, ONE, normalized=True).item() == pytest.approx(
        k, abs=1e-9
    )
    assert effective_degree(evaluate_polynomial, ZERO, ONE).item() == pytest.approx(3 * k, abs=1e-9)


@pytest.mark.parametrize("constant", [0.0, 5.0])
@pytest.mark.parametrize("random_nodes", [False, True])
def test_degree_of_constant_is_zero(constant, random_nodes):
    degree = effective_degree(
        lambda x: 0 * x + constant, ZERO, ONE, 8, normalized=True, random_nodes=random_nodes
    )
    assert degree.item() == pytest.approx(0, abs=1e-9)


def test_degree_sums_over_all_outputs():
    def evaluate_two_polynomials(x):
        return torch.cat([2 * x - 1, 3 * (2 * (2 * x - 1) ** 2 - 1)], dim=1)  # T₁ and 3·T₂

    assert effective_degree(evaluate_two_polynomials, ZERO, ONE).item() == pytest.approx(7)
    assert effective_degree(evaluate_two_polynomials, ZERO, ONE, normalized=True).item() == pytest.approx(
        7 / 4
    )


@pytest.mark.parametrize("options", [{}, {"normalized": True}, {"basis": "legendre"}, {"components": 2}])
def test_degree_passes_gradcheck(options):
    start, end = torch.randn(2, 3, 4, dtype=torch.float64)
    weights = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)

    def compute_degree(weights):
        return effective_degree(
            lambda x: (x @ weights).sin() + 0.1 * (x @ weights).exp(), start, end, 7, 4, **options
        )

    assert torch.autograd.gradcheck(compute_degree, weights, atol=1e-4)


@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_pca_gradient_is_finite_on_constant_and_linear_paths(scale):
    weights = (scale * torch.randn(4, 6)).requires_grad_()
    effective_degree(lambda x: x @ weights, *torch.randn(2, 3, 4), 8, components=3).sum().backward()
    assert weights.grad.isfinite().all()


def test_degree_is_unchanged_under_autocast():
    start, end = torch.randn(2, 5, 3)
    with torch.autocast("cpu", torch.bfloat16):
        degree = effective_degree(torch.sin, start, end)
    torch.testing.assert_close(degree, effective_degree(torch.sin, start, end), atol=0, rtol=0)


@pytest.mark.parametrize("batch_size", [7, 64])
def test_batch_size_limits_inputs_without_changing_degree(batch_size):
    start, end = torch.randn(2, 9, 3)
    sizes = []
    chunked = effective_degree(
        lambda x: sizes.append(len(x)) or x.sin(), start, end, 20, batch_size=batch_size
    )
    torch.testing.assert_close(chunked, effective_degree(torch.sin, start, end, 20))
    assert max(sizes) <= batch_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.sin, ZERO, ONE, 4, 4), "max_degree: must be from 1 to 3"),
        ((torch.sin, ZERO, torch.ones(2, 1)), "start and end"),
        ((torch.sum, ZERO, ONE), "one row per input"),
    ],
)
def test_invalid_argument_is_named_in_error(arguments, message):
    with pytest.raises(InputError, match=message):
        effective_degree(*arguments)
