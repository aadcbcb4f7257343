"""Detection of the type of a column."""

from typing import Literal

import numpy as np

from nflkit.certification.independence.identifiers import is_identifier_column
from nflkit.data.tabular.cells import Column, Notation

ColumnKind = Literal["number", "date", "category"]


def detect_column_kind(column: Column, rows: np.ndarray | slice) -> ColumnKind:
    """Return the dominant type of the values in `rows`."""
    codes = column.codes[rows]
    present_codes = codes[~column.missing[codes]]
    if _is_dominant_type(column.is_number, present_codes):
        return "number"
    return "date" if _is_dominant_type(column.is_date, present_codes) else "category"


def _is_dominant_type(matches: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether at least 90% of `codes` match, or at least 50% with over 12 distinct values.

    That many distinct values are unlikely to be categories.
    """
    fraction = matches[codes].mean() if len(codes) else 0
    return fraction >= 0.9 or (fraction >= 0.5 and len(set(codes[matches[codes]])) > 12)


def is_identifier(column: Column, kind: ColumnKind, notation: Notation) -> bool:
    """Return whether `column`, whose values are of type `kind`, identifies rows or subjects."""
    if kind == "date":
        return False
    is_present = ~column.missing
    numbers = None
    if kind == "number":
        all_numbers = column.parse_numbers(notation.decimal)
        is_present = ~np.isnan(all_numbers)
        numbers = all_numbers[is_present]
    row_count = int(is_present[column.codes].sum())
    return is_identifier_column(column.name, column.texts[is_present], numbers, row_count)
