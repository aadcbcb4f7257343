import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import chebyshev, legendre

from nflkit.functional.paths import create_cosine_nodes
from nflkit.functional.polynomial_fit import PolynomialFit, project_on_principal_components


def test_spectrum_on_random_path_has_degree_of_multivariate_polynomial():
    start, end = torch.randn(2, 20, 3, dtype=torch.float64)
    x = start[:, None] + (nodes := create_cosine_nodes(16))[..., None] * (end - start)[:, None]
    spectrum = PolynomialFit(10).compute_spectrum(
        (x[..., 0] ** 2 * x[..., 1] * x[..., 2] + x[..., 0])[..., None], nodes
    )
    assert spectrum[:, 4].min() > 1e-9 > 1e-11 > spectrum[:, 5:].max()


@pytest.mark.parametrize(
    ("basis", "reference"), [("chebyshev", chebyshev.chebfit), ("legendre", legendre.legfit)]
)
@given(num_nodes=st.integers(6, 40), output_count=st.integers(1, 3))
def test_coefficients_match_numpy(basis, reference, num_nodes, output_count):
    torch.manual_seed(num_nodes)
    nodes = create_cosine_nodes(num_nodes, 2)
    values = torch.randn(2, num_nodes, output_count, dtype=torch.float64)
    expected = [
        reference(2 * n.numpy() - 1, v.numpy(), num_nodes // 2) for n, v in zip(nodes, values, strict=True)
    ]
    np.testing.assert_allclose(
        PolynomialFit(num_nodes // 2, basis).fit_coefficients(values, nodes), expected, atol=1e-8
    )


def test_damping_bounds_spectrum_of_nearly_coincident_nodes():
    nodes = torch.tensor([[0, 0.4999, 0.5001, 1]]).double()
    noise = torch.tensor([[[0.0], [1], [-1], [0]]])
    assert PolynomialFit(3).compute_spectrum(noise, nodes).max() > 1000
    assert PolynomialFit.create(4, 3, "chebyshev", True, None).compute_spectrum(noise, nodes).max() < 10


def test_principal_components_match_covariance_eigenvectors():
    values = torch.randn(1, 9, 5, dtype=torch.float64)
    centred = values[0].numpy() - values[0].numpy().mean(0)
    expected = centred @ np.linalg.eigh(np.cov(centred.T))[1][:, :-3:-1]
    np.testing.assert_allclose(project_on_principal_components(values, 2)[0].abs(), abs(expected), atol=1e-10)
