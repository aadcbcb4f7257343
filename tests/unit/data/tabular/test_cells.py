import numpy as np
import pytest

from nflkit.data.tabular.cells import Column


@pytest.mark.parametrize(
    ("cells", "default_decimal", "expected"),
    [
        (["1.234,5", "1.234", "-2", "(3,5)", "4-"], None, [1234.5, 1234, -2, -3.5, -4]),
        (["1,234.5", "1,234", "1e3", "50%", "−1"], None, [1234.5, 1234, 1000, 0.5, -1]),
        (["1,234", "7"], ",", [1.234, 7]),
        (["70.5 kg", "8kg", "3"], None, [70.5, 8, 3]),
        (["70.5 kg", "800 g", "0:01", "1:00:05"], None, [np.nan, np.nan, 60, 3605]),
        (["1.234", "1 000", "?", "many", "1e999"], None, [1.234, 1000, np.nan, np.nan, np.nan]),
    ],
)
def test_numbers_are_parsed_with_column_notation(cells, default_decimal, expected):
    column = Column.from_cells("x", np.array(cells, dtype=object))
    np.testing.assert_array_equal(column.parse_numbers(column.notation.decimal or default_decimal), expected)
