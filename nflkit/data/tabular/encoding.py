"""Encoding of a table's columns as network inputs, fitted on a small subset of its rows.

A number becomes its rank in [-1, 1], interpolated between knots, which are sorted values from the fitted
rows. A scale is the knots and ranks of one feature: a number has one, and a date up to four. A category
becomes an indicator, which is one input of a one-hot encoding. The notation is the decimal mark and the date
order.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from nflkit.data.tabular.categories import find_category_indices, select_categories
from nflkit.data.tabular.cells import Column, Notation
from nflkit.data.tabular.column_types import ColumnKind, detect_column_kind, is_identifier
from nflkit.data.tabular.layout import Layout
from nflkit.data.tabular.table import Table
from nflkit.exceptions import DataError
from nflkit.utils.io import Key, from_record, to_record

log = logging.getLogger(__name__)

# Version 1 is the encoding of nflkit 0.1.0, which `verify` must reproduce for its certificates.
ENCODING_VERSION = 2
MAX_KNOTS = 256
MIN_LONG_INTEGER = 10**6
MAX_INDICATORS = 4096
MAX_UNPARSABLE_FRACTION = 0.75
RANK_RESOLUTION = 4096  # ranks are stored as integers, so that the data's hash is platform-independent


@dataclass(frozen=True)
class ColumnEncoder:
    """Encodes one column as ranks and a category index.

    Each element of `scales` is `(feature_index, knots, ranks)`. In `categories`, "" denotes a missing value.
    The categories of a number or date column are its recurring texts that do not parse as that type.
    Rare and long categories, and those of a column with many values, are stored as digests.
    """

    kind: Annotated[ColumnKind, Key("kind")]
    scales: Annotated[list[tuple[int, list[float], list[float]]], Key("scales")]
    categories: Annotated[list[str], Key("categories")]
    notation: Annotated[Notation, Key("notation")]

    @classmethod
    def from_column(
        cls, column: Column, rows: np.ndarray, notation: Notation, indicator_capacity: int, version: int
    ) -> "ColumnEncoder":
        """Fit an encoder with at most `indicator_capacity` categories to `rows` of `column`."""
        codes = column.codes[rows]
        notation = column.notation.fill_missing(notation)
        kind = detect_column_kind(column, rows)
        features = [feature[codes] for feature in _extract_numeric_features(column, kind, notation)]
        scales = []
        for index, feature in enumerate(features):
            knots, ranks = _fit_rank_scale(feature[~np.isnan(feature)])
            if len(knots) > 1:
                is_rounded = kind == "number" and version > 1
                scales.append((index, _round_long_integers(knots) if is_rounded else knots, ranks))
        category_codes = codes[np.isnan(features[0])] if features else codes
        categories = select_categories(
            column, category_codes, len(codes), indicator_capacity, version, is_numeric=bool(features)
        )
        return cls(kind, scales, categories, notation)

    def encode_column(
        self, table: Table, column: Column, notation: Notation
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Return an array of row ranks per scale, and each row's category index, or -1 if it has none."""
        categories = find_category_indices(column, self.categories)
        values = _extract_numeric_features(column, self.kind, column.notation.fill_missing(notation))
        if not values:
            return [], categories[column.codes]
        is_unparsable = np.isnan(values[0]) & ~column.missing & (categories < 0)
        unparsable_rows = np.flatnonzero(is_unparsable[column.codes])
        if len(unparsable_rows):
            self._report_unparsable_rows(table, column, unparsable_rows)
        ranks = [_interpolate_ranks(values[index], *scale)[column.codes] for index, *scale in self.scales]
        missing_index = self.categories.index("") if "" in self.categories else -1
        return ranks, np.where(is_unparsable, missing_index, categories)[column.codes]

    def _report_unparsable_rows(self, table: Table, column: Column, unparsable_rows: np.ndarray) -> None:
        """Warn that the cells count as missing, or raise if they are most of the column."""
        location = f"{table.path}, line {table.lines[unparsable_rows[0]]}"
        cell = column.raw_texts[column.codes[unparsable_rows[0]]].strip()[:40]
        problem = f"{location}: {cell!r} in column {column.name!r} is not a {self.kind}"
        if len(unparsable_rows) > max(1, len(table) * MAX_UNPARSABLE_FRACTION):
            raise DataError(
                f"{problem}, like {len(unparsable_rows):,} of its {len(table):,} cells. Check that the "
                "column order matches the training data."
            )
        log.warning("%s. It counts as missing, like %d more.", problem, len(unparsable_rows) - 1)


@dataclass(frozen=True)
class EncodedRows:
    """The compact encoding of a table's rows.

    `ranks` is int16 of shape `(n, numeric_count)`. `indicator_indices` is int16 with one column per table
    column that has categories, and holds the index of the active indicator, or -1.
    """

    ranks: Tensor
    indicator_indices: Tensor
    indicator_count: int

    def create_inputs(self, rows: Sequence[int] | Tensor | slice) -> Tensor:
        """Return float inputs of shape `(len(rows), numeric_count + indicator_count)`."""
        shifted_indices = self.indicator_indices[rows].long() + 1
        # Index -1 is shifted to column 0, which is dropped.
        multi_hot = torch.zeros(len(shifted_indices), self.indicator_count + 1)
        multi_hot.scatter_(1, shifted_indices, 1.0)
        return torch.cat([self.ranks[rows] / RANK_RESOLUTION, multi_hot[:, 1:]], 1)


@dataclass(frozen=True)
class TableEncoder:
    """`rules` has one encoder per element of `layout.inputs`. `notation` is that of the training table."""

    layout: Annotated[Layout, Key("layout")]
    rules: Annotated[list[ColumnEncoder], Key("rules")]
    notation: Annotated[Notation, Key("notation")]

    @classmethod
    def from_table(
        cls, table: Table, target: int, ignored: set[int], rows: np.ndarray, notation: Notation, version: int
    ) -> "TableEncoder":
        """Fit an encoder to `rows` of `table`.

        Args:
            table: The training table.
            target: Index of the label column.
            ignored: Indices of the columns that are not inputs.
            rows: Indices of the reserved rows.
            notation: The user's notation, for ambiguous values.
            version: Version of the encoding rules.
        """
        encoders = {}
        unused_names = []
        indicator_capacity = MAX_INDICATORS
        notation = notation.fill_missing(table.notation)
        for index, column in enumerate(table.columns):
            if index in {target, *ignored}:
                continue
            encoder = ColumnEncoder.from_column(column, rows, notation, indicator_capacity, version)
            if version == 1:
                is_excluded = _is_row_number_column(column, encoder, np.sort(rows))
            else:
                is_excluded = is_identifier(column, encoder.kind, encoder.notation)
            if is_excluded or not (encoder.scales or encoder.categories):
                unused_names.append(column.name)
            else:
                encoders[index] = encoder
                indicator_capacity -= len(encoder.categories)
        if unused_names:
            log.info(
                "Not used, being row numbers, identifiers, free text or constant: %s",
                ", ".join(unused_names[:20]),
            )
        if not encoders:
            raise DataError(
                f"{table.path} has no column to predict {table.names[target]!r} from. Row numbers, "
                "identifiers, free text and constants are not used as inputs."
            )
        return cls(
            Layout(table.names, table.has_header, target, list(encoders)),
            list(encoders.values()),
            table.notation,
        )

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "TableEncoder":
        return from_record(cls, record)

    def get_signature(self) -> str:
        """Serialize the encoder without column names and notation, which vary with the file format."""
        encoders = [(encoder.kind, encoder.scales, encoder.categories) for encoder in self.rules]
        return json.dumps([self.layout.target, self.layout.inputs, encoders])

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(to_record(self)))

    @property
    def numeric_count(self) -> int:
        return sum(len(encoder.scales) for encoder in self.rules)

    @property
    def indicator_count(self) -> int:
        return sum(len(encoder.categories) for encoder in self.rules)

    def get_input_columns(self) -> list[str]:
        """Return the name of the column that each encoded input comes from, in the order of the inputs."""
        rank_columns = []
        indicator_columns = []
        for index, encoder in zip(self.layout.inputs, self.rules, strict=True):
            rank_columns += [self.layout.names[index]] * len(encoder.scales)
            indicator_columns += [self.layout.names[index]] * len(encoder.categories)
        return rank_columns + indicator_columns

    def encode(self, table: Table) -> EncodedRows:
        """Encode all rows of the training table, or of another table with its input columns."""
        # A column uses its training notation, unless its values or its table's notation indicate another.
        pairs = zip(astuple(table.notation), astuple(self.notation), strict=True)
        changed_notation = Notation(*(new if old is not None and new != old else None for new, old in pairs))
        column_map = self.layout.locate_columns(table)
        ranks = []
        indicator_indices = []
        offset = 0
        for index, encoder in zip(self.layout.inputs, self.rules, strict=True):
            notation = changed_notation.fill_missing(encoder.notation).fill_missing(table.notation)
            column_ranks, category_indices = encoder.encode_column(
                table, table.get_column(column_map[index]), notation
            )
            ranks += column_ranks
            if encoder.categories:
                shifted_indices = np.where(category_indices < 0, -1, category_indices + offset)
                indicator_indices.append(shifted_indices.astype(np.int16))
            offset += len(encoder.categories)
        return EncodedRows(
            _stack_columns(ranks, len(table)), _stack_columns(indicator_indices, len(table)), offset
        )


def _extract_numeric_features(column: Column, kind: ColumnKind, notation: Notation) -> list[np.ndarray]:
    """Return the features of each of `column.texts`: its value, or a date's time, month, weekday, hour."""
    if kind != "date":
        return [column.parse_numbers(notation.decimal)] if kind == "number" else []
    times = column.parse_dates(notation.day_first)
    seconds = np.where(times.isna(), np.nan, times.asi8 / 1e6)
    return [seconds, *(np.asarray(part, float) for part in (times.month, times.day_of_week, times.hour))]


def _is_row_number_column(column: Column, encoder: ColumnEncoder, rows: np.ndarray) -> bool:
    """Return whether `column` numbers the rows, by the rule of encoding version 1.

    In a file sorted by class, the row number leaks the label and does not generalize to new rows.
    """
    if encoder.kind != "number" or len(rows) < 8:
        return False
    increments = np.diff(column.parse_numbers(encoder.notation.decimal)[column.codes[rows]])
    return bool(
        (increments >= np.diff(rows)).all()
        and not (increments % 1).any()
        and increments.sum() <= 10 * len(column.codes)
    )


def _round_long_integers(knots: list[float]) -> list[float]:
    """Drop the digits of long integers that their order does not need, in case they are identifiers."""
    values = np.array(knots)
    if (values % 1).any() or np.median(np.abs(values)) < MIN_LONG_INTEGER:
        return knots
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    nearest_gaps = np.minimum(gaps[:-1], gaps[1:])
    rounded_knots = []
    for knot, gap in zip(knots, nearest_gaps, strict=True):
        dropped_digits = len(str(int(gap) // 2)) - 1
        rounded_knots.append(float(round(int(knot), -dropped_digits)))
    return rounded_knots


def _fit_rank_scale(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the knots and their ranks in [-1, 1].

    A rank is the mean of the rank among all values and the rank among distinct values, so that a frequent
    value does not compress the range of the others.
    """
    knots, counts = np.unique(values, return_counts=True)
    value_ranks = (counts.cumsum() - counts / 2) / max(1, len(values))
    distinct_ranks = (np.arange(len(knots)) + 0.5) / max(1, len(knots))
    ranks = value_ranks + distinct_ranks - 1
    kept_indices = np.linspace(0, len(knots) - 1, min(len(knots), MAX_KNOTS)).round().astype(int)
    return knots[kept_indices].tolist(), ranks[kept_indices].tolist()


def _interpolate_ranks(values: np.ndarray, knots: Sequence[float], ranks: Sequence[float]) -> np.ndarray:
    """Interpolate `ranks` linearly between `knots`, as int16 scaled by `RANK_RESOLUTION`. NaN maps to 0.

    `np.interp` is not used, because its rounding differs between processors.
    """
    x = np.array(knots)
    y = np.array(ranks)
    lower_indices = (np.searchsorted(x, values) - 1).clip(0, len(x) - 2)
    fraction = ((values - x[lower_indices]) / np.diff(x)[lower_indices]).clip(0, 1)
    interpolated = y[lower_indices] + fraction * np.diff(y)[lower_indices]
    return np.nan_to_num(interpolated * RANK_RESOLUTION).round().astype(np.int16)


def _stack_columns(columns: list[np.ndarray], row_count: int) -> torch.Tensor:
    """Return a contiguous int16 tensor of shape `(row_count, len(columns))`, even for no columns."""
    stacked = np.array(columns, np.int16).reshape(-1, row_count)
    return torch.from_numpy(stacked.T.copy())
