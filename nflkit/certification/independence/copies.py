"""Detection of exact copies that chance does not explain."""

import numpy as np
import pandas as pd

from nflkit.certification.independence.examples import Examples
from nflkit.certification.independence.report import Check

CHECK_NAME = "exact copies"
MIN_COPY_FRACTION = 0.05  # copies that are fewer raise the variance of an error rate by about 10% or less
MIN_REPEATED_EXAMPLES = 5  # a few frequent values, such as a row of zeros, are part of the distribution
MIN_REPLICATED_EXAMPLES = 30
MAX_CHANCE_STEPS = 2  # two one-hot vectors differ in two features
QUERY_COUNT = 31


def check_copies(examples: Examples) -> tuple[Check, np.ndarray | None]:
    """Return the check, and the index of each example's distinct value if chance does not explain repeats."""
    groups = pd.factorize(examples.hashes)[0]
    sizes = np.bincount(groups)
    repeat_count = len(groups) - len(sizes)
    if repeat_count == 0:
        return Check(CHECK_NAME, "No example repeats."), None
    prefix = f"{repeat_count:,} of {len(groups):,} examples repeat an earlier one"
    label_counts = pd.Series(examples.labels).groupby(groups).nunique().to_numpy()
    is_repeated = (sizes > 1) & (label_counts == 1)  # a copy keeps its label
    copy_count = (sizes[is_repeated] - 1).sum()
    if copy_count < MIN_COPY_FRACTION * len(groups) or is_repeated.sum() < MIN_REPEATED_EXAMPLES:
        return Check(CHECK_NAME, f"{prefix}, which is within the tolerance."), None
    is_replicated = len(sizes) >= MIN_REPLICATED_EXAMPLES and np.gcd.reduce(sizes) > 1
    if not is_replicated and _is_explained_by_chance(examples, is_repeated[groups]):
        return Check(CHECK_NAME, f"{prefix}, which the resolution of the inputs explains."), None
    return Check(CHECK_NAME, f"{prefix}, so each of the {len(sizes):,} distinct ones counts once."), groups


def _is_explained_by_chance(examples: Examples, is_repeated: np.ndarray) -> bool:
    """Return whether the typical repeated example has a distinct neighbor within `MAX_CHANCE_STEPS`.

    Where independent examples collide, they also occupy the adjacent values. Copies are isolated.
    """
    rows = examples.find_distinct_rows()
    candidates = np.flatnonzero(is_repeated[examples.sample[rows]])
    if examples.has_images or examples.features.size == 0 or len(candidates) == 0:
        return False
    queries = np.random.default_rng(0).permutation(candidates)[:QUERY_COUNT]
    ranks, is_category = _rank_features(examples.features[rows], examples.is_category)
    step_counts = [_count_steps_to_neighbor(ranks, is_category, int(query)) for query in queries]
    # At 0 steps, the examples differ only in what the features omit, such as text.
    return bool(0 < np.median(step_counts) <= MAX_CHANCE_STEPS)


def _rank_features(features: np.ndarray, is_category: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return dense ranks of shape `(d, n)` and `is_category`, without features that recode another one."""
    ranks = []
    kept_indices = []
    seen_keys = set()
    for index, values in enumerate(features.T):
        feature_ranks, distinct_values = pd.factorize(values, sort=True)
        # Features with few ties induce nearly the same partition, so only equal ranks show a recoding.
        has_many_ties = 2 * len(distinct_values) <= len(values)
        codes = pd.factorize(values)[0] if has_many_ties else feature_ranks
        key = hash(codes.tobytes())
        if key not in seen_keys:
            seen_keys.add(key)
            kept_indices.append(index)
            ranks.append(feature_ranks.astype(np.int32))
    return np.stack(ranks), is_category[kept_indices]


def _count_steps_to_neighbor(ranks: np.ndarray, is_category: np.ndarray, query: int) -> int:
    """Return the L1 distance in ranks from row `query` to the nearest other row. A category is one step."""
    distances = np.zeros(ranks.shape[1], np.int64)
    for values, is_unordered in zip(ranks, is_category, strict=True):
        distances += values != values[query] if is_unordered else np.abs(values - values[query])
    distances[query] = distances.max()
    return int(distances.min())
