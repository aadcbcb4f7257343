import itertools

import numpy as np
import pandas as pd
import pytest

from nflkit import TableData
from nflkit.certification.independence.checks import check_overlap
from nflkit.exceptions import DataError, SettingError
from tests.helpers.tables import create_customer_table, write_table


def create_visits():
    frame = create_customer_table(600).drop(columns="id")
    frame.insert(0, "ward", np.random.default_rng(1).integers(60, size=600))
    return frame


def load_frame(frame, **options):
    return TableData(write_table(frame.to_csv(index=False)), **options)


def assert_keys_stay_in_one_split(data, keys):
    keys = np.asarray(keys)
    rows_by_split = [data.datasets[name].rows.numpy() for name in ("train", "val", "test")]
    reserved_rows = np.setdiff1d(np.arange(len(keys)), np.concatenate(rows_by_split))
    for first, second in itertools.combinations([reserved_rows, *rows_by_split], 2):
        assert not set(keys[first]) & set(keys[second])


def test_groups_stay_in_one_split():
    frame = create_visits()
    assert_keys_stay_in_one_split(load_frame(frame, group="ward"), frame.ward)


def test_exact_copies_stay_in_one_split():
    sources = np.random.default_rng(0).integers(150, size=600)
    assert_keys_stay_in_one_split(load_frame(create_visits().iloc[sources]), sources)


def test_latest_rows_are_last():
    frame = create_visits()
    datasets = load_frame(frame, time="joined").datasets
    rows = np.concatenate([datasets[name].rows for name in ("train", "val", "test")])
    assert frame.joined.iloc[rows].is_monotonic_increasing
    assert frame.joined.iloc[datasets["test"].rows].tolist() == sorted(frame.joined)[-120:]


def test_quarters_are_ordered_as_times():
    frame = create_visits()
    frame["joined"] = frame.joined.dt.to_period("Q")
    test_rows = load_frame(frame, time="joined").datasets["test"].rows
    assert frame.joined.iloc[test_rows].tolist() == sorted(frame.joined)[-120:]


def test_group_and_time_are_not_inputs():
    assert set(load_frame(create_visits(), group="ward", time="joined").input_columns) == {"income", "town"}


def test_table_rows_match_the_examples():
    frame = create_visits()
    dataset = load_frame(frame, group="ward").datasets["test"]
    table = dataset.get_table_rows()
    expected = frame.iloc[dataset.rows]
    np.testing.assert_array_equal(table.columns[1].values, expected.income)
    assert pd.factorize(table.groups)[0].tolist() == pd.factorize(expected.ward)[0].tolist()


def test_group_in_both_files_is_found():
    frame = create_visits()
    test_path = write_table(frame[400:].to_csv(index=False), "test.csv")
    datasets = load_frame(frame[:400], group="ward", test_path=test_path).datasets
    report = check_overlap(datasets["counted"].get_table_rows(), datasets["test"].get_table_rows())
    assert "group(s) of the test data" in report.findings[0].description


def test_grouped_split_may_overlap_validation_of_ungrouped_split():
    grouped = load_frame(create_visits(), group="ward").get_dataset_info().provenance
    ungrouped = load_frame(create_visits()).get_dataset_info().provenance
    assert grouped.may_overlap_validation(ungrouped)
    assert not grouped.may_overlap_validation(type(grouped).from_dict(grouped.to_dict()))


@pytest.mark.parametrize(
    ("options", "error", "expected"),
    [
        ({"group": "income"}, DataError, "line 2: expected the name of a group"),
        ({"group": "town"}, DataError, "at least 5 values, got 3"),
        ({"time": "town"}, DataError, "line 2: expected a date"),
        ({"group": "stays"}, SettingError, "group: names the target"),
        ({"time": "joined", "balance": True}, SettingError, "balance: must be False"),
    ],
)
def test_invalid_group_or_time_is_rejected(options, error, expected):
    with pytest.raises(error, match=expected):
        load_frame(create_visits(), **options).train_dataloader()
