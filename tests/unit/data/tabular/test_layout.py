import pytest
import torch

from nflkit import InputError, TableData
from tests.helpers.tables import create_csv, create_customer_table, load_tensors, write_table


def test_columns_are_selected_by_case_insensitive_name_or_number():
    data = TableData(write_table(create_csv()), target=" Town", ignore=["JOINED", 2])
    assert data.classes == ["Bern", "Sion, VS", "Zürich"]
    assert data.encoding.layout.inputs == [4]


def test_held_out_table_may_differ_in_column_order_and_spelling():
    frame = create_customer_table(seed=1)
    reformatted = frame[frame.columns[::-1]].rename(columns=str.upper).replace({"yes": "Yes."})
    paths = (
        write_table(frame.to_csv(index=False), "a.csv"),
        write_table(reformatted.to_csv(index=False, sep=";"), "b.csv"),
    )
    expected, actual = (
        TableData(write_table(create_csv()), test_path=path).datasets["test"] for path in paths
    )
    torch.testing.assert_close(expected.__getitems__(list(range(300))), actual.__getitems__(list(range(300))))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda frame: frame.replace({"yes": "Y"}), "label 'Y' is not a class.*no, yes"),
        (lambda frame: frame.drop(columns="town"), "no column 'town'"),
        (lambda frame: frame.drop(columns="stays"), "lacks the target column"),
        (lambda frame: frame.assign(income="high"), "'high' in column 'income' is not a number"),
    ],
)
def test_incompatible_test_table_is_rejected(change, expected):
    with pytest.raises(InputError, match=expected):
        load_tensors(
            write_table(create_csv()),
            test_path=write_table(change(create_customer_table(seed=1)).to_csv(index=False), "test.csv"),
        )
