"""A text dataset, and a sampler that groups examples by length to reduce padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from nflkit.data.base import BatchedDataset

BATCHES_PER_POOL = 50  # sorted by length together; larger pools make the batches of all epochs similar
EPOCHS_PER_SEED = 2**20  # keeps runs with consecutive seeds from sharing their epochs' orders


@dataclass(frozen=True)
class TextDataset(BatchedDataset):
    """`texts` has shape `(n, 1)` or `(n, 2)`. A batch is `(one list of texts per column, labels)`."""

    texts: np.ndarray
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[list[str], Tensor]:
        return self.texts[index].tolist(), self.labels[index]

    def __getitems__(self, indices: list[int]) -> tuple[list[list[str]], Tensor]:
        return self.texts[indices].T.tolist(), self.labels[indices]

    def select(self, indices: Tensor) -> "TextDataset":
        return TextDataset(self.texts[indices.numpy()], self.labels[indices])


class LengthGroupedSampler(DistributedSampler):
    """Samples every example in each epoch, in an order that batches examples of similar length.

    All processes draw the same global batches of `batch_size * replica_count` examples, and each process
    takes its shard of them.

    Args:
        dataset: The examples.
        lengths: Length of each example, of shape `(n,)`.
        batch_size: Number of examples per batch in each process.
        seed: Random seed, which must be the same in all processes.
        replica_count: Number of processes.
        rank: Index of this process.
    """

    def __init__(
        self, dataset: TextDataset, lengths: Tensor, batch_size: int, seed: int, replica_count: int, rank: int
    ) -> None:
        super().__init__(dataset, replica_count, rank, seed=seed)
        self.lengths = lengths
        self.global_batch_size = batch_size * replica_count

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed * EPOCHS_PER_SEED + self.epoch)
        order = torch.randperm(len(self.lengths), generator=generator)
        order = order[torch.arange(self.total_size) % len(order)]  # pad to equal shards with duplicates
        partial_batch_start = len(order) - len(order) % self.global_batch_size
        order, partial_batch = order.tensor_split([partial_batch_start])

        pools = order.split(BATCHES_PER_POOL * self.global_batch_size)
        sorted_pools = [pool[self.lengths[pool].argsort(stable=True)] for pool in pools]
        batches = torch.cat(sorted_pools).view(-1, self.global_batch_size)
        batches = batches[torch.randperm(len(batches), generator=generator)]

        global_order = torch.cat([batches.flatten(), partial_batch])
        return iter(global_order[self.rank :: self.num_replicas].tolist())
