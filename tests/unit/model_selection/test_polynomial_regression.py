import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import check_estimator

from nflkit import DegreePenalizedRegressor


def test_regressor_matches_ridge_on_rescaled_monomials():
    x = np.random.default_rng(0).uniform(size=(30, 1))
    y = np.cos(4 * x[:, 0])
    scaled = x ** np.arange(1, 7) / np.arange(1, 7) ** 2
    ridge = Ridge(0.05**2).fit(scaled, y)
    assert DegreePenalizedRegressor(6, 0.05).fit(x, y).predict(x) == pytest.approx(ridge.predict(scaled))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_regressor_passes_scikit_learn_estimator_checks():
    assert all(
        check["status"] != "failed" for check in check_estimator(DegreePenalizedRegressor(2), on_fail=None)
    )
