"""The settings of a bound, and the bounds that they give for a classifier's error counts.

The risk is the expected loss on new data. Its bound grows with the code length of the classifier: the bits of
the message, which encodes the trained weights, plus `extra_bits`. The prior is the module before training,
and costs no bits because it does not depend on the evaluated examples.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, get_args

from nflkit.certification import bounds
from nflkit.certification.losses import BoundedLoss
from nflkit.utils.io import Key
from nflkit.utils.validation import require, require_choice

Prior = Literal["untrained", "other-data", "held-out"]
LossRange = tuple[float, float]


@dataclass(frozen=True)
class ErrorCounts:
    """Evaluation result of one classifier on one set of examples.

    Attributes:
        example_count: Number of evaluated examples.
        error_count: Number of misclassified examples or, with `loss_range`, the sum of the loss.
        near_tie_count: Number of examples whose prediction could change with floating-point rounding.
        class_count: Number of classes.
        log_loss: Mean smoothed log loss, or None if it was not evaluated.
        largest_class_size: Number of examples in the most frequent class, or None with `loss_range`.
        loss_range: Minimum and maximum of the loss, or None for the classification error.
        is_balanced: Whether all targets that occur are equally frequent.
    """

    example_count: int
    error_count: float
    near_tie_count: int
    class_count: int
    log_loss: float | None
    largest_class_size: int | None
    loss_range: LossRange | None = None
    is_balanced: bool = True

    @property
    def error_rate(self) -> float:
        return self.error_count / self.example_count

    @property
    def majority_error(self) -> float | None:
        """The error rate of always predicting the most frequent class."""
        return None if self.largest_class_size is None else 1 - self.largest_class_size / self.example_count


@dataclass(frozen=True)
class BoundConfig:
    """Settings of the bound, which are fixed before evaluation.

    Args:
        prior: Origin of the initial weights: "untrained", "other-data" or "held-out".
        delta: Maximum probability that the bound does not hold, in the open interval (0, 1).
        allowance: Bits added for the choice of architecture, initial weights and preprocessing, in [0, 2³²).
        balanced: Whether the classes were balanced beforehand, so that the bound is on the balanced error.
        subsample: Number of random draws on which to count errors, from 1 to 10⁸. None uses every example.
        smoothing: Weight of the uniform distribution in the predictions for a bound on the log loss, in the
            open interval (0, 1). None omits that bound.
        candidates: Number of certificates among which the best is selected, in [1, 2³²).
        assume_independent: Whether the user asserts that the examples are independent. The certificate
            states this among its assumptions.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> import nflkit
        >>> nflkit.BoundConfig("untrained", candidates=8).extra_bits
        {'allowance': 32, 'choice': 3}
    """

    prior: Annotated[Prior, Key("prior")]
    delta: Annotated[float, Key("delta")] = 0.05
    allowance: Annotated[int, Key("allowance")] = 32
    balanced: Annotated[bool, Key("balanced")] = False
    subsample: Annotated[int | None, Key("subsample")] = None
    smoothing: Annotated[float | None, Key("smoothing")] = None
    candidates: Annotated[int, Key("candidates")] = 1
    assume_independent: Annotated[bool, Key("assume_independent")] = False

    def __post_init__(self) -> None:
        require_choice(self.prior, get_args(Prior), "prior")
        require(0 < self.delta < 1, "delta", f"must be in the open interval (0, 1), got {self.delta}.")
        require(0 <= self.allowance < 2**32, "allowance", f"must be in [0, 2³²), got {self.allowance}.")
        require(
            self.subsample is None or 0 < self.subsample <= 10**8,
            "subsample",
            f"must be from 1 to 10⁸, got {self.subsample}.",
        )
        require(
            self.smoothing is None or 0 < self.smoothing < 1,
            "smoothing",
            f"must be in the open interval (0, 1), got {self.smoothing}.",
        )
        require(0 < self.candidates < 2**32, "candidates", f"must be in [1, 2³²), got {self.candidates}.")

    @property
    def selection_bits(self) -> int:
        """Bits that every bound pays for the selection among `candidates` certificates."""
        return (self.candidates - 1).bit_length()

    @property
    def extra_bits(self) -> dict[str, int]:
        """Bits that are added to the message length, keyed by reason."""
        extra_bits = {"allowance": self.allowance}
        if self.selection_bits:
            extra_bits["choice"] = self.selection_bits
        return extra_bits

    def _compute_kl_bound(
        self, loss_range: LossRange, mean: float, sample_count: int, example_count: int, bits: float
    ) -> float:
        """Scale the loss to [0, 1], apply the KL bound, and scale the result back."""
        min_loss, max_loss = loss_range
        unit_mean = min(1.0, max(0.0, (mean - min_loss) / (max_loss - min_loss)))
        delta = self.delta
        if self.subsample is not None:
            # Use δ/2 to bound the mean over all examples from the draws, and δ/2 to bound the expectation.
            # Each candidate has its own draws, so the first bound pays for the selection too.
            delta /= 2
            unit_mean = bounds.compute_kl_bound(unit_mean, sample_count, self.selection_bits, delta)
        return min_loss + (max_loss - min_loss) * bounds.compute_kl_bound(
            unit_mean, example_count, bits, delta
        )

    def compute_loss_bound(
        self,
        loss: BoundedLoss,
        output_count: int,
        mean: float,
        sample_count: int,
        example_count: int,
        bits: float,
    ) -> float:
        """Bound the expectation of `loss`, given its `mean` over `sample_count` of the examples."""
        return self._compute_kl_bound(loss.get_range(output_count), mean, sample_count, example_count, bits)

    def compute_risk_bound(
        self,
        error_count: float,
        sample_count: int,
        example_count: int,
        bits: float,
        loss_range: LossRange | None = None,
    ) -> float:
        """Bound the risk of a model with a code of `bits` bits.

        Args:
            error_count: Number of errors or, with `loss_range`, the sum of the loss.
            sample_count: Number of evaluated examples. It is `example_count`, except with `subsample`.
            example_count: Number of independent examples.
            bits: Total code length, including `extra_bits`.
            loss_range: Minimum and maximum of the loss, or None for the classification error.
        """
        if loss_range is None and not self.balanced and self.subsample is None:
            return bounds.occam_bound(round(error_count), example_count, bits, self.delta)
        return self._compute_kl_bound(
            loss_range or (0.0, 1.0), error_count / sample_count, sample_count, example_count, bits
        )

    def compute_holdout_bound(
        self, mean: float, example_count: int, loss_range: LossRange | None = None
    ) -> float:
        """Bound the risk from the `mean` loss on examples that the model does not depend on."""
        loss_sum = mean * example_count
        return replace(self, subsample=None).compute_risk_bound(
            error_count=round(loss_sum) if loss_range is None else loss_sum,
            sample_count=example_count,
            example_count=example_count,
            bits=self.selection_bits,
            loss_range=loss_range,
        )

    def estimate_bound(self, error_rate: float, example_count: int, message_bits: float) -> float:
        """Estimate the bound for `error_rate` and a message of `message_bits` bits."""
        return bounds.compute_kl_bound(
            error_rate, example_count, message_bits + sum(self.extra_bits.values()), self.delta
        )
