"""The adapter between the steps of a training loop and `AdaptiveWeight`.

`AdaptiveWeight` raises a penalty's coefficient with an estimate of the gap between test and training loss. It
needs the network's inputs and the log loss of a few batches per epoch, which this module extracts from the
recorded (*traced*) calls of a training step.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from nflkit.functional.adaptive_weight import AdaptiveWeight, EpochSize
from nflkit.functional.degree_penalty import PathTargets
from nflkit.functional.readout import Readout
from nflkit.tracing.single_example import pair_examples
from nflkit.tracing.step import Step
from nflkit.tracing.step_degree import count_positions, predicts_whole_images

NOT_IMAGES = "it helps reliably only where whole images are classified"
NO_CLASS_LABELS = "no class labels were found; select them by ignore_index or weights, not by indexing"
SCALE_TOLERANCE = 0.05


def estimate_loss_scale(step: Step, paired_step: Step) -> float:
    """Return the ratio of the step's loss to a mean cross-entropy, such as 1/8 for `loss / 8`.

    Args:
        step: A traced step of a classifier.
        paired_step: The same step with at least two examples, from `pair_examples`.
    """
    assert step.loss is not None
    loss_term = step.compute_loss_term()
    # Under mixup, the term is that of the first targets, times their weight.
    compared_targets = paired_step.targets if loss_term is None else paired_step.targets[:1]
    targets = PathTargets(compared_targets, paired_step.target_weights, step.label_smoothing)
    mean_loss = targets.compute_log_loss(paired_step.outputs, paired_step.size, step.readout).item()
    if loss_term is None:  # the loss may include other terms, which must not strengthen the penalty
        loss_term = min(step.loss.sum().item(), mean_loss)
    if not (0 < loss_term < math.inf and 0 < mean_loss < math.inf):
        return 1.0
    scale = loss_term / mean_loss
    return 1.0 if abs(scale - 1) < SCALE_TOLERANCE else scale


class OverfittingTracker:
    """Feeds the steps of one training run to an `AdaptiveWeight`.

    Call `start_batch` before each step. While `needs_step` is True, pass the step to `record_step` or, if it
    was not traced, its tensors to `record_tensors`.

    Attributes:
        adaptive: The estimate of overfitting, and the weight that follows from it. `record_tensors` adds
            measurements to it, and `start_batch` ends its epochs.
        zero_weight_reason: Why the weight can never rise for this task, as a clause, or None. The first
            `record_step` sets it.
        loss_scale: Ratio of the loss to a mean cross-entropy, or None before the first `record_step`.
        has_risen: Whether the weight has been above 0 in any epoch. `start_batch` sets it.
    """

    def __init__(self) -> None:
        self.adaptive = AdaptiveWeight()
        self.zero_weight_reason: str | None = None
        self.has_risen = False
        self.loss_scale: float | None = None
        self._epoch_index: int | None = None
        self._batch_index = 0
        self._is_batch_recorded = False

    @property
    def weight(self) -> float:
        """The coefficient for this epoch, in the units of the step's loss."""
        return self.adaptive.weight * (self.loss_scale or 1.0)

    def start_batch(
        self,
        epoch_index: int,
        batch_index: int,
        parameters: Iterable[Tensor],
        world_size: int,
        is_truncated: bool = False,
    ) -> bool:
        """Update the weight if the batch is the first of an epoch, and return whether it is.

        Args:
            epoch_index: Index of the batch's epoch.
            batch_index: Index of the batch within its epoch.
            parameters: The parameters that may be trained. They are read only at the start of an epoch.
            world_size: Number of training processes.
            is_truncated: Whether an epoch may end before its data does.
        """
        is_new_epoch = epoch_index != self._epoch_index
        if is_new_epoch and self.loss_scale is not None:
            parameter_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
            batch_count = self._batch_index + 1
            self.adaptive.finish_epoch(EpochSize(batch_count, world_size, parameter_count, is_truncated))
            self.has_risen |= self.adaptive.weight > 0
        self._epoch_index = epoch_index
        self._batch_index = batch_index
        self._is_batch_recorded = False
        return is_new_epoch

    @property
    def needs_step(self) -> bool:
        """Whether to record this batch. A step that is evaluated again, as by SAM, is recorded once."""
        if self.zero_weight_reason is not None or self._is_batch_recorded:
            return False
        return self.adaptive.needs_batch(self._batch_index)

    def record_step(self, step: Step) -> None:
        """Record the inputs and the loss of a traced step. The first call also inspects the task."""
        paired_step = pair_examples(step)
        if paired_step is None:
            return
        if self.loss_scale is None:
            self._inspect_task(step, paired_step)
        if self.needs_step:
            targets = PathTargets(paired_step.targets, paired_step.target_weights)
            self.record_tensors(
                step.replay.per_example_inputs, paired_step.outputs, paired_step.size, step.readout, targets
            )

    def record_tensors(
        self,
        inputs: Sequence[Tensor],
        predictions: Tensor,
        batch_size: int,
        readout: Readout,
        targets: PathTargets,
    ) -> None:
        """Record the network's per-example `inputs`, and its `predictions` for `batch_size` examples."""
        log_loss = None
        if self.adaptive.needs_loss(self._batch_index) and targets.anchor_targets:
            log_loss = targets._replace(label_smoothing=0.0).compute_log_loss(
                predictions, batch_size, readout
            )
        self.adaptive.record_batch(inputs, log_loss)
        self._is_batch_recorded = True

    def _inspect_task(self, step: Step, paired_step: Step) -> None:
        """Set `zero_weight_reason` if the task is unsuitable, and otherwise `loss_scale`."""
        if step.is_regression or not predicts_whole_images(paired_step):
            self.zero_weight_reason = NOT_IMAGES
        elif not step.targets:
            self.zero_weight_reason = NO_CLASS_LABELS
        else:
            self.adaptive.label_count = count_positions(paired_step)
            self.loss_scale = estimate_loss_scale(step, paired_step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "adaptive": self.adaptive.state_dict(),
            "zero_weight_reason": self.zero_weight_reason,
            "has_risen": self.has_risen,
            "loss_scale": self.loss_scale,
            "epoch_index": self._epoch_index,
            "batch_index": self._batch_index,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adaptive = AdaptiveWeight.from_state_dict(state["adaptive"])
        self.zero_weight_reason = state["zero_weight_reason"]
        self.has_risen = state["has_risen"]
        self.loss_scale = state["loss_scale"]
        self._epoch_index = state["epoch_index"]
        self._batch_index = state["batch_index"]
