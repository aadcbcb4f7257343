"""The encoding of a table for the learners, and the features that each of them derives from it.

An encoding turns a table's columns into inputs of two kinds. A rank is a number's position in its column's
distribution, as an integer in `±INPUT_RESOLUTION`. An indicator is 1 for one category of one column. Trees
and linear models need them in different forms:

- tree features are the ranks, followed by one code per categorical column: 0 for an unknown category, and
  otherwise the category's index plus 1;
- linear features are the standardized values, then the ranks, and then the indicators.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from nflkit.data.tabular.categories import MAX_CATEGORIES, find_category_indices, select_categories
from nflkit.data.tabular.cells import Column, Notation
from nflkit.data.tabular.encoding import ENCODING_VERSION, MAX_INDICATORS, TableEncoder
from nflkit.data.tabular.table import Table
from nflkit.learners.logistic import Features
from nflkit.models.table_ensemble import (
    INPUT_RESOLUTION,
    QUANTILE_COUNT,
    convert_to_fixed_point,
    restore_values,
)

MAX_STANDARD_SCORE = 1_000


def fit_table_encoding(
    table: Table, target: int, ignored: set[int], rows: np.ndarray, notation: Notation
) -> TableEncoder:
    """Fit `TableData`'s encoding to all training rows, with as many categories as it has capacity for.

    Args:
        table: The table.
        target: Index of the label column.
        ignored: Indices of the columns that are not inputs.
        rows: Indices of the training rows, which exclude the hold-out.
        notation: The user's notation, for ambiguous values.
    """
    encoding = TableEncoder.from_table(table, target, ignored, rows, notation, ENCODING_VERSION)
    capacity = MAX_INDICATORS - encoding.indicator_count
    encoders = []
    for index, encoder in zip(encoding.layout.inputs, encoding.rules, strict=True):
        categories = encoder.categories
        if encoder.kind == "category" and len(categories) == MAX_CATEGORIES:
            categories = _extend_categories(table.get_column(index), rows, categories, capacity)
            capacity -= len(categories) - MAX_CATEGORIES
        encoders.append(replace(encoder, categories=categories))
    return replace(encoding, rules=encoders)


def _extend_categories(column: Column, rows: np.ndarray, categories: list[str], capacity: int) -> list[str]:
    """Return `categories`, followed by at most `capacity` other categories that recur in `rows`."""
    codes = column.codes[rows]
    while True:
        unknown_codes = codes[find_category_indices(column, categories)[codes] < 0]
        additions = select_categories(column, unknown_codes, len(rows), capacity, ENCODING_VERSION)
        if not additions:
            return categories
        categories = categories + additions
        capacity -= len(additions)


@dataclass(frozen=True)
class TableFeatures:
    """The encoded training rows, from which the features of each learner are computed.

    Attributes:
        encoding: The fitted encoding. Its `rules` has the encoder of each input column.
        ranks: Integers of shape `(rows, numeric inputs)`.
        indicator_indices: Index of the active indicator, or -1, of shape `(rows, categorical columns)`. The
            indicators of all columns are numbered together.
    """

    encoding: TableEncoder
    ranks: Tensor
    indicator_indices: Tensor

    @property
    def category_counts(self) -> list[int]:
        """The number of categories of each column that has any."""
        return [len(encoder.categories) for encoder in self.encoding.rules if encoder.categories]

    @property
    def code_counts(self) -> dict[int, int]:
        """The number of possible values of each categorical tree feature, by the feature's index."""
        first_index = self.encoding.numeric_count
        return {index: count + 1 for index, count in enumerate(self.category_counts, first_index)}

    def create_tree_features(self) -> np.ndarray:
        """Return the ranks and the category codes, of shape `(rows, tree features)`."""
        offsets = np.cumsum([0, *self.category_counts])[:-1].astype(np.int16)
        codes = np.maximum(self.indicator_indices.numpy() - offsets + 1, 0)
        return np.hstack([self.ranks.numpy(), codes], dtype=np.float32)

    def get_tree_columns(self) -> list[str]:
        """Return the name of the column that each tree feature comes from."""
        input_columns = self.encoding.get_input_columns()
        numeric_count = self.encoding.numeric_count
        first_indicators = np.cumsum([numeric_count, *self.category_counts])[:-1]
        return input_columns[:numeric_count] + [input_columns[index] for index in first_indicators]

    @cached_property
    def quantiles(self) -> Tensor:
        """The standardized value of each numeric input at equally spaced ranks, in fixed point."""
        grid = np.linspace(-1, 1, QUANTILE_COUNT)
        scales = [scale for encoder in self.encoding.rules for scale in encoder.scales]
        quantiles = np.zeros((QUANTILE_COUNT, len(scales)))
        # A scale maps values to ranks piecewise linearly, through `knots`. Interpolation inverts it.
        for index, (_, knots, knot_ranks) in enumerate(scales):
            unit_knots = np.array(knots) / np.abs(knots).max()  # squares of large knots would overflow
            values = np.interp(self.ranks[:, index].numpy() / INPUT_RESOLUTION, knot_ranks, unit_knots)
            deviations = np.interp(grid, knot_ranks, unit_knots) - values.mean()
            quantiles[:, index] = deviations / (values.std() or 1.0)
        scores = torch.from_numpy(quantiles).clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        return convert_to_fixed_point(scores, INPUT_RESOLUTION)

    def create_linear_features(self, include_ranks: bool) -> Features:
        """Return the features of `TableEnsemble`'s linear model: values, ranks or zeros, and indicators."""
        # Shape: (rows, value or rank, numeric inputs).
        numeric_features = np.zeros((len(self.ranks), 2, self.encoding.numeric_count), np.float32)
        for index, ranks in enumerate(self.ranks.T):
            values = restore_values(ranks[:, None], self.quantiles[:, index, None])
            numeric_features[:, 0, index] = values.flatten().numpy() / INPUT_RESOLUTION
            if include_ranks:
                numeric_features[:, 1, index] = ranks.numpy() / INPUT_RESOLUTION
        dense_features = numeric_features.reshape(len(self.ranks), 2 * self.encoding.numeric_count)
        if not self.category_counts:
            return dense_features
        return sparse.hstack([sparse.csr_array(dense_features), self._create_indicators()], format="csr")

    def get_linear_columns(self) -> list[str]:
        """Return the name of the column that each linear feature comes from."""
        input_columns = self.encoding.get_input_columns()
        return input_columns[: self.encoding.numeric_count] + input_columns

    def _create_indicators(self) -> sparse.csr_array:
        """Return the indicators as a sparse matrix of shape `(rows, indicators)`."""
        indices = self.indicator_indices.numpy()
        rows, columns = np.nonzero(indices >= 0)
        coordinates = (rows.astype(np.int32), indices[rows, columns].astype(np.int32))
        shape = (len(indices), self.encoding.indicator_count)
        return sparse.csr_array((np.ones(len(rows), np.float32), coordinates), shape=shape)
