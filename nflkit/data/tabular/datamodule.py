"""The DataModule for tabular classification.

The file is read and split on first use. The reserved rows fit the encoding and are in no split. The "counted"
split has the rows on which a certificate counts errors, which include "train".
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nflkit.certification.independence.checks import encode_groups, merge_groups
from nflkit.data.base import BatchedDataModule, BatchedDataset
from nflkit.data.file_cache import read_cached
from nflkit.data.splits import Folds, check_training_size, hash_labels
from nflkit.data.tabular.cells import DecimalMark, Notation
from nflkit.data.tabular.classes import ClassEncoder
from nflkit.data.tabular.encoding import ENCODING_VERSION, EncodedRows, TableEncoder
from nflkit.data.tabular.raw_columns import find_copy_groups, read_group_keys, read_raw_columns, read_times
from nflkit.data.tabular.row_splits import RowSplitter, count_reserved_rows, shuffle_rows
from nflkit.data.tabular.table import Table
from nflkit.exceptions import DataError
from nflkit.protocols import DatasetInfo, RawColumn, SplitProvenance, TableRows
from nflkit.utils.io import to_record
from nflkit.utils.validation import require

MIN_ROWS = 20
MIN_BALANCED_CLASS_SIZE = 5
SAMPLE = Path(__file__).with_name("table_sample") / "wdbc.csv"


@dataclass(frozen=True)
class TableDataset(BatchedDataset):
    """Fetches batches of `(inputs, labels)` from `rows`.

    Attributes:
        table: The file's cells.
        encoded: Inputs of all rows of the file.
        labels: Labels of all rows of the file.
        rows: Indices of the rows in this split.
        read_columns: Function that parses the file's columns.
        groups: Group keys of all rows of the file, or None.
        times: Times of all rows of the file, or None.
        assumptions: Sentences that a certificate records.
    """

    table: Table
    encoded: EncodedRows
    labels: Tensor
    rows: Tensor
    read_columns: Callable[[], tuple[RawColumn, ...]]
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    assumptions: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        rows = self.rows[indices]
        return self.encoded.create_inputs(rows), self.labels[rows]

    def get_certificate_assumptions(self) -> list[str]:
        return self.assumptions

    def get_table_rows(self) -> TableRows:
        positions = np.arange(len(self.labels))
        all_rows = TableRows(self.read_columns(), self.labels.numpy(), positions, self.groups, self.times)
        return all_rows.select_rows(self.rows.numpy())


class _PreparedTable(NamedTuple):
    class_encoder: ClassEncoder
    encoding: TableEncoder
    datasets: dict[str, TableDataset]


class TableData(BatchedDataModule):
    """DataModule for a table with a label column.

    The inputs are floats of shape `(n, features)`: numbers and dates as ranks in [-1, 1], followed by
    indicators of categories. Ranks and categories are fitted on about `4·√rows` reserved rows, so that a
    certificate can be computed on the other training rows. Identifiers are not inputs, and exact copies of a
    row stay in one split.

    Args:
        path: Path of a CSV, TSV, xlsx or Parquet file, or "sample" for the bundled table.
        target: Label column, by name or 1-based number. -1 is the last column.
        test_path: Path of a test table with the same columns.
        ignore: Columns to exclude from the inputs, by name or 1-based number.
        balance: Whether to undersample every class to the size of the smallest one.
        batch_size: Number of rows per batch on each device, at least 1.
        test_fraction: Fraction of the rows to test on if `test_path` is None, in [0, 1).
        val_fraction: Fraction of the training rows to hold out for validation, in [0, 1).
        header: Whether the first row contains the column names. None detects it.
        decimal: Decimal mark, "." or ",", for columns whose values are ambiguous. None detects it.
        day_first: Whether ambiguous dates begin with the day. None detects it.
        folds: Number of folds of the training data, at least 2. One fold is excluded from training and
            validation for model selection. None disables folds.
        fold: Index of the excluded fold, from 0 to `folds - 1`.
        group: Column that identifies a subject with several rows, by name or 1-based number. It is not an
            input, each group stays in one split, and the fractions refer to groups.
        time: Column of dates or numbers that orders the rows, by name or 1-based number. It is not an input,
            and the latest rows are the test split, preceded by the validation split.
        encoding_version: Version of the column encoding. `nflkit.verify` passes 1 for a certificate of
            nflkit 0.1.0.

    Raises:
        SettingError: If an argument is out of range, `ignore` is a string, or `balance` is set together with
            `folds`, `group` or `time`.
        DataError: On first use of the data, if the table is malformed or has too few rows.

    Examples:
        >>> from nflkit import TableData
        >>> data = TableData("sample", test_fraction=0.25)
        >>> data.input_shape, data.num_classes
        ((30,), 2)
    """

    def __init__(
        self,
        path: str | Path = "sample",
        target: str | int = -1,
        test_path: str | Path | None = None,
        ignore: Sequence[str | int] = (),
        balance: bool = False,
        batch_size: int = 512,
        test_fraction: float = 0.2,
        val_fraction: float = 0.1,
        header: bool | None = None,
        decimal: DecimalMark | None = None,
        day_first: bool | None = None,
        folds: int | None = None,
        fold: int = 0,
        group: str | int | None = None,
        time: str | int | None = None,
        encoding_version: int = ENCODING_VERSION,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction)
        require(not isinstance(ignore, str), "ignore", f"expected a list, as in [{ignore}], got {ignore!r}.")
        require(decimal in (None, ".", ","), "decimal", f"must be '.', ',' or None, got {decimal!r}.")
        require(
            not (balance and folds),
            "folds",
            f"must be None with balance=True, because a fold must be an i.i.d. sample, got {folds}.",
        )
        require(
            not balance or (group is None and time is None),
            "balance",
            f"must be False with group or time, got group={group!r} and time={time!r}.",
        )
        require(
            encoding_version in range(1, ENCODING_VERSION + 1),
            "encoding_version",
            f"must be from 1 to {ENCODING_VERSION}, got {encoding_version!r}.",
        )
        self.folds = Folds(folds, fold)
        self.group = group
        self.time = time
        self.encoding_version = encoding_version
        self.path = path
        self.target = target
        self.test_path = test_path
        self.ignore = list(ignore)
        self.balance = balance
        self.header = header
        self.notation = Notation(decimal, day_first)

    @cached_property
    def _table(self) -> Table:
        table = read_cached(Table.read, locate_table(self.path), self.header)
        if len(table) < MIN_ROWS or len(table.names) < 2:
            shape_description = f"{len(table):,} row(s) of {len(table.names)} column(s)"
            raise DataError(
                f"Expected at least {MIN_ROWS} rows and 2 columns in {table.path}, got {shape_description}."
            )
        return table

    def find_excluded_columns(self, target: int) -> set[int]:
        """Return the indices of the ignored columns, the group column and the time column."""
        excluded = set()
        names_by_key: dict[str, Sequence[str | int | None]] = {
            "ignore": self.ignore,
            "group": [self.group],
            "time": [self.time],
        }
        for key, names in names_by_key.items():
            indices = {self._table.find_column_index(name) for name in names if name is not None}
            require(target not in indices, key, f"names the target column, {self._table.names[target]!r}.")
            excluded |= indices
        return excluded

    def _read_groups_and_times(
        self, table: Table, column_map: dict[int, int]
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Read both columns from `table`, whose column indices are the values of `column_map`."""

        def locate_column(name: str | int) -> int:
            index = self._table.find_column_index(name)
            if index not in column_map:
                raise DataError(f"{table.path} lacks the column {self._table.names[index]!r}. Add it.")
            return column_map[index]

        notation = self.notation.fill_missing(table.notation).fill_missing(self._table.notation)
        groups = None if self.group is None else read_group_keys(table, locate_column(self.group))
        times = None if self.time is None else read_times(table, locate_column(self.time), notation)
        return groups, times

    @cached_property
    def _prepared(self) -> _PreparedTable:
        """Encode the labels, split the rows, and fit the encoding to the reserved ones."""
        table = self._table
        target = table.find_column_index(self.target)
        excluded = self.find_excluded_columns(target)
        class_encoder = ClassEncoder.from_table(table, target)
        labels = torch.from_numpy(class_encoder.encode_labels(table, target))
        column_map = {index: index for index in range(len(table.names))}
        groups, times = self._read_groups_and_times(table, column_map)

        balanced_classes = class_encoder.names if self.balance else None
        rows = shuffle_rows(table, labels, balanced_classes, MIN_BALANCED_CLASS_SIZE)
        rows_by_split = self._split_rows(rows, labels, excluded | {target}, groups, times)
        reserved_rows = rows_by_split.pop("reserved").numpy()
        self._reserved_count = len(reserved_rows)
        check_training_size(table.path, len(rows_by_split["train"]))
        encoding = TableEncoder.from_table(
            table, target, excluded, reserved_rows, self.notation, self.encoding_version
        )

        read_columns = partial(read_raw_columns, table, encoding, column_map)
        dataset = TableDataset(
            table=table,
            encoded=encoding.encode(table),
            labels=labels,
            rows=rows,
            read_columns=read_columns,
            groups=groups,
            times=times,
            assumptions=[self._describe_assumption()],
        )
        datasets = {name: replace(dataset, rows=split) for name, split in rows_by_split.items() if len(split)}
        if self.test_path:
            datasets["test"] = self._read_test_dataset(self.test_path, encoding, class_encoder)
        return _PreparedTable(class_encoder, encoding, datasets)

    def _split_rows(
        self,
        rows: Tensor,
        labels: Tensor,
        excluded: set[int],
        groups: np.ndarray | None,
        times: np.ndarray | None,
    ) -> dict[str, Tensor]:
        """Divide the shuffled `rows` into "reserved" and the splits, and record what decided the division."""
        reserved_count = count_reserved_rows(rows, [])
        settings: dict[str, object] = {"group": self.group, "time": self.time}
        if self.encoding_version > 1:
            inputs = [column for index, column in enumerate(self._table.columns) if index not in excluded]
            extended_count = count_reserved_rows(rows, inputs)
            settings["reserved"] = extended_count if extended_count > reserved_count else None
            reserved_count = extended_count
        if self.encoding_version > 1 and not self.balance:
            copy_groups = find_copy_groups(self._table, excluded, labels.numpy())
            settings["distinct"] = None if copy_groups is None else copy_groups.max() + 1
            groups = merge_groups(None if groups is None else encode_groups(groups, len(groups)), copy_groups)
        descriptions = [f"{key}={value}" for key, value in settings.items() if value is not None]
        self._ordering = ", ".join(descriptions) or None
        splitter = RowSplitter(
            test_fraction=0 if self.test_path else self.test_fraction,
            val_fraction=self.val_fraction,
            folds=self.folds,
            multiple=len(labels.unique()) if self.balance else 1,
        )
        return splitter.split_rows(rows, reserved_count, groups, times)

    def _describe_assumption(self) -> str:
        assumption = (
            f"The columns' ranks and categories come from {self._reserved_count:,} further, uncounted rows. "
            "The list of classes, and the notation of numbers and dates, are taken as given."
        )
        if self.encoding_version > 1:
            assumption += " So is the list of identifier columns."
        return assumption

    def _read_test_dataset(
        self, path: str | Path, encoding: TableEncoder, class_encoder: ClassEncoder
    ) -> TableDataset:
        table = encoding.layout.read_test(path, self._table)
        column_map = encoding.layout.locate_columns(table, needs_target=True)
        labels = torch.from_numpy(class_encoder.encode_labels(table, column_map[encoding.layout.target]))
        encoded = encoding.encode(table)
        groups, times = self._read_groups_and_times(table, column_map)
        rows = shuffle_rows(table, labels, class_encoder.names if self.balance else None)
        read_columns = partial(read_raw_columns, table, encoding, column_map)
        return TableDataset(table, encoded, labels, rows, read_columns, groups, times)

    @property
    def classes(self) -> list[str]:
        return self._prepared.class_encoder.names

    @property
    def encoding(self) -> TableEncoder:
        return self._prepared.encoding

    @property
    def datasets(self) -> dict[str, TableDataset]:
        return self._prepared.datasets

    @property
    def numeric_inputs(self) -> int:
        return self.encoding.numeric_count

    @property
    def input_shape(self) -> tuple[int]:
        return (self.encoding.numeric_count + self.encoding.indicator_count,)

    @property
    def input_columns(self) -> list[str]:
        """The name of the column that each input comes from."""
        return self.encoding.get_input_columns()

    @property
    def summary(self) -> str:
        layout = self.encoding.layout
        description = f"{self._reserved_count:,} set aside; "
        if not layout.has_header:
            description += "no header; "
        description += f"{len(layout.inputs)} columns predict column {layout.names[layout.target]!r}"
        return self._format_summary(self.datasets, description)

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the classes, the encoding and the encoded rows."""
        digest = hashlib.sha256(json.dumps([self.classes, self.encoding.to_dict()]).encode())
        for dataset in (self.datasets[name] for name in ("counted", "test") if name in self.datasets):
            for tensor in (dataset.encoded.ranks, dataset.encoded.indicator_indices, dataset.labels):
                digest.update(tensor.numpy().tobytes())
            for keys in (dataset.groups, dataset.times):
                digest.update(b"" if keys is None else keys.tobytes())
        return digest.hexdigest()

    def get_dataset_info(self) -> DatasetInfo:
        test_fraction = 0.0 if self.test_path else self.test_fraction
        return DatasetInfo(
            is_balanced=self.balance,
            has_separate_test=bool(self.test_path),
            batch_size=self.batch_size,
            # A table has no `train_part`, so two stages on it overlap, and neither can be the other's prior.
            provenance=SplitProvenance(
                source=hash_labels(self.datasets["train"].labels),
                test_fraction=test_fraction,
                fold=self.folds.to_tuple(),
                val_fraction=float(self.val_fraction),
                is_balanced=self.balance,
                ordering=self._ordering,
            ),
            selection={
                "target": self.target,
                "ignore": self.ignore,
                "balance": self.balance,
                "test_fraction": test_fraction,
                "header": self.header,
                "group": self.group,
                "time": self.time,
                "encoding_version": self.encoding_version,
                **to_record(self.notation),
            },
            table_encoding=self.encoding.to_dict(),
        )

    def get_non_test_dataset(self) -> TableDataset:
        """Return the rows that are not test rows, including the reserved ones, in file order."""
        dataset = self.datasets["counted"]
        is_kept = torch.ones(len(dataset.labels), dtype=torch.bool)
        if "test" in self.datasets and not self.test_path:
            is_kept[self.datasets["test"].rows] = False
        return replace(dataset, rows=is_kept.nonzero().flatten())

    def certification_loaders(self) -> tuple[DataLoader, DataLoader | None]:
        return self._create_certification_loaders(self.datasets["counted"])


def locate_table(path: str | Path) -> Path:
    return SAMPLE if path == "sample" and not Path(path).is_file() else Path(path).expanduser()
