"""Plots of a run's metrics against the training step.

A curve maps training steps to the values of one metric, and a tag is that metric's TensorBoard name.
`fitted/accuracy` is the accuracy on training examples. Grokking (Power et al. 2022) is generalization that
begins long after the training set has been memorized.
"""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from nflkit.reports.events import Curve
from nflkit.reports.metric_selection import is_test_metric
from nflkit.utils.metric_formatting import COMPLEXITY_MEASURES, sort_metric_names
from nflkit.utils.plotting import add_legend, create_panels, escape_label

EXCLUDED_TAG_SUFFIXES = ("epoch", "environment_steps", "standard_error", "hp_metric")
MAX_PANELS = 24
MAX_LEGEND_ENTRIES = 8
MEMORIZATION_ACCURACY = 0.9
GENERALIZATION_ACCURACY = 0.5
MIN_DELAY_RATIO = 3


def plot_curves(runs: Mapping[str, Mapping[str, Curve]]) -> Figure | None:
    """Plot a panel for each metric with more than one point, and in it a line for each stage or trial.

    Test metrics are omitted if there are several lines, so that a setting is not chosen by them.
    """
    tags = set()
    for curves in runs.values():
        for tag, curve in curves.items():
            if len(curve) > 1 and not tag.endswith(EXCLUDED_TAG_SUFFIXES):
                tags.add(tag)
    if len(runs) > 1:
        tags = {tag for tag in tags if not is_test_metric(tag)}
    plotted_tags = sort_metric_names(tags)[:MAX_PANELS]
    if not plotted_tags:
        return None
    figure, panels = create_panels(len(plotted_tags), size=(3.6, 2.4))
    for axes, tag in zip(panels, plotted_tags, strict=True):
        for name, curves in runs.items():  # plot empty curves too, for the same colours in all panels
            curve = curves.get(tag, {})
            line_style = "-" if len(curve) > 1 else "."
            axes.plot(list(curve), list(curve.values()), line_style, lw=1.2, label=escape_label(name))
        axes.set_title(escape_label(tag), size="medium")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel("step", size="medium")
    if 1 < len(runs) <= MAX_LEGEND_ENTRIES:
        add_legend(panels[0])
    return figure


def detect_grokking(curves: Mapping[str, Curve]) -> dict[str, Any] | None:
    """Return the steps of memorization, of the transition and of each complexity measure's peak.

    Memorization is the first step at which training accuracy reaches `MEMORIZATION_ACCURACY`, and the
    transition is the first at which validation accuracy reaches `GENERALIZATION_ACCURACY`. The result is
    `None` unless both steps are positive and their ratio is at least `MIN_DELAY_RATIO`.
    """

    memorized_step = _find_first_step(curves.get("fitted/accuracy", {}), MEMORIZATION_ACCURACY)
    transition_step = _find_first_step(curves.get("val/accuracy", {}), GENERALIZATION_ACCURACY)
    if not memorized_step or not transition_step or transition_step < MIN_DELAY_RATIO * memorized_step:
        return None
    measure_curves = {name: curves[tag] for name, (tag, _) in COMPLEXITY_MEASURES.items() if tag in curves}
    peak_steps = {name: max(curve, key=curve.__getitem__) for name, curve in measure_curves.items()}
    return {"memorized_step": memorized_step, "transition_step": transition_step, "peak_steps": peak_steps}


def _find_first_step(curve: Curve, threshold: float) -> int | None:
    """Return the first step at which `curve` is at least `threshold`, or None if it never is."""
    return next((step for step, value in curve.items() if value >= threshold), None)


def plot_dynamics(curves: Mapping[str, Curve]) -> Figure:
    """Plot the accuracies and each complexity measure, and mark the transition if the run grokked."""
    tags_by_panel = {"accuracy": {"train": "fitted/accuracy", "val": "val/accuracy"}}
    for tag, title in COMPLEXITY_MEASURES.values():
        if "/train/" in tag:
            tags_by_panel[title] = {"train": tag, "val": tag.replace("/train/", "/val/")}
        else:
            tags_by_panel[title] = {"": tag}
    logged_tags = set(curves)
    tags_by_panel = {
        title: tags for title, tags in tags_by_panel.items() if logged_tags.intersection(tags.values())
    }
    figure, panels = create_panels(len(tags_by_panel), size=(3.8, 2.6))
    grokking = detect_grokking(curves)
    for axes, (title, tags) in zip(panels, tags_by_panel.items(), strict=True):
        for split, tag in tags.items():
            if curve := curves.get(tag):
                axes.plot(list(curve), list(curve.values()), lw=1.2, label=split)
        if grokking:
            axes.axvline(grokking["transition_step"], color="0.4", ls="--", lw=1, label="transition")
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(panels[0])
    return figure
