"""Selection among arbitrary learners by forward validation or cross-validation.

A candidate is a learning algorithm. Each is trained on one part of the examples and scored on the rest, once
(forward validation) or once per fold. The guarantee is a binomial confidence bound on the winner's error,
with a union bound over all trained models, so it remains valid after the selection (Sterkenburg and Grünwald
2021). It requires independent examples, which is checked first.

`inputs`, `labels` and `groups` have the type `Any`, as they may be any container that scikit-learn indexes.
"""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import KFold, ShuffleSplit
from sklearn.utils import _safe_indexing as _select_rows
from sklearn.utils import check_consistent_length

from nflkit.certification.independence.checks import check_independence, encode_groups
from nflkit.certification.independence.conversion import convert_inputs
from nflkit.certification.independence.report import Check, OptionNames, require_no_findings
from nflkit.exceptions import CertificationError, DataError, UnsupportedModelError
from nflkit.model_selection.guarantee import ErrorCount, Guarantee, compute_mean_error
from nflkit.utils.validation import get_first_line, require

PredictFunction = Callable[[Any], Any]
Split = tuple[np.ndarray, np.ndarray]  # (training indices, validation indices)


@dataclass(frozen=True)
class _FoldResult:
    """One candidate's model for one split, with its predictions and errors on the validation examples."""

    model: PredictFunction
    val_indices: np.ndarray
    predictions: np.ndarray
    error_count: int


@dataclass(frozen=True)
class Selection:
    """The result of `select`.

    `models` holds the selected candidate's model for each fold. The guarantee covers these, not a refit.
    `checks` lists the independence checks that were made. If `group_count` is not None, the guarantee is
    about an example of a new group, and each group counted once.
    """

    guarantee: Guarantee
    models: list[PredictFunction]
    checks: tuple[Check, ...] = ()
    group_count: int | None = None

    @property
    def winner(self) -> str:
        return self.guarantee.winner

    def predict(self, inputs: Any, seed: int | None = None) -> np.ndarray:
        """Predict each example with a randomly drawn model, so the expected error is the models' mean."""
        predictions = np.stack([np.asarray(model(inputs)) for model in self.models])
        example_count = predictions.shape[1]
        model_indices = np.random.default_rng(seed).integers(len(self.models), size=example_count)
        return predictions[model_indices, np.arange(example_count)]


def select(
    candidates: Mapping[str, Any],
    inputs: Any,
    labels: Any,
    folds: int | None = None,
    val_fraction: float = 0.5,
    delta: float = 0.05,
    seed: int = 0,
    groups: Any = None,
    assume_independent: bool = False,
) -> Selection:
    """Train each candidate, select the one with the lowest validation error, and bound its true error.

    Args:
        candidates: Non-empty mapping from names to scikit-learn classifiers, or to functions that take inputs
            and labels and return a prediction function. The candidates must be chosen independently of this
            data.
        inputs: Independent examples, as an array, a tensor, a DataFrame or a list.
        labels: One class label for each example.
        folds: Number of cross-validation folds, at least 2. None uses a single split (forward validation).
        val_fraction: Fraction of the examples that forward validation holds out, in (0, 1).
        delta: Probability that the guarantee fails, in (0, 1).
        seed: Random seed of the split.
        groups: One value for each example, equal for dependent examples such as those of one subject. Each
            group stays in one split, and one random example of it is scored. Exact copies that chance does
            not explain form groups without it.
        assume_independent: Whether to skip the checks for copies, repeated subjects and drift.

    Returns:
        A `Selection` with the guarantee and the selected candidate's trained models.

    Raises:
        SettingError: If `candidates` is empty or not a mapping, or `val_fraction` or `delta` is out of
            range.
        DataError: If the data cannot be split as requested, or `labels` has several values per example.
        UnsupportedModelError: If a candidate does not predict one class per example.
        CertificationError: If the examples are not independent, or the selected candidate's predictions
            change after scoring.

    Examples:
        >>> from sklearn.datasets import load_breast_cancer
        >>> from sklearn.dummy import DummyClassifier
        >>> from sklearn.neighbors import KNeighborsClassifier
        >>> from nflkit import select
        >>> inputs, labels = load_breast_cancer(return_X_y=True)
        >>> candidates = {"majority": DummyClassifier(), "5-nn": KNeighborsClassifier(5)}
        >>> selection = select(candidates, inputs, labels)
        >>> selection.winner
        '5-nn'
        >>> print(selection.guarantee.bound < 0.15)
        True
    """
    require(
        isinstance(candidates, Mapping) and len(candidates) > 0,
        "candidates",
        f"must be a non-empty mapping from names to learners, got {reprlib.repr(candidates)}.",
    )
    require(0 < delta < 1, "delta", f"must be in the open interval (0, 1), got {delta}.")
    require(0 < val_fraction < 1, "val_fraction", f"must be in the open interval (0, 1), got {val_fraction}.")
    splits = _split_examples(inputs, labels, folds, val_fraction, seed)
    checks: tuple[Check, ...] = ()
    if not assume_independent:
        checks, groups = _require_independence(inputs, labels, groups)
    group_count = None
    if groups is not None:
        group_indices = encode_groups(groups, len(labels))
        group_count = int(group_indices.max()) + 1
        splits = _split_groups(group_indices, folds, val_fraction, seed)

    error_counts, best_results = _evaluate_candidates(candidates, inputs, labels, splits)
    guarantee = Guarantee.from_counts(error_counts, delta)
    _require_stable_predictions(guarantee.winner, best_results, inputs)
    return Selection(guarantee, [result.model for result in best_results], checks, group_count)


def _evaluate_candidates(
    candidates: Mapping[str, Any], inputs: Any, labels: Any, splits: list[Split]
) -> tuple[dict[str, list[ErrorCount]], list[_FoldResult]]:
    """Train and score each candidate on each split.

    Returns:
        Each candidate's `(error count, example count)` per split, and the results of the best candidate. The
        other models are discarded, to save memory.
    """
    error_counts: dict[str, list[ErrorCount]] = {}
    best_results: list[_FoldResult] = []
    lowest_error_rate = np.inf
    for name, candidate in candidates.items():
        results = [_evaluate_fold(name, candidate, inputs, labels, split) for split in splits]
        error_counts[name] = [(result.error_count, len(result.val_indices)) for result in results]
        error_rate = compute_mean_error(error_counts[name])
        if error_rate < lowest_error_rate:
            best_results = results
            lowest_error_rate = error_rate
    return error_counts, best_results


def _require_independence(
    inputs: Any, labels: Any, groups: Any
) -> tuple[tuple[Check, ...], np.ndarray | None]:
    """Return the checks that passed, and the group index of each example if there are groups or copies."""
    report = check_independence(convert_inputs(inputs, labels), groups=groups)
    require_no_findings(report.checks, OptionNames("groups=", None))
    return report.checks, report.groups


def _split_examples(
    inputs: Any, labels: Any, fold_count: int | None, val_fraction: float, seed: int
) -> list[Split]:
    """Return `fold_count` shuffled folds, or if it is None, one split that holds out `val_fraction`."""
    try:
        check_consistent_length(inputs, labels)
        if fold_count is None:
            return list(ShuffleSplit(1, test_size=val_fraction, random_state=seed).split(labels))
        return list(KFold(fold_count, shuffle=True, random_state=seed).split(labels))
    except (TypeError, ValueError) as error:
        setting = f"val_fraction={val_fraction}" if fold_count is None else f"folds={fold_count}"
        raise DataError(
            f"inputs and labels cannot be split with {setting}: {get_first_line(error)}"
        ) from error


def _split_groups(
    group_indices: np.ndarray, fold_count: int | None, val_fraction: float, seed: int
) -> list[Split]:
    """Split by group index. Training gets all examples of its groups, and validation a random one of each."""
    order = np.random.default_rng(seed).permutation(len(group_indices))
    _, first_occurrences = np.unique(group_indices[order], return_index=True)
    representatives = order[first_occurrences]  # the index of one random example of each group
    group_splits = _split_examples(representatives, representatives, fold_count, val_fraction, seed)
    splits = []
    for train_groups, val_groups in group_splits:
        train_indices = np.flatnonzero(np.isin(group_indices, train_groups))
        splits.append((train_indices, representatives[val_groups]))
    return splits


def _evaluate_fold(name: str, candidate: Any, inputs: Any, labels: Any, split: Split) -> _FoldResult:
    train_indices, val_indices = split
    model = _fit_candidate(
        candidate, _select_rows(inputs, train_indices), _select_rows(labels, train_indices)
    )
    predictions = np.asarray(model(_select_rows(inputs, val_indices))).copy()
    error_count = _count_errors(name, predictions, _select_rows(labels, val_indices))
    return _FoldResult(model, val_indices, predictions, error_count)


def _require_stable_predictions(name: str, results: list[_FoldResult], inputs: Any) -> None:
    """Reject a candidate whose models changed after scoring, such as one that refits a shared object."""
    for result in results:
        if not np.array_equal(result.model(_select_rows(inputs, result.val_indices)), result.predictions):
            raise CertificationError(
                f"The predictions of candidate {name!r} changed after it was scored. Each call of a "
                "candidate must train a new model, and that model's predictions must be deterministic."
            )


def _fit_candidate(candidate: Any, inputs: Any, labels: Any) -> PredictFunction:
    """Train a copy of a scikit-learn estimator, or call a function that trains a model."""
    if hasattr(candidate, "fit"):
        estimator = clone(candidate, safe=False)
        estimator.fit(inputs, labels)
        return estimator.predict
    return candidate(inputs, labels)


def _count_errors(name: str, predicted: Any, labels: Any) -> int:
    """Count the mismatches, after checking that candidate `name` predicted one class per example."""
    predicted = np.asarray(predicted)
    labels = np.asarray(labels)
    if labels.size != len(labels):
        raise DataError(
            f"labels must have one value per example, got validation labels of shape {labels.shape}."
        )
    if predicted.size != labels.size:
        raise UnsupportedModelError(
            f"Candidate {name!r} must predict one class per example: "
            f"expected shape ({len(labels)},), got {predicted.shape}."
        )
    if predicted.dtype.kind == "f":
        fractional_values = predicted[predicted != predicted.round()]
        if fractional_values.size:
            raise UnsupportedModelError(
                f"Candidate {name!r} must predict one class per example, "
                f"got the non-integer value {fractional_values[0]}."
            )
    return int((predicted.ravel() != labels.ravel()).sum())
