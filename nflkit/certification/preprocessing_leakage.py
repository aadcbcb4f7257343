"""Detection of preprocessing that was fitted to the counted examples.

The counted examples are those on which a certificate's errors are evaluated, and the prior is the module
before training. Statistics of the former must not be part of the latter. The mean of other data differs from
the sample mean by about one standard error, so a far closer match shows that it was computed from this
sample.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nflkit.certification.bound_config import BoundConfig
from nflkit.certification.prior import PriorState

# An independent mean is rarely within this many standard errors of the sample mean.
MEAN_TOLERANCE = 1e-3
# Allowances for the float32 rounding of standardized inputs and of a stored mean.
MEAN_ATOL = 1e-7
MEAN_RTOL = 1e-6
STD_ATOL = 1e-5


@dataclass
class InputMoments:
    """Sums over the floating-point inputs, of shape `(features,)` or `(channels,)` after an update."""

    total: Tensor = field(default_factory=lambda: torch.zeros(()))
    square_sum: Tensor = field(default_factory=lambda: torch.zeros(()))
    value_count: int = 0
    has_only_signs: bool = True  # ±1 features have mean 0 and std 1 whenever both signs are equally frequent

    def update(self, inputs: Any) -> None:
        is_numeric = isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.ndim > 1
        if not is_numeric or self.total.shape not in [(), inputs.shape[1:2]]:
            return
        values = inputs.cpu().movedim(1, -1).flatten(0, -2).double()  # (n, c, ...) -> (values, c)
        self.total = self.total + values.sum(0)
        self.square_sum = self.square_sum + values.square().sum(0)
        self.value_count += len(values)
        self.has_only_signs = self.has_only_signs and bool((values.abs() == 1).all())


def find_data_dependent_preprocessing(
    prior: PriorState, config: BoundConfig, batches: Iterable[tuple[Any, Tensor]]
) -> Iterator[str]:
    """Detect standardization that was fitted to `batches`, and check the class balance, in one pass."""
    moments = InputMoments()
    label_batches = []
    for inputs, labels in batches:
        moments.update(inputs)
        label_batches.append(labels.cpu())
    if config.balanced:
        _, class_sizes = torch.cat(label_batches).unique(return_counts=True)
        if len(class_sizes.unique()) > 1:
            yield "balanced=True, but the classes differ in size. Balance them, or set balanced=False."
    if moments.value_count >= 2:
        yield from _find_fitted_standardization(prior, moments)


def _find_fitted_standardization(prior: PriorState, moments: InputMoments) -> Iterator[str]:
    """Detect inputs with exactly mean 0 and std 1, and tensors of `prior` that equal their mean."""
    remedy = "Use fixed constants, or take them from examples that are not counted."
    value_count = moments.value_count
    mean = moments.total / value_count
    variance = moments.square_sum / value_count - mean.square()
    std = variance.clamp(min=0).sqrt()
    standard_error = std / math.sqrt(value_count)
    mean_tolerance = MEAN_TOLERANCE * standard_error

    has_unit_std = (std - 1).abs() < 2 / value_count + STD_ATOL  # with or without Bessel's correction
    has_zero_mean = mean.abs() < mean_tolerance + MEAN_ATOL
    standardized_count = int((has_unit_std & has_zero_mean).sum())
    min_standardized_count = 1 if len(mean) == 1 else 2  # one of many features can match by chance
    if not moments.has_only_signs and standardized_count >= min_standardized_count:
        yield f"The inputs were standardized with the counted examples' own mean and std. {remedy}"

    has_nonzero_mean = mean.abs() > mean_tolerance + MEAN_ATOL
    if not has_nonzero_mean.any():  # any buffer of zeros would match
        return
    for name, tensor in prior.tensors.items():
        if name in prior.encoded_names or tensor.numel() != len(mean):
            continue
        distance = (tensor.flatten() - mean).abs()
        if (distance <= mean_tolerance + MEAN_RTOL * mean.abs()).all():
            yield f"{name} is the mean of the counted examples. {remedy}"
