"""The split and the direction that a metric's name implies, and the metric by which runs are compared."""

import re
from collections.abc import Collection
from typing import Literal

Mode = Literal["min", "max"]

# A certified bound accounts for the selection among trials, so it serves as a validation metric.
PREFERRED_METRICS = ("fold/error", "certificate/bound", "val/accuracy", "val/return")
VALIDATION_WORDS = frozenset({"val", "valid", "validation", "dev"})
DIAGNOSTIC_WORDS = frozenset({"standard", "zero", "gap", "levels", "steps", "ed"})
MINIMIZED_WORDS = frozenset(
    {"loss", "error", "err", "mse", "rmse", "mae", "mape", "nll", "perplexity", "ppl", "bound", "bits"}
    | {"wer", "cer", "ece", "brier", "fid", "gap"}
)
MAXIMIZED_WORDS = frozenset(
    {"accuracy", "acc", "f1", "precision", "recall", "auc", "auroc", "map", "iou", "miou", "dice", "r2"}
    | {"matthews", "mcc", "pearson", "spearman", "bleu", "psnr", "ssim", "return", "reward"}
)


def _split_words(metric: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", metric.lower()))


def is_test_metric(metric: str) -> bool:
    return "test" in _split_words(metric)


def infer_mode(metric: str) -> Mode | None:
    """Return "min" if lower values of `metric` are better, "max" if higher ones are, or None if unknown."""
    words = _split_words(metric)
    if words & MINIMIZED_WORDS:  # checked first, for names such as `dice_loss`
        return "min"
    if words & MAXIMIZED_WORDS:
        return "max"
    return None


def select_validation_metric(metrics: Collection[str]) -> str | None:
    """Select the metric by which to compare runs, or None if `metrics` has no validation metric.

    After `PREFERRED_METRICS`, a score is preferred to a loss, and a loss to a metric of unknown direction.
    """
    for metric in PREFERRED_METRICS:
        if metric in metrics:
            return metric
    priorities = {"max": 0, "min": 1, None: 2}
    candidates = sorted(filter(_is_validation_metric, metrics))
    return min(candidates, key=lambda metric: priorities[infer_mode(metric)], default=None)


def _is_validation_metric(metric: str) -> bool:
    words = _split_words(metric)
    return bool(words & VALIDATION_WORDS) and not words & DIAGNOSTIC_WORDS and not is_test_metric(metric)
