"""No free lunch under the uniform prior, and the model-relative guarantees of learners.

The study follows Sterkenburg and Grünwald (2021). A prior is a distribution over learning problems: "uniform"
treats all labelings alike, and "simple" favours those with a short description. It has three parts:

1. Every rule that predicts a bit from the preceding ones has the same histogram of error counts over all
   histories (bit sequences).
2. On 8 instances, the exact error of each learner outside its training set, under both priors.
3. On 1,024 instances, the mean risk (true error) of learners and of anti-learners, which select the
   classifier with the most errors. A learner's bound is relative to the best classifier that it can select,
   so it holds under both priors.

In the results, "iid" is the risk on a random instance, and "ots" the risk off the training set.
"""

import math
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nflkit.model_selection.enumeration import (
    compute_off_training_set_errors,
    count_histories_by_errors,
    create_labeling_prior,
)
from nflkit.model_selection.learners import evaluate_learners, sample_distribution
from nflkit.probes.study import Study
from nflkit.utils.plotting import add_legend, create_panels
from nflkit.utils.progress import ProgressTracker, iterate_without_progress
from nflkit.utils.validation import require

PRIORS = ("uniform", "simple")
SAMPLE_SIZES = (8, 16, 32, 64, 128, 256, 512)
ENUMERATED_FEATURE_COUNT = 3
HISTORY_LENGTH = 3
REPORTED_SAMPLE_SIZE = 6  # the findings give the exact errors after this many instances
LEARNER_GROUPS = (("ERM", "anti-ERM"), ("validation", "anti-validation"), ("nearest neighbours", "Bayes"))


def study(repeats: int = 200, seed: int = 0, track: ProgressTracker = iterate_without_progress) -> Study:
    """Run the exact enumerations, and average each learner's risks over `repeats` random problems.

    Args:
        repeats: Number of problems per prior and sample size, at least 2. Each is a new distribution and a
            new training sample.
        seed: Random seed of the problems.
        track: Function that wraps an iterable to report progress.
    """
    require(repeats > 1, "repeats", f"must be at least 2, got {repeats}.")
    [error_histogram] = count_histories_by_errors(HISTORY_LENGTH)  # by the theorem, all rules have the same
    exact_errors = {prior: _compute_exact_errors(simple=prior == "simple") for prior in PRIORS}
    risks = _estimate_risk_curves(repeats, np.random.default_rng(seed), track)
    result = {
        "error_counts": error_histogram,
        "off_training_set_error": exact_errors,
        "sizes": SAMPLE_SIZES,
        "risks": risks,
        "repeats": repeats,
    }
    figures = {"enumeration": _plot_exact_errors(exact_errors), "learners": _plot_risks(risks)}
    return Study(result, figures, _format_findings(error_histogram, exact_errors, risks))


def _estimate_risk_curves(
    repeat_count: int, generator: np.random.Generator, track: ProgressTracker
) -> dict[str, Any]:
    """Return `risks[prior][learner][statistic]`, a list with one value for each of `SAMPLE_SIZES`."""
    risks: dict[str, Any] = {prior: {} for prior in PRIORS}
    for prior, sample_size in track(list(product(PRIORS, SAMPLE_SIZES)), "Learning"):
        outcomes = []
        for _ in range(repeat_count):
            distribution = sample_distribution(prior == "simple", generator)
            outcomes.append(evaluate_learners(distribution, sample_size, generator))
        for learner in outcomes[0]:
            learner_outcomes = np.array([outcome[learner] for outcome in outcomes])
            curves = risks[prior].setdefault(learner, {})
            for statistic, value in _summarize_outcomes(learner_outcomes).items():
                curves.setdefault(statistic, []).append(value)
    return risks


def _summarize_outcomes(outcomes: np.ndarray) -> dict[str, float]:
    """Average `(repeats, 3)` results of `evaluate_learners`, and omit the statistics that are undefined."""
    iid_risks, off_training_set_risks, bounds = outcomes.T
    statistics = {
        "iid": iid_risks.mean(),
        "ots": off_training_set_risks.mean(),
        "bound": bounds.mean(),
        "standard_error": iid_risks.std(ddof=1) / math.sqrt(len(outcomes)),
    }
    return {name: float(value) for name, value in statistics.items() if not math.isnan(value)}


def _compute_exact_errors(simple: bool) -> dict[str, list[float]]:
    """Return each learner's off-training-set error at the sample sizes 1, 2, ..."""
    prior = create_labeling_prior(ENUMERATED_FEATURE_COUNT, simple)
    curves: dict[str, list[float]] = {}
    for sample_size in range(1, 2**ENUMERATED_FEATURE_COUNT):
        for learner, error in compute_off_training_set_errors(prior, sample_size).items():
            curves.setdefault(learner, []).append(float(error))
    return curves


def _format_findings(
    error_histogram: tuple[int, ...], exact_errors: dict[str, Any], risks: dict[str, Any]
) -> list[str]:
    history_counts = ", ".join(map(str, error_histogram))
    lines = [
        f"Over {HISTORY_LENGTH} days, every rule errs 0, 1, 2 and 3 times in {history_counts} histories.",
        f"Off-training-set error after {REPORTED_SAMPLE_SIZE} of {2**ENUMERATED_FEATURE_COUNT} instances, "
        "from the best of all learners to the worst:",
    ]
    for prior, errors in exact_errors.items():
        best_error = errors["best of all"][REPORTED_SAMPLE_SIZE - 1]
        worst_error = errors["worst of all"][REPORTED_SAMPLE_SIZE - 1]
        lines.append(f"  {prior + ' prior':22}{best_error:8.3f}{worst_error:8.3f}")
    for prior, learners in risks.items():
        title = f"{prior} prior, n = {SAMPLE_SIZES[-1]}"
        lines.append(f"{title:24}{'i.i.d.':>8}{'off-set':>8}{'bound':>8}")
        for learner, curves in learners.items():
            cells = (f"{curves[name][-1]:8.3f}" for name in ("iid", "ots", "bound") if name in curves)
            lines.append(f"  {learner:22}{''.join(cells)}")
    return lines


def _plot_exact_errors(exact_errors: dict[str, dict[str, list[float]]]) -> Figure:
    figure, panels = create_panels(len(exact_errors))
    for axes, (prior, errors) in zip(panels, exact_errors.items(), strict=True):
        for learner, curve in errors.items():
            axes.plot(range(1, len(curve) + 1), curve, marker=".", label=learner)
        axes.set(title=f"{prior} prior", xlabel="instances seen, of 8", ylabel="off-training-set error")
        axes.set_ylim(0, 1)
    add_legend(panels[0])
    return figure


def _plot_risks(risks: dict[str, Any]) -> Figure:
    figure, panels = create_panels(len(PRIORS) * len(LEARNER_GROUPS))
    figure.suptitle("solid: i.i.d. risk     dots: off-training-set risk     dashed: the bound", size="medium")
    for axes, (prior, group) in zip(panels, product(PRIORS, LEARNER_GROUPS), strict=True):
        for learner in group:
            curves = risks[prior][learner]
            [line] = axes.semilogx(SAMPLE_SIZES, curves["iid"], label=learner)
            axes.plot(SAMPLE_SIZES, curves["ots"], "o", color=line.get_color(), markersize=4)
            if "bound" in curves:
                axes.plot(SAMPLE_SIZES, curves["bound"], "--", color=line.get_color(), linewidth=1)
        axes.set(title=f"{prior} prior", xlabel="training examples", ylabel="risk", ylim=(0, 1))
        add_legend(axes)
    return figure
