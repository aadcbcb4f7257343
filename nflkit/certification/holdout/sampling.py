"""The independent units of held-out data, which are examples or groups, and bounds on means over them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nflkit.certification.bounds import compute_betting_bound, compute_clopper_pearson_bound
from nflkit.certification.holdout.data import convert_to_array
from nflkit.utils.validation import require


@dataclass(frozen=True)
class SamplingUnits:
    """The index of each example's unit, and whether the units are groups instead of single examples."""

    indices: np.ndarray
    is_grouped: bool

    @classmethod
    def from_groups(cls, groups: Any, example_count: int) -> "SamplingUnits":
        if groups is None:
            return cls(np.arange(example_count), is_grouped=False)
        return cls(encode_column(groups, example_count, "groups"), is_grouped=True)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of `values`, which has one entry per example, in each unit."""
        return np.bincount(self.indices, weights=values) / np.bincount(self.indices)

    def compute_example_weights(self) -> np.ndarray:
        """Return weights that sum to 1, and give each unit the same total."""
        sizes = np.bincount(self.indices)
        return 1 / (len(sizes) * sizes[self.indices])

    def select(self, rows: np.ndarray) -> "SamplingUnits":
        _, indices = np.unique(self.indices[rows], return_inverse=True)
        return SamplingUnits(indices, self.is_grouped)

    def select_inequality(self, is_binary: bool) -> str:
        """Select by the type of the loss alone, because a choice by its values would inflate delta."""
        return "clopper_pearson" if is_binary and not self.is_grouped else "betting"

    def compute_bound(self, losses: np.ndarray, is_binary: bool, delta: float) -> float:
        """Bound the expected mean loss of a new unit, given each example's loss in [0, 1]."""
        if self.select_inequality(is_binary) == "clopper_pearson":
            return compute_clopper_pearson_bound(int(losses.sum()), len(losses), delta)
        return compute_betting_bound(self.compute_means(losses), delta)


def encode_column(values: Any, example_count: int, key: str, sort: bool = False) -> np.ndarray:
    """Replace `values` by consecutive indices, in order of first occurrence or else in sorted order."""
    column = convert_to_array(values)
    require(
        column.shape == (example_count,),
        key,
        f"must have one value per example, of shape ({example_count},), got shape {column.shape}.",
    )
    indices, _ = pd.factorize(column, sort=sort)
    missing_count = np.count_nonzero(indices < 0)
    require(
        missing_count == 0, key, f"must have no missing values, got {missing_count:,}. Remove those rows."
    )
    return indices.astype(np.int64)
