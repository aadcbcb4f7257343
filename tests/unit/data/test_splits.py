import pytest
import torch

from nflkit.data.splits import Folds, split_indices
from nflkit.exceptions import SettingError


def test_train_size_limits_training_and_validation_indices_after_test_split():
    splits = split_indices(torch.arange(10), test_count=2, val_fraction=0.25, train_size=5)
    assert {name: indices.tolist() for name, indices in splits.items()} == {
        "test": [0, 1],
        "counted": [2, 3, 4, 5, 6],
        "val": [2, 3],
        "train": [4, 5, 6],
        "fold": [],
    }


def test_splits_with_fold_partition_indices():
    splits = split_indices(torch.arange(50), test_count=10, val_fraction=0.1, folds=Folds(4, 1))
    parts = [splits[name] for name in ("train", "val", "fold", "test")]
    assert [len(part) for part in parts] == [27, 3, 10, 10]
    assert sorted(torch.cat(parts).tolist()) == list(range(50))


def test_fold_index_out_of_range_is_reported_with_its_value():
    with pytest.raises(SettingError, match="fold: must be from 0 to 2 with folds=3, got 3"):
        Folds(3, 3)
