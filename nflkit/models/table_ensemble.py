"""The sum of a linear model and boosted trees on encoded table rows, in exact arithmetic.

All inputs and weights are fixed-point numbers, so the logits depend on neither the device nor the batch.

A fixed-point number is an integer that stands for itself divided by a resolution.

An encoded row has one rank per numeric column, which is the value's quantile in the training data scaled to
[-1, 1], followed by a one-hot group of indicators per categorical column. The trees split on the ranks. The
linear model first converts the ranks back to standardized values, by interpolating between stored quantiles.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nflkit.models.sizes import check_size
from nflkit.models.tree_ensemble import TreeEnsemble
from nflkit.utils.validation import require

INPUT_RESOLUTION = 4096  # that of a table's ranks
WEIGHT_RESOLUTION = 2**16
QUANTILE_SPACING = 16  # in units of 1 / INPUT_RESOLUTION
QUANTILE_COUNT = 2 * INPUT_RESOLUTION // QUANTILE_SPACING + 1
MAX_LINEAR_WEIGHTS = 2**27


def convert_to_fixed_point(values: Tensor, resolution: int) -> Tensor:
    limits = torch.iinfo(torch.int32)
    return (values.double() * resolution).round().clamp(limits.min, limits.max).int()


def restore_values(ranks: Tensor, quantiles: Tensor) -> Tensor:
    """Interpolate each column's values from its ranks.

    Args:
        ranks: Integers of shape `(n, columns)`, from `-INPUT_RESOLUTION` to `INPUT_RESOLUTION`.
        quantiles: Fixed-point values at equally spaced ranks, of shape `(QUANTILE_COUNT, columns)`.
    """
    positions = ranks.long() + INPUT_RESOLUTION
    lower_indices = (positions // QUANTILE_SPACING).clamp(max=QUANTILE_COUNT - 2)
    remainders = positions - lower_indices * QUANTILE_SPACING
    lower_values = quantiles.gather(0, lower_indices).long()
    upper_values = quantiles.gather(0, lower_indices + 1).long()
    return lower_values + (upper_values - lower_values) * remainders // QUANTILE_SPACING


class FixedPointLinear(nn.Module):
    """A linear model of the numeric columns' standardized values, followed by the integer inputs.

    Attributes:
        quantiles: The numeric columns' values at equally spaced ranks, in units of `1 / INPUT_RESOLUTION`.
        weight: Shape `(classes, numeric_count + input_count)`, in units of `1 / WEIGHT_RESOLUTION`.
        bias: Shape `(classes,)`, in the same units.
    """

    quantiles: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, input_count: int, numeric_count: int, num_classes: int) -> None:
        super().__init__()
        feature_count = numeric_count + input_count
        check_size("num_classes", num_classes, 1, MAX_LINEAR_WEIGHTS // feature_count)
        self.register_buffer("quantiles", torch.zeros(QUANTILE_COUNT, numeric_count, dtype=torch.int32))
        self.register_buffer("weight", torch.zeros(num_classes, feature_count, dtype=torch.int32))
        self.register_buffer("bias", torch.zeros(num_classes, dtype=torch.int32))

    def forward(self, inputs: Tensor) -> Tensor:
        values = restore_values(inputs[:, : self.quantiles.shape[1]], self.quantiles)
        # Sums of integers below 2**53 are exact in float64, which not every accelerator supports.
        features = torch.cat([values, inputs.long()], 1).cpu().double()
        products = F.linear(features, self.weight.cpu().double())
        return (products / INPUT_RESOLUTION + self.bias.cpu()) / WEIGHT_RESOLUTION


class TableEnsemble(nn.Module):
    """Maps `TableData`'s inputs to logits. It is fitted by `nflkit.learners`, and has no parameters.

    Args:
        input_count: Number of inputs: ranks in [-1, 1], followed by the indicators of categories.
        num_classes: Number of outputs.
        category_counts: Number of indicators of each column that has any.
        has_linear: Whether the sum includes a linear model.
        trees: The sizes of a `TreeEnsemble`, or None for no trees. Its features are the integer ranks, and
            then each column's 1-based category, which is 0 for an unknown one.

    Attributes:
        category_columns: For each indicator, the index of its column among the categorical ones.
        category_codes: For each indicator, its 1-based category within that column.

    Raises:
        SettingError: If a size is out of range, or there is neither a linear model nor a tree.
    """

    category_columns: Tensor
    category_codes: Tensor

    def __init__(
        self,
        input_count: int,
        num_classes: int,
        category_counts: Sequence[int] = (),
        has_linear: bool = True,
        trees: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        require(has_linear or trees is not None, "has_linear", "must be true if trees is None, got false.")
        self.category_counts = list(category_counts)
        self.numeric_count = input_count
        columns = []
        codes: list[int] = []
        for column, category_count in enumerate(category_counts):
            check_size("category_counts", category_count, 1, self.numeric_count)
            self.numeric_count -= category_count
            columns += [column] * category_count
            codes += range(1, category_count + 1)
        self.register_buffer("category_columns", torch.tensor(columns, dtype=torch.int32), persistent=False)
        self.register_buffer("category_codes", torch.tensor(codes, dtype=torch.int32), persistent=False)
        feature_count = self.numeric_count + len(category_counts)
        self.linear = FixedPointLinear(input_count, self.numeric_count, num_classes) if has_linear else None
        self.trees = None if trees is None else TreeEnsemble(feature_count, num_classes, **trees)

    def get_network_args(self) -> dict[str, object]:
        """Return the `network_args` with which `Classifier` builds this architecture."""
        return {
            "category_counts": self.category_counts,
            "has_linear": self.linear is not None,
            "trees": None if self.trees is None else self.trees.get_sizes(),
        }

    def forward(self, rows: Tensor) -> Tensor:
        inputs = (rows.float().nan_to_num().clamp(-1, 1) * INPUT_RESOLUTION).round().int()
        terms = []
        if self.linear is not None:
            terms.append(self.linear(inputs))
        if self.trees is not None:
            terms.append(self.trees(self._create_tree_features(inputs)))
        return torch.stack(terms).sum(0).float().to(rows.device)

    def _create_tree_features(self, inputs: Tensor) -> Tensor:
        """Replace each group of indicators by its category code, giving `(n, columns)` integers."""
        active_codes = (inputs[:, self.numeric_count :] > 0) * self.category_codes
        categories = inputs.new_zeros(len(inputs), len(self.category_counts))
        categories.index_add_(1, self.category_columns, active_codes)
        return torch.cat([inputs[:, : self.numeric_count], categories], 1)
