"""The certificate of a classifier, computed from its error counts and the bound's configuration.

The prior is the module before training, and the message is the bit string that encodes the trained weights.
The counted examples are the independent examples on which the decoded classifier is evaluated. The bound
follows from their number, the errors on them and the length of the message.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from nflkit.certification import bounds
from nflkit.certification.assumptions import describe_population, list_assumptions
from nflkit.certification.bound_config import BoundConfig, ErrorCounts, LossRange
from nflkit.certification.contradiction import find_contradiction
from nflkit.certification.losses import SmoothedLogLoss, describe_loss
from nflkit.utils.io import Key, from_record, to_record
from nflkit.utils.metric_formatting import format_bound

LOSS_BOUND_DECIMALS = 4
_OTHER_BOUND_FUNCTIONS = {
    "kl": bounds.compute_kl_bound,
    "catoni": bounds.compute_catoni_bound,
    "mcallester": bounds.compute_mcallester_bound,
    "finite_hypothesis": bounds.compute_finite_hypothesis_bound,
}


@dataclass(frozen=True)
class Certificate:
    """Guarantee that, with probability `1 − delta`, a classifier's error on new data is at most `bound`.

    Each bound holds with probability `1 − delta` individually, not jointly with the others. With `loss`,
    every error rate and its bound refer to the mean of that loss, and `errors` is its sum.

    Args:
        bound: Upper bound on the error rate on new data, in [0, 1].
        empirical_error: Error rate on the counted examples, in [0, 1].
        n: Number of examples that the bound is based on, before any subsampling.
        bits: Total code length, which is the sum of `itemized_bits`.
        delta: Probability that a bound fails, in the open interval (0, 1).
        test_error: Error rate on the test data, or None without test data.
        test_bound: Hold-out bound from the test data, or None without test data.
        majority_error: Error rate of always predicting the most frequent class, or None with `loss`.
        errors: Number of misclassified counted examples.
        itemized_bits: Bits of each message section, of the allowance and of any choice among candidates.
        other_bounds: Bounds from looser inequalities, keyed by name. It is empty with `subsample`.
        prior_bound: Bound for the trained prior, or None for an untrained prior or a sparse head.
        log_loss: Mean log loss of the smoothed predictions in nats, or None without `smoothing`.
        log_loss_bound: Upper bound on that log loss on new data, or None without `smoothing`.
        assumptions: Conditions under which the bounds hold, as text.
        terms: Settings of the bound, which were fixed before evaluation.
        sha256: Hexadecimal digests under the keys "message", "prior", "data" and, with test data, "test".
        test_n: Number of test examples, or None without `test_bound`.
        loss: Name and arguments of the bounded loss, or None for the classification error.
        loss_range: Minimum and maximum of `loss`, or None for the classification error.
        checks: Descriptions of the checks that the data passed.
        retractions: Reasons why a certificate in an earlier format is not valid. `verify` rejects it.
        group_count: Number of groups, of which one example each is counted, or None without groups.
        is_deduplicated: Whether no groups were declared, and each group is a set of exact copies.

    Examples:
        >>> import nflkit
        >>> from nflkit.certification.bound_config import BoundConfig, ErrorCounts
        >>> counts = ErrorCounts(
        ...     example_count=1000, error_count=0, near_tie_count=0, class_count=2, log_loss=None,
        ...     largest_class_size=500,
        ... )
        >>> certificate = nflkit.Certificate.issue(BoundConfig("untrained"), 1000, {"weights": 68}, counts)
        >>> certificate.bits, round(certificate.bound, 4)
        (100, 0.0698)
    """

    bound: Annotated[float, Key("bound")]
    empirical_error: Annotated[float, Key("empirical_error")]
    n: Annotated[int, Key("n")]
    bits: Annotated[int, Key("bits")]
    delta: Annotated[float, Key("delta")]
    test_error: Annotated[float | None, Key("test_error")]
    test_bound: Annotated[float | None, Key("test_bound")]
    majority_error: Annotated[float | None, Key("majority_error")]
    errors: Annotated[float, Key("errors")]
    itemized_bits: Annotated[dict[str, int], Key("itemized_bits")]
    other_bounds: Annotated[dict[str, float], Key("other_bounds")]
    prior_bound: Annotated[float | None, Key("prior_bound")]
    log_loss: Annotated[float | None, Key("log_loss")]
    log_loss_bound: Annotated[float | None, Key("log_loss_bound")]
    assumptions: Annotated[list[str], Key("assumptions")]
    terms: Annotated[BoundConfig, Key("terms")]
    sha256: Annotated[dict[str, str], Key("sha256")]
    test_n: Annotated[int | None, Key("test_n")] = None
    loss: Annotated[dict[str, Any] | None, Key("loss")] = None
    loss_range: Annotated[list[float] | None, Key("loss_range")] = None
    checks: Annotated[list[str], Key("checks")] = field(default_factory=list)
    retractions: Annotated[list[str], Key("retractions")] = field(default_factory=list)
    group_count: Annotated[int | None, Key("groups")] = None
    is_deduplicated: Annotated[bool, Key("deduplicated")] = False

    @classmethod
    def issue(
        cls,
        config: BoundConfig,
        example_count: int,
        message_bits: dict[str, int],
        counts: ErrorCounts,
        prior_counts: ErrorCounts | None = None,
        test_counts: ErrorCounts | None = None,
        calibration_count: int = 0,
        sha256: dict[str, str] | None = None,
        data_assumptions: Sequence[str] = (),
        loss: dict[str, Any] | None = None,
        checks: Sequence[str] = (),
        is_grouped: bool = False,
        is_deduplicated: bool = False,
    ) -> "Certificate":
        """Compute every bound from evaluation results. It does not test them for a `contradiction`.

        Args:
            config: Settings of the bound.
            example_count: Number of counted examples, before any subsampling.
            message_bits: Bits of each section of the message.
            counts: Result of the decoded classifier on the counted examples.
            prior_counts: Result of the prior on the counted examples.
            test_counts: Result of the decoded classifier on the test data.
            calibration_count: Number of examples that calibrated BatchNorm.
            sha256: Digests of the message, the prior and the data.
            data_assumptions: Assumptions that the dataset adds.
            loss: Name and arguments of the evaluated loss, or None for the classification error.
            checks: Descriptions of the checks that the data passed.
            is_grouped: Whether each counted example represents a group.
            is_deduplicated: Whether those groups are only sets of exact copies.
        """
        itemized_bits = message_bits | config.extra_bits
        bits = sum(itemized_bits.values())
        loss_range = counts.loss_range
        test_n = None
        test_bound = None
        # The error on unbalanced test data does not estimate the balanced error.
        if test_counts is not None and (test_counts.is_balanced or not config.balanced):
            test_n = test_counts.example_count
            test_bound = config.compute_holdout_bound(test_counts.error_rate, test_n, loss_range)
        return cls(
            bound=config.compute_risk_bound(
                counts.error_count, counts.example_count, example_count, bits, loss_range
            ),
            empirical_error=counts.error_rate,
            n=example_count,
            bits=bits,
            delta=config.delta,
            test_error=test_counts.error_rate if test_counts else None,
            test_bound=test_bound,
            majority_error=counts.majority_error,
            errors=counts.error_count,
            itemized_bits=itemized_bits,
            other_bounds=_compute_other_bounds(config, counts, bits),
            prior_bound=_compute_prior_bound(config, prior_counts, example_count),
            log_loss=counts.log_loss,
            log_loss_bound=_compute_log_loss_bound(config, counts, example_count, bits),
            assumptions=[
                *list_assumptions(config, example_count, calibration_count, is_grouped),
                *data_assumptions,
            ],
            terms=config,
            sha256=sha256 or {},
            test_n=test_n,
            loss=loss,
            loss_range=None if loss_range is None else list(loss_range),
            checks=list(checks),
            group_count=example_count if is_grouped else None,
            is_deduplicated=is_deduplicated,
        )

    def get_loss_range(self) -> LossRange | None:
        return None if self.loss_range is None else (self.loss_range[0], self.loss_range[1])

    @property
    def contradiction(self) -> str | None:
        """The reason why the test data contradicts `bound`, or None if it does not."""
        if self.test_error is None or self.test_n is None:
            return None
        return find_contradiction(self.bound, self.test_error, self.test_n, self.get_loss_range())

    @property
    def defects(self) -> list[str]:
        """The reasons why a stored certificate is not valid. A newly issued one has none."""
        contradiction = self.contradiction
        return self.retractions if contradiction is None else [*self.retractions, contradiction]

    @property
    def statement(self) -> str:
        """The guarantee as one line of text or, if there are `defects`, those."""
        if self.defects:
            return " ".join(["This certificate is not valid.", *self.defects])
        quantity = "error"
        limit = format_bound(self.bound)
        if self.loss is not None:
            quantity = describe_loss(self.loss)
            scale = 10**LOSS_BOUND_DECIMALS
            limit = f"{math.ceil(self.bound * scale) / scale:.{LOSS_BOUND_DECIMALS}f}"
        if self.terms.balanced:
            quantity += ", averaged over the classes,"
        claim = (
            f"With {100 * (1 - self.delta):g}% confidence, the {quantity} on "
            f"{describe_population(self.group_count, self.is_deduplicated)} is at most {limit}"
        )
        if self.majority_error is not None and self.bound >= self.majority_error:
            claim += (
                f", which is no better than always predicting the majority class ({self.majority_error:.2%})"
            )
        return f"{claim}."

    def to_dict(self) -> dict[str, Any]:
        return to_record(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Certificate":
        return from_record(cls, {key: value for key, value in stored.items() if key != "version"})


def _compute_other_bounds(config: BoundConfig, counts: ErrorCounts, bits: int) -> dict[str, float]:
    if config.subsample is not None or counts.loss_range is not None:
        return {}
    return {
        name: compute_bound(counts.error_rate, counts.example_count, bits, config.delta)
        for name, compute_bound in _OTHER_BOUND_FUNCTIONS.items()
    }


def _compute_prior_bound(config: BoundConfig, counts: ErrorCounts | None, example_count: int) -> float | None:
    """Bound the risk of the prior alone, which needs no message."""
    if counts is None:
        return None
    return config.compute_risk_bound(
        counts.error_count,
        counts.example_count,
        example_count,
        bits=config.selection_bits,
        loss_range=counts.loss_range,
    )


def _compute_log_loss_bound(
    config: BoundConfig, counts: ErrorCounts, example_count: int, bits: int
) -> float | None:
    if config.smoothing is None or counts.log_loss is None:
        return None
    return config.compute_loss_bound(
        SmoothedLogLoss(config.smoothing),
        output_count=counts.class_count,
        mean=counts.log_loss,
        sample_count=counts.example_count,
        example_count=example_count,
        bits=bits,
    )
