"""A penalty weight that follows an estimate of the generalization gap, from training batches alone.

The gap cannot be observed without held-out data, so it is estimated as the smallest of three limits on how
much the network can have memorized. In nats, they are:

1. The decrease of the training log loss since the second epoch.
2. `NATS_PER_EPOCH` for each finished epoch.
3. `NATS_PER_PARAMETER` times the number of parameters per training example.

The last two are smaller under augmentation. The weight is `WEIGHT_PER_NAT * (gap - HARMLESS_GAP)`, from 0 to
`MAX_WEIGHT`, and at most `MAX_WEIGHT_PER_LOSS` times the training loss, so that the penalty never dominates.
docs/effective-degree.md gives the reasoning behind these empirical constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nflkit.functional.repeats import RepeatCounter

NATS_PER_PARAMETER = 0.1
NATS_PER_EPOCH = 0.05
AUGMENTED_MEMORIZATION_RATE = 0.1  # relative to inputs that repeat exactly
HARMLESS_GAP = 0.2  # nats
WEIGHT_PER_NAT = 3.0
MIN_WEIGHT = 0.02  # a smaller one does not repay the extra passes
MAX_WEIGHT = 1.2
MAX_WEIGHT_PER_LOSS = 1.5
MIN_FIXED_DATA_REPEAT_RATE = 0.25  # below it, the inputs are either augmented or new
LOSS_BATCHES_PER_EPOCH = 8

FEW_REPEATS = "no input was seen often enough to be memorized"
FEW_PARAMETERS = "the network is too small to memorize the data"
SMALL_LOSS_DECREASE = f"the training log loss fell by less than {HARMLESS_GAP} after the second epoch"


@dataclass(frozen=True)
class EpochSize:
    """The sizes of a finished epoch.

    Attributes:
        batch_count: Number of batches that this process saw.
        world_size: Number of training processes.
        parameter_count: Number of trained parameters.
        is_truncated: Whether the epoch may have ended before its data did.
    """

    batch_count: int
    world_size: int
    parameter_count: int
    is_truncated: bool = False


@dataclass
class AdaptiveWeight:
    """Chooses the weight of each epoch from the epochs before it.

    Pass a batch to `record_batch` if `needs_batch` says so, and call `finish_epoch` between epochs.
    `record_batch` updates `batch_size`, `losses` and `repeats`. Only `finish_epoch` changes the others.

    Attributes:
        label_count: Number of labels of an example, which is above 1 only in a multi-label task.
        weight: The weight of the current epoch, from 0 to `MAX_WEIGHT`.
        limiting_factor: Which limit gave the latest estimate of the gap, as a clause.
        epoch_count: Number of finished epochs.
        batch_size: Size of the largest recorded batch.
        reference_loss: Mean log loss of the second epoch, or None before its end. That of the first epoch is
            dominated by the initialization.
        loss_interval: Number of batches between two measurements of the loss, or 0 if this epoch needs none.
        losses: This epoch's measurements. They stay on their device until the epoch ends.
        repeats: Detector of augmentation.
    """

    label_count: int = 1
    weight: float = 0.0
    limiting_factor: str = FEW_REPEATS
    epoch_count: int = 0
    batch_size: int = 0
    reference_loss: float | None = None
    loss_interval: int = 0
    losses: list[Tensor] = field(default_factory=list)
    repeats: RepeatCounter = field(default_factory=RepeatCounter)

    def needs_batch(self, batch_index: int) -> bool:
        return self.repeats.needs_inputs or self.needs_loss(batch_index)

    def needs_loss(self, batch_index: int) -> bool:
        return self.loss_interval > 0 and batch_index % self.loss_interval == 0

    def record_batch(self, inputs: Sequence[Tensor], log_loss: Tensor | None) -> None:
        """Record the network's per-example `inputs` and, if `needs_loss`, the log loss per label."""
        self.batch_size = max(self.batch_size, len(inputs[0]))
        if self.repeats.needs_inputs:
            self.repeats.record_inputs(inputs)
        if log_loss is not None:
            self.losses.append(log_loss)

    def finish_epoch(self, size: EpochSize) -> None:
        """Set the next epoch's weight. This is the only method that waits for the device."""
        example_count = max(1, size.batch_count * self.batch_size * size.world_size)
        self.repeats.finish_epoch(example_count)
        self.epoch_count += 1
        gap_limits = self._compute_memorization_limits(size, example_count)
        loss = self._pop_mean_loss()
        if self.reference_loss is None:
            self.reference_loss = loss

        may_overfit = min(gap_limits.values()) + NATS_PER_EPOCH > HARMLESS_GAP
        needs_loss = may_overfit or self.reference_loss is None
        self.loss_interval = max(1, size.batch_count // LOSS_BATCHES_PER_EPOCH) if needs_loss else 0

        self.weight = 0.0
        if loss is not None and self.reference_loss is not None:
            gap_limits[SMALL_LOSS_DECREASE] = (self.reference_loss - loss) * self.label_count
            self.weight = self._convert_gap_to_weight(min(gap_limits.values()), loss)
        self.limiting_factor = min(gap_limits, key=gap_limits.__getitem__)

    def _pop_mean_loss(self) -> float | None:
        """Return the mean of this epoch's finite losses, or None if there are none."""
        losses = torch.tensor([loss.item() for loss in self.losses])
        self.losses = []
        finite_losses = losses[losses.isfinite()]
        return finite_losses.mean().item() if len(finite_losses) else None

    def _compute_memorization_limits(self, size: EpochSize, example_count: int) -> dict[str, float]:
        """Return the limits in nats that the number of epochs and the network's size put on the gap."""
        # In a truncated epoch, an input that did not repeat is more probably new than augmented.
        min_rate = 0.0 if size.is_truncated else AUGMENTED_MEMORIZATION_RATE
        memorization_rate = min_rate + (1 - min_rate) * self.repeats.repeat_rate
        return {
            FEW_REPEATS: memorization_rate * NATS_PER_EPOCH * self.epoch_count,
            FEW_PARAMETERS: memorization_rate * NATS_PER_PARAMETER * size.parameter_count / example_count,
        }

    def _convert_gap_to_weight(self, gap: float, loss: float) -> float:
        weight = min(WEIGHT_PER_NAT * (gap - HARMLESS_GAP), MAX_WEIGHT, MAX_WEIGHT_PER_LOSS * loss)
        if self.repeats.repeat_rate < MIN_FIXED_DATA_REPEAT_RATE:
            # Generated data looks like augmented data, but only the latter can be fitted closely.
            weight *= math.exp(-2 * loss)
        return weight if weight >= MIN_WEIGHT else 0.0

    def state_dict(self) -> dict[str, Any]:
        """Return the state as numbers, strings and tensors."""
        return vars(self) | {"losses": list(self.losses), "repeats": self.repeats.state_dict()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "AdaptiveWeight":
        values: dict[str, Any] = state | {"repeats": RepeatCounter(**state["repeats"])}
        return cls(**values)
