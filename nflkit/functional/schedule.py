"""The coefficient of a penalty over the course of training."""

import math
from dataclasses import dataclass

from nflkit.utils.validation import require

MAX_OPEN_ENDED_RAMP_BATCHES = 500  # ramp limit when the length of training is unknown


@dataclass(frozen=True)
class PenaltySchedule:
    """A coefficient that is 0 at first, rises along a quarter sine, and then stays at `weight`.

    Args:
        weight: Final coefficient, finite and at least 0.
        start: Fraction of training before the coefficient begins to rise, in [0, 1).
        ramp: Fraction of training over which it rises, in [0, 1].

    Raises:
        SettingError: If an argument is out of range.

    Examples:
        >>> from nflkit import PenaltySchedule
        >>> schedule = PenaltySchedule(weight=2.0, start=0.2, ramp=0.3)
        >>> [round(schedule.get_weight(batch_index, total_batches=10), 2) for batch_index in range(6)]
        [0.0, 0.0, 1.0, 1.73, 2.0, 2.0]
    """

    weight: float = 0.8
    start: float = 0.2
    ramp: float = 0.2

    def __post_init__(self) -> None:
        require(0 <= self.weight < math.inf, "weight", f"must be finite and at least 0, got {self.weight}.")
        require(0 <= self.ramp <= 1, "ramp", f"must be a fraction of training in [0, 1], got {self.ramp}.")
        require(0 <= self.start < 1, "start", f"must be a fraction of training in [0, 1), got {self.start}.")

    def get_weight(self, batch_index: int, total_batches: float | None, may_end_early: bool = False) -> float:
        """Return the coefficient for one batch.

        Args:
            batch_index: Number of batches before this one, over all epochs.
            total_batches: Number of batches in all epochs. If it is None, infinite or not positive, the
                length is unknown: the ramp then starts immediately and takes 500 batches, unless `ramp` is 0.
            may_end_early: Whether training may stop before `total_batches`. The ramp then starts immediately
                and takes at most 500 batches.

        Returns:
            The coefficient, from 0 to `weight`.
        """
        start_index = 0
        ramp_batch_count: float
        if total_batches is None or not 0 < total_batches < math.inf:
            ramp_batch_count = MAX_OPEN_ENDED_RAMP_BATCHES if self.ramp else 0
        elif may_end_early:
            ramp_batch_count = min(self.ramp * total_batches, MAX_OPEN_ENDED_RAMP_BATCHES)
        else:
            start_index = math.floor(self.start * total_batches)
            ramp_batch_count = self.ramp * total_batches
        return self._compute_ramp_weight(batch_index + 1 - start_index, max(1, ramp_batch_count))

    def get_weight_at_progress(self, progress: float) -> float:
        """Return the coefficient for a loop that measures progress in something other than batches.

        Args:
            progress: Completed fraction of training, from 0 to 1.

        Returns:
            The coefficient, from 0 to `weight`.
        """
        return self._compute_ramp_weight(progress - self.start, self.ramp)

    def _compute_ramp_weight(self, elapsed: float, ramp_length: float) -> float:
        if elapsed <= 0:
            return 0.0
        if elapsed >= ramp_length:
            return self.weight
        return self.weight * math.sin(math.pi / 2 * (elapsed / ramp_length))
