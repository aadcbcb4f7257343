"""The data loader for one epoch: a new rollout, iterated in minibatches for several passes.

A rollout is a fixed number of steps in each environment under the current policy. Iterating the loader
collects a new one only if the optimizer has stepped since the last. So a callback that inspects a batch costs
no environment steps, and no rollout is older than the policy.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ADVANTAGE_EPSILON = 1e-8


class Experience(NamedTuple):
    """One row per environment step. `log_probs` and `values` come from the policy that collected it."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    def select_steps(self, indices: Tensor) -> "Experience":
        return Experience(*(column[indices] for column in self))


class _CachedRollout(NamedTuple):
    """A rollout, and the number of optimizer steps that preceded it."""

    update_count: int
    experience: Experience


@dataclass
class RolloutLoader:
    """Iterates over the shuffled microbatches of one rollout, `pass_count` times.

    It defines `__len__` so that Lightning does not prefetch the next rollout before the last update.

    Attributes:
        collect_rollout: Function that collects one rollout.
        get_update_count: Function that returns the number of optimizer steps taken. A cached rollout is
            reused only while that number is unchanged.
        pass_count: Number of passes over each rollout.
        minibatch_count: Number of minibatches per pass.
        microbatch_count: Number of batches that each minibatch is split into for gradient accumulation.
        batch_size: Size of a microbatch. Batches are smaller when reset-only steps have been dropped.
        seed: Base seed for shuffling.
        _latest: The cached rollout, which `__iter__` replaces.
    """

    collect_rollout: Callable[[], Experience]
    get_update_count: Callable[[], int]
    pass_count: int
    minibatch_count: int
    microbatch_count: int
    batch_size: int
    seed: int
    _latest: _CachedRollout | None = None

    def __len__(self) -> int:
        return self.pass_count * self.minibatch_count * self.microbatch_count

    def __iter__(self) -> Iterator[Experience]:
        update_count = self.get_update_count()
        if self._latest is None or self._latest.update_count != update_count:
            self._latest = None  # free the previous rollout before allocating the next
            self._latest = _CachedRollout(update_count, self.collect_rollout())
        experience = self._latest.experience
        step_count = len(experience.actions)
        generator = torch.Generator().manual_seed(self.seed + update_count)
        permutations = [torch.randperm(step_count, generator=generator) for _ in range(self.pass_count)]
        for permutation in torch.stack(permutations).to(experience.actions.device):
            for minibatch_indices in permutation.tensor_split(self.minibatch_count):
                yield from self._iterate_microbatches(experience, minibatch_indices)

    def _iterate_microbatches(
        self, experience: Experience, minibatch_indices: Tensor
    ) -> Iterator[Experience]:
        """Yield the microbatches of one minibatch, with advantages standardized over the whole minibatch."""
        advantages = experience.advantages[minibatch_indices]
        advantages = (advantages - advantages.mean()) / (advantages.std() + ADVANTAGE_EPSILON)
        index_chunks = minibatch_indices.tensor_split(self.microbatch_count)
        advantage_chunks = advantages.tensor_split(self.microbatch_count)
        for indices, chunk_advantages in zip(index_chunks, advantage_chunks, strict=True):
            microbatch = experience.select_steps(indices)
            yield microbatch._replace(advantages=chunk_advantages)
