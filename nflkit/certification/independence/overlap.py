"""Detection of test examples that come from the training data."""

import numpy as np
import pandas as pd
from scipy import stats

from nflkit.certification.independence.copies import check_copies
from nflkit.certification.independence.examples import Examples
from nflkit.certification.independence.near_copies import SIGNIFICANCE, find_clusters
from nflkit.certification.independence.neighbor_search import find_neighbors
from nflkit.certification.independence.report import Check, Finding

MIN_EXCESS_FRACTION = 0.01


def check_exact_overlap(train: Examples, test: Examples) -> Check:
    """Check whether test examples occur in `train` more often than training examples recur in it.

    The two rates have the same expectation if all examples are independent.
    """
    name = "test examples in the training data"
    train_count = len(train.hashes)
    test_count = len(test.hashes)
    overlap_count = int(pd.Index(test.hashes).isin(train.hashes).sum())
    _, copy_groups = check_copies(train)
    chance_count = int(pd.Index(train.hashes).duplicated(keep=False).sum()) if copy_groups is None else 0
    excess = overlap_count / max(1, test_count) - chance_count / max(1, train_count)
    # Training examples recur in pairs, so they amount to half as many independent trials.
    total_trials = test_count + train_count // 2
    p_value = stats.hypergeom.sf(
        overlap_count - 1, total_trials, overlap_count + chance_count // 2, test_count
    )
    prefix = f"{overlap_count:,} of {test_count:,} test examples are also in the training data"
    if excess >= MIN_EXCESS_FRACTION and p_value < SIGNIFICANCE:
        return Check.from_finding(name, Finding("overlap", f"{prefix}, more than chance explains.", "--test"))
    return Check(name, f"{prefix}, which is within the tolerance.")


def check_near_overlap(train: Examples, test: Examples) -> Check:
    """Check whether many test examples are much closer to a few training examples than to the others."""
    name = "test examples near the training data"
    neighbors = find_neighbors(train, test)
    if neighbors is None:
        return Check(name, "Not checked, as there are too few examples or no continuous inputs.")
    clusters = find_clusters(neighbors, train.labels)
    is_new = ~pd.Index(test.hashes[clusters.queries]).isin(train.hashes)
    if clusters.is_frequent and is_new.mean() > 0.5 and clusters.fraction > 2 * _measure_cluster_rate(train):
        description = (
            f"About {clusters.fraction:.0%} of the test examples are near copies of training examples."
        )
        return Check.from_finding(name, Finding("overlap", description, "--test"))
    return Check(name, f"{clusters.query_count:,} sampled test examples show no excess of near copies.")


def _measure_cluster_rate(examples: Examples) -> float:
    neighbors = find_neighbors(examples)
    return 0.0 if neighbors is None else find_clusters(neighbors, examples.labels).fraction


def check_group_overlap(train_groups: np.ndarray, test_groups: np.ndarray) -> Check:
    name = "test groups in the training data"
    shared_count = len(np.intersect1d(train_groups, test_groups))
    if shared_count == 0:
        return Check(name, "No group is in both.")
    description = f"{shared_count:,} group(s) of the test data are also in the training data."
    return Check.from_finding(name, Finding("overlap", description, "--test"))
