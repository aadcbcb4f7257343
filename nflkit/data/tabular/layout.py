"""The columns that a model uses, and their lookup in another table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from nflkit.data.tabular.table import Table
from nflkit.exceptions import DataError
from nflkit.utils.io import Key


@dataclass(frozen=True)
class Layout:
    """`names` lists all columns of the training table. `target` and `inputs` are indices into `names`."""

    names: Annotated[list[str], Key("names")]
    has_header: Annotated[bool, Key("has_header")]
    target: Annotated[int, Key("target")]
    inputs: Annotated[list[int], Key("inputs")]

    def read_table(self, path: str | Path) -> Table:
        """Read a table with the training table's columns. The target and the header are optional."""
        return Table.read(path, reference_header=(self.names, self.has_header))

    def read_test(self, path: str | Path, train_table: Table) -> Table:
        table = self.read_table(path)
        if np.array_equal(table.cells, train_table.cells):
            raise DataError(
                f"The test table {table.path} has the same rows as the training data. Pass held-out rows."
            )
        return table

    def locate_columns(self, table: Table, needs_target: bool = False) -> dict[int, int]:
        """Map column indices of the training table to those of `table`.

        Columns are matched by name if both tables have a header, and otherwise by position.
        """
        train_indices = range(len(self.names))
        if self.has_header and table.has_header and self.names != table.names:
            for index in self.inputs:
                table.find_column_index(self.names[index], by_number=False)
            column_map = {
                index: matches[0]
                for index in train_indices
                if len(matches := table.find_matching_columns(self.names[index])) == 1
            }
        elif len(table.names) in (len(train_indices), len(train_indices) - 1):
            present_indices = [
                index
                for index in train_indices
                if index != self.target or len(table.names) == len(train_indices)
            ]
            column_map = {index: table_index for table_index, index in enumerate(present_indices)}
        else:
            raise DataError(
                f"{table.path} has {len(table.names)} columns, expected the {len(train_indices)} of the "
                "training data."
            )
        if needs_target and self.target not in column_map:
            raise DataError(f"{table.path} lacks the target column, {self.names[self.target]!r}.")
        return column_map
