"""The metric names that nflkit interprets, and the formatting of metrics and settings.

A metric's name is a path such as "test/accuracy", whose last part determines its format. The prefix "fitted/"
denotes the training set after training, "certificate/" a generalization bound, and "ed/" Effective Degree, a
measure of a network's nonlinearity. A run consists of stages, each with its own metrics, and a trial is one
run of a hyperparameter sweep.
"""

import json
import math
from collections.abc import Collection
from typing import Any

from nflkit.utils.results import Results

HEADLINE_METRICS = (
    "fold/error",
    "certificate/bound",
    "certificate/bits",
    "fitted/accuracy",
    "val/accuracy",
    "test/accuracy",
    "test/return",
)
# Maps each complexity measure to its logged metric name and its display title.
COMPLEXITY_MEASURES = {
    "ed": ("ed/train/normalized", "normalized ED"),
    "ed_raw": ("ed/train/raw", "raw ED"),
    "sharpness": ("complexity/sharpness", "sharpness"),
    "adaptive_sharpness": ("complexity/adaptive_sharpness", "adaptive sharpness"),
    "weight_norm": ("complexity/weight_norm", "weight norm"),
}


def format_metric(name: str, value: float) -> str:
    """Format `value` for display, with the unit and precision that the metric's `name` implies."""
    if name.endswith("/bound"):
        return format_bound(value)
    if name.endswith(("accuracy", "_error", "/error")) and "standard_error" not in name:
        return f"{value:.2%}"
    if name.endswith(("bits", "log10_p", "steps", "examples")):
        return f"{value:,.0f}"
    return f"{value:.4f}"


def format_bound(bound: float) -> str:
    """Format `bound` as a percentage that is rounded up, so that the displayed value is still a bound."""
    basis_points = math.ceil(bound * 10_000) if math.isfinite(bound) else math.nan
    return f"{basis_points / 100:.2f}%"


def sort_metric_names(names: set[str]) -> list[str]:
    """Return the metrics to display: those of testing, then those of validation, then the others."""

    def get_sort_key(name: str) -> tuple[bool, bool, str]:
        return not name.startswith("test"), not name.startswith("val"), name

    return sorted(filter(_is_displayed, names), key=get_sort_key)


def _is_displayed(name: str) -> bool:
    """Hide standard errors, except that of a reinforcement learning return."""
    return "standard_error" not in name or name.endswith("return_standard_error")


def get_last_stage(stages: Results) -> dict[str, float]:
    """Return the metrics of the last stage, or an empty dictionary if there is none."""
    return next(reversed(stages.values()), {})


def compute_generalization_gap(metrics: dict[str, float]) -> float | None:
    """Return training accuracy minus test accuracy, or `None` if either is missing."""
    if "fitted/accuracy" not in metrics or "test/accuracy" not in metrics:
        return None
    return metrics["fitted/accuracy"] - metrics["test/accuracy"]


def format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={format_setting(value)}" for key, value in settings.items())


def format_setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def select_headline_metrics(names: Collection[str]) -> list[str]:
    """Select the metrics by which to compare trials: those in `HEADLINE_METRICS`, or else the first two."""
    headline_names = [name for name in HEADLINE_METRICS if name in names]
    return headline_names or sort_metric_names(set(names))[:2]
