import numpy as np
import pytest
from scipy import stats

from nflkit.model_selection.guarantee import Guarantee


def test_guarantee_matches_clopper_pearson_limits():
    guarantee = Guarantee.from_counts({"a": [(30, 200)], "b": [(20, 200)], "c": [(90, 200)]}, delta=0.06)
    assert guarantee.winner == "b"
    assert guarantee.bound == pytest.approx(stats.beta.ppf(0.99, 21, 180))
    assert guarantee.regret == pytest.approx(guarantee.bound - stats.beta.ppf(0.01, 30, 171))


def test_regret_is_zero_for_clearly_best_candidate():
    assert Guarantee.from_counts({"a": [(0, 200)], "c": [(90, 200)]}).regret == 0


def test_bound_holds_for_best_of_many_equal_candidates():
    error_counts = np.random.default_rng(0).binomial(100, 0.3, size=(40, 15))
    guarantees = [
        Guarantee.from_counts(
            {str(index): [(int(error_count), 100)] for index, error_count in enumerate(row)}, 0.5
        )
        for row in error_counts
    ]
    assert 0 < np.mean([guarantee.bound < 0.3 for guarantee in guarantees]) <= 0.25
    assert (
        np.mean(
            [Guarantee.from_counts({"": [(int(row.min()), 100)]}, 0.5).bound < 0.3 for row in error_counts]
        )
        > 0.7
    )
