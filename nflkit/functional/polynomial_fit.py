"""Least-squares polynomial fits to a function's values along paths, and their Effective Degree.

A *path* runs between two inputs, and a *node* is a position α in [0, 1] on it. With the design matrix
`A[i, k] = T_k(2α_i − 1)` of a polynomial basis `T`, the values `y` at the nodes have the coefficients
`c = (AᵀA + ridge)⁻¹ Aᵀ y`. The *solver* is the matrix in front of `y`, which depends only on the nodes. The
*spectrum* is `|c_k|`, summed over the outputs, and the *Effective Degree* is `Σ k·|c_k|` (Zhang et al. 2026).
"""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from nflkit.functional.paths import copy_to_device
from nflkit.utils.validation import require, require_choice

Basis = Literal["chebyshev", "legendre"]
DEFAULT_MAX_DEGREE = 40
RANDOM_NODE_DAMPING = 1e-3  # random nodes can nearly coincide, and an undamped fit then amplifies noise
VARIANCE_GAP_DAMPING = 1e-6  # relative to the largest variance


@dataclass(frozen=True)
class PolynomialFit:
    """A ridge regression on a polynomial basis.

    Attributes:
        max_degree: Degree of the polynomial. The `degrees` dimension has `max_degree + 1` elements.
        basis: Polynomial basis, "chebyshev" or "legendre".
        damping: Ridge coefficient. It excludes degree 0, so a constant fits exactly.
        components: Number of principal components of the outputs to fit, or None for the raw outputs.
    """

    max_degree: int
    basis: Basis = "chebyshev"
    damping: float = 0.0
    components: int | None = None

    @classmethod
    def create(
        cls, num_nodes: int, max_degree: int | None, basis: Basis, random_nodes: bool, components: int | None
    ) -> "PolynomialFit":
        """Validate the arguments, which `effective_degree` documents, and create the fit."""
        require(num_nodes >= 2, "num_nodes", f"must be at least 2, got {num_nodes}.")
        if max_degree is None:
            max_degree = min(num_nodes - 1, DEFAULT_MAX_DEGREE)
        require(
            0 < max_degree < num_nodes,
            "max_degree",
            f"must be from 1 to {num_nodes - 1} for num_nodes={num_nodes}, got {max_degree}.",
        )
        require(
            components is None or components > 0,
            "components",
            f"must be at least 1 or None, got {components}.",
        )
        require_choice(basis, get_args(Basis), "basis")
        damping = RANDOM_NODE_DAMPING if random_nodes else 0.0
        return cls(max_degree, basis, damping, components)

    def compute_design_matrix(self, nodes: Tensor) -> Tensor:
        """Evaluate the basis at `(..., nodes)` positions in [0, 1], giving `(..., nodes, degrees)`."""
        points = 2 * nodes.unsqueeze(-1) - 1  # the bases are defined on [-1, 1]
        degrees = torch.arange(self.max_degree + 1, device=nodes.device)
        if self.basis == "chebyshev":
            return torch.special.chebyshev_polynomial_t(points, degrees)
        return torch.special.legendre_polynomial_p(points, degrees)

    def compute_solver(self, nodes: Tensor) -> Tensor:
        """Return the `(paths or 1, degrees, nodes)` matrices that map values at `nodes` to coefficients."""
        design_matrix = self.compute_design_matrix(nodes)
        ridge = torch.diag(nodes.new_tensor([0.0] + [self.damping] * self.max_degree))
        gram_matrix = design_matrix.mT @ design_matrix
        return torch.linalg.solve(gram_matrix + ridge, design_matrix.mT)

    def apply_solver(self, solver: Tensor, values: Tensor) -> Tensor:
        """Map `(paths, nodes, outputs)` values to `(paths, degrees, outputs)` coefficients."""
        # Neither autocast nor TF32 affects float64. MPS does not support float64.
        compute_dtype = torch.float32 if values.device.type == "mps" else torch.float64
        fit_values = values.to(compute_dtype)
        if self.components is not None:
            fit_values = project_on_principal_components(fit_values, self.components)
        coefficients = copy_to_device(solver, values, compute_dtype) @ fit_values
        output_dtype = torch.promote_types(values.dtype, torch.float32)
        return coefficients.to(output_dtype)

    def fit_coefficients(self, values: Tensor, nodes: Tensor) -> Tensor:
        """Return `(paths, degrees, outputs)` coefficients for `(paths, nodes, outputs)` values.

        `nodes` has shape `(paths or 1, nodes)`.
        """
        return self.apply_solver(self.compute_solver(nodes), values)

    def compute_spectrum(self, values: Tensor, nodes: Tensor) -> Tensor:
        """Return the `(paths, degrees)` coefficient magnitudes, summed over the outputs."""
        return self.solve_spectrum(self.compute_solver(nodes), values)

    def solve_spectrum(self, solver: Tensor, values: Tensor) -> Tensor:
        """Return the result of `compute_spectrum`, given the precomputed `solver` of the nodes."""
        return self.apply_solver(solver, values).abs().sum(-1)


def compute_spectrum_degree(spectrum: Tensor, normalized: bool = False) -> Tensor:
    """Return `Σ k·|c_k|`, divided by `Σ |c_k|` if `normalized`. The zero function has degree 0."""
    degrees = torch.arange(spectrum.shape[-1], device=spectrum.device)
    raw_degree = (spectrum * degrees).sum(-1)
    if not normalized:
        return raw_degree
    total_magnitude = spectrum.sum(-1)
    return raw_degree / torch.where(total_magnitude > 0, total_magnitude, 1)


def project_on_principal_components(values: Tensor, component_count: int) -> Tensor:
    """Project each path's centered values on their first principal components.

    The gradient of an SVD is infinite where singular values coincide, as they do at zero whenever the outputs
    are linear along the path. The directions are therefore computed without gradient, and their first-order
    perturbation is added back with the inverse gaps between the variances damped.

    Args:
        values: Tensor of shape `(paths, nodes, outputs)`.
        component_count: Number of components to keep.

    Returns:
        The scores, of shape `(paths, nodes, components)`, where `components <= component_count`.
    """
    centered = values - values.mean(dim=1, keepdim=True)
    _, singular_values, directions = torch.linalg.svd(centered.detach(), full_matrices=False)
    scores = centered @ directions.mT  # (paths, nodes, rank)

    variances = singular_values.square()
    variance_gaps = variances[:, None, :component_count] - variances[:, :, None]  # (paths, rank, components)
    largest_variances = variances[:, :1, None]
    gap_damping = (VARIANCE_GAP_DAMPING * largest_variances).square() + torch.finfo(values.dtype).tiny
    inverse_gaps = variance_gaps / (variance_gaps.square() + gap_damping)

    # The rotation's value is zero. Its gradient is that of the directions.
    covariance = scores.mT @ scores[..., :component_count]
    rotation = (covariance - covariance.detach()) * inverse_gaps
    return scores[..., :component_count] + scores.detach() @ rotation
