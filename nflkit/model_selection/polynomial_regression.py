"""Polynomial regression with a penalty on high degrees (Goldblum et al. 2024, section 5.2)."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.validation import check_is_fitted, validate_data

from nflkit.utils.validation import require

MAX_MONOMIALS = 10_000


class DegreePenalizedRegressor(RegressorMixin, BaseEstimator):
    """A scikit-learn polynomial regressor that penalizes high-degree monomials.

    It minimizes the sum of squared errors plus `Σ (alpha · k² · c)²`, where k is a monomial's degree and c
    its coefficient. The penalty depends on the scale of the inputs, and is intended for inputs in [-1, 1].

    Args:
        degree: Maximum total degree, at least 0. It may produce at most 10,000 monomials.
        alpha: Strength of the penalty, at least 0. With 0, the fit is ordinary least squares.

    Raises:
        SettingError: From `fit`, if `alpha` is negative or `degree` produces too many monomials.

    Examples:
        >>> import numpy as np
        >>> from nflkit import DegreePenalizedRegressor
        >>> inputs = np.linspace(-1, 1, 50)[:, None]
        >>> regressor = DegreePenalizedRegressor(degree=10).fit(inputs, inputs[:, 0] ** 2)
        >>> regressor.predict([[0.5]]).round(2)
        array([0.25])
    """

    def __init__(self, degree: int = 10, alpha: float = 0.01) -> None:
        self.degree = degree
        self.alpha = alpha

    def fit(self, X: Any, y: Any) -> "DegreePenalizedRegressor":
        """Fit the coefficients to `(n, features)` inputs `X` and `(n,)` targets `y`."""
        require(self.alpha >= 0, "alpha", f"must be at least 0, got {self.alpha}.")
        X, y = validate_data(self, X, y, y_numeric=True, dtype=np.float64)
        self.monomials_ = PolynomialFeatures(self.degree).set_output(transform="default").fit(X)
        monomial_count = self.monomials_.n_output_features_
        require(
            monomial_count <= MAX_MONOMIALS,
            "degree",
            f"must produce at most {MAX_MONOMIALS:,} monomials, got {self.degree}, "
            f"which produces {monomial_count:,} from {X.shape[1]} features.",
        )
        # The penalty is one more row per monomial, with target 0, in an ordinary least-squares problem.
        degrees = self.monomials_.powers_.sum(axis=1)
        penalty_rows = np.diag(self.alpha * degrees**2)
        design_matrix = np.vstack([self.monomials_.transform(X), penalty_rows])
        targets = np.pad(y, (0, monomial_count)).astype(np.float64)
        self.coef_, *_ = np.linalg.lstsq(design_matrix, targets, rcond=None)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return `(n,)` predictions for `(n, features)` inputs `X`."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        return self.monomials_.transform(X) @ self.coef_
