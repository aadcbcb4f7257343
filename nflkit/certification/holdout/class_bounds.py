"""Simultaneous bounds on each class's miss rate and precision, and the confusion matrix."""

import numpy as np

from nflkit.certification.holdout.certificate import ClassBounds
from nflkit.certification.holdout.evaluation import ClassPredictions
from nflkit.certification.holdout.sampling import SamplingUnits

MAX_CONFUSION_CELLS = 10_000


def compute_class_bounds(classes: ClassPredictions, units: SamplingUnits, delta: float) -> list[ClassBounds]:
    """Compute two bounds per class, all of which hold simultaneously with probability `1 − delta`."""
    class_count = len(classes.labels)
    delta_per_bound = delta / (2 * class_count)
    errors = (classes.targets != classes.predictions).astype(np.float64)

    def compute_error_bound(rows: np.ndarray) -> float:
        return units.select(rows).compute_bound(errors[rows], is_binary=True, delta=delta_per_bound)

    class_bounds = []
    for label, target_rows, predicted_rows in zip(
        classes.labels,
        _split_rows_by_class(classes.targets, class_count),
        _split_rows_by_class(classes.predictions, class_count),
        strict=True,
    ):
        bounds = ClassBounds(
            label=label,
            miss_rate=compute_error_bound(target_rows),
            precision=1 - compute_error_bound(predicted_rows),
            example_count=len(target_rows),
            prediction_count=len(predicted_rows),
            correct_count=len(target_rows) - int(errors[target_rows].sum()),
        )
        class_bounds.append(bounds)
    return class_bounds


def count_confusions(classes: ClassPredictions) -> list[list[int]]:
    """Return `[true index, predicted index, count]` for the `MAX_CONFUSION_CELLS` largest nonzero cells."""
    pairs = np.column_stack([classes.targets, classes.predictions])
    unique_pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    largest_indices = np.argsort(-counts, kind="stable")[:MAX_CONFUSION_CELLS]
    cells = np.column_stack([unique_pairs, counts])
    return sorted(cells[largest_indices].tolist())


def compute_majority_error(classes: ClassPredictions, units: SamplingUnits) -> float:
    class_weights = np.bincount(classes.targets, weights=units.compute_example_weights())
    return max(0.0, 1 - float(class_weights.max()))


def _split_rows_by_class(class_indices: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return the rows of each class. Rows with a negative index belong to no class."""
    order = np.argsort(class_indices, kind="stable")
    starts = np.searchsorted(class_indices[order], np.arange(class_count))
    return np.split(order, starts)[1:]
