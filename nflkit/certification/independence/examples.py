"""A summary of a data set in bounded memory, on which all checks operate.

Every example keeps a hash, which finds exact copies, and a label. Only a sample keeps features, which the
checks for near copies and drift need: numeric values, or grayscale thumbnails of images. A field is one array
of a nested batch.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from nflkit.protocols import TableRows

MAX_SAMPLE_VALUES = 2**25
SAMPLE_BLOCK_SIZE = 64  # consecutive examples are sampled together, because copies are often adjacent
MAX_FEATURES = 1024
MAX_DENSE_COLUMNS = 4096  # a wider sparse matrix is projected, as its dense batches would be large
MIN_IMAGE_SIZE = 16
THUMBNAIL_SIZE = 32
MAX_IMAGE_CHANNELS = 4
TARGET_QUANTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True, eq=False)
class Examples:
    """A hash and a label for every example, and the features of a sample, all in the order of the source.

    Attributes:
        hashes: 64-bit hash of each example's inputs.
        labels: Class index of each example. Continuous targets are binned.
        sample: Ascending indices of the examples that have features.
        features: Shape `(len(sample), d)`, or `(len(sample), height, width)` for grayscale thumbnails.
        is_category: Whether each of the `d` features is unordered.
    """

    hashes: np.ndarray
    labels: np.ndarray
    sample: np.ndarray
    features: np.ndarray
    is_category: np.ndarray

    @property
    def has_images(self) -> bool:
        return self.features.ndim == 3

    def find_distinct_rows(self) -> np.ndarray:
        """Return the index in `features` of the first occurrence of each distinct example."""
        return np.flatnonzero(~pd.Index(self.hashes[self.sample]).duplicated())

    @classmethod
    def from_table(cls, table: TableRows) -> "Examples":
        columns = [column for column in table.columns if column.is_input]
        row_count = len(table.labels)
        frame = pd.DataFrame({index: column.values + 0.0 for index, column in enumerate(columns)})
        hashes = np.arange(row_count, dtype=np.uint64)
        if columns:
            hashes = pd.util.hash_pandas_object(frame, index=False).to_numpy()
        stride = 1 + frame.size // MAX_SAMPLE_VALUES
        sample = np.flatnonzero(_is_sampled(np.arange(row_count), stride))
        is_date = np.array([column.kind == "date" for column in columns], bool)
        is_category = np.array([column.kind != "number" for column in columns], bool)
        features = frame.iloc[sample].to_numpy(float) if columns else np.empty((row_count, 0))
        return cls(hashes, _encode_targets(table.labels), sample, features, is_category | is_date)

    @classmethod
    def from_batches(cls, batches: Iterable[tuple[Any, Any]]) -> "Examples":
        """Summarize `(inputs, targets)` batches in one pass."""
        summarizer = ExampleSummarizer()
        for inputs, targets in batches:
            summarizer.add_batch(inputs, targets)
        return summarizer.create_summary()


class ExampleSummarizer:
    """Builds `Examples` from a stream of batches.

    Call `add_batch` for each batch in order, and then `create_summary`.
    """

    def __init__(self) -> None:
        self._hashes = [np.empty(0, np.uint64)]
        self._targets: list[np.ndarray] = []
        self._sampler = _FeatureSampler()

    def add_batch(self, inputs: Any, targets: Any) -> None:
        target_array = _convert_to_array(targets)
        example_count = len(target_array)
        fields = _list_fields(inputs, example_count)
        self._hashes.append(_hash_rows(fields, example_count))
        is_scalar = target_array.size == example_count
        self._targets.append(
            target_array.flatten() if is_scalar else _hash_rows([target_array], example_count)
        )
        self._sampler.add_batch(_extract_features(fields, example_count))

    def create_summary(self) -> Examples:
        sample, features = self._sampler.concatenate_batches()
        labels = _encode_targets(np.concatenate(self._targets or [np.empty(0)]))
        is_category = np.zeros(features.shape[1], bool)
        return Examples(np.concatenate(self._hashes), labels, sample, features, is_category)


class _FeatureSampler:
    """Keeps evenly spaced blocks of a stream, and doubles their spacing when it exceeds the memory limit.

    Attributes:
        batches: The kept example indices and features. `add_batch` appends to them, and filters them again
            when it doubles `stride`.
        stride: One block in this many is kept.
        example_count: Number of examples that were added.
        value_count: Number of feature values in `batches`.
    """

    def __init__(self) -> None:
        self.batches: list[tuple[np.ndarray, np.ndarray]] = []
        self.stride = 1
        self.example_count = 0
        self.value_count = 0

    def add_batch(self, features: np.ndarray) -> None:
        indices = np.arange(len(features)) + self.example_count
        self.example_count += len(features)
        self._append_sampled(indices, features)
        if self.value_count > MAX_SAMPLE_VALUES:
            previous_batches = self.batches
            self.batches = []
            self.value_count = 0
            self.stride *= 2
            while previous_batches:
                self._append_sampled(*previous_batches.pop(0))

    def _append_sampled(self, indices: np.ndarray, features: np.ndarray) -> None:
        is_kept = _is_sampled(indices, self.stride)
        if is_kept.any():
            self.batches.append((indices[is_kept], features[is_kept]))
            self.value_count += self.batches[-1][1].size

    def concatenate_batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the features. Inputs whose shape varies between batches have no features."""
        if not self.batches:
            return np.empty(0, int), np.empty((0, 0))
        indices, features = zip(*self.batches, strict=True)
        sample = np.concatenate(indices)
        if len({batch.shape[1:] for batch in features}) > 1:
            return sample, np.empty((len(sample), 0))
        return sample, np.concatenate(features)


def _is_sampled(indices: np.ndarray, stride: int) -> np.ndarray:
    return indices // SAMPLE_BLOCK_SIZE % stride == 0


def _encode_targets(targets: np.ndarray) -> np.ndarray:
    """Return a class index for each target. Continuous targets are divided into quartiles."""
    if targets.dtype.kind == "f" and (targets % 1).any():
        targets = np.searchsorted(np.nanquantile(targets, TARGET_QUANTILES), targets)
    return pd.factorize(targets, use_na_sentinel=False)[0]


def _convert_to_array(values: Any) -> np.ndarray:
    """Return a dense array. A wide sparse matrix is randomly projected first."""
    if isinstance(values, Tensor):
        tensor = values.detach().cpu().to_dense()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if not sparse.issparse(values):
        return np.asarray(values)
    if values.shape[1] > MAX_DENSE_COLUMNS:
        values = values @ _create_projection(values.shape[1])
    return values.toarray()


@lru_cache(maxsize=1)
def _create_projection(column_count: int) -> sparse.csr_array:
    """Return a matrix that adds each column, with a random weight, to one of `MAX_FEATURES` features."""
    generator = np.random.default_rng(0)
    coordinates = (np.arange(column_count), generator.integers(MAX_FEATURES, size=column_count))
    weights = generator.normal(size=column_count)
    return sparse.csr_array((weights, coordinates), shape=(column_count, MAX_FEATURES))


def _list_fields(inputs: Any, example_count: int) -> list[np.ndarray]:
    """Return the arrays in a nested batch that have one row per example."""
    if isinstance(inputs, Mapping):
        inputs = [inputs[key] for key in sorted(inputs)]
    if isinstance(inputs, list | tuple) and not all(map(np.isscalar, inputs)):
        return [field for item in inputs for field in _list_fields(item, example_count)]
    array = _convert_to_array(inputs)
    return [array] if array.shape[:1] == (example_count,) else []


def _hash_rows(fields: list[np.ndarray], example_count: int) -> np.ndarray:
    """Hash each example. Without fields, the hashes are random, so that no two examples are equal."""
    if not fields:
        return np.random.default_rng().integers(2**64, size=example_count, dtype=np.uint64)
    rows_by_field = []
    for field in fields:
        rows = field.reshape(example_count, -1)
        if rows.dtype.kind == "f":
            rows = rows + 0  # converts -0.0 to 0.0
        elif rows.dtype.kind not in "biu":
            rows = pd.util.hash_array(rows.astype(str).astype(object).ravel()).reshape(rows.shape)
        rows_by_field.append(np.ascontiguousarray(rows).view(np.uint8))
    digests = [hashlib.sha256(row).digest()[:8] for row in np.concatenate(rows_by_field, axis=1)]
    return np.frombuffer(b"".join(digests), np.uint64)


def _extract_features(fields: list[np.ndarray], example_count: int) -> np.ndarray:
    """Return thumbnails of the first field of images, or else the flattened numeric fields."""
    numeric_fields = [field.astype(np.float32) for field in fields if field.dtype.kind in "biuf"]
    for field in numeric_fields:
        thumbnails = _create_thumbnails(torch.from_numpy(field))
        if thumbnails is not None:
            return thumbnails.nan_to_num().numpy()
    flat_fields = [field.reshape(example_count, -1) for field in numeric_fields]
    features = np.concatenate([np.empty((example_count, 0), np.float32), *flat_fields], axis=1)
    if features.shape[1] > MAX_FEATURES:
        return F.adaptive_avg_pool1d(torch.from_numpy(features), MAX_FEATURES).numpy()
    return features


def _create_thumbnails(images: Tensor) -> Tensor | None:
    """Return square grayscale thumbnails, or None if the shape is not that of a batch of images."""
    if images.ndim == 4 and images.shape[1] <= MAX_IMAGE_CHANNELS:
        images = images.mean(1)
    elif images.ndim == 4 and images.shape[3] <= MAX_IMAGE_CHANNELS:
        images = images.mean(3)
    if images.ndim != 3 or min(images.shape[1:]) < MIN_IMAGE_SIZE:
        return None
    return F.adaptive_avg_pool2d(images, min(THUMBNAIL_SIZE, *images.shape[1:]))
