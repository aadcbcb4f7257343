import logging

import pytest

from nflkit import InputError, TableData
from tests.helpers.tables import create_csv, create_customer_table, load_tensors, write_table


def test_labels_match_target_column():
    data = TableData(write_table(create_csv()), test_fraction=0)
    frame = create_customer_table()
    dataset = data.datasets["counted"]
    _, labels = dataset.__getitems__(list(range(len(dataset))))
    counted_frame = frame.iloc[dataset.rows]
    assert data.classes == ["no", "yes"]
    assert labels.tolist() == (counted_frame.stays == "yes").tolist()


def test_every_row_is_counted_or_set_aside():
    data = TableData(write_table(create_csv()), test_fraction=0)
    dataset = data.datasets["counted"]
    assert len(set(dataset.rows.tolist())) == 240
    assert "60 set aside" in data.summary


def test_balance_equalizes_classes_in_every_split(caplog):
    caplog.set_level(logging.INFO)
    data = TableData(write_table(create_csv()), balance=True, val_fraction=0)
    for dataset in data.datasets.values():
        assert len(set(dataset.labels[dataset.rows].bincount().tolist())) == 1
    assert f"keeps {2 * (create_customer_table().stays == 'no').sum()} of its 300 rows" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (create_csv, {"target": "stay"}, "Did you mean 'stays'.*id, income, town, joined, stays"),
        (lambda: create_csv(header=False), {"target": "stays"}, "no header.*5 \\(yes\\)"),
        (lambda: create_csv().replace(",no\n", ",yes\n"), {}, "single class 'yes'"),
        (lambda: create_csv(na_rep="1.5"), {"target": "income"}, "is continuous"),
        (create_csv, {"target": "id"}, "300 different values"),
        (lambda: create_csv().replace(",no\n", ",\n", 2), {}, "2 row.* no label.* on line"),
        (lambda: create_csv() + "Total: 300\n", {}, "line 302: it has 1 cell"),
        (lambda: create_csv() + "a,1,Bern,2020-01-01,no,more\n", {}, "line 302: it has 6 cell"),
        (lambda: create_csv() + 'a,1,"Bern,2020-01-01,no\n', {}, "line 302: a quotation mark"),
        (lambda: create_csv() + "Total,9999,,,300\n", {}, "line 302: this does not look like a row"),
        (
            lambda: create_csv().replace("\n", "\n,CHF,,,flag\n", 1),
            {},
            "line 2: this does not look like a row",
        ),
        (lambda: "x,y,z\n" + '1,"big,a\n2,b,b\n3,12",a\n' * 20, {}, "line 2: a quotation mark joins"),
        (lambda: create_csv() + "a,1,Bern,2020-01-01,maybe\n", {"balance": True}, "1 row.* of class 'maybe'"),
        (lambda: create_csv(date_format="%m/03/%Y"), {}, "day or the month.*day_first"),
        (lambda: "x;y\n" + "1,234;a\n567;b\n" * 20, {}, "decimals or thousands.*data.decimal"),
        (create_csv, {"ignore": ["income", "town", "joined"]}, "no column to predict 'stays' from"),
        (create_csv, {"test_path": "table.csv"}, "same rows"),
        (lambda: "x,y\n1,a\n2,b\n", {}, "2 row"),
        (lambda: "\n\n", {}, "is empty"),
        (lambda: b"\x1f\x8b\x08\0\0\0", {}, "is of another kind"),
    ],
)
def test_invalid_or_ambiguous_table_is_rejected(content, options, expected):
    with pytest.raises(InputError, match=expected):
        load_tensors(write_table(content()), **options)
