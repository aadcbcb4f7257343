import numpy as np
import pytest

from nflkit.exceptions import DataError
from nflkit.learners.validation import create_folds


def test_small_sample_is_validated_once_in_full():
    validation_indices = np.concatenate([indices for _, indices in create_folds(203, 2)])
    assert sorted(validation_indices) == list(range(203))


def test_large_sample_has_one_fold_of_limited_size():
    ((train_indices, validation_indices),) = create_folds(400_000, 2)
    assert (len(train_indices), len(validation_indices)) == (380_000, 20_000)


def test_no_group_is_on_both_sides_of_a_fold():
    groups = np.random.default_rng(0).integers(30, size=500)
    for train_indices, validation_indices in create_folds(500, 2, groups):
        assert set(groups[train_indices]).isdisjoint(groups[validation_indices])


def test_single_group_is_refused():
    with pytest.raises(DataError, match="at least 2"):
        create_folds(50, 2, np.zeros(50))
