"""Encoding of a table's target column as class indices.

Spellings of one label, such as `Yes` and `yes.`, are one class, named by the first to occur. Integer labels
are ordered by value, and precede the others. `target` is always the index of the label column.
"""

import logging
import re
from dataclasses import dataclass

import numpy as np

from nflkit.data.names import normalize_text
from nflkit.data.tabular.cells import MISSING_VALUES, Column
from nflkit.data.tabular.table import Table
from nflkit.exceptions import DataError
from nflkit.utils.validation import format_list, suggest_choice

log = logging.getLogger(__name__)

MAX_CLASSES = 1000
MAX_FRACTIONAL_CLASSES = 20
MIN_NUMBER_FRACTION = 0.9  # of the cells of a numeric column
_MISSING_LABELS = MISSING_VALUES - {"na", "none", "-"}  # these three are also plausible class names


def normalize_label(label: str) -> tuple[float, str]:
    """Return the sort key of `label`. Labels with equal keys, such as `1` and `1.0`, are one class.

    Case and trailing periods are ignored, so `Yes` and `yes.` also have equal keys.
    """
    text = normalize_text(label)
    if re.fullmatch(r"[-+]?\d{1,15}([.,](0{0,2}|0{4,}))?", text):
        return int(re.split("[.,]", text)[0]), ""
    if re.fullmatch(r"[-+]?\d*,\d+", text):
        text = text.replace(",", ".")
    return np.inf, text.rstrip(".") or text


@dataclass(frozen=True)
class ClassEncoder:
    """Maps labels to their index in `names`."""

    names: list[str]

    @classmethod
    def from_table(cls, table: Table, target: int) -> "ClassEncoder":
        """Collect the classes of column `target`, or raise `DataError` if it is not a label column."""
        _check_rows_are_labeled(table, target)
        column = table.get_column(target)
        names_by_key: dict[tuple[float, str], str] = {}
        _check_class_count(table, column)
        for raw_label in dict.fromkeys(cell.strip() for cell in table.cells[:, target]):
            name = names_by_key.setdefault(normalize_label(raw_label), raw_label)
            if name != raw_label:
                log.info("%s: read the label %r as %r.", table.path, raw_label, name)
        if len(names_by_key) < 2:
            raise DataError(
                f"{_describe_target(table, column)} has the single class {name!r}, expected at least "
                "2 classes."
            )
        _check_no_summary_rows(table, target)
        return cls([names_by_key[key] for key in sorted(names_by_key)])

    def _get_class_indices(self, table: Table, target: int) -> np.ndarray:
        """Return each row's class index, or -1 if its label is not in `names`."""
        labels_by_key = {normalize_label(name): label for label, name in enumerate(self.names)}
        column = table.get_column(target)
        return np.array([labels_by_key.get(normalize_label(text), -1) for text in column.texts])[column.codes]

    def get_class_names(self, table: Table, target: int) -> list[str | None]:
        """Return each row's class name, its raw label if that is not in `names`, or None if unlabeled."""
        indices = self._get_class_indices(table, target).tolist()
        names: list[str | None] = []
        for index, cell in zip(indices, table.cells[:, target], strict=True):
            if index >= 0:
                names.append(self.names[index])
            elif normalize_text(cell) in _MISSING_LABELS:
                names.append(None)
            else:
                names.append(cell.strip())
        return names

    def encode_labels(self, table: Table, target: int) -> np.ndarray:
        """Return each row's class index, or raise `DataError` for a missing or unknown label."""
        _check_rows_are_labeled(table, target)
        labels = self._get_class_indices(table, target)
        unknown_rows = np.flatnonzero(labels < 0)
        if len(unknown_rows):
            label = table.cells[unknown_rows[0], target].strip()
            raise DataError(
                f"{table.path}, line {table.lines[unknown_rows[0]]}: the label {label!r} is not a class "
                f"of the training data. {len(unknown_rows):,} row(s) have such labels."
                f"{suggest_choice(label, self.names)}"
            )
        return labels


def _describe_target(table: Table, column: Column) -> str:
    return f"{table.path}: the target column {column.name!r}"


def _check_class_count(table: Table, column: Column) -> None:
    """Reject a target that is continuous, or has too many values to be classes."""
    is_numeric = column.is_number.all()
    is_fractional = is_numeric and column.texts.str.contains(r"[.,]\d*[1-9]").any()
    distinct_count = len(column.texts)
    if distinct_count > MAX_CLASSES or (
        distinct_count > MAX_FRACTIONAL_CLASSES and (is_fractional or 3 * distinct_count > len(table))
    ):
        kind = "is continuous: it has" if is_numeric else "has"
        hint = "Group its values into classes, or choose" if is_numeric else "Choose"
        raise DataError(
            f"{_describe_target(table, column)} {kind} {distinct_count:,} different values in "
            f"{len(table):,} rows, such as {column.raw_texts[0].strip()[:40]!r}. Expected a few classes with "
            f"many rows each. {hint} another target among: {', '.join(table.names[:60])}."
        )


def _check_rows_are_labeled(table: Table, target: int) -> None:
    column = table.get_column(target)
    is_missing = column.texts.isin(_MISSING_LABELS).to_numpy(bool)
    lines = table.lines[is_missing[column.codes]]
    if len(lines):
        listing = format_list(lines.tolist(), 5)
        raise DataError(
            f"{table.path}: {len(lines):,} row(s) have no label in column {column.name!r}, "
            f"on line(s) {listing}. Label or remove them."
        )


def _check_no_summary_rows(table: Table, target: int) -> None:
    """Reject a first or last row of units or totals, which would be read as a class with one example."""
    codes = table.get_column(target).codes
    for row in (0, -1):
        if (codes == codes[row]).sum() > 1:
            continue
        for column in table.columns:
            if _is_summary_cell(column, row):
                cell = f"{column.raw_texts[column.codes[row]].strip()[:40]!r} in column {column.name!r}"
                raise DataError(
                    f"{table.path}, line {table.lines[row]}: this does not look like a row of data. It "
                    f"has {cell}, and a label that no other row has. Remove it."
                )


def _is_summary_cell(column: Column, row: int) -> bool:
    """Return whether the cell says "total" or "sum", or is text in a column of numbers."""
    code = column.codes[row]
    if column.texts[code] in ("total", "sum"):
        return True
    if column.missing[code] or column.is_number[code]:
        return False
    present_codes = column.codes[~column.missing[column.codes]]
    return bool(column.is_number[present_codes].mean() > MIN_NUMBER_FRACTION)
