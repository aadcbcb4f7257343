"""Computation of a hold-out certificate from an evaluation. Issuing and verifying both use it.

The independent units are the examples or, if there are groups, the groups with their mean losses. The loss is
scaled to [0, 1] and bounded by Clopper–Pearson if it is binary per unit, and otherwise by a betting bound. By
a union bound, the failure probability `delta` is divided among the candidate models, and then between the
overall bound and the bounds of the classes.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from nflkit.certification.assumptions import ASSERTED_INDEPENDENCE
from nflkit.certification.contradiction import ContradictedBoundError, find_contradiction
from nflkit.certification.holdout.certificate import METHOD, Check, HoldoutCertificate, Period
from nflkit.certification.holdout.class_bounds import (
    compute_class_bounds,
    compute_majority_error,
    count_confusions,
)
from nflkit.certification.holdout.evaluation import Evaluation
from nflkit.certification.holdout.periods import PeriodComparison, compare_periods
from nflkit.certification.holdout.sampling import SamplingUnits, encode_column
from nflkit.certification.losses import BINARY_LOSS_TYPES, serialize_loss
from nflkit.exceptions import CertificationError
from nflkit.utils.validation import require

CLASS_DELTA_FRACTION = 0.1  # of delta, for all class bounds together. The headline bound gets the rest.


@dataclass(frozen=True)
class HoldoutConfig:
    """Everything in a certificate that does not follow from the evaluation.

    Attributes:
        delta: Probability that any bound fails, in the open interval (0, 1).
        candidates: Number of models among which the certified one was selected on the same held-out data.
        checks: The checks that the caller made, such as those for independence.
        assumptions: Assumptions to state after the standard ones.
        columns: Names of the input columns that the model relies on.
        column_importances: Each of those columns' fraction of the effect on the model, or nothing.
        file_digests: Hexadecimal SHA-256 of each file that prediction uses, by file name.
        delta_fraction: Fraction of `delta` for the hold-out, in (0, 1], fixed before any evaluation.
        assume_independent: Whether the user asserted independence in place of its checks.
        learner: Description of the model, or None.
        has_declared_groups: Whether any groups are the user's, and not only sets of exact copies.
    """

    delta: float = 0.05
    candidates: int = 1
    checks: Sequence[Check] = ()
    assumptions: Sequence[str] = ()
    columns: Sequence[str] = ()
    column_importances: Sequence[float] = ()
    file_digests: Mapping[str, str] = field(default_factory=dict)
    delta_fraction: float = 1.0
    assume_independent: bool = False
    learner: str | None = None
    has_declared_groups: bool = True

    def __post_init__(self) -> None:
        is_valid = isinstance(self.delta, Real) and 0 < self.delta < 1
        require(is_valid, "delta", f"must be in the open interval (0, 1), got {self.delta!r}.")
        is_valid = isinstance(self.candidates, int) and self.candidates >= 1
        require(is_valid, "candidates", f"must be an integer of at least 1, got {self.candidates!r}.")
        is_valid = 0 < self.delta_fraction <= 1
        require(is_valid, "delta_fraction", f"must be in (0, 1], got {self.delta_fraction!r}.")


def issue_certificate(
    evaluation: Evaluation,
    config: HoldoutConfig,
    groups: Any = None,
    periods: Any = None,
    test_evaluation: Evaluation | None = None,
    test_groups: Any = None,
) -> HoldoutCertificate:
    """Compute the certificate of an evaluated model. The caller checks that the units are independent.

    Args:
        evaluation: The model's result on the held-out data.
        config: The confidence, and what the caller adds to the certificate.
        groups: The group of each evaluated example, or None if the examples are independent.
        periods: The time period of each evaluated example, as values that sort in time order, or None.
        test_evaluation: The model's result on test data, whose mean loss is reported.
        test_groups: The group of each test example, or None if they are independent.

    Raises:
        CertificationError: If the losses of the periods differ by more than chance.
        ContradictedBoundError: If the test data contradicts the bound.
        SettingError: If `groups` or `periods` has a wrong shape or a missing value.
    """
    example_count = len(evaluation.losses)
    units = SamplingUnits.from_groups(groups, example_count)
    unit_losses = units.compute_means(evaluation.losses)
    period_indices = None if periods is None else encode_column(periods, example_count, "periods", sort=True)
    period_summaries, period_checks = _check_periods(unit_losses, units, period_indices)

    classes = evaluation.classes
    delta = config.delta * config.delta_fraction / config.candidates
    class_delta = CLASS_DELTA_FRACTION * delta if classes else 0.0
    is_binary = type(evaluation.loss) in BINARY_LOSS_TYPES
    min_loss, max_loss = map(float, evaluation.loss_range)
    scaled_losses = (evaluation.losses - min_loss) / (max_loss - min_loss)
    scaled_bound = units.compute_bound(scaled_losses, is_binary, delta - class_delta)
    bound = min_loss + (max_loss - min_loss) * scaled_bound
    test_error = _check_test_loss(bound, test_evaluation, test_groups) if test_evaluation else None
    assumptions = _list_assumptions(units, config, has_periods=periods is not None)
    return HoldoutCertificate(
        bound=bound,
        empirical_error=float(unit_losses.mean()),
        example_error=float(evaluation.losses.mean()),
        n=example_count,
        group_count=len(unit_losses) if units.is_grouped else None,
        is_deduplicated=units.is_grouped and not config.has_declared_groups,
        delta=float(config.delta),
        candidates=config.candidates,
        delta_fraction=float(config.delta_fraction),
        assume_independent=bool(config.assume_independent),
        learner=config.learner,
        inequality=units.select_inequality(is_binary),
        loss=serialize_loss(evaluation.loss),
        loss_range=[min_loss, max_loss],
        output_type=evaluation.output_type,
        majority_error=compute_majority_error(classes, units) if classes else None,
        test_error=test_error,
        test_count=len(test_evaluation.losses) if test_evaluation else None,
        classes=compute_class_bounds(classes, units, class_delta) if classes else [],
        confusion=count_confusions(classes) if classes else [],
        periods=period_summaries,
        columns=list(config.columns),
        column_importances=list(config.column_importances),
        checks=[*config.checks, *period_checks],
        assumptions=[*assumptions, *config.assumptions],
        sha256={
            **config.file_digests,
            **_compute_digests(evaluation, units, period_indices, test_evaluation),
        },
        method=METHOD,
    )


def _check_test_loss(bound: float, evaluation: Evaluation, groups: Any) -> float:
    """Return the mean test loss, with equal weight for each group, or raise if it contradicts `bound`."""
    units = SamplingUnits.from_groups(groups, len(evaluation.losses))
    unit_losses = units.compute_means(evaluation.losses)
    mean_loss = float(unit_losses.mean())
    is_binomial = type(evaluation.loss) in BINARY_LOSS_TYPES and not units.is_grouped
    loss_range = None if is_binomial else evaluation.loss_range
    contradiction = find_contradiction(bound, mean_loss, len(unit_losses), loss_range)
    if contradiction is not None:
        raise ContradictedBoundError(f"No certificate was issued. {contradiction}")
    return mean_loss


def _check_periods(
    unit_losses: np.ndarray, units: SamplingUnits, period_indices: np.ndarray | None
) -> tuple[list[Period], list[Check]]:
    """Return the summary of each period and the record of their comparison, or raise if they differ."""
    if period_indices is None:
        return [], []
    unit_periods = np.zeros(len(unit_losses), dtype=np.int64)
    np.maximum.at(unit_periods, units.indices, period_indices)  # a group belongs to its latest period
    comparison = compare_periods(unit_losses, unit_periods)
    if comparison.is_significant:
        raise CertificationError(
            f"The model's loss changes over time: {_describe_comparison(comparison)}. The past does not "
            "bound the future, so there is no certificate. Certify on a time span with stable data."
        )
    summaries = list(map(Period, comparison.sizes, comparison.mean_losses))
    outcome = "not tested: there is only 1 period"
    if len(summaries) > 1:
        outcome = f"consistent with chance, as {_describe_comparison(comparison)}"
    return summaries, [Check("differences between periods", outcome)]


def _describe_comparison(comparison: PeriodComparison) -> str:
    return (
        f"the mean loss ranges from {min(comparison.mean_losses):.3g} to {max(comparison.mean_losses):.3g} "
        f"over {len(comparison.sizes):,} periods (p = {comparison.p_value:.2g})"
    )


def _compute_digests(
    evaluation: Evaluation,
    units: SamplingUnits,
    period_indices: np.ndarray | None,
    test_evaluation: Evaluation | None,
) -> dict[str, str]:
    digests = {"data": evaluation.sha256}
    if units.is_grouped:
        digests["groups"] = hashlib.sha256(units.indices.tobytes()).hexdigest()
    if period_indices is not None:
        digests["periods"] = hashlib.sha256(period_indices.tobytes()).hexdigest()
    if test_evaluation is not None:
        digests["test"] = test_evaluation.sha256
    return digests


def _list_assumptions(units: SamplingUnits, config: HoldoutConfig, has_periods: bool) -> list[str]:
    """Return the conditions under which the bound holds, as sentences for the certificate."""
    candidates = config.candidates
    unit_name = "groups" if units.is_grouped else "examples"
    assumptions = [
        f"The {units.indices.max() + 1:,} held-out {unit_name} were drawn independently from the "
        f"distribution that new {unit_name} will come from.",
        f"None of these {unit_name} was used to train or tune the model or its preprocessing.",
    ]
    if candidates > 1:
        assumptions.append(
            f"The model is one of {candidates:,} that were compared on this data. Delta is split among them."
        )
    elif config.delta_fraction == 1:
        assumptions.append("The model and the loss were chosen without looking at results on this data.")
    if config.delta_fraction < 1:
        assumptions.append(
            f"This bound was compared with a compression bound, and has {config.delta_fraction:.1%} of delta."
        )
    if config.assume_independent:
        assumptions.append(ASSERTED_INDEPENDENCE)
    if units.is_grouped:
        assumptions.append(
            "A group is a declared one or a set of exact copies, and its examples may be dependent. Each "
            "group has equal weight, whatever its size, and a class's rates are averaged over the groups in "
            "which it occurs or is predicted."
        )
    if has_periods:
        assumptions.append(
            "Future data is distributed like the held-out periods taken together. No test on past data can "
            "confirm this, so certify again as new data arrives."
        )
    return assumptions
