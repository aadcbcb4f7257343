"""A table's columns as unencoded values, for the independence checks and for splitting by group or time.

A raw column has one float per row: the number, the date in seconds, or a hash of the category, and NaN if it
is missing. Unlike the network inputs, raw columns include ignored columns and identifiers, which can reveal
dependent rows.
"""

from dataclasses import replace

import numpy as np

from nflkit.certification.independence.conversion import hash_texts
from nflkit.certification.independence.copies import check_copies
from nflkit.certification.independence.examples import Examples
from nflkit.certification.independence.times import detect_periods, parse_periods
from nflkit.data.tabular.categories import get_category_names
from nflkit.data.tabular.cells import Column, Notation
from nflkit.data.tabular.column_types import ColumnKind, detect_column_kind, is_identifier
from nflkit.data.tabular.encoding import TableEncoder
from nflkit.data.tabular.table import Table
from nflkit.exceptions import DataError
from nflkit.protocols import RawColumn, TableRows

ALL_ROWS = slice(None)
MIN_DISTINCT_ROWS = 20


def read_raw_columns(
    table: Table, encoding: TableEncoder, column_map: dict[int, int]
) -> tuple[RawColumn, ...]:
    """Parse all columns of `table` except the target.

    Args:
        table: The training table or a test table.
        encoding: The encoding, which gives the type of each input column.
        column_map: Map from the column indices of the training table to those of `table`.
    """
    encoders = dict(zip(encoding.layout.inputs, encoding.rules, strict=True))
    raw_columns = []
    for index, name in enumerate(encoding.layout.names):
        if index == encoding.layout.target or index not in column_map:
            continue
        column = table.get_column(column_map[index])
        periods = _read_periods(name, column)
        if periods is not None:
            raw_columns.append(RawColumn(name, "date", periods, is_input=index in encoders))
        elif index in encoders:
            encoder = encoders[index]
            values = _parse_values(column, encoder.kind, encoder.notation.fill_missing(table.notation))
            raw_columns.append(RawColumn(name, encoder.kind, values))
        else:
            raw_columns.append(_read_unencoded_column(name, column, table.notation))
    return tuple(raw_columns)


def _read_periods(name: str, column: Column) -> np.ndarray | None:
    """Return the time of each row if `column` holds periods such as 2024Q1, and otherwise None."""
    if detect_column_kind(column, ALL_ROWS) != "category":
        return None
    periods = detect_periods(name, column.texts, column.codes[~column.missing[column.codes]])
    return None if periods is None else periods[column.codes]


def _read_unencoded_column(name: str, column: Column, notation: Notation) -> RawColumn:
    """Parse a column without an encoder. It cannot raise, so ambiguous values get a default notation."""
    kind = detect_column_kind(column, ALL_ROWS)
    notation = column.notation.fill_missing(notation).fill_missing(Notation(".", day_first=False))
    if is_identifier(column, kind, notation):
        return RawColumn(name, "identifier", _parse_values(column, "category", notation), is_input=False)
    try:
        return RawColumn(name, kind, _parse_values(column, kind, notation), is_input=False)
    except DataError:  # the column mixes date formats
        return RawColumn(name, "category", _parse_values(column, "category", notation), is_input=False)


def _parse_values(column: Column, kind: ColumnKind, notation: Notation) -> np.ndarray:
    """Return one float per row, reading `column` as `kind`."""
    notation = column.notation.fill_missing(notation)
    if kind == "number":
        values = column.parse_numbers(notation.decimal)
    elif kind == "date":
        dates = column.parse_dates(notation.day_first)
        values = np.where(dates.isna(), np.nan, dates.asi8 / 1e6)
    else:
        values = np.where(column.missing, np.nan, hash_texts(get_category_names(column)))
    return values[column.codes]


def find_copy_groups(table: Table, excluded: set[int], labels: np.ndarray) -> np.ndarray | None:
    """Return the index of each row's distinct value if the table has copies that chance does not explain.

    Columns in `excluded`, and identifiers, do not distinguish rows. A table with too few distinct rows to
    split has no groups.
    """
    columns = []
    for index, column in enumerate(table.columns):
        if index not in excluded:
            raw_column = _read_unencoded_column(column.name, column, table.notation)
            columns.append(replace(raw_column, is_input=raw_column.kind != "identifier"))
    _, groups = check_copies(Examples.from_table(TableRows(tuple(columns), labels, np.arange(len(labels)))))
    return groups if groups is not None and groups.max() + 1 >= MIN_DISTINCT_ROWS else None


def read_group_keys(table: Table, index: int) -> np.ndarray:
    """Return a key for each row that is equal for equal texts in column `index`."""
    keys = _parse_values(table.get_column(index), "category", Notation())
    _require_all_values(table, index, keys, "the name of a group")
    return keys


def read_times(table: Table, index: int, notation: Notation) -> np.ndarray:
    """Return a number for each row that increases with the date, period or number in column `index`."""
    column = table.get_column(index)
    kind = detect_column_kind(column, ALL_ROWS)
    if kind == "category":
        times = parse_periods(column.texts)[column.codes]
    else:
        times = _parse_values(column, kind, notation)
    _require_all_values(table, index, times, "a date, a number or a period such as 2024-03")
    return times


def _require_all_values(table: Table, index: int, values: np.ndarray, expected: str) -> None:
    invalid_rows = np.flatnonzero(np.isnan(values))
    if len(invalid_rows):
        row = invalid_rows[0]
        cell = table.cells[row, index].strip()[:40]
        raise DataError(
            f"{table.path}, line {table.lines[row]}: expected {expected} in column {table.names[index]!r}, "
            f"got {cell!r}. Correct or remove the {len(invalid_rows):,} such row(s)."
        )
