"""Conditions under which the penalty of a traced step can be computed without tracing."""

from torch import Tensor

from nflkit.capture.loss import PenaltyPlan, is_mode_independent
from nflkit.capture.task import find_custom_code, is_functional
from nflkit.tracing.step import Step
from nflkit.tracing.step_degree import StepDegreePenalty


def create_penalty_plan(
    step: Step, penalty: StepDegreePenalty, *, accepts_custom_code: bool, has_unknown_callback: bool
) -> PenaltyPlan | None:
    """Return a plan for running later steps untraced, if `step` matches its task's functional form."""
    task = step.module
    if not is_functional(task):
        return None
    has_custom_code = find_custom_code(task) is not None
    if has_custom_code and not accepts_custom_code:
        return None
    inputs = task.prepare_inputs(step.batch)
    anchored = penalty.is_anchored(step)
    # The scale under a squared loss depends on each step's residual, and a plan is constant.
    if not _interpolates_task_inputs(step, inputs) or step.has_squared_loss:
        return None
    if anchored and task.get_targets(step.batch) is None:
        return None
    if not _declares_loss_options(step):
        return None
    scale = float(penalty.compute_scale(step))
    # Dropout or BatchNorm that is enabled later would otherwise act on the path points.
    has_constant_mode = not has_custom_code and not has_unknown_callback
    single_pass = has_constant_mode and is_mode_independent(task, inputs[:2])
    return PenaltyPlan(
        penalty.resolve_penalty(step), step.readout, anchored=anchored, scale=scale, single_pass=single_pass
    )


def _declares_loss_options(step: Step) -> bool:
    """Whether the task reports the weights and the smoothing that its loss uses. A subclass may not."""
    task = step.module
    traced_weights = step.target_weights
    has_weights = traced_weights is not None and bool((traced_weights != 1).any())
    if has_weights and task.get_target_weights(step.batch) is None:
        return False
    return step.label_smoothing == task.label_smoothing


def _interpolates_task_inputs(step: Step, inputs: Tensor) -> bool:
    if step.replay.layer_outputs:
        return False
    return inputs.is_floating_point() and step.inputs.shape == inputs.shape
