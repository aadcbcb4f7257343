"""Division of a table's rows into the reserved rows and the splits.

The reserved rows fit the encoding of the columns, and are in no split. The counted rows are the others
outside the test split. They are independent of the encoding, so a certificate can count errors on them. With
groups, whole groups are assigned, and with times the latest are tested on.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nflkit.data.splits import Folds, split_indices
from nflkit.data.tabular.categories import MAX_CATEGORIES
from nflkit.data.tabular.cells import Column
from nflkit.data.tabular.column_types import detect_column_kind, is_identifier
from nflkit.data.tabular.table import Table
from nflkit.exceptions import DataError
from nflkit.utils import portable_rng

log = logging.getLogger(__name__)

# With this many reserved rows per category, one of 100 equally frequent categories is missed once in 1,000.
RESERVED_ROWS_PER_CATEGORY = 14
MIN_GROUPS = 5


def shuffle_rows(
    table: Table, labels: Tensor, balanced_classes: list[str] | None, min_class_size: int = 1
) -> Tensor:
    """Return shuffled row indices. Given `balanced_classes`, undersample and interleave those classes."""
    order = portable_rng.draw_permutation("table", len(labels))
    if balanced_classes is None:
        return order
    class_sizes = labels.bincount(minlength=len(balanced_classes))
    smallest_size = int(class_sizes.min())
    smallest_class = balanced_classes[class_sizes.argmin()]
    if smallest_size < min_class_size:
        raise DataError(
            f"{table.path} has {smallest_size} row(s) of class {smallest_class!r}, too few to balance. "
            f"Expected at least {min_class_size}. Remove or merge that class."
        )
    log.info(
        "Balancing %s keeps %s: %s of each class, as %r has.",
        table.path,
        f"{smallest_size * len(class_sizes):,} of its {len(labels):,} rows",
        f"{smallest_size:,}",
        smallest_class,
    )
    rows_by_class = order[labels[order].argsort(stable=True)].split(class_sizes.tolist())
    return torch.stack([rows[:smallest_size] for rows in rows_by_class], 1).flatten()


def count_reserved_rows(rows: Tensor, columns: Sequence[Column]) -> int:
    """Return how many of the shuffled `rows` to reserve: `4·√n`, more for many categories, and at most n/5.

    Only the first `4·√n` rows decide the extension, so the remaining rows are independent of it.
    """
    max_count = math.ceil(len(rows) / 5)
    count = min(math.ceil(4 * math.sqrt(len(rows))), max_count)
    first_rows = rows[:count].numpy()
    for column in columns:
        if detect_column_kind(column, first_rows) != "category":
            continue
        category_count = _estimate_category_count(column.codes[first_rows])
        required_count = RESERVED_ROWS_PER_CATEGORY * category_count
        is_usable = category_count <= MAX_CATEGORIES and required_count > count
        if is_usable and not is_identifier(column, "category", column.notation):
            count = math.ceil(required_count)
    return min(count, max_count)


def _estimate_category_count(codes: np.ndarray) -> float:
    """Return the inverse of the probability that two rows have the same category."""
    sizes = np.bincount(codes)
    equal_pair_count = int((sizes * (sizes - 1)).sum())
    return len(codes) * (len(codes) - 1) / equal_pair_count if equal_pair_count else math.inf


@dataclass(frozen=True)
class RowSplitter:
    """Splits units, which are rows or whole groups.

    Attributes:
        test_fraction: Fraction of the units to test on.
        val_fraction: Fraction of the counted units to validate on.
        folds: The fold to hold out.
        multiple: The reserved and test sizes are rounded up to a multiple of this. Balanced rows cycle
            through the classes, so the class count keeps a split balanced.
    """

    test_fraction: float
    val_fraction: float
    folds: Folds
    multiple: int

    def split_rows(
        self, rows: Tensor, reserved_count: int, groups: np.ndarray | None, times: np.ndarray | None
    ) -> dict[str, Tensor]:
        """Return the rows of "reserved" and of the splits of `split_indices`.

        Args:
            rows: Shuffled row indices.
            reserved_count: Number of rows to reserve. With `groups`, it is a minimum expected value.
            groups: Group key of each row of the table, or None.
            times: Time of each row of the table, or None. With times, each split is in ascending order.
        """
        if groups is None:
            splits = self._split_units(rows, reserved_count, times)
        else:
            splits = self._split_groups(rows, reserved_count, groups, times)
        if times is None:
            return splits
        return {name: _sort_by_time(split, times) for name, split in splits.items()}

    def _split_groups(
        self, rows: Tensor, reserved_count: int, groups: np.ndarray, times: np.ndarray | None
    ) -> dict[str, Tensor]:
        """Split the groups, each with the time of its latest row, and return the rows of each split."""
        group_indices, keys = pd.factorize(groups)
        if len(keys) < MIN_GROUPS:
            raise DataError(f"group must name a column with at least {MIN_GROUPS} values, got {len(keys)}.")
        latest_times = None if times is None else pd.Series(times).groupby(group_indices).max().to_numpy()
        # The groups are permuted themselves, as their order among shuffled rows would favor large ones.
        shuffled_groups = portable_rng.draw_permutation("table/groups", len(keys))
        proportional_count = math.ceil(len(keys) * reserved_count / len(rows))
        reserved_group_count = max(proportional_count, count_reserved_rows(shuffled_groups, []))
        splits = self._split_units(shuffled_groups, reserved_group_count, latest_times)
        row_groups = torch.from_numpy(group_indices)[rows]
        return {name: rows[torch.isin(row_groups, split)] for name, split in splits.items()}

    def _split_units(self, units: Tensor, reserved_count: int, times: np.ndarray | None) -> dict[str, Tensor]:
        """Reserve the first of the shuffled `units` that are not the latest, and split the others."""
        test_count = self._round_up(self.test_fraction * len(units))
        is_reserved = torch.ones(len(units), dtype=torch.bool)
        if times is not None:
            latest_units = _sort_by_time(units, times).flip(0)[:test_count]
            is_reserved = ~torch.isin(units, latest_units)
        is_reserved &= is_reserved.cumsum(0) <= self._round_up(reserved_count)
        remaining = units[~is_reserved]
        if times is not None:  # `split_indices` takes the test units first, and then the validation units
            remaining = _sort_by_time(remaining, times).flip(0)
        splits = split_indices(remaining, test_count, self.val_fraction, folds=self.folds)
        return {"reserved": units[is_reserved], **splits}

    def _round_up(self, count: float) -> int:
        return self.multiple * math.ceil(count / self.multiple)


def _sort_by_time(indices: Tensor, times: np.ndarray) -> Tensor:
    return indices[torch.from_numpy(times[indices.numpy()].argsort(kind="stable"))]
