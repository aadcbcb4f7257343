"""Held-out data as a stream of batches that has each example exactly once.

Held-out data was not used to train or select the model. It can be a loader, a dataset, or a pair of arrays,
DataFrames, sparse matrices or lists. Inputs keep their type, which the model expects, and targets become
NumPy arrays. A hash of each example identifies the data in the certificate.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nflkit.certification.evaluation_set import DEFAULT_BATCH_SIZE, EvaluationSet, split_batch
from nflkit.exceptions import DataError
from nflkit.utils.validation import require

TABLE_BATCH_SIZE = 4096  # for DataFrames, where the overhead of a call dominates
HASH_BYTES = 8
Batch = tuple[Any, np.ndarray]  # inputs and targets


@dataclass(frozen=True)
class HoldoutData:
    """Examples in a fixed order.

    Attributes:
        source: A pair of inputs and targets, or a sequential loader.
        rows: Indices of the examples in the user's data, or None for an `IterableDataset`.
        source_size: Length of the user's data, or None for an `IterableDataset`.
    """

    source: tuple[Any, Any] | DataLoader
    rows: Sequence[int] | None = None
    source_size: int | None = None

    @classmethod
    def from_data(cls, data: Any) -> "HoldoutData":
        """Wrap a DataLoader, a Dataset or `(inputs, targets)`, ignoring shuffling and `drop_last`."""
        if isinstance(data, cls):
            return data
        if isinstance(data, tuple | list) and len(data) == 2:
            return cls._from_arrays(*data)
        if not isinstance(data, Dataset | DataLoader | list):
            raise DataError(
                f"data must be a DataLoader, a Dataset or (inputs, targets), got {type(data).__name__}."
            )
        loader = data if isinstance(data, DataLoader) else DataLoader(cast(Dataset, data), DEFAULT_BATCH_SIZE)
        generator = torch.Generator()  # so that evaluation does not advance the global RNG
        if isinstance(loader.dataset, IterableDataset):
            # No workers: each would yield every example unless the dataset shards itself.
            return cls(
                DataLoader(
                    loader.dataset, loader.batch_size, collate_fn=loader.collate_fn, generator=generator
                )
            )
        examples = EvaluationSet.from_data(loader)
        sequential_loader = DataLoader(
            examples.dataset,
            examples.batch_size,
            sampler=examples.rows,
            collate_fn=examples.collate,
            num_workers=examples.workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=examples.multiprocessing_context,
            generator=generator,
        )
        return cls(sequential_loader, examples.rows, len(examples.dataset))

    @classmethod
    def _from_arrays(cls, inputs: Any, targets: Any) -> "HoldoutData":
        row_count = _count_rows(inputs)
        target_count = _count_rows(targets)
        if row_count != target_count:
            raise DataError(
                f"data must have one target per input, got {row_count:,} inputs and {target_count:,} targets."
            )
        return cls((inputs, targets), range(row_count), row_count)

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield `(inputs, targets)`, and raise at the end if examples were lost or there were none."""
        example_count = 0
        for inputs, targets in self._iterate_source():
            target_array = convert_to_array(targets)
            example_count += len(target_array)
            yield inputs, target_array
        if example_count == 0:
            raise DataError("data must have at least 1 example, got 0.")
        if self.rows is not None and example_count != len(self.rows):
            raise DataError(
                f"The collate function must keep each example once, but turned {len(self.rows):,} into "
                f"{example_count:,}."
            )

    def _iterate_source(self) -> Iterator[tuple[Any, Any]]:
        if isinstance(self.source, DataLoader):
            yield from (split_batch(batch, "targets") for batch in self.source)
            return
        inputs, targets = (item.tocsr() if sparse.issparse(item) else item for item in self.source)
        batch_size = TABLE_BATCH_SIZE if isinstance(inputs, pd.DataFrame) else DEFAULT_BATCH_SIZE
        for start in range(0, _count_rows(targets), batch_size):
            rows = slice(start, start + batch_size)
            yield _slice_rows(inputs, rows), _slice_rows(targets, rows)

    def select_column(self, values: Any, key: str) -> np.ndarray | None:
        """Return the entries of `values`, which has one per row of the user's data, in iteration order."""
        if values is None:
            return None
        column = convert_to_array(values)
        expected_size = column.size if self.source_size is None else self.source_size
        require(
            column.shape == (expected_size,),
            key,
            f"must have one value per example of the dataset, of shape ({expected_size},), got shape "
            f"{column.shape}.",
        )
        return column if self.rows is None else column[np.asarray(self.rows, dtype=np.int64)]


def convert_to_array(values: Any) -> np.ndarray:
    """Convert a tensor, a sparse matrix or a sequence to a dense array on the host."""
    if isinstance(values, Tensor):
        is_half_precision = values.is_floating_point() and values.element_size() < 4
        return (values.float() if is_half_precision else values).numpy(force=True)
    if sparse.issparse(values):
        return values.toarray()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"Expected a rectangular array, got a ragged {type(values).__name__}.") from error
    # NumPy converts the numbers and NaNs in a list of strings to strings.
    return np.asarray(values, dtype=object) if array.dtype.kind == "U" else array


def hash_rows(values: Any, row_count: int) -> np.ndarray:
    """Return a uint64 hash of each example in the batch `values`. Exact copies have equal hashes."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return pd.util.hash_pandas_object(values, index=False, categorize=False).to_numpy()
    rows = _serialize_rows(values, row_count)
    digests = [hashlib.sha256(content).digest()[:HASH_BYTES] for content in rows]
    if len(digests) != row_count:
        raise DataError(f"A batch must have one input per target, got {len(digests)} and {row_count}.")
    return np.frombuffer(b"".join(digests), dtype="<u8")


def _serialize_rows(values: Any, row_count: int) -> Iterator[bytes]:
    """Return the bytes of each example of a batch.

    A sequence of tensors with `row_count` rows each is read as fields, and any other sequence as examples.
    """
    if isinstance(values, Mapping):
        return _serialize_fields([values[key] for key in sorted(values)], row_count)
    if sparse.issparse(values):
        return (row.indices.tobytes() + row.data.tobytes() for row in sparse.csr_matrix(values))
    if isinstance(values, Tensor | np.ndarray):
        return map(_serialize_example, convert_to_array(values))
    is_collated_tuple = all(isinstance(field, Tensor) and field.shape[:1] == (row_count,) for field in values)
    return _serialize_fields(values, row_count) if is_collated_tuple else map(_serialize_example, values)


def _serialize_fields(fields: Sequence[Any], row_count: int) -> Iterator[bytes]:
    """Represent each example by the hashes of its `fields`."""
    field_hashes = [hash_rows(field, row_count) for field in fields]
    return map(_serialize_example, np.column_stack(field_hashes))


def _serialize_example(example: Any) -> bytes:
    try:
        array = convert_to_array(example)
    except DataError:  # a ragged list
        return b",".join(map(_serialize_example, example))
    return repr(array.tolist()).encode() if array.dtype == object else array.tobytes()


def _count_rows(values: Any) -> int:
    if isinstance(values, Mapping):
        row_counts = {_count_rows(field) for field in values.values()}
        if len(row_counts) != 1:
            raise DataError(f"The fields of the inputs must have equal lengths, got {sorted(row_counts)}.")
        return row_counts.pop()
    if getattr(values, "shape", ()):
        return values.shape[0]
    if isinstance(values, list | tuple):
        return len(values)
    raise DataError(
        f"data's inputs and targets must be arrays, DataFrames or lists, got {type(values).__name__}."
    )


def _slice_rows(values: Any, rows: slice) -> Any:
    if isinstance(values, Mapping):
        return {key: _slice_rows(field, rows) for key, field in values.items()}
    return values.iloc[rows] if isinstance(values, pd.DataFrame | pd.Series) else values[rows]
