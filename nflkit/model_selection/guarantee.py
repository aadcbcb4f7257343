"""Guarantees for selection by validation, relative to the candidates (Sterkenburg and Grünwald 2021)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated

from nflkit.certification.bounds import occam_bound
from nflkit.utils.io import Key
from nflkit.utils.metric_formatting import format_bound
from nflkit.utils.validation import require

ErrorCount = tuple[int, int]  # (number of errors, number of examples)


def compute_mean_error(folds: Sequence[ErrorCount]) -> float:
    return fmean(error_count / example_count for error_count, example_count in folds)


@dataclass(frozen=True)
class Guarantee:
    """Two bounds on the candidate with the lowest validation error, which hold with probability `1 − delta`.

    Its error on new data is at most `bound`, and at most `regret` above that of the best candidate. With
    several folds, a candidate's error is the mean over its per-fold models. `errors` holds the validation
    error of each candidate.
    """

    winner: Annotated[str, Key("winner")]
    errors: Annotated[dict[str, float], Key("errors")]
    bound: Annotated[float, Key("bound")]
    regret: Annotated[float, Key("regret")]
    compared: Annotated[int, Key("compared")]
    folds: Annotated[int, Key("folds")]
    delta: Annotated[float, Key("delta")]

    @classmethod
    def from_counts(
        cls, counts: Mapping[str, Sequence[ErrorCount]], delta: float = 0.05, compared: int | None = None
    ) -> "Guarantee":
        """Compute the guarantee from `counts`, the per-fold error counts of each candidate.

        `compared` is the number of candidates, including those that did not finish. Half of `delta` is
        allocated to the upper and half to the lower exact binomial bounds of all the models.
        """
        require(0 < delta < 1, "delta", f"must be in the open interval (0, 1), got {delta}.")
        errors = {name: compute_mean_error(folds) for name, folds in counts.items()}
        winner = min(errors, key=errors.__getitem__)
        compared = compared or len(counts)
        bits = math.log2(compared * len(counts[winner]))
        bound = _compute_upper_bound(counts[winner], bits, delta / 2)
        lower_bounds = []
        for name, folds in counts.items():
            if name != winner:
                lower_bounds.append(_compute_lower_bound(folds, bits, delta / 2))
        regret = max(0.0, bound - min(lower_bounds, default=bound))
        return cls(winner, errors, bound, regret, compared, len(counts[winner]), delta)

    @property
    def statement(self) -> str:
        qualifier = f", as the mean over its {self.folds} models," if self.folds > 1 else ""
        subject = f"{len(self.errors):,} candidates" if len(self.errors) > 1 else "1 candidate"
        if len(self.errors) < self.compared:
            subject = f"the {subject} that finished ({self.compared:,} were tried)"
        return (
            f"Of {subject}, {self.winner} has the lowest validation error, "
            f"{self.errors[self.winner]:.2%}. With {100 * (1 - self.delta):g}% confidence, its error on new "
            f"data{qualifier} is at most {format_bound(self.bound)}, and at most "
            f"{format_bound(self.regret)[:-1]} points above that of the best of them."
        )


def _compute_upper_bound(folds: Sequence[ErrorCount], bits: float, delta: float) -> float:
    """Bound the mean true error of the folds' models from above, with a union bound over `2**bits` models."""
    return fmean(occam_bound(error_count, example_count, bits, delta) for error_count, example_count in folds)


def _compute_lower_bound(folds: Sequence[ErrorCount], bits: float, delta: float) -> float:
    """Bound the mean true error from below, by bounding each model's accuracy from above."""
    bounds = []
    for error_count, example_count in folds:
        correct_count = example_count - error_count
        bounds.append(1 - occam_bound(correct_count, example_count, bits, delta))
    return fmean(bounds)


def compute_expected_regret(candidate_count: int, sample_count: int) -> float:
    """Bound the expected excess risk of the candidate with the fewest errors on `sample_count` examples."""
    return math.sqrt(math.log(candidate_count) / (2 * sample_count))
