import pytest

from nflkit.data.tabular.table import Table
from tests.helpers.tables import write_table


@pytest.mark.parametrize(
    ("first_line", "rows", "has_header"),
    [
        ("smoker,sex,outcome", ["smoker,m,ill", "non-smoker,f,well"], True),
        ("smoker,f,ill", ["smoker,m,ill", "non-smoker,f,well"], False),
        ("unknown,0.25,1", [f"{k}.5,0.{k},{k % 2}" for k in range(20)], False),
        ("2020,2021,2022,class", [f"{k}.5,0.{k},7{k},{k % 2}" for k in range(20)], True),
        ("0,1,2", [f"{k}.5,0.{k},{k % 2}" for k in range(20)], True),
    ],
)
def test_header_is_distinguished_from_data_row(first_line, rows, has_header):
    assert Table.read(write_table("\n".join([first_line, *rows * 10]))).has_header == has_header
