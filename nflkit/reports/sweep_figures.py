"""Figures that compare a sweep's trials.

A trial is one run of a sweep. Its row in the sweep's summary has "settings", its value for each swept key,
and "stages", the final metrics of each `Trainer.fit`. Mixture weights are the coefficients of the members of
a `LogitMixture` ensemble.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from nflkit.reports.metric_selection import select_validation_metric
from nflkit.utils.metric_formatting import (
    COMPLEXITY_MEASURES,
    compute_generalization_gap,
    format_setting,
    get_last_stage,
)
from nflkit.utils.plotting import add_legend, create_panels, escape_label
from nflkit.utils.results import Results

Row = dict[str, Any]
SeriesGetter = Callable[[Results], dict[str, float]]  # from a trial's stages to its value on each line
WEIGHT_PREFIX = "mixture/weight/"
MAX_CANDIDATES = 30
MAX_TICKS = 12
MIN_LOG_SCALE_RATIO = 4


def plot_settings(rows: list[Row]) -> Figure | None:
    """Plot each stage's validation metric, and any mixture weights, against each swept key.

    Returns None if the trials have neither. A test metric is never plotted, as one would choose by it.
    """
    names = {name for row in rows for metrics in row["stages"].values() for name in metrics}
    metric = select_validation_metric(names)
    has_weights = any(name.startswith(WEIGHT_PREFIX) for name in names)
    if metric is None and not has_weights:
        return None

    plots: list[tuple[str, str, SeriesGetter]] = []
    for key in rows[0]["settings"]:
        if metric is not None:
            plots.append((key, metric, partial(_get_stage_scores, metric=metric)))
        if has_weights:
            plots.append((key, "weight in the mixture", _get_mixture_weights))
    figure, panels = create_panels(len(plots))
    for axes, (key, label, get_series) in zip(panels, plots, strict=True):
        _plot_against_setting(axes, rows, key, get_series)
        axes.set(xlabel=escape_label(key), ylabel=escape_label(label))
    return figure


def _get_stage_scores(stages: Results, metric: str) -> dict[str, float]:
    return {stage: metrics[metric] for stage, metrics in stages.items() if metric in metrics}


def _get_mixture_weights(stages: Results) -> dict[str, float]:
    return {
        name.removeprefix(WEIGHT_PREFIX): weight
        for name, weight in get_last_stage(stages).items()
        if name.startswith(WEIGHT_PREFIX)
    }


def _plot_against_setting(axes: Axes, rows: list[Row], key: str, get_series: SeriesGetter) -> None:
    """Plot a marker for each trial and the mean at each value of `key`, joined if the values are numeric."""
    values_by_label = {format_setting(row["settings"][key]): row["settings"][key] for row in rows}
    is_numeric = all(type(value) in (int, float) for value in values_by_label.values())
    positions = (
        values_by_label if is_numeric else {label: position for position, label in enumerate(values_by_label)}
    )
    # The y values of the trials, by line name and x position.
    points: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        position = positions[format_setting(row["settings"][key])]
        for name, value in get_series(row["stages"]).items():
            points[name][position].append(value)
    for name, by_position in points.items():
        xs = sorted(by_position)
        means = [fmean(by_position[x]) for x in xs]
        [line] = axes.plot(xs, means, "-" if is_numeric else "_", markersize=16, label=escape_label(name))
        trial_points = [(x, y) for x in xs for y in by_position[x]]
        axes.plot(*zip(*trial_points, strict=True), ".", color=line.get_color())
    if is_numeric and 0 < MIN_LOG_SCALE_RATIO * min(values_by_label.values()) <= max(
        values_by_label.values()
    ):
        axes.set_xscale("log")
    if len(values_by_label) <= MAX_TICKS:
        tick_options: dict[str, Any] = {} if is_numeric else {"rotation": 20, "ha": "right"}
        tick_labels = [escape_label(label, 24) for label in values_by_label]
        axes.set_xticks(list(positions.values()), tick_labels, **tick_options)
        axes.xaxis.set_minor_locator(NullLocator())
    if len(points) > 1:
        add_legend(axes)


def plot_generalization_gap(rows: list[Row], details: dict[str, dict[str, Any]]) -> Figure:
    """Plot the trials' generalization gaps against each complexity measure that `details` correlates."""
    final_metrics = [get_last_stage(row["stages"]) for row in rows]
    figure, panels = create_panels(len(details), size=(3.8, 3))
    for axes, (name, correlation) in zip(panels, details.items(), strict=True):
        metric, title = COMPLEXITY_MEASURES[name]
        measured = [
            metrics
            for metrics in final_metrics
            if metric in metrics and compute_generalization_gap(metrics) is not None
        ]
        complexities = [metrics[metric] for metrics in measured]
        gaps = [compute_generalization_gap(metrics) or 0 for metrics in measured]
        axes.plot(complexities, gaps, "o", markersize=4)
        axes.set(xlabel=title, ylabel="generalization gap")
        axes.set_title(f"r = {correlation['pearson']:.2f}, τ = {correlation['kendall']:.2f}", size="medium")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_selection(selection: dict[str, Any]) -> Figure:
    """Plot the validation errors of the best settings, and the bound on the selected one's error."""
    ranked = sorted(selection["errors"].items(), key=lambda candidate: candidate[1])[:MAX_CANDIDATES]
    figure, [axes] = create_panels(size=(8.5, 1.2 + 0.25 * len(ranked)))
    axes.plot([error for _, error in ranked], range(len(ranked)), "o", label="validation error")
    axes.axvline(selection["bound"], color="0.4", ls="--", lw=1, label="the winner's bound")
    axes.set_yticks(range(len(ranked)), [escape_label(name, 72) for name, _ in ranked])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    add_legend(axes)
    return figure
