"""The two ways in which a monitor obtains examples without advancing the user's loaders and samplers.

If the indices that a loader draws from are known, the monitor reads the dataset itself. Otherwise it keeps
copies of the first batches that the Trainer processes.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from nflkit import _compat
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.exceptions import DataError
from nflkit.utils.pytree import list_tensors, map_tensors

_KNOWN_PACKAGES = ("builtins", "lightning", "nflkit", "numpy", "pytorch_lightning", "torch")


def is_indexable(loader: Any) -> bool:
    """Whether the batches of `loader` can be rebuilt from its dataset, its indices and its `collate_fn`."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, DistributedSampler) and _compat.get_wrapped_sampler(sampler) is not None:
        sampler = _compat.get_wrapped_sampler(sampler)
    # A user's subclass of a known sampler may yield other indices than its base class.
    if type(sampler).__module__.partition(".")[0] not in _KNOWN_PACKAGES:
        return False
    try:
        EvaluationSet.from_data(loader)
    except DataError:
        return False
    return True


def iterate_loaders(loaders: Any) -> Iterator[Any]:
    """Yield the leaves of a possibly nested collection of loaders."""
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        for item in loaders:
            yield from iterate_loaders(item)
    else:
        yield loaders


class BatchRecorder:
    """Keeps CPU copies of the batches that it receives, until they hold `example_count` examples."""

    def __init__(self, example_count: int) -> None:
        self.batches: list[Any] = []
        self._missing_count = example_count

    def record_batch(self, batch: Any) -> None:
        if self._missing_count <= 0:
            return
        self.batches.append(map_tensors(_copy_to_cpu, batch))
        lengths = (len(tensor) for tensor in list_tensors(batch) if tensor.ndim)
        self._missing_count -= next(lengths, 1)

    def stop_recording(self) -> None:
        """Ignore later batches, which may repeat the recorded examples."""
        if self.batches:
            self._missing_count = 0


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    # A clone of an inference tensor, as validation may create, is an ordinary tensor only outside that mode.
    with torch.inference_mode(False):
        return tensor.detach().to("cpu", copy=True)
