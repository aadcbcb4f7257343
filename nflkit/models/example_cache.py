"""A per-example cache for the outputs of a frozen function."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor

ACCELERATOR_ROWS_PER_CHUNK = 64  # limits the size of the int64 products while hashing


class ExampleCache:
    """Keys examples by a hash of their content, so it works with any data loader.

    No entries are added once the cache would exceed `max_gigabytes`.
    """

    def __init__(self, max_gigabytes: float) -> None:
        self.max_gigabytes = max_gigabytes
        self._results: dict[int, Tensor] = {}
        self._state: Hashable = None
        self._size_bytes = 0

    def __reduce__(self) -> tuple:
        return ExampleCache, (self.max_gigabytes,)  # a copy starts empty

    def __len__(self) -> int:
        return len(self._results)

    @torch.no_grad()
    def apply(self, function: Callable[[Tensor], Tensor], inputs: Tensor, state: Hashable) -> Tensor:
        """Return `function(inputs)`, computing only the rows that are not cached.

        Args:
            function: Function that maps `(n, ...)` inputs to `(n, ...)` outputs, row by row.
            inputs: The batch.
            state: Everything else that the result depends on. A change of `state` clears the cache.
        """
        state = (state, inputs.shape[1:], inputs.dtype)
        if state != self._state:
            self._results = {}
            self._size_bytes = 0
            self._state = state
        keys = _hash_rows(inputs)
        results = {row: self._results[key] for row, key in enumerate(keys) if key in self._results}
        missing_rows = [row for row in range(len(keys)) if row not in results]
        if missing_rows:
            for row, result in zip(missing_rows, function(inputs[missing_rows]), strict=True):
                results[row] = result
                self._store_result(keys[row], result)
        rows = [results[row].to(inputs.device, non_blocking=True) for row in range(len(keys))]
        return torch.stack(rows)

    def _store_result(self, key: int, result: Tensor) -> None:
        if self._size_bytes + result.nbytes <= self.max_gigabytes * 2**30:
            self._results[key] = result.to("cpu", copy=True)
            self._size_bytes += result.nbytes


def _hash_rows(inputs: Tensor) -> list[int]:
    """Hash each row on its device, as a randomly weighted sum of its bit patterns modulo 2⁶⁴."""
    int32_view = inputs.float().flatten(1).view(torch.int32)
    multipliers = _get_hash_multipliers(int32_view.shape[1], inputs.device)
    rows_per_chunk = 1 if inputs.is_cpu else ACCELERATOR_ROWS_PER_CHUNK
    hashes = [(rows * multipliers).sum(dim=1) for rows in int32_view.split(rows_per_chunk)]
    return torch.cat(hashes).tolist()


@lru_cache(maxsize=4)
def _get_hash_multipliers(element_count: int, device: torch.device) -> Tensor:
    int64 = torch.iinfo(torch.int64)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(int64.min, int64.max, (element_count,), generator=generator).to(device)
