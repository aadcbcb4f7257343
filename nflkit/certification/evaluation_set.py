"""The examples that a certificate is evaluated on: each once, in an order independent of the loader.

A bound needs every example exactly once, but a training loader shuffles, shards, pads and drops them.
`EvaluationSet` therefore keeps only the dataset, the indices that the sampler can draw and the collate
function, and builds a sequential loader of its own.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset

from nflkit import _compat
from nflkit.certification.losses import flatten_labels
from nflkit.exceptions import DataError
from nflkit.protocols import CertificationDataProvider
from nflkit.utils.device import pin_memory
from nflkit.utils.pytree import LABEL_KEYS

HASH_BATCH_SIZE = 64  # constant, because padding depends on the batch size
DEFAULT_BATCH_SIZE = 256
MAX_IN_PROCESS_BATCHES = 4  # so few batches do not justify starting worker processes


@runtime_checkable
class AssumptionProvider(Protocol):
    """A dataset that adds to the assumptions that a certificate states."""

    def get_certificate_assumptions(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class EvaluationSet:
    """A subset of a dataset, with the settings for loading it.

    Args:
        dataset: A map-style dataset.
        rows: Indices of the examples in `dataset`.
        collate: The loader's `collate_fn`, or None for the default.
        batch_size: Number of examples per batch.
        workers: Number of worker processes.
        prepare: Function that applies the batch transfer hooks. It must not augment.
        multiprocessing_context: The loader's `multiprocessing_context`.
    """

    dataset: Any
    rows: Sequence[int]
    collate: Callable | None = None
    batch_size: int = DEFAULT_BATCH_SIZE
    workers: int = 0
    prepare: Callable[[Any], Any] = lambda batch: batch
    multiprocessing_context: Any = None
    # The index of each batch that is being yielded, by the `id` of its inputs, for a cache of features.
    _batch_indices: dict[int, int] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_data(cls, data: Dataset | DataLoader, **options: Any) -> "EvaluationSet":
        """Create a set from `data`, ignoring a loader's shuffling, sharding, padding and `drop_last`."""
        dataset: Any = data.dataset if isinstance(data, DataLoader) else data
        if isinstance(dataset, torch_data.IterableDataset) or not isinstance(dataset, Dataset | list):
            raise DataError(
                f"Expected one map-style Dataset to count errors on, got {type(dataset).__name__}. "
                "Pass it as data=."
            )
        if not isinstance(data, DataLoader):
            return cls(dataset, _get_sampler_indices(None, dataset), **options)
        if data.batch_sampler is None:
            raise DataError(
                "Expected a DataLoader of single examples, got one with batch_size=None. "
                "Pass single examples as data=."
            )
        return cls(
            dataset,
            rows=_get_sampler_indices(data.batch_sampler, dataset),
            collate=data.collate_fn,
            batch_size=getattr(data.batch_sampler, "batch_size", DEFAULT_BATCH_SIZE),
            workers=data.num_workers,
            multiprocessing_context=data.multiprocessing_context,
            **options,
        )

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, indices: Tensor) -> "EvaluationSet":
        """Return the subset at `indices`, which refer to this set and not to `dataset`."""
        return replace(self, rows=[self.rows[index] for index in indices.tolist()])

    def _create_loader(self, batch_size: int) -> DataLoader:
        workers = self.workers if len(self) > MAX_IN_PROCESS_BATCHES * batch_size else 0
        generator = torch.Generator()  # so that evaluation does not advance the global RNG
        return DataLoader(
            self.dataset,
            batch_size,
            sampler=self.rows,
            collate_fn=self.collate,
            num_workers=workers,
            generator=generator,
            multiprocessing_context=self.multiprocessing_context if workers else None,
        )

    def iterate_target_batches(self, device: torch.device) -> Iterator[tuple[Any, Tensor]]:
        """Yield `(inputs, targets)` on `device`, with floating-point tensors as float32."""
        is_cuda = device.type == "cuda"

        def convert_tensor(tensor: Tensor) -> Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else None
            return tensor.to(device, dtype, non_blocking=is_cuda)

        for index, batch in enumerate(self._create_loader(self.batch_size)):
            if is_cuda:
                batch = apply_to_collection(batch, Tensor, pin_memory, allow_frozen=True)
            batch = apply_to_collection(self.prepare(batch), Tensor, convert_tensor)
            inputs, targets = split_batch(batch)
            if not isinstance(targets, Tensor):
                raise DataError(f"A batch's labels must be a Tensor, got {type(targets).__name__}.")
            self._batch_indices[id(inputs)] = index
            try:
                yield inputs, targets
            finally:
                self._batch_indices.pop(id(inputs), None)

    def iterate_batches(self, device: torch.device) -> Iterator[tuple[Any, Tensor]]:
        """Yield `(inputs, labels)` on `device`, with one int64 class label per example.

        On an accelerator, a fractional label after the first batch raises only after the last batch, so that
        the host does not synchronize for each batch.
        """
        fractional_count: Tensor | int = 0
        for index, (inputs, targets) in enumerate(self.iterate_target_batches(device)):
            labels = flatten_labels(targets)
            if labels.is_floating_point():
                fractional_count = fractional_count + (labels != labels.long()).sum()
                if (index == 0 or device.type == "cpu") and fractional_count:
                    break
            yield inputs, labels.long()
        if fractional_count:
            raise DataError(
                f"Expected one class index per example, got {int(fractional_count):,} fractional label(s)."
            )

    def get_assumptions(self) -> list[str]:
        if isinstance(self.dataset, AssumptionProvider):
            return list(self.dataset.get_certificate_assumptions())
        return []

    def get_batch_index(self, inputs: Any) -> int | None:
        """Return the index of the batch that `iterate_batches` is yielding, if `inputs` is that object."""
        return self._batch_indices.get(id(inputs))

    def compute_sha256(self) -> str:
        """Hash each field of the batches in a stream of its own, and then the digests of those streams."""
        hashers: dict[int, Any] = {}
        for batch in self._create_loader(HASH_BATCH_SIZE):
            for index, (kind, content) in enumerate(_serialize_fields(batch)):
                hashers.setdefault(index, hashlib.sha256(kind.encode())).update(content)
        return hashlib.sha256(b"".join(hasher.digest() for hasher in hashers.values())).hexdigest()


def get_certification_loaders(datamodule: Any) -> tuple[Any, Any] | None:
    """Return the loaders of the counted and test examples, or None if `datamodule` has none."""
    return datamodule.certification_loaders() if isinstance(datamodule, CertificationDataProvider) else None


def _get_sampler_indices(sampler: Any, dataset: Any) -> Sequence[int]:
    """Return the indices that `sampler` draws from. Other indices could be the prior's training data."""
    if type(sampler) is torch_data.BatchSampler:
        return _get_sampler_indices(sampler.sampler, dataset)
    if sampler is None:
        return range(len(dataset))
    if isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, torch_data.DistributedSampler):
        wrapped = _compat.get_wrapped_sampler(sampler)
        if wrapped is None:
            return _get_sampler_indices(None, sampler.dataset)
        return _get_sampler_indices(wrapped, dataset)
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().tolist()
    indices = sampler.indices if isinstance(sampler, torch_data.SubsetRandomSampler) else sampler
    is_sequence = isinstance(indices, Sequence | np.ndarray | Tensor)
    if is_sequence and all(np.ndim(index) == 0 for index in indices[:1]):
        return sorted({int(index) % len(dataset) for index in indices})
    raise DataError(
        f"The set of indices that a {type(sampler).__name__} draws from is not known. "
        "Pass its examples as data=."
    )


def _serialize_fields(batch: Any) -> Iterator[tuple[str, bytes]]:
    """Yield the type descriptor and the bytes of each field of `batch`."""
    if isinstance(batch, Tensor):
        byte_tensor = batch.cpu().contiguous().view(-1).view(torch.uint8)
        yield f"{batch.dtype}{tuple(batch.shape[1:])}", byte_tensor.numpy().tobytes()
    elif isinstance(batch, Mapping):
        yield from _serialize_fields([batch[key] for key in sorted(batch)])
    elif isinstance(batch, list | tuple) and not all(isinstance(item, str | int | float) for item in batch):
        for item in batch:
            yield from _serialize_fields(item)
    else:
        yield "text", repr(batch).encode()


def split_batch(batch: Any, target_noun: str = "labels") -> tuple[Any, Any]:
    """Return `(inputs, targets)`. Targets are removed from the inputs, so the model cannot read them.

    Args:
        batch: A pair, or a mapping with one of `LABEL_KEYS`.
        target_noun: What the error message calls the targets.
    """
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return batch[0], batch[1]
    target_keys = [key for key in LABEL_KEYS if key in batch] if isinstance(batch, Mapping) else []
    if not target_keys:
        raise DataError(
            f"A batch must be (inputs, {target_noun}), or a mapping with one of the keys "
            f"{', '.join(LABEL_KEYS)}, got {type(batch).__name__}."
        )
    inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
    if len(inputs) == 1:
        (inputs,) = inputs.values()
    return inputs, batch[target_keys[0]]
