"""Division of a dataset's examples into the training, validation and test splits and a fold.

The fold is the part that k-fold cross-validation holds out. The "counted" examples are the training and
validation examples together: those on which a generalization bound counts the model's errors.
"""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nflkit.exceptions import DataError
from nflkit.utils import portable_rng
from nflkit.utils.validation import require

MIN_TRAINING_EXAMPLES = 2


@dataclass(frozen=True)
class Folds:
    """Fold `index` of `count`, which is excluded from training and validation for model selection."""

    count: int | None
    index: int

    def __post_init__(self) -> None:
        require(self.count is None or self.count >= 2, "folds", f"must be at least 2, got {self.count}.")
        last_index = (self.count or 1) - 1
        require(
            0 <= self.index <= last_index,
            "fold",
            f"must be from 0 to {last_index} with folds={self.count}, got {self.index}.",
        )

    def to_tuple(self) -> tuple[int, int] | None:
        """Return `(index, count)`, or None if folds are disabled."""
        return (self.index, self.count) if self.count else None

    def split(self, example_count: int) -> tuple[Tensor, Tensor]:
        """Return the indices inside and outside the fold.

        The split does not depend on the labels, so both subsets are i.i.d. samples.
        """
        require(
            (self.count or 0) <= example_count,
            "data.init_args.folds",
            f"must be at most the number of examples, {example_count:,}, got {self.count}.",
        )
        fold_by_example = portable_rng.draw_permutation("folds", example_count) % (self.count or 1)
        in_fold = fold_by_example == self.index
        return in_fold.nonzero().flatten(), (~in_fold).nonzero().flatten()


NO_FOLDS = Folds(None, 0)


def split_indices(
    indices: Tensor,
    test_count: int,
    val_fraction: float,
    train_size: int | None = None,
    folds: Folds = NO_FOLDS,
) -> dict[str, Tensor]:
    """Divide shuffled `indices` into "counted", "train", "val", "fold" and "test", which may be empty.

    The first `test_count` are the test split. At most `train_size` of the remainder are kept, and the fold is
    removed from those. That leaves "counted", whose first `val_fraction` is "val" and whose rest is "train".
    """
    test, counted = indices.tensor_split([test_count])
    counted = counted[:train_size]
    fold = counted[:0]
    if folds.count:
        fold_positions, other_positions = folds.split(len(counted))
        fold = counted[fold_positions]
        counted = counted[other_positions]
    val_count = math.ceil(val_fraction * len(counted))
    val, train = counted.tensor_split([val_count])
    return {"counted": counted, "train": train, "val": val, "fold": fold, "test": test}


def check_training_size(path: str | Path, example_count: int) -> None:
    if example_count < MIN_TRAINING_EXAMPLES:
        raise DataError(
            f"Expected at least {MIN_TRAINING_EXAMPLES} training examples in {path} after splitting, got "
            f"{example_count}. Add examples, or reduce val_fraction or test_fraction."
        )


def hash_labels(labels: Tensor) -> str:
    """Return the digest that identifies a dataset in a `SplitProvenance`."""
    return hashlib.sha256(labels.numpy().tobytes()).hexdigest()
