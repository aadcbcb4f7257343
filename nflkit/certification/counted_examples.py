"""Selection of the independent examples that a compression certificate counts.

A bound assumes independent examples. Dependence within a group, which is a declared subject or a set of exact
copies, is removed by counting one random example of each group. Any other dependence that the checks find is
an error. A compression certificate is one whose bound grows with the bits that encode the weights.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nflkit.certification.bound_config import BoundConfig
from nflkit.certification.evaluation_set import HASH_BATCH_SIZE, EvaluationSet
from nflkit.certification.independence.checks import (
    check_independence,
    check_overlap,
    encode_groups,
    find_groups,
)
from nflkit.certification.independence.examples import Examples
from nflkit.certification.independence.report import Check, OptionNames, require_no_findings
from nflkit.protocols import RawColumn, TableRows, TableRowsProvider
from nflkit.utils import portable_rng

TABLE_OPTIONS = OptionNames("TableData's group=", "TableData's time=")
DATASET_OPTIONS = OptionNames("groups=", None)
TIME_ASSUMPTION = (
    "Future data is distributed like the counted periods. No test on past data can confirm this, so certify "
    "again as new data arrives."
)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class CountedExamples:
    """Examples that are independent, as far as the checks can tell.

    Attributes:
        examples: The examples to count. With groups or exact copies, it has one random example of each.
        test_examples: The test examples, reduced likewise, or None.
        checks: Descriptions of the checks that the data passed.
        is_grouped: Whether each example represents a group.
        is_deduplicated: Whether no groups were declared, and each group is a set of exact copies.
        has_times: Whether the examples have a declared time.
    """

    examples: EvaluationSet
    test_examples: EvaluationSet | None
    checks: tuple[str, ...] = ()
    is_grouped: bool = False
    is_deduplicated: bool = False
    has_times: bool = False

    def list_assumptions(self) -> list[str]:
        time_assumptions = [TIME_ASSUMPTION] if self.has_times else []
        return [*self.examples.get_assumptions(), *time_assumptions]


def select_counted_examples(
    data: EvaluationSet, test_data: EvaluationSet | None, config: BoundConfig, groups: Any = None
) -> CountedExamples:
    """Check the independence of `data` and `test_data`, and keep one example of each group.

    Args:
        data: The examples, in the order of their source.
        test_data: The test examples, or None.
        config: Settings of the bound. With `assume_independent`, only declared groups are applied.
        groups: The group of each example of `data.dataset`, or None. A table's own groups are the default.

    Raises:
        DependentDataError: If a check finds dependence that counting each group once does not resolve.
    """
    table = _get_table_rows(data)
    test_table = _get_table_rows(test_data)
    has_times = table is not None and table.times is not None
    if groups is not None:
        groups = encode_groups(groups, len(data.dataset))[np.asarray(data.rows)]
    elif table is not None:
        groups = table.groups
    has_declared_groups = groups is not None
    test_groups = None if test_table is None else test_table.groups

    checks: list[Check] = []
    if not config.assume_independent:
        summary = _convert_times_to_column(table) if table else _summarize_examples(data)
        report = check_independence(summary, groups=groups)
        groups = report.groups
        checks += report.checks
        if test_data:
            # The two summaries must be of one kind: both parsed tables, or both model inputs.
            if table and not test_table:
                summary = _summarize_examples(data)
            test_summary = test_table if table and test_table else _summarize_examples(test_data)
            checks += check_overlap(summary, test_summary).checks
            test_groups = find_groups(test_summary)
        require_no_findings(checks, TABLE_OPTIONS if table else DATASET_OPTIONS, has_times)
    return CountedExamples(
        examples=_select_one_per_group(data, groups, config.balanced),
        test_examples=_select_one_per_group(test_data, test_groups, config.balanced) if test_data else None,
        checks=tuple(f"{check.name}: {check.outcome}" for check in checks),
        is_grouped=groups is not None,
        is_deduplicated=groups is not None and not has_declared_groups,
        has_times=has_times,
    )


def _get_table_rows(data: EvaluationSet | None) -> TableRows | None:
    """Return the unencoded columns of `data` if it comes from a table, and else None."""
    if data is None or not isinstance(data.dataset, TableRowsProvider):
        return None
    return data.dataset.get_table_rows().select_rows(np.asarray(data.rows))


def _convert_times_to_column(table: TableRows) -> TableRows:
    """Have declared times checked for drift, because a compression bound counts the rows of all periods."""
    if table.times is None:
        return table
    if any(column.kind == "date" and np.array_equal(column.values, table.times) for column in table.columns):
        return replace(table, times=None)
    time_column = RawColumn("time", "date", table.times, is_input=False)
    return replace(table, columns=(time_column, *table.columns), times=None)


def _summarize_examples(data: EvaluationSet) -> Examples:
    return Examples.from_batches(replace(data, batch_size=HASH_BATCH_SIZE).iterate_target_batches(_CPU))


def _select_one_per_group(data: EvaluationSet, groups: np.ndarray | None, balanced: bool) -> EvaluationSet:
    """Select a random example of each group and, if `balanced`, equally many of each class."""
    if groups is None:
        return data
    order = portable_rng.draw_permutation("representatives", len(data)).numpy()
    _, first_indices = np.unique(groups[order], return_index=True)
    indices = torch.from_numpy(order[np.sort(first_indices)])
    if balanced:
        labels = torch.cat([labels for _, labels in data.select(indices).iterate_batches(_CPU)])
        classes, class_sizes = labels.unique(return_counts=True)
        indices = torch.cat([indices[labels == label][: class_sizes.min()] for label in classes])
    return data.select(indices.sort().values)
