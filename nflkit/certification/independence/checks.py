"""Entry points of the independence checks.

A bound on the error assumes independent examples. The checks look for exact copies, near copies, interpolated
examples, repeated subjects, drift over time, and overlap with the test data. Each returns a `Check`, which
has a `finding` if it failed. Exact copies do not fail: they are merged with the declared groups, and the
caller counts each group once.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from nflkit.certification.independence.copies import check_copies
from nflkit.certification.independence.drift import check_drift
from nflkit.certification.independence.examples import Examples
from nflkit.certification.independence.near_copies import (
    check_interpolation,
    check_near_copies,
    find_clusters,
)
from nflkit.certification.independence.neighbor_search import Neighbors, find_neighbors
from nflkit.certification.independence.overlap import (
    check_exact_overlap,
    check_group_overlap,
    check_near_overlap,
)
from nflkit.certification.independence.report import Check, IndependenceReport
from nflkit.certification.independence.subjects import check_named_subjects, check_subjects
from nflkit.exceptions import DataError
from nflkit.protocols import TableRows

Data = TableRows | Examples | Iterable[tuple[Any, Any]]


def check_independence(
    data: Data, test: Data | None = None, groups: Any = None, has_times: bool = False
) -> IndependenceReport:
    """Look for dependence among the examples of `data`, and between them and `test`.

    Args:
        data: A table, or `(inputs, targets)` batches in the order of their source, which are read once. The
            inputs are tensors, arrays or lists of strings, or nested collections of those.
        test: Test data of the same form, or None.
        groups: The declared group of each example of `data`, or None. A table's own `groups` are the default.
            Dependence within a group is allowed. A table with `times` is not checked for drift.
        has_times: Whether the caller compares time periods itself, so that `data` is not checked for drift.

    Returns:
        The checks and their findings. Its `groups` are in the order of `data`.

    Raises:
        DataError: If `groups` does not have one value per example.
    """
    table = _sort_table(data) if isinstance(data, TableRows) else None
    examples = _summarize_data(table or data)
    order = np.arange(len(examples.labels))
    if isinstance(data, TableRows):
        order = data.positions.argsort()
        groups = data.groups if groups is None else groups
    declared_groups = None if groups is None else encode_groups(groups, len(order))[order]

    copy_check, copy_groups = check_copies(examples)
    merged_groups = merge_groups(declared_groups, copy_groups)
    checks = [copy_check, *_check_similarity(examples, table, declared_groups, merged_groups)]
    has_times = has_times or (table is not None and table.times is not None)
    if not has_times and not any(check.finding for check in checks):  # clusters in file order resemble drift
        checks += check_drift(examples, table.columns if table else (), merged_groups)
    if test is not None:
        checks += _compare_splits(examples, data, test)
    return IndependenceReport(
        tuple(checks), None if merged_groups is None else merged_groups[order.argsort()]
    )


def check_overlap(train: Data, test: Data) -> IndependenceReport:
    """Look only for examples of `test` that come from `train`. Both are as in `check_independence`."""
    return IndependenceReport(tuple(_compare_splits(_summarize_data(train), train, test)))


def find_groups(data: Data) -> np.ndarray | None:
    """Return the group index of each example if `data` has declared groups or exact copies, else None."""
    _, copy_groups = check_copies(_summarize_data(data))
    if not isinstance(data, TableRows) or data.groups is None:
        return copy_groups
    return merge_groups(encode_groups(data.groups, len(data.groups)), copy_groups)


def _sort_table(table: TableRows) -> TableRows:
    return table.select_rows(table.positions.argsort())


def _summarize_data(data: Data) -> Examples:
    if isinstance(data, Examples):
        return data
    return Examples.from_table(data) if isinstance(data, TableRows) else Examples.from_batches(data)


def encode_groups(groups: Any, example_count: int) -> np.ndarray:
    """Return consecutive group indices for `groups`, which must have `example_count` values."""
    values = np.asarray(groups)
    if values.shape != (example_count,):
        raise DataError(
            f"groups must have shape ({example_count},), one value per example, got {values.shape}."
        )
    return pd.factorize(values, use_na_sentinel=False)[0]


def merge_groups(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """Return the finest partition that keeps together the groups of both partitions.

    The groups are the nodes of a bipartite graph with one edge per example, and its connected components are
    the result.
    """
    if first is None or second is None:
        return second if first is None else first
    offset = first.max() + 1
    node_count = offset + second.max() + 1
    edges = sparse.coo_array((np.ones(len(first)), (first, second + offset)), shape=(node_count, node_count))
    components = connected_components(edges, directed=False)[1]
    return pd.factorize(components[first])[0]


def _check_similarity(
    examples: Examples, table: TableRows | None, declared_groups: np.ndarray | None, groups: np.ndarray | None
) -> list[Check]:
    """Run the checks for near copies, interpolation and subjects on one example of each of `groups`."""
    if groups is not None and declared_groups is not None:
        examples = replace(examples, hashes=groups)  # the search keeps one example per hash
    checks = []
    clusters = None
    neighbors: Neighbors | None = find_neighbors(examples)
    if neighbors is None:
        checks.append(
            Check("near copies", "Not checked, as there are too few examples or no continuous inputs.")
        )
    else:
        clusters = find_clusters(neighbors, examples.labels)
        checks.append(check_near_copies(clusters, examples.labels))
        if neighbors.offsets is not None:
            checks.append(check_interpolation(neighbors.offsets))
    if table is None:
        return checks
    subject_check = check_named_subjects(table, groups)
    if not subject_check.finding and groups is None:
        subject_check = check_subjects(table, examples.labels, clusters if checks[0].finding else None)
    elif not subject_check.finding and groups is not None and declared_groups is None:
        distinct_rows = np.unique(groups, return_index=True)[1]
        subject_check = check_subjects(table.select_rows(distinct_rows), examples.labels[distinct_rows], None)
    if subject_check.finding:  # it explains the other findings, and names the column
        checks = [replace(check, finding=None) for check in checks]
    return [*checks, subject_check]


def _compare_splits(train_examples: Examples, train: Data, test: Data) -> list[Check]:
    """Check `test` for exact copies, near copies and groups of `train`, summarized as `train_examples`."""
    test_examples = _summarize_data(test)
    checks = [check_exact_overlap(train_examples, test_examples)]
    if not checks[0].finding:
        checks.append(check_near_overlap(train_examples, test_examples))
    train_groups = train.groups if isinstance(train, TableRows) else None
    test_groups = test.groups if isinstance(test, TableRows) else None
    if train_groups is not None and test_groups is not None:
        checks.append(check_group_overlap(train_groups, test_groups))
    return checks
