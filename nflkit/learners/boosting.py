"""Gradient-boosted trees whose size and number are tuned on validation folds.

A fold is a pair of training indices and validation indices. For each of up to three tree shapes, LightGBM
boosts one model per fold until the mean validation loss stops improving. `fit_model` then trains the best
shape on all examples. Time is limited by counting logits, that is, examples times trees.
"""

import math
from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np
import torch

from nflkit.learners.validation import Fold, compute_log_loss, get_validation_labels

MAX_CLASSES = 200  # each round adds one tree per class
MAX_TREES = 10_000
MAX_ROUNDS = 1_500
MIN_ROUNDS = 50
LOGITS_PER_FIT = 1_000_000_000  # over all rounds
EARLY_STOPPING_ROUNDS = 20
MIN_LOSS_IMPROVEMENT = 1e-4
MAX_TUNED_LOGITS = 400_000  # above this, only one tree shape is fitted
MIN_ROWS_FOR_LARGE_TREES = 200_000
LOGIT_SCALES = (1.0, 0.7, 0.5, 0.35)
MIN_PROBABILITY = 1e-15
MIN_REFIT_ROW_RATIO = 1.1  # ratio of all rows to a fold's training rows
REFIT_ROUND_FACTOR = 1.1  # more rows support more rounds than early stopping found on the folds


class BoostingLearner:
    """Tunes LightGBM's tree shape on construction, with early stopping.

    Boosting becomes overconfident long before its error stops falling. So all losses are those of the logits
    times the best of `LOGIT_SCALES`. No attribute changes after construction.

    Args:
        features: Integer-valued features of shape `(examples, features)`.
        categorical_indices: Indices of the features that are non-negative category codes.
        labels: Class indices of shape `(examples,)`.
        class_count: Number of classes, at most `MAX_CLASSES`.
        folds: The folds to tune on.

    Attributes:
        validation_logits: Logits of the folds' validation examples, with the best settings and scale.
        validation_loss: Their mean log loss.
        logit_scale: The best factor for the model's raw scores.
    """

    def __init__(
        self,
        features: np.ndarray,
        categorical_indices: Sequence[int],
        labels: np.ndarray,
        class_count: int,
        folds: list[Fold],
    ) -> None:
        self.features = features
        self.class_count = class_count
        self.folds = folds
        self.validation_loss = np.inf
        self._trees_per_round = 1 if class_count == 2 else class_count
        dataset_parameters = {"verbosity": -1, "feature_pre_filter": False, "min_data_in_bin": 1}
        self._dataset = lightgbm.Dataset(
            features,
            labels,
            categorical_feature=list(categorical_indices),
            params=dataset_parameters,
            free_raw_data=False,
        )
        self._tune_tree_shape(get_validation_labels(labels, folds))

    def _tune_tree_shape(self, validation_labels: np.ndarray) -> None:
        """Cross-validate each tree shape, and store the results of the one with the lowest loss."""
        for tree_shape in self._list_tree_shapes():
            parameters = self._create_shared_parameters() | tree_shape
            boosters = self._cross_validate(parameters)
            logits = self._compute_validation_logits(boosters)
            loss, scale = _calibrate_logits(logits, validation_labels)
            if loss < self.validation_loss:
                self.validation_loss = loss
                self.validation_logits = scale * logits
                self.logit_scale = scale
                self._parameters = parameters
                self._boosters = boosters

    def fit_model(self) -> lightgbm.Booster:
        """Fit all examples with the best settings, unless the first fold had nearly all of them."""
        first_train_indices, _ = self.folds[0]
        row_ratio = len(self.features) / len(first_train_indices)
        if row_ratio < MIN_REFIT_ROW_RATIO:
            return self._boosters.boosters[0]
        round_count = math.ceil(self._boosters.best_iteration * REFIT_ROUND_FACTOR)
        return lightgbm.train(self._parameters, self._dataset, min(round_count, self._get_max_rounds()))

    def _list_tree_shapes(self) -> list[dict[str, Any]]:
        """Return the LightGBM parameters of each shape to try. Large datasets get only one, to save time."""
        row_count = len(self.features)
        if row_count >= MIN_ROWS_FOR_LARGE_TREES:
            return [{"num_leaves": 127}]
        if row_count * self._trees_per_round > MAX_TUNED_LOGITS:
            return [{"num_leaves": 63}]
        # Random thresholds suit a smooth decision boundary, and small trees suit noisy labels.
        random_thresholds = {"num_leaves": 31, "extra_trees": True, "min_data_in_leaf": 4}
        return [{"num_leaves": 5}, {"num_leaves": 31}, random_thresholds]

    def _get_max_rounds(self) -> int:
        """Return the number of boosting rounds that `MAX_TREES` and `LOGITS_PER_FIT` allow."""
        max_tree_count = min(MAX_TREES, LOGITS_PER_FIT // len(self.features))
        return int(np.clip(max_tree_count // self._trees_per_round, MIN_ROUNDS, MAX_ROUNDS))

    def _create_shared_parameters(self) -> dict[str, Any]:
        row_count = len(self.features)
        is_binary = self.class_count == 2
        return {
            "objective": "binary" if is_binary else "multiclass",
            "num_class": self._trees_per_round,
            "metric": "none",
            "max_depth": 10,
            "learning_rate": 0.1,
            "min_data_in_leaf": int(np.clip(row_count // (10 * self.class_count), 2, 20)),
            "min_data_per_group": int(np.clip(row_count // 200, 5, 100)),
            "lambda_l2": 1.0,  # without it, the small Hessian of a rare class makes the updates diverge
            "max_delta_step": 10.0,
            "feature_fraction_bynode": 0.7,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": torch.get_num_threads(),
            "verbosity": -1,
        }

    def _cross_validate(self, parameters: dict[str, Any]) -> lightgbm.CVBooster:
        """Return one booster per fold, all stopped early at the same round."""
        early_stopping = lightgbm.early_stopping(
            EARLY_STOPPING_ROUNDS, verbose=False, min_delta=MIN_LOSS_IMPROVEMENT
        )
        results: dict[str, Any] = lightgbm.cv(
            parameters,
            self._dataset,
            self._get_max_rounds(),
            folds=self.folds,
            feval=_evaluate_probabilities,
            callbacks=[early_stopping],
            return_cvbooster=True,
        )
        return results["cvbooster"]

    def _compute_validation_logits(self, boosters: lightgbm.CVBooster) -> np.ndarray:
        """Return `(validation examples, classes)` logits, each from the booster of the example's fold."""
        fold_scores = []
        for booster, (_, validation_indices) in zip(boosters.boosters, self.folds, strict=True):
            features = self.features[validation_indices]
            scores = booster.predict(features, raw_score=True, num_threads=torch.get_num_threads())
            fold_scores.append(np.asarray(scores))
        scores = np.concatenate(fold_scores)
        if self.class_count == 2:  # a binary booster outputs only the logit of class 1
            return np.column_stack([np.zeros_like(scores), scores])
        return scores


def _calibrate_logits(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the lowest log loss of the scaled logits, and its scale."""
    return min((compute_log_loss(scale * logits, labels), scale) for scale in LOGIT_SCALES)


def _evaluate_probabilities(probabilities: np.ndarray, dataset: lightgbm.Dataset) -> tuple[str, float, bool]:
    """Return LightGBM's record of a metric: its name, its value, and whether higher is better."""
    if probabilities.ndim == 1:
        probabilities = np.stack([1 - probabilities, probabilities]).T
    logits = np.log(probabilities.clip(min=MIN_PROBABILITY))
    loss, _ = _calibrate_logits(logits, np.asarray(dataset.get_label(), int))
    return "calibrated_log_loss", loss, False
