"""Division of training examples into the folds on which a learner tunes its settings."""

import numpy as np
from scipy.special import log_softmax

from nflkit.exceptions import DataError
from nflkit.utils import portable_rng

FOLD_COUNT = 5
MIN_VALIDATION_SIZE = 1_500
MAX_VALIDATION_SIZE = 20_000
MAX_LOGITS = 50_000_000  # examples × classes, which determines a learner's memory and time per iteration
MAX_CROSS_VALIDATED_LOGITS = 100_000
MAX_EXAMPLE_LOSS = 8.0  # so that a class that is absent from a fold does not dominate the mean

Fold = tuple[np.ndarray, np.ndarray]  # indices of the training examples, and of the validation examples


def sample_indices(example_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` random indices, in ascending order."""
    order = portable_rng.draw_permutation("learners/sample", example_count)
    return np.sort(order[:max_count].numpy())


def create_folds(example_count: int, class_count: int, groups: np.ndarray | None = None) -> list[Fold]:
    """Return as many of five folds as it takes to validate on a few thousand examples.

    Args:
        example_count: Number of training examples.
        class_count: Number of classes. With many logits there is one fold, to limit the time.
        groups: Group key of each example, or None. A group is never on both sides of a fold.

    Raises:
        DataError: If there are fewer than 2 examples or groups.
    """
    keys, units = np.unique(np.arange(example_count) if groups is None else groups, return_inverse=True)
    if len(keys) < 2:
        raise DataError(f"Expected at least 2 training examples or groups, got {len(keys)}. Add more data.")
    part_count = min(len(keys), max(FOLD_COUNT, example_count // MAX_VALIDATION_SIZE))
    parts = portable_rng.draw_permutation("learners/folds", len(keys)).numpy()[units] % part_count
    folds = []
    validation_size = 0
    for part in range(part_count):
        folds.append((np.flatnonzero(parts != part), np.flatnonzero(parts == part)))
        validation_size += int(np.count_nonzero(parts == part))
        if validation_size >= MIN_VALIDATION_SIZE or example_count * class_count > MAX_CROSS_VALIDATED_LOGITS:
            break
    return folds


def get_validation_labels(labels: np.ndarray, folds: list[Fold]) -> np.ndarray:
    return np.concatenate([labels[validation_indices] for _, validation_indices in folds])


def compute_log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    losses = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    return float(losses.clip(max=MAX_EXAMPLE_LOSS).mean())


def compute_error(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(logits.argmax(1) != labels))
