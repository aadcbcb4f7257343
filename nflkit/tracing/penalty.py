"""Evaluation of a penalty on traced steps, without side effects on the model or on the random streams.

A *traced step* is a training step whose module and function calls were recorded. A *replay* repeats the calls
that produced its prediction, on other inputs. A penalty is a function of such a step, and may replay it any
number of times.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nflkit.exceptions import UnsupportedModelError
from nflkit.tracing.checks import check_checkpointing, check_replay, check_single_example
from nflkit.tracing.recomputation import RecomputationGuard
from nflkit.tracing.replay import Replay
from nflkit.tracing.step import Step, StepHistory
from nflkit.utils.module_state import disable_logging, disable_side_effects
from nflkit.utils.random import fork_torch_rng

PenaltyFunction = Callable[[Step], Tensor]


def derive_batch_seed(seed_key: str, rank: int, batch_index: int) -> int:
    """Return a seed that depends only on the arguments and on the seed of the run.

    A re-evaluated closure and a resumed run therefore sample the same random numbers.
    """
    entropy = [torch.initial_seed(), rank, batch_index, *seed_key.encode()]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class PenaltyEvaluator:
    """Evaluates a penalty on the steps of one training run, and validates the model on the first.

    Args:
        name: Name of the penalty's owner, for error messages.

    Attributes:
        is_validated: Whether the first penalty has passed the checks. The `compute_penalty` call that runs
            them sets this and the next two attributes, which then stay constant.
        disable_noise: Whether replays must omit Gaussian noise and functional dropout. Pass it to `Step`.
        is_checkpointed: Whether activation checkpointing may recompute the penalty's forward passes.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_validated = False
        self.disable_noise = False
        self.is_checkpointed = False
        self._history = StepHistory()
        self._guard: RecomputationGuard | None = None

    def compute_penalty(
        self, function: PenaltyFunction, step: Step, loss: Tensor, seed: int, world_size: int
    ) -> Tensor:
        """Compute the penalty of one step.

        Args:
            function: The penalty as a function of the step.
            step: The traced step.
            loss: The step's loss, to which the caller adds the penalty.
            seed: Seed of torch's random numbers during `function`.
            world_size: Number of training processes.

        Returns:
            The scalar penalty.
        """
        compute_isolated_penalty = partial(self.call_isolated, function, step, loss, seed)
        penalty = compute_isolated_penalty()
        if not self.is_validated:
            self._check_penalty(penalty)
            replay = step.replay if step.has_replay else None
            if replay is not None:
                with fork_torch_rng(seed, loss.device), disable_logging(step.module):
                    self._check_replay(replay, step.module)
                self.disable_noise = replay.disable_noise
            if self.disable_noise:  # the first result included the noise
                penalty = compute_isolated_penalty()
            self.is_checkpointed = check_checkpointing(penalty, replay, world_size)
            self.is_validated = True
        if self.is_checkpointed:
            self._guard = step.recomputation_guard
            self._guard.register_hooks(loss, penalty)
        return penalty

    def call_isolated(self, function: Callable[[Step], Any], step: Step, loss: Tensor, seed: int) -> Any:
        """Return `function(step)`, leaving running statistics, logs and random streams unchanged."""
        step.loss = loss
        step.seed = seed
        step.history = self._history
        with (
            fork_torch_rng(seed, loss.device),
            disable_side_effects(step.module),
            disable_logging(step.module),
        ):
            return function(step)

    def restore_model(self) -> None:
        """Re-enable the model's dropout and running statistics if a backward pass failed midway."""
        if self._guard is not None:
            self._guard.close()

    def _check_replay(self, replay: Replay, module: nn.Module) -> None:
        check_replay(replay, module)
        if replay.recorded_batch_size == 1 and self._history.example_pairer is not None:
            check_single_example(replay, module)

    def _check_penalty(self, penalty: object) -> None:
        """Raise `UnsupportedModelError` unless `penalty` is a differentiable scalar tensor."""
        if not isinstance(penalty, Tensor) or penalty.ndim:
            received = (
                f"shape {tuple(penalty.shape)}" if isinstance(penalty, Tensor) else type(penalty).__name__
            )
            raise UnsupportedModelError(f"{self.name}.penalty must return a scalar tensor, got {received}.")
        if not penalty.requires_grad:
            raise UnsupportedModelError(
                f"The penalty of {self.name} has no gradient (requires_grad=False). "
                "Pass network= with the submodule that is trained."
            )
