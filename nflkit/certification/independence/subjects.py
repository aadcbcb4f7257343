"""Detection of a column that identifies repeated subjects.

A subject is an entity with several rows, such as a patient. If its rows share their labels, they carry less
information than independent rows. The design effect measures this: it is the factor by which the dependence
multiplies the variance of a mean.
"""

import numpy as np
import pandas as pd
from scipy import stats

from nflkit.certification.independence.identifiers import MIN_DISTINCT_VALUES, is_subject_column
from nflkit.certification.independence.near_copies import SIGNIFICANCE, Clusters
from nflkit.certification.independence.report import Check, Finding
from nflkit.protocols import RawColumn, TableRows

CHECK_NAME = "repeated subjects"
MIN_DESIGN_EFFECT = 1.2
# The design effect of a named subject's rows if their errors were equal. Two rows per subject give 2.
MIN_WORST_DESIGN_EFFECT = 1.5
MIN_FEATURE_CORRELATION = 0.3
MIN_UNNAMED_SUBJECTS = 20
MAX_COMPARED_COLUMNS = 16
MIN_CLUSTER_AGREEMENT = 0.7


def check_named_subjects(table: TableRows, groups: np.ndarray | None) -> Check:
    """Check whether a column such as "patient_id" repeats across `groups`, or else across rows.

    The labels are not used, because a model's errors can be correlated within a subject when they are not.
    """
    rows = np.arange(len(table.labels)) if groups is None else np.unique(groups, return_index=True)[1]
    for column in table.columns:
        value_count = pd.Series(column.values).nunique()
        if not 1 < value_count < len(rows) or not is_subject_column(column, value_count):
            continue
        sizes = pd.Series(column.values[rows]).value_counts().to_numpy()
        worst_design_effect = 1 + (sizes * (sizes - 1)).sum() / len(rows)
        if worst_design_effect >= MIN_WORST_DESIGN_EFFECT:
            unit = "rows" if groups is None else "groups"
            description = (
                f"The {len(rows):,} {unit} have only {value_count:,} values of {column.name!r}, and the "
                "errors on one subject can be correlated."
            )
            return Check.from_finding(CHECK_NAME, Finding("subjects", description, "--group", column.name))
    return Check(CHECK_NAME, "No column that is named after a subject has values that span many groups.")


def check_subjects(table: TableRows, labels: np.ndarray, clusters: Clusters | None) -> Check:
    """Check whether the rows that share a value of an identifying column also share their labels.

    A column is identifying if it was recognized as an identifier, if its values determine the other
    columns, or if it matches the `clusters` of near copies. An ordinary category may determine the label.
    """
    feature_ranks = _rank_numeric_columns(table)
    for column in sorted(table.columns, key=_get_column_priority):
        if column.kind == "date" or (column.kind == "number" and np.nansum(column.values % 1) > 0):
            continue
        is_present = ~np.isnan(column.values)
        subjects, values = pd.factorize(column.values[is_present], sort=True)
        if not MIN_DISTINCT_VALUES <= len(values) < len(subjects):
            continue
        matches_clusters = clusters is not None and _matches_clusters(column, clusters)
        if matches_clusters or _has_correlated_subjects(column, feature_ranks, subjects, labels[is_present]):
            description = (
                f"The {len(subjects):,} rows have only {len(values):,} values of {column.name!r}, and rows "
                "with the same value are correlated."
            )
            return Check.from_finding(CHECK_NAME, Finding("subjects", description, "--group", column.name))
    return Check(CHECK_NAME, "No column identifies subjects with correlated rows.")


def _get_column_priority(column: RawColumn) -> tuple[bool, bool]:
    """Return a sort key that puts identifiers first and numbers last."""
    return column.kind != "identifier", column.kind == "number"


def _rank_numeric_columns(table: TableRows) -> list[tuple[RawColumn, np.ndarray]]:
    """Return the first numeric columns with their ranks. One is spare, as none is compared with itself."""
    columns = [column for column in table.columns if column.kind == "number"][: MAX_COMPARED_COLUMNS + 1]
    return [(column, stats.rankdata(np.nan_to_num(column.values))) for column in columns]


def _has_correlated_subjects(
    column: RawColumn,
    feature_ranks: list[tuple[RawColumn, np.ndarray]],
    subjects: np.ndarray,
    labels: np.ndarray,
) -> bool:
    """Return whether `column`, whose values have the ranks `subjects`, identifies correlated rows."""
    if column.kind == "identifier":
        return _are_labels_correlated(subjects, labels)
    if subjects.max() + 1 < MIN_UNNAMED_SUBJECTS or not _are_labels_correlated(subjects, labels):
        return False
    is_present = ~np.isnan(column.values)
    other_ranks = [ranks[is_present] for other, ranks in feature_ranks if other is not column]
    correlations = [_compute_subject_correlation(subjects, ranks) for ranks in other_ranks if ranks.var() > 0]
    return len(correlations) >= 2 and bool(np.quantile(correlations, 0.4) >= MIN_FEATURE_CORRELATION)


def _matches_clusters(column: RawColumn, clusters: Clusters) -> bool:
    """Return whether near copies share a value of `column` far more often than other neighbors do."""
    values = column.values[clusters.queries]
    inside_agreement = (values == column.values[clusters.inside]).mean()
    outside_agreement = (values == column.values[clusters.outside]).mean()
    is_distinctive = column.kind != "number" or outside_agreement < 0.02
    return bool(is_distinctive and inside_agreement - outside_agreement >= MIN_CLUSTER_AGREEMENT)


def _are_labels_correlated(subjects: np.ndarray, labels: np.ndarray) -> bool:
    """Test whether pairs of rows of one subject agree in their labels more often than random pairs."""
    row_count = len(labels)
    class_fractions = np.bincount(labels) / row_count
    chance = (class_fractions**2).sum()
    sizes = np.bincount(subjects)
    pair_count = (sizes * (sizes - 1)).sum() / 2
    cell_sizes = np.unique(subjects * len(class_fractions) + labels, return_counts=True)[1]
    agreeing_pairs = (cell_sizes * (cell_sizes - 1)).sum() / 2
    # Centering each label's indicator makes the pairs uncorrelated under independence.
    linear_term = ((sizes[subjects] - 1) * class_fractions[labels]).sum()
    excess = agreeing_pairs - linear_term + chance * pair_count
    variance = pair_count * (chance - 2 * (class_fractions**3).sum() + chance**2)
    if variance <= 0:
        return False
    design_effect = 1 + 2 * excess / (row_count * (1 - chance))
    return bool(design_effect >= MIN_DESIGN_EFFECT and stats.norm.sf(excess / variance**0.5) < SIGNIFICANCE)


def _compute_subject_correlation(subjects: np.ndarray, ranks: np.ndarray) -> float:
    """Return the fraction of the variance of `ranks` that is due to differences between adjacent subjects.

    Comparing only adjacent values excludes a measurement on which `ranks` depends smoothly.
    """
    sizes = np.bincount(subjects)
    means = np.bincount(subjects, weights=ranks) / sizes
    within_variance = ((ranks - means[subjects]) ** 2).sum() / (len(ranks) - len(sizes))
    weights = 1 / (1 / sizes[:-1] + 1 / sizes[1:])
    # By chance alone, the squared difference of two means has the expectation within_variance / weight.
    excess_squares = np.diff(means) ** 2 - within_variance / weights
    return float(np.average(excess_squares, weights=weights) / (2 * ranks.var()))
