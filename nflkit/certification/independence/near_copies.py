"""Detection of noisy copies, augmented images, repeated subjects and interpolated examples by geometry.

The checks use the nearest neighbors of the queries, a random sample of the examples. Near copies form a
cluster: a few neighbors that are much closer than the next one, and share a label. Interpolated examples are
collinear with two of their neighbors. Either is a finding only if it is significantly more frequent than
among independent examples.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from nflkit.certification.independence.neighbor_search import Neighbors
from nflkit.certification.independence.report import Check, Finding

SIGNIFICANCE = 1e-4
MIN_DISTANCE = 1e-6
GAP_THRESHOLD = 4.0  # independent examples exceed it with probability at most exp(-4)·π²/6, about 3%
MIN_GAP_RATIO = 1.25
CHANCE_FRACTION = 0.06
MIN_CLUSTERED_FRACTION = 0.15
MAX_CLASS_FRACTION = 0.25  # a cluster with more of its class is the class itself
MIN_PURE_FRACTION = 0.6
MIN_LABEL_AGREEMENT = 0.98
ANGLE_NEIGHBOR_COUNT = 16
COLLINEAR_ANGLE = 0.02  # radians
MARGIN_ANGLE = 0.1
MIN_SEGMENT_FEATURES = 3  # sparse or discrete examples lie on lines along one or two axes by nature
MIN_AXIS_COMPONENT = 0.02
MIN_COLLINEAR_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Clusters:
    """For each query in a cluster: its index, its nearest neighbor, and the first neighbor outside."""

    queries: np.ndarray
    inside: np.ndarray
    outside: np.ndarray
    query_count: int

    @property
    def fraction(self) -> float:
        return len(self.queries) / self.query_count

    @property
    def is_frequent(self) -> bool:
        return _exceeds_chance(len(self.queries), self.query_count, MIN_CLUSTERED_FRACTION)


def find_clusters(neighbors: Neighbors, labels: np.ndarray) -> Clusters:
    """Find the queries whose nearest neighbors are separated from the others by a gap.

    Among independent examples of local dimension m, the values `m·j·log(r[j+1] / r[j])` of the sorted
    distances r are independent and standard exponential. A cluster of j neighbors makes the j-th an outlier.

    Args:
        neighbors: The result of the search.
        labels: Class index of each reference example.
    """
    log_ratios = np.diff(np.log(neighbors.distances + MIN_DISTANCE))  # (queries, neighbors − 1)
    sizes = np.arange(1, log_ratios.shape[1] + 1)
    gaps = sizes * log_ratios
    # The median of a standard exponential variable is ln 2, which gives an estimate of m.
    dimensions = math.log(2) / np.median(gaps, axis=1, keepdims=True).clip(min=MIN_DISTANCE)
    if neighbors.offsets is not None:  # the tied distances of a regular grid would inflate the estimate
        dimensions = dimensions.clip(max=neighbors.offsets.shape[2])
    scores = dimensions * gaps - 2 * np.log(sizes)
    class_sizes = np.bincount(labels)[labels[neighbors.indices[:, :1]]]
    is_eligible = (log_ratios >= math.log(MIN_GAP_RATIO)) & (sizes <= MAX_CLASS_FRACTION * class_sizes)
    scores[~is_eligible] = -np.inf
    rows = np.flatnonzero(scores.max(1) > GAP_THRESHOLD)
    outside = neighbors.indices[rows, scores[rows].argmax(1) + 1]
    return Clusters(neighbors.queries[rows], neighbors.indices[rows, 0], outside, len(scores))


def check_near_copies(clusters: Clusters, labels: np.ndarray) -> Check:
    """Check whether many examples form small clusters that share their labels."""
    name = "near copies"
    matches_inside = labels[clusters.queries] == labels[clusters.inside]
    matches_outside = labels[clusters.queries] == labels[clusters.outside]
    inside_only_count = int((matches_inside & ~matches_outside).sum())
    outside_only_count = int((matches_outside & ~matches_inside).sum())
    # Sign test of whether the neighbor inside shares the label more often than the one outside.
    p_value = stats.binom.sf(inside_only_count - 1, inside_only_count + outside_only_count, 0.5)
    # Where the classes are easy to separate, neighbors outside a cluster share its label too.
    is_mostly_pure = clusters.fraction >= MIN_PURE_FRACTION and matches_inside.mean() > MIN_LABEL_AGREEMENT
    if not clusters.is_frequent or not (p_value < 100 * SIGNIFICANCE or is_mostly_pure):
        return Check(name, f"{clusters.query_count:,} sampled examples show no clusters with shared labels.")
    description = (
        f"About {clusters.fraction:.0%} of the examples are much closer to a few others than to the rest, "
        "and share their labels, as augmented copies or repeated measurements of one subject do."
    )
    return Check.from_finding(name, Finding("near_copies", description, "--group"))


def check_interpolation(offsets: np.ndarray) -> Check:
    """Check whether many queries lie on a line with two of their neighbors, given `Neighbors.offsets`."""
    name = "interpolated examples"
    offsets = offsets[:, :ANGLE_NEIGHBOR_COUNT].astype(float)  # (queries, neighbors, features)
    directions = offsets / np.linalg.norm(offsets, axis=2, keepdims=True).clip(min=MIN_DISTANCE)
    first, second = np.triu_indices(offsets.shape[1], 1)
    cosines = np.abs(directions @ directions.transpose(0, 2, 1))[:, first, second]  # (queries, pairs)
    is_oblique = (np.abs(directions) > MIN_AXIS_COMPONENT).sum(2) >= MIN_SEGMENT_FEATURES
    is_collinear = cosines > math.cos(COLLINEAR_ANGLE)
    # Data of a low intrinsic dimension has more angles in the margin than below it, or only collinear ones.
    is_in_margin = (cosines > math.cos(MARGIN_ANGLE)) & ~is_collinear
    has_segment = (is_collinear & is_oblique[:, first]).any(1) & (is_collinear.mean(1) < 0.5)
    is_interpolated = has_segment & (2 * is_in_margin.sum(1) < is_collinear.sum(1))
    if not _exceeds_chance(int(is_interpolated.sum()), len(offsets), MIN_COLLINEAR_FRACTION):
        return Check(name, f"{len(offsets):,} sampled examples show no interpolation between neighbors.")
    description = (
        f"About {is_interpolated.mean():.0%} of the examples lie on a line with two others, as after "
        "oversampling with SMOTE."
    )
    return Check.from_finding(name, Finding("interpolation", description, "--group"))


def _exceeds_chance(count: int, total: int, min_fraction: float) -> bool:
    """Return whether `count / total` reaches `min_fraction` and is significantly above chance."""
    p_value = stats.binom.sf(count - 1, total, CHANCE_FRACTION)
    return bool(count >= min_fraction * total and p_value < SIGNIFICANCE)
