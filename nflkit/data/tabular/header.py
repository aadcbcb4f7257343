"""Detection of a table's first row in a file, and of whether that row is a header.

Title rows above a table are narrower or emptier than its rows. A row is dense if it has more than half the
median number of nonempty cells. Whether the first row is a header is decided by a vote of the columns, each
of which compares its first cell with those below it.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import median_high

import numpy as np

from nflkit.data.names import normalize_name
from nflkit.data.tabular.cells import Column

SAMPLE_ROWS = 1000
SAMPLE_COLUMNS = 64
MAX_TITLE_ROWS = 12
MIN_ROWS_PER_CATEGORY = 5
MIN_VALUE_FRACTION = 0.9  # of the cells below a name that must be numbers or dates
ReferenceHeader = tuple[Sequence[str], bool]  # the training table's `names` and `has_header`


def detect_table_start(
    rows: list[list[str]], header: bool | None, reference_header: ReferenceHeader | None
) -> tuple[int, int, bool]:
    """Return the number of title rows, the table's width, and whether its first row is a header."""
    sample = rows[:SAMPLE_ROWS]
    width_counts = Counter(len(row) for row in sample)
    width = max(width_counts, key=lambda row_width: (width_counts[row_width], row_width))
    nonempty_counts = [_count_nonempty_cells(row) for row in sample]
    median_nonempty_count = median_high(nonempty_counts)
    is_dense = [2 * count > median_nonempty_count for count in nonempty_counts]
    reference_names, reference_has_header = reference_header or ((), False)
    if reference_has_header:
        expected_names = {normalize_name(name) for name in reference_names}
        for index, row in enumerate(sample[:MAX_TITLE_ROWS]):
            if is_dense[index] and _matches_most_names(row, expected_names):
                return index, min(width, len(row)), True

    def is_header(index: int) -> bool:
        if header is not None:
            return header
        return _is_first_row_header(
            _create_cell_matrix(sample[index:], width), strict=reference_header is not None
        )

    start = next(
        index
        for index, row in enumerate(sample)
        if len(row) >= width or nonempty_counts[index] >= median_nonempty_count
    )
    # A title padded with empty cells resembles a row with missing values, unless a header follows it.
    first_dense_index = next((index for index in range(start, len(sample)) if is_dense[index]), start)
    if first_dense_index > start:
        has_single_cells = max(nonempty_counts[start:first_dense_index]) == 1
        is_title = reference_header is None and median_nonempty_count > 2 and has_single_cells
        if is_header(first_dense_index) or is_title:
            start = first_dense_index
    return start, min(width, len(sample[start])), is_header(start)


def _create_cell_matrix(rows: list[list[str]], width: int) -> np.ndarray:
    """Pad or truncate `rows` to `width`, and drop repetitions of the first row if other rows remain."""
    first_row, *following_rows = rows
    other_rows = [row for row in following_rows if row != first_row] or following_rows
    padding = [""] * width
    return np.array([(row + padding)[:width] for row in [first_row, *other_rows]], dtype=object)


def _count_nonempty_cells(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _matches_most_names(row: list[str], expected_names: set[str]) -> bool:
    matching_names = {normalize_name(cell) for cell in row} & expected_names
    max_match_count = min(_count_nonempty_cells(row), len(expected_names))
    return 2 * len(matching_names) > max_match_count


def _is_column_numbering(row: list[str]) -> bool:
    """Return whether `row` consists of consecutive integers from 0 or from 1."""
    numbers = [str(number) for number in range(len(row) + 1)]
    return row in (numbers[:-1], numbers[1:])


def _is_first_row_header(cells: np.ndarray, strict: bool) -> bool:
    """Decide by a vote of the columns whether the first row is a header.

    With `strict`, which is meant for a few new rows, only text above numbers or dates counts in favor.
    """
    first_row = [cell.strip() for cell in cells[0]]
    if len(first_row) > 2 and _is_column_numbering(first_row):
        return not (cells[1:, -1] == cells[0, -1]).any()  # pandas' default column names
    sampled_columns = (
        cells.T
        if len(first_row) <= 2 * SAMPLE_COLUMNS
        else [*cells.T[:SAMPLE_COLUMNS], *cells.T[-SAMPLE_COLUMNS:]]
    )
    votes = Counter(_classify_first_cell(Column.from_cells("", column)) for column in sampled_columns)
    if strict:
        return votes["text above values"] > votes["value"] + votes["recurs"]
    header_votes = votes["text above values"] + votes["not a category"]
    if header_votes != votes["recurs"]:
        return header_votes > votes["recurs"]
    return not votes["value"] and len(cells) > 1


def _classify_first_cell(column: Column) -> str:
    """Return the vote of `column`.

    Returns:
        For a header, "text above values" or "not a category". Against one, "recurs" if the cell occurs below,
        or the weaker "value" if it is a number or a date. Otherwise "none".
    """
    first_code = column.codes[0]
    other_codes = column.codes[1:]
    other_codes = other_codes[~column.missing[other_codes]]
    if column.missing[first_code] or not len(other_codes):
        return "none"
    is_number_or_date = column.is_number | column.is_date
    is_categorical = MIN_ROWS_PER_CATEGORY * len(set(other_codes)) <= len(other_codes)
    if is_number_or_date[first_code]:
        return "recurs" if is_categorical and first_code in other_codes else "value"
    if is_number_or_date[other_codes].mean() > MIN_VALUE_FRACTION:
        return "text above values"
    if first_code in other_codes:
        return "recurs"
    return "not a category" if is_categorical else "none"
