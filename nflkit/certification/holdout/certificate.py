"""The hold-out certificate and its parts.

A hold-out certificate bounds the expected loss of a fixed model from examples that it was not trained on. A
group is a set of dependent examples, such as those of one patient, and counts as one draw. A period is an
interval of time. Each `Key` is the name of a field in `certificate.json`.
"""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from nflkit.certification.assumptions import describe_population
from nflkit.certification.losses import CUSTOM_LOSS_NAME, describe_loss
from nflkit.utils.io import Key, to_record, write_versioned
from nflkit.utils.metric_formatting import format_bound
from nflkit.utils.results import CERTIFICATE_FILE

METHOD = "holdout"
VERSION = 2
_NON_RATE_LOSSES = ("log_loss", "absolute_error", "squared_error", CUSTOM_LOSS_NAME)
_ROUND_UP_CONTEXT = Context(prec=4, rounding=ROUND_CEILING)


@dataclass(frozen=True)
class Check:
    """The `name` of a check that was made before certifying, and its `outcome` without any data values."""

    name: Annotated[str, Key("name")]
    outcome: Annotated[str, Key("outcome")]


@dataclass(frozen=True)
class ClassBounds:
    """Bounds for one class. With groups, each is on the mean over the groups in which the rate is defined.

    Attributes:
        label: The class label.
        miss_rate: Upper bound on the fraction of the class's examples that are not predicted as that class.
        precision: Lower bound on the fraction of the predictions of the class that are correct.
        example_count: Number of held-out examples of the class.
        prediction_count: Number of held-out examples that were predicted as the class.
        correct_count: Number of held-out examples of the class that were predicted correctly.
    """

    label: Annotated[str | int | float | bool, Key("label")]
    miss_rate: Annotated[float, Key("miss_rate")]
    precision: Annotated[float, Key("precision")]
    example_count: Annotated[int, Key("examples")]
    prediction_count: Annotated[int, Key("predicted")]
    correct_count: Annotated[int, Key("correct")]


@dataclass(frozen=True)
class Period:
    """The `size` of a time period, in examples or else groups, and their `mean_loss`."""

    size: Annotated[int, Key("n")]
    mean_loss: Annotated[float, Key("mean_loss")]


@dataclass(frozen=True)
class HoldoutCertificate:
    """Guarantee that, with probability `1 − delta`, `bound` and all `class_bounds` hold simultaneously.

    Attributes:
        bound: Upper bound on the expected loss on new data, which by default is the error rate.
        empirical_error: Mean loss on the held-out data. With groups, each group has equal weight.
        example_error: Mean loss on the held-out data with equal weight for each example, even in a group.
        n: Number of held-out examples.
        group_count: Number of groups, or None if the examples are independent.
        is_deduplicated: Whether no groups were declared, and each group is a set of exact copies.
        delta: Probability that any bound fails, in the open interval (0, 1).
        candidates: Number of models among which this one was selected on the same data.
        delta_fraction: Fraction of `delta` for the hold-out, in (0, 1]. The rest is for a compression bound.
        assume_independent: Whether the independence checks were skipped at the user's request.
        learner: Description of the model if `nflkit certify` evaluated it, and otherwise None.
        inequality: "clopper_pearson" or "betting".
        loss: The loss's name and arguments.
        loss_range: The minimum and the maximum loss.
        output_type: How the outputs were read: "labels", "probabilities", "logits" or "values".
        majority_error: Error of always predicting the most frequent class, or None for another loss.
        test_error: Mean loss on separate test data, or None without test data.
        test_count: Number of test examples, or None without test data.
        classes: The bounds of each class. It is empty unless the loss is "error".
        confusion: The largest nonzero cells of the confusion matrix, as `[true index, predicted index,
            count]`. The indices refer to `classes`, and -1 is a missing or non-finite prediction.
        periods: The time periods of the held-out data, earliest first.
        columns: Names of the input columns that the model relies on.
        column_importances: Each of those columns' fraction of the effect on the model, if it is known.
        checks: The checks that were made.
        assumptions: Conditions under which the bounds hold, as text.
        sha256: Hexadecimal digests of "data", of any "groups", "periods" and "test", and of model files.
        method: Always "holdout".

    Examples:
        >>> import nflkit
        >>> certificate = nflkit.certify_model(lambda words: words, (["a", "b"] * 50, ["a", "b"] * 50))
        >>> isinstance(certificate, nflkit.HoldoutCertificate), certificate.class_bounds["a"].example_count
        (True, 50)
    """

    bound: Annotated[float, Key("bound")]
    empirical_error: Annotated[float, Key("empirical_error")]
    example_error: Annotated[float, Key("example_error")]
    n: Annotated[int, Key("n")]
    group_count: Annotated[int | None, Key("groups")]
    is_deduplicated: Annotated[bool, Key("deduplicated")]
    delta: Annotated[float, Key("delta")]
    candidates: Annotated[int, Key("candidates")]
    delta_fraction: Annotated[float, Key("delta_fraction")]
    assume_independent: Annotated[bool, Key("assume_independent")]
    learner: Annotated[str | None, Key("learner")]
    inequality: Annotated[str, Key("inequality")]
    loss: Annotated[dict[str, str | int | float], Key("loss")]
    loss_range: Annotated[list[float], Key("loss_range")]
    output_type: Annotated[str, Key("output_type")]
    majority_error: Annotated[float | None, Key("majority_error")]
    test_error: Annotated[float | None, Key("test_error")]
    test_count: Annotated[int | None, Key("test_n")]
    classes: Annotated[list[ClassBounds], Key("classes")]
    confusion: Annotated[list[list[int]], Key("confusion")]
    periods: Annotated[list[Period], Key("periods")]
    columns: Annotated[list[str], Key("columns")]
    column_importances: Annotated[list[float], Key("column_importances")]
    checks: Annotated[list[Check], Key("checks")]
    assumptions: Annotated[list[str], Key("assumptions")]
    sha256: Annotated[dict[str, str], Key("sha256")]
    method: Annotated[str, Key("method")]

    @cached_property
    def class_bounds(self) -> dict[Any, ClassBounds]:
        """The bounds of each class, by label."""
        return {entry.label: entry for entry in self.classes}

    @property
    def confusion_matrix(self) -> dict[tuple[Any, Any], int]:
        """The counts of `confusion` by `(true label, predicted label)`. An invalid prediction is None."""
        labels = [*self.class_bounds, None]
        return {(labels[target], labels[prediction]): count for target, prediction, count in self.confusion}

    @property
    def statement(self) -> str:
        """The claim as one line, followed by what a reader needs in order not to overrate it."""
        sentences = [self._describe_bound()]
        if self.is_deduplicated:
            sentences.append(
                f"Counting every copy, the held-out {describe_loss(self.loss)} is "
                f"{self.format_loss(self.example_error)}."
            )
        if len(self.periods) == 1:
            sentences.append("Drift was not tested, as the held-out data has only 1 period.")
        return " ".join(sentences)

    def _describe_bound(self) -> str:
        """Return the sentence with the bound, which also says if that is no better than a trivial one."""
        population = describe_population(self.group_count, self.is_deduplicated)
        condition = " if the future resembles the latest periods," if self.periods else ""
        claim = (
            f"With {100 * (1 - self.delta):.10g}% confidence,{condition} the {describe_loss(self.loss)} on "
            f"{population} is at most {self.format_loss(self.bound, round_up=True)}"
        )
        if self.majority_error is not None and self.bound >= self.majority_error:
            return (
                f"{claim}, which is no better than always predicting the majority class "
                f"({self.majority_error:.2%})."
            )
        if math.isclose(self.bound, self.loss_range[1]):
            return f"{claim}, which is true of any model."
        return f"{claim}."

    def format_loss(self, value: float, round_up: bool = False) -> str:
        """Format a `value` of the loss, as a percentage if it is a rate."""
        if self.loss["name"] not in _NON_RATE_LOSSES:
            return format_bound(value) if round_up else f"{value:.2%}"
        if round_up:
            value = float(_ROUND_UP_CONTEXT.create_decimal(repr(value)))
        return f"{value:.4g}"

    def get_metrics(self) -> dict[str, float]:
        """Return the figures that a run lists in `result.json`."""
        return {"certificate/bound": self.bound, "certificate/empirical_error": self.empirical_error}

    def to_dict(self) -> dict[str, Any]:
        return to_record(self)

    def save(self, directory: str | Path) -> Path:
        """Write `certificate.json` into `directory`, which is created if necessary, and return its path."""
        path = Path(directory).expanduser() / CERTIFICATE_FILE
        path.parent.mkdir(parents=True, exist_ok=True)
        write_versioned(path, self.to_dict(), VERSION)
        return path

    def __str__(self) -> str:
        return self.statement
