"""The loss of a `FunctionalTask` with the Effective Degree penalty, as a function of tensors.

A `FunctionalTask` is a module that declares its training step as functions of tensors. The penalty evaluates
its network at points on *paths* between examples, and is the degree of a polynomial fitted to the outputs.
All random choices arrive as tensors in `PenaltyInputs`, so that a CUDA graph can capture the whole
computation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nflkit import _compat
from nflkit.functional.degree_penalty import DegreePenalty, PathSample, PathTargets
from nflkit.functional.readout import Readout
from nflkit.utils.module_state import disable_side_effects, list_submodules, use_eval_mode
from nflkit.utils.random import fork_torch_rng, get_random_states


@dataclass(frozen=True)
class PenaltyPlan:
    """The part of the penalty that is constant during a fit.

    Attributes:
        degree_penalty: The settings of the paths and of the polynomial fit.
        readout: The activation and the class axis of the prediction.
        anchored: Whether the ends of the paths take the task's targets as their values.
        scale: The factor on the degree.
        single_pass: Whether the batch and the path points go through the network as one batch.
    """

    degree_penalty: DegreePenalty
    readout: Readout
    anchored: bool
    scale: float
    single_pass: bool


class PenaltyInputs(NamedTuple):
    """The penalty of one step: its plan, its paths, and its coefficient as a scalar tensor."""

    plan: PenaltyPlan
    sample: PathSample
    weight: Tensor


class StepLoss(NamedTuple):
    """`loss` includes the weighted penalty. The others are detached, and `penalty` may be None."""

    loss: Tensor
    metrics: Tensor
    predictions: Tensor
    penalty: Tensor | None


def get_path_targets(task: Any, batch: Any) -> PathTargets:
    """Return the targets of a `FunctionalTask`, with their weights and their smoothing."""
    targets = task.get_targets(batch)
    if targets is None:
        return PathTargets()
    return PathTargets([(1.0, targets)], task.get_target_weights(batch), task.label_smoothing)


def compute_step_loss(task: Any, batch: Any, penalty_inputs: PenaltyInputs | None) -> StepLoss:
    """Compute one step's loss. It draws no random number on the host and never waits for the device."""
    inputs = task.prepare_inputs(batch)
    if penalty_inputs is None:
        outputs = task.run_network(inputs)
        loss, metrics = task.compute_loss(outputs, batch)
        return StepLoss(loss, metrics, outputs[0].detach(), None)

    plan, sample, weight = penalty_inputs
    targets = get_path_targets(task, batch)
    if not plan.anchored:
        targets = targets._replace(anchor_targets=())
    sample = targets.resample_endpoints(sample, len(inputs))
    points = sample.paths.interpolate_rows(inputs)
    run_passes = _run_single_pass if plan.single_pass else _run_separate_passes
    outputs, path_predictions = run_passes(task, inputs, points)
    loss, metrics = task.compute_loss(outputs, batch)
    degree = plan.degree_penalty.compute_degree(path_predictions, sample, len(inputs), plan.readout, targets)
    penalty = degree if plan.scale == 1 else plan.scale * degree
    return StepLoss(loss + weight * penalty, metrics, outputs[0].detach(), penalty.detach())


def _run_single_pass(task: Any, inputs: Tensor, points: Tensor) -> tuple[Sequence[Tensor], Tensor]:
    """Return the outputs for `inputs` and the predictions for `points`, from one concatenated batch."""
    row_counts = [len(inputs), len(points)]
    parts = [output.split(row_counts) for output in task.run_network(torch.cat([inputs, points]))]
    _, path_predictions = parts[0]
    return [batch_part for batch_part, _ in parts], path_predictions


def _run_separate_passes(task: Any, inputs: Tensor, points: Tensor) -> tuple[Sequence[Tensor], Tensor]:
    """Like `_run_single_pass`, but run `points` separately, without dropout or running statistics updates."""
    outputs = task.run_network(inputs)
    with disable_side_effects(task):
        return outputs, task.run_network(points)[0]


@torch.no_grad()
def is_mode_independent(task: Any, inputs: Tensor) -> bool:
    """Whether the network computes the same function of each row in its current mode as in eval mode."""
    if any(norm.training for norm in list_submodules(task, _compat.NormBase)):
        return False
    with fork_torch_rng(0, inputs.device):
        initial_states = get_random_states(inputs.device)
        outputs = task.run_network(inputs)
        if not all(map(torch.equal, initial_states, get_random_states(inputs.device))):
            return False
    with use_eval_mode(task):
        eval_outputs = task.run_network(inputs)
    return len(outputs) == len(eval_outputs) and all(map(torch.equal, outputs, eval_outputs))
