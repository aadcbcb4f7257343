"""A table of strings with named columns.

Reading skips title rows, empty outer columns and repetitions of the header. Each row keeps its line number in
the file for error messages. A column is parsed only when it is first requested.
"""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from nflkit.data.names import normalize_name
from nflkit.data.tabular.cells import Column, Notation
from nflkit.data.tabular.header import ReferenceHeader, detect_table_start
from nflkit.data.tabular.readers import NumberedRows, is_parquet, read_rows
from nflkit.exceptions import DataError
from nflkit.utils.validation import format_list, suggest_choice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """`cells` holds strings and has shape `(rows, columns)`. Unnamed columns get their 1-based number."""

    path: Path
    names: list[str]
    has_header: bool
    cells: np.ndarray
    lines: np.ndarray
    _columns: dict[int, Column] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(
        cls,
        path: str | Path,
        header: bool | None = None,
        reference_header: ReferenceHeader | None = None,
        quoted: bool = True,
    ) -> "Table":
        """Read a table from a file.

        If `header` is None, the first row is a header if it differs in type from the rows below it. A row
        that matches the names of `reference_header` is always a header.
        """
        path = Path(path).expanduser()
        rows = read_rows(path, quoted)
        if not rows:
            raise DataError(f"{path} is empty.")
        start = 0
        width = len(rows[0][1])
        has_header = True
        if not is_parquet(path):
            start, width, has_header = detect_table_start(
                [cells for _, cells in rows], header, reference_header
            )
        if start:
            log.info(
                "%s: skipped %d line(s) above the table, such as %r.",
                path,
                start,
                " ".join(rows[0][1]).strip()[:60],
            )
        lines, cells = _convert_rows_to_arrays(path, rows[start:], width)

        # In a table of a few new rows, the last column may be entirely empty.
        min_width = len(reference_header[0]) if reference_header and not has_header else 0
        cells = _remove_empty_outer_columns(cells, has_header, min_width)
        names = [" ".join(name.split()) if has_header else "" for name in cells[0]]
        if has_header:
            is_data = (cells != cells[0]).any(1)
            if repeat_count := len(cells) - 1 - is_data.sum():
                log.info("%s: skipped %d repetition(s) of the header.", path, repeat_count)
            lines = lines[is_data]
            cells = cells[is_data]
        if not len(cells):
            raise DataError(f"{path} has a header and no rows.")
        names = [name or str(number) for number, name in enumerate(names, 1)]
        return cls(path, names, has_header, cells, lines)

    def __len__(self) -> int:
        return len(self.cells)

    def get_column(self, index: int) -> Column:
        if index not in self._columns:
            self._columns[index] = Column.from_cells(self.names[index], self.cells[:, index])
        return self._columns[index]

    @property
    def columns(self) -> list[Column]:
        return list(map(self.get_column, range(len(self.names))))

    def find_matching_columns(self, name: str) -> list[int]:
        """Return the indices of the columns named exactly `name`, or else with the same normalized name."""
        exact_matches = [index for index, column_name in enumerate(self.names) if column_name == name]
        return exact_matches or [
            index
            for index, column_name in enumerate(self.names)
            if normalize_name(column_name) == normalize_name(name)
        ]

    def find_column_index(self, name: str | int, by_number: bool = True) -> int:
        """Return the index of the column named `name`, or else with that 1-based number. -1 is the last."""
        matches = self.find_matching_columns(str(name))
        column_count = len(self.names)
        if len(matches) > 1:
            raise DataError(
                f"{self.path} has {len(matches)} columns named {name!r}. Pass the 1-based column number."
            )
        if matches and name != -1:
            return matches[0]
        if by_number and str(name) in map(str, [-1, *range(1, column_count + 1)]):
            return column_count - 1 if int(name) == -1 else int(name) - 1
        descriptions = (
            self.names
            if self.has_header
            else [f"{number} ({cell.strip()[:20]})" for number, cell in enumerate(self.cells[0], 1)]
        )
        listing = format_list(descriptions, 60)
        prefix = "Its columns are" if self.has_header else "It has no header, so its columns are numbered"
        hint = suggest_choice(name, self.names, show_choices=False)
        raise DataError(f"{self.path} has no column {name!r}.{hint} {prefix}: {listing}.")

    @cached_property
    def notation(self) -> Notation:
        """The notation on which all columns with unambiguous values agree."""
        marks = {column.notation.decimal for column in self.columns} - {None}
        orders = {column.notation.day_first for column in self.columns} - {None}
        decimal = marks.pop() if len(marks) == 1 else None
        day_first = orders.pop() if len(orders) == 1 else None
        return Notation(decimal, day_first)


def _remove_empty_outer_columns(cells: np.ndarray, has_header: bool, min_width: int) -> np.ndarray:
    """Drop trailing empty columns beyond `min_width`, and leading ones if the columns have names."""
    nonempty_columns = [index for index, column in enumerate(cells.T) if any(map(str.strip, column))]
    first_column = nonempty_columns[0] if has_header else 0
    end_column = max(min_width, nonempty_columns[-1] + 1)
    return cells[:, first_column:end_column]


def _convert_rows_to_arrays(path: Path, rows: NumberedRows, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the line numbers and the cells. Drop empty cells beyond `width`, and reject other widths."""
    for line, cells in rows:
        if len(cells) != width:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise DataError(
                    f"{path}, line {line}: it has {len(cells)} cell(s), expected {width}. The first cell is "
                    f"{cells[0][:40]!r}."
                )
            del cells[width:]
    return np.array([line for line, _ in rows]), np.array([cells for _, cells in rows], dtype=object)
