import pytest

import nflkit


@pytest.mark.parametrize("data_class", [nflkit.ImageData, nflkit.TableData])
def test_folds_partition_training_data_without_leakage(data_class):
    def serialize_rows(data, split):
        dataset = data.datasets[split]
        return [row.numpy().tobytes() for row in dataset.__getitems__(list(range(len(dataset))))[0]]

    folds = [data_class("sample", folds=3, fold=fold) for fold in range(3)]
    assert sorted(row for data in folds for row in serialize_rows(data, "fold")) == sorted(
        serialize_rows(data_class(val_fraction=0), "train")
    )
    assert set(serialize_rows(folds[0], "fold")).isdisjoint(
        serialize_rows(folds[0], "train") + serialize_rows(folds[0], "val")
    )
