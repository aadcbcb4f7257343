"""Nearest neighbors of a sample of examples. Images are compared under flips, shifts and crops.

The search is exhaustive, from a sample of queries to all reference examples. Each reference example is one
point: its scaled continuous features, or a descriptor (a pooled, normalized crop) of the center of its image.
A query image has many variants, which are the descriptors of its transformed crops, and its distance to a
point is that of its nearest variant.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nflkit.certification.independence.examples import Examples

NEIGHBOR_COUNT = 64
MIN_EXAMPLES = 40
MIN_QUERIES = 128
MAX_QUERIES = 1000
MAX_COMPARISONS = 10**8  # reduces the number of queries on large data, down to MIN_QUERIES
CHUNK_COMPARISONS = 2**23
MIN_CONTINUOUS_VALUES = 13
MIN_WIDE_FEATURES = 64
MAX_SCALED_VALUE = 50
STATISTICS_ROWS = 20_000
DESCRIPTOR_SIZE = 8
# (side as a fraction of the thumbnail's, stride in pixels) of the windows of a query. The first is the side
# of the central window, with which they are compared.
WINDOWS = ((0.75, 1), (0.66, 2), (0.56, 3))


@dataclass(frozen=True, eq=False)
class Neighbors:
    """The nearest reference examples of each query.

    Attributes:
        queries: Example index of each query, of shape `(q,)`.
        indices: Example indices of the neighbors, nearest first, of shape `(q, k)`.
        distances: Their distances, of shape `(q, k)`.
        offsets: Their scaled features minus the query's, of shape `(q, k, d)`, or None for images.
    """

    queries: np.ndarray
    indices: np.ndarray
    distances: np.ndarray
    offsets: np.ndarray | None


def find_neighbors(reference: Examples, test: Examples | None = None) -> Neighbors | None:
    """Search the distinct `reference` examples for the neighbors of `test` examples, or else of each other.

    Returns:
        The neighbors, or None if there are too few examples or no continuous features.
    """
    source = test or reference
    rows = reference.find_distinct_rows()
    source_rows = source.find_distinct_rows() if test else rows
    has_same_shape = source.features.shape[1:] == reference.features.shape[1:]
    if len(rows) < MIN_EXAMPLES or len(source_rows) == 0 or not has_same_shape:
        return None
    comparisons_per_query = len(rows) * (DESCRIPTOR_SIZE**2 if reference.has_images else 1)
    query_count = max(MIN_QUERIES, min(MAX_QUERIES, MAX_COMPARISONS // comparisons_per_query))
    query_indices = np.random.default_rng(0).permutation(len(source_rows))[:query_count]
    query_features = source.features[source_rows[query_indices]]
    if reference.has_images:
        points = _describe_central_windows(torch.from_numpy(reference.features))[torch.from_numpy(rows)]
        variants = _describe_variants(torch.from_numpy(query_features))
    else:
        points, query_points = _scale_features(
            reference.features[rows], query_features, reference.is_category
        )
        variants = (query_points if test else points[torch.from_numpy(query_indices)])[:, None]
    if points.shape[1] == 0:
        return None
    indices, distances = _search_points(points, variants, None if test else query_indices)
    offsets = None if reference.has_images else (points[indices] - variants).numpy()
    queries = source.sample[source_rows[query_indices]]
    return Neighbors(queries, reference.sample[rows[indices.numpy()]], distances.numpy(), offsets)


def _search_points(points: Tensor, variants: Tensor, own_indices: np.ndarray | None) -> tuple[Tensor, Tensor]:
    """Return the indices and distances of the `points` `(n, d)` nearest to any of `variants` `(q, v, d)`."""
    neighbor_count = min(NEIGHBOR_COUNT, len(points) // 2)
    half_norms = points.square().sum(1) / 2
    chunk_size = max(1, CHUNK_COMPARISONS // (len(points) * variants.shape[1]))
    index_chunks = []
    distance_chunks = []
    for start in range(0, len(variants), chunk_size):
        chunk = variants[start : start + chunk_size]
        # The nearest point maximizes x·p − |p|²/2, because the variants x of a query have equal norms.
        scores = (chunk @ points.T).amax(1) - half_norms  # (queries, variants, n) -> (queries, n)
        if own_indices is not None:
            own_columns = torch.from_numpy(own_indices[start : start + chunk_size])
            scores[torch.arange(len(chunk)), own_columns] = -torch.inf
        indices = scores.topk(neighbor_count).indices
        # The scores lose small distances to cancellation, so those are computed again in float64.
        distances, order = torch.cdist(chunk.double(), points[indices].double()).amin(1).sort()
        index_chunks.append(indices.gather(1, order))
        distance_chunks.append(distances)
    return torch.cat(index_chunks), torch.cat(distance_chunks)


def _scale_features(
    features: np.ndarray, queries: np.ndarray, is_category: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Scale and dequantize the continuous features of both arrays. Discrete ones form clusters by nature."""
    generator = np.random.default_rng(0)
    statistics_rows = generator.permutation(len(features))[:STATISTICS_ROWS]
    is_wide = (~is_category).sum() >= MIN_WIDE_FEATURES
    columns = []
    for index in np.flatnonzero(~is_category):
        observed = features[statistics_rows, index]
        observed = observed[np.isfinite(observed)].astype(float)
        distinct_values = np.unique(observed)
        is_continuous = len(distinct_values) >= MIN_CONTINUOUS_VALUES
        if not is_continuous and not (is_wide and len(distinct_values) > 1):
            continue
        low, median, high = np.quantile(distinct_values, [0.1, 0.5, 0.9])
        values = np.concatenate([features[:, index], queries[:, index]]) - median
        values = np.nan_to_num(values, posinf=0, neginf=0)
        if is_continuous and len(distinct_values) < 0.9 * len(observed):
            values += np.median(np.diff(distinct_values)) * generator.uniform(-0.5, 0.5, len(values))
        columns.append((values / (high - low)).clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE).astype(np.float32))
    matrix = np.array(columns, np.float32).reshape(len(columns), len(features) + len(queries))
    points = torch.from_numpy(matrix.T.copy())
    return points[: len(features)], points[len(features) :]


def _describe_windows(windows: Tensor) -> Tensor:
    """Pool and normalize windows of shape `(n, side, side)`, which removes brightness and contrast."""
    descriptors = F.adaptive_avg_pool2d(windows, DESCRIPTOR_SIZE).flatten(1)
    return F.normalize(descriptors - descriptors.mean(1, keepdim=True), eps=1e-4)


def _describe_central_windows(images: Tensor) -> Tensor:
    side = round(WINDOWS[0][0] * images.shape[1])
    start = (images.shape[1] - side) // 2
    return _describe_windows(images[:, start : start + side, start : start + side])


def _describe_variants(images: Tensor) -> Tensor:
    """Return descriptors `(n, variants, d)` of the images' windows, mirror images and quarter turns."""
    size = images.shape[1]
    descriptors = []
    for view in (images, images.flip(2)):
        descriptors += [_describe_central_windows(view.rot90(turns, (1, 2))) for turns in (1, 2, 3)]
        for fraction, stride in WINDOWS:
            side = round(fraction * size)
            for top, left in itertools.product(range(0, size - side + 1, stride), repeat=2):
                descriptors.append(_describe_windows(view[:, top : top + side, left : left + side]))
    return torch.stack(descriptors, 1)
