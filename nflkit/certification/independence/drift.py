"""Detection of a change over time in the relation between inputs and labels.

A linear classifier is fitted to all periods. Drift is a difference between the periods in its leave-one-out
errors or residuals. A change in the mix of classes that the inputs account for leaves both unchanged.

The classifier is a ridge regression on one-hot labels, and the design is its feature matrix. A period is a
quantile interval of a time column, or of the position in the file.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from scipy import stats
from scipy.optimize import isotonic_regression
from torch.nn import functional as F

from nflkit.certification.independence.examples import Examples
from nflkit.certification.independence.file_order import is_contiguous, is_sorted
from nflkit.certification.independence.near_copies import SIGNIFICANCE
from nflkit.certification.independence.report import Check, Finding
from nflkit.certification.independence.times import is_sequence_name, is_time_column
from nflkit.protocols import RawColumn

MIN_ROWS = 100
MAX_ROWS = 20_000
MAX_FEATURES = 128
MAX_CATEGORIES = 16
POOLED_IMAGE_SIZE = 8
RIDGE_PENALTY = 10.0
PERIOD_COUNTS = (3, 10)
MIN_PERIOD_ROWS = 30
# The smallest standard deviations between periods that count as drift.
MIN_ERROR_STD = 0.04
MIN_RESIDUAL_STD = 0.06
MIN_SLOPE_STD = 0.1


def check_drift(examples: Examples, columns: Sequence[RawColumn], groups: np.ndarray | None) -> list[Check]:
    """Check for drift along each time column and along the examples' order, on one example per group."""
    rows = np.random.default_rng(0).permutation(len(examples.sample))
    if groups is not None:
        rows = rows[~pd.Index(groups[examples.sample[rows]]).duplicated()]
    rows = rows[:MAX_ROWS]
    if len(rows) < MIN_ROWS:
        return [Check("drift", f"Not checked, as there are fewer than {MIN_ROWS} independent examples.")]
    indices = examples.sample[rows]
    time_columns = [column for column in columns if is_time_column(column)]
    scores, min_stds = _compute_scores(_create_design(examples, rows, columns), examples.labels[indices])
    checks = []
    for column in time_columns:
        checks.append(_check_periods(scores, min_stds, column.values[indices], column.name))
    if any(check.finding for check in checks):
        return checks
    if is_sorted(examples, columns, rows):
        outcome = "Not checked, as the examples are sorted by class or by a feature."
        return [*checks, Check("drift along the file", outcome)]
    return [*checks, _check_periods(scores, min_stds, indices.astype(float), None)]


def _is_time_proxy(column: RawColumn) -> bool:
    """Return whether `column` is a time or advances with it. As a feature, it would account for drift."""
    return is_time_column(column) or (is_sequence_name(column.name) and is_contiguous(column.values))


def _create_design(examples: Examples, rows: np.ndarray, columns: Sequence[RawColumn]) -> np.ndarray:
    """Return standardized ranks and category indicators of `rows`, without the time columns."""
    features = examples.features[rows]
    is_category = examples.is_category
    if examples.has_images:
        features = F.adaptive_avg_pool2d(torch.from_numpy(features), POOLED_IMAGE_SIZE).flatten(1).numpy()
        is_category = np.zeros(features.shape[1], bool)
    inputs = [column for column in columns if column.is_input]
    time_indices = {index for index, column in enumerate(inputs) if _is_time_proxy(column)}
    parts = [np.empty((len(rows), 0))]
    for index, values in enumerate(features.T[:MAX_FEATURES]):
        if index in time_indices:
            continue
        if is_category[index]:
            parts.append(_encode_frequent_values(values))
        else:
            parts.append(stats.rankdata(np.nan_to_num(values))[:, None])
    design = np.hstack(parts)[:, :MAX_FEATURES]
    design = design[:, design.std(0) > 0]
    return (design - design.mean(0)) / design.std(0)


def _encode_frequent_values(values: np.ndarray) -> np.ndarray:
    """Return one indicator for each of the most frequent values."""
    frequent_values = pd.Series(values).value_counts().index[:MAX_CATEGORIES].to_numpy()
    return (values[:, None] == frequent_values).astype(float)


def _compute_scores(design: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return per-row scores `(n, s)` whose means are constant without drift, and the tolerance of each.

    The scores are the error, the residual of each class, and the first residual times each feature. The last
    detect a change of slope.
    """
    targets = _encode_frequent_values(labels)
    centered_targets = targets - targets.mean(0)
    covariance = design.T @ design + RIDGE_PENALTY * np.eye(design.shape[1])
    solver = np.linalg.solve(covariance, design.T)  # (d, n)
    leverages = np.einsum("nd,dn->n", design, solver) + 1 / len(design)  # the intercept adds 1/n
    fitted = design @ (solver @ centered_targets)  # (n, classes)
    # The leave-one-out residual of a linear smoother is its residual divided by 1 − leverage.
    probabilities = (targets - (centered_targets - fitted) / (1 - leverages[:, None])).clip(0, 1)
    errors = 1 - targets[np.arange(len(targets)), probabilities.argmax(1)]
    residuals = targets - _calibrate_probabilities(probabilities, targets)
    slopes = residuals[:, :1] * design
    min_stds = np.repeat(
        [MIN_ERROR_STD, MIN_RESIDUAL_STD, MIN_SLOPE_STD], [1, targets.shape[1], design.shape[1]]
    )
    return np.column_stack([errors, residuals, slopes]), min_stds


def _calibrate_probabilities(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Apply isotonic regression to each column.

    Least squares shrinks predictions to the mean, so its own residuals would follow the mix of classes.
    """
    calibrated = np.empty_like(probabilities)
    for index, values in enumerate(probabilities.T):
        _, levels, sizes = np.unique(values, return_inverse=True, return_counts=True)
        level_means = np.bincount(levels, weights=targets[:, index]) / sizes
        calibrated[:, index] = isotonic_regression(level_means, weights=sizes).x[levels]
    return calibrated


def _check_periods(scores: np.ndarray, min_stds: np.ndarray, times: np.ndarray, column: str | None) -> Check:
    """Compare `scores` between periods of `times`, which come from `column` or else the file order."""
    axis = "the file" if column is None else repr(column)
    name = f"drift along {axis}"
    has_time = np.isfinite(times)
    scores = scores[has_time]
    quantiles = (stats.rankdata(times[has_time]) - 1) / max(1, len(scores))
    for period_count in PERIOD_COUNTS:
        periods = pd.factorize((quantiles * period_count).astype(int))[0]
        has_enough_rows = len(scores) >= MIN_PERIOD_ROWS * period_count and periods.max() > 0
        if has_enough_rows and _do_periods_differ(scores, min_stds, periods):
            description = f"The relation between inputs and labels changes along {axis} by more than chance."
            return Check.from_finding(name, Finding("drift", description, "--time", column))
    return Check(name, "The error rate and the residuals of a linear classifier are stable.")


def _do_periods_differ(scores: np.ndarray, min_stds: np.ndarray, periods: np.ndarray) -> bool:
    """Return whether an analysis of variance finds a score whose mean varies by at least its tolerance."""
    sizes = np.bincount(periods)
    period_means = pd.DataFrame(scores).groupby(periods).mean().to_numpy()
    between_squares = sizes @ (period_means - scores.mean(0)) ** 2
    variances = scores.var(0).clip(min=1e-12)
    degrees_of_freedom = len(sizes) - 1
    p_values = stats.chi2.sf(between_squares / variances, degrees_of_freedom)
    excess_variances = (between_squares - degrees_of_freedom * variances) / len(scores)
    # The Bonferroni correction is applied within each kind of score, which has its own tolerance.
    test_counts = (min_stds[:, None] == min_stds).sum(1)
    return bool(((p_values * test_counts < SIGNIFICANCE) & (excess_variances >= min_stds**2)).any())
