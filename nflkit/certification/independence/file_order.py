"""Detection of a file that is sorted by its contents, so that its order does not represent time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from nflkit.certification.independence.examples import Examples
from nflkit.certification.independence.times import is_monotonic, is_sequence_name, is_time_column
from nflkit.protocols import RawColumn

MAX_RUNS_PER_CLASS = 4  # allows for a few concatenated files that are each sorted by class
MAX_COARSE_VALUES = 16
MAX_SCORE_FEATURES = 128
MIN_SCORE_CORRELATION = 0.995  # a feature with a noisy trend over time stays below this


def is_sorted(examples: Examples, columns: Sequence[RawColumn], rows: np.ndarray) -> bool:
    """Return whether the order is a function of the labels, of a feature or of a linear score.

    A column with few values is no evidence, because a file in time order also has runs of one version.

    Args:
        examples: The examples in file order.
        columns: The columns of their table, or none for other data.
        rows: Shuffled indices of `examples.features`, on which the score is fitted.
    """
    run_count = 1 + np.count_nonzero(np.diff(examples.labels))
    if run_count <= MAX_RUNS_PER_CLASS * (examples.labels.max() + 1):
        return True
    if examples.has_images:
        return False
    positions = examples.sample[rows]
    if not columns:
        columns = [RawColumn("", "number", values) for values in examples.features.T]
        positions = rows
    sort_keys = [column for column in columns if _is_possible_sort_key(column)]
    if any(is_monotonic(column.values) or is_contiguous(column.values) for column in sort_keys):
        return True
    features = [column.values[positions] for column in sort_keys if column.kind == "number"]
    return len(features) > 1 and _is_sorted_by_score(
        np.column_stack(features[:MAX_SCORE_FEATURES]), positions
    )


def is_contiguous(values: np.ndarray) -> bool:
    """Return whether values repeat, and equal values are adjacent."""
    codes, distinct_values = pd.factorize(values)
    return 2 * len(distinct_values) <= len(values) and is_monotonic(codes[codes >= 0])


def _is_possible_sort_key(column: RawColumn) -> bool:
    if column.kind == "identifier" or is_time_column(column) or is_sequence_name(column.name):
        return False
    return len(pd.unique(column.values)) > MAX_COARSE_VALUES


def _is_sorted_by_score(features: np.ndarray, positions: np.ndarray) -> bool:
    """Fit a linear score to the `positions` of half of the rows, and test its ranking of the other half."""
    features = np.nan_to_num(features.astype(float), posinf=0, neginf=0)
    features = (features - features.mean(0)) / features.std(0).clip(min=1e-12)
    design = np.column_stack([features, np.ones(len(features))])
    normal_scores = stats.norm.ppf(stats.rankdata(positions) / (len(positions) + 1))
    weights = np.linalg.lstsq(design[::2], normal_scores[::2])[0]
    scores = design[1::2] @ weights
    return bool(np.ptp(scores) > 0 and stats.spearmanr(scores, positions[1::2])[0] >= MIN_SCORE_CORRELATION)
