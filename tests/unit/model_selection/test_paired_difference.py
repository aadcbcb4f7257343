import math

import numpy as np
import pytest
from scipy import stats

from nflkit.exceptions import SettingError
from nflkit.model_selection.paired_difference import PairedDifference, compute_paired_difference


@pytest.mark.parametrize(("pair_count", "confidence"), [(2, 0.95), (5, 0.95), (30, 0.8)])
def test_interval_matches_paired_t_test(pair_count, confidence):
    baseline, candidate = np.random.default_rng(0).normal(size=(2, pair_count))
    actual = compute_paired_difference(baseline, candidate, confidence)
    expected = stats.ttest_rel(candidate, baseline).confidence_interval(confidence)
    assert actual.interval == pytest.approx(tuple(expected))
    assert actual.mean == pytest.approx(candidate.mean() - baseline.mean())


def test_one_pair_has_no_interval():
    assert compute_paired_difference([1], [3]) == PairedDifference(2, None, 1)


@pytest.mark.parametrize(
    ("arguments", "expected_key"),
    [
        (([], []), "baseline"),
        (([1], [1, 2]), "candidate"),
        (([1], [math.nan]), "candidate"),
        (([1], [2], 95), "confidence"),
    ],
)
def test_invalid_argument_is_named(arguments, expected_key):
    with pytest.raises(SettingError, match=f"^{expected_key}:"):
        compute_paired_difference(*arguments)
