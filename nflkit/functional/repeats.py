"""Detection of augmentation, by counting the inputs of the second epoch that the first also had."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

MAX_HASHED_BATCHES = 128
MAX_HASHED_EXAMPLES = 8192
MAX_HASHED_VALUES = 4096  # of each example
MIN_EXPECTED_REPEATS = 3
HASH_MULTIPLIER = 0x9E3779B1  # 2³² divided by the golden ratio


def hash_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Return one int64 for each example, which is equal for examples with equal rows in all `tensors`."""
    hashes = []
    for tensor in tensors:
        rows = tensor.detach().reshape(len(tensor), -1)
        stride = max(1, math.ceil(rows.shape[1] / MAX_HASHED_VALUES))
        bits = rows[:, ::stride].float().contiguous().view(torch.int32)
        multipliers = (torch.arange(bits.shape[1], device=bits.device) * HASH_MULTIPLIER + 1) ** 3
        hashes.append((bits * multipliers).sum(1))
    return torch.stack(hashes).sum(0)


@dataclass
class RepeatCounter:
    """Hashes the first batches of two epochs, and compares their matches with those of unchanged inputs.

    Attributes:
        repeat_rate: Estimated share of the inputs that repeat exactly. It is 0 until the second epoch has
            ended, and if the hashed batches are too small a part of the data to tell.
        is_finished: Whether both epochs have ended.
        hashes: The hashes of this epoch's batches, on their device.
        first_epoch_hashes: The hashes of the first epoch, during the second.
    """

    repeat_rate: float = 0.0
    is_finished: bool = False
    hashes: list[Tensor] = field(default_factory=list)
    first_epoch_hashes: Tensor | None = None

    @property
    def needs_inputs(self) -> bool:
        if self.is_finished or len(self.hashes) >= MAX_HASHED_BATCHES:
            return False
        return sum(map(len, self.hashes)) < MAX_HASHED_EXAMPLES

    def record_inputs(self, inputs: Sequence[Tensor]) -> None:
        self.hashes.append(hash_rows(inputs))

    def finish_epoch(self, example_count: int) -> None:
        """End an epoch of `example_count` examples, over all processes."""
        if not self.hashes:
            return
        # An epoch that was resumed in its middle may have repeated its first batches.
        hashes = torch.cat([batch_hashes.cpu() for batch_hashes in self.hashes]).unique()
        self.hashes = []
        if self.first_epoch_hashes is None:
            self.first_epoch_hashes = hashes
            return
        expected_count = len(hashes) * len(self.first_epoch_hashes) / example_count
        if expected_count >= min(MIN_EXPECTED_REPEATS, example_count):
            repeat_count = int(torch.isin(hashes, self.first_epoch_hashes.cpu()).sum())
            self.repeat_rate = min(1.0, repeat_count / expected_count)
        self.first_epoch_hashes = None
        self.is_finished = True

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"hashes": list(self.hashes)}
