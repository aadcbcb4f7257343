"""Logistic regression whose regularization is tuned on validation folds.

A fold is a pair of training indices and validation indices. The fits follow the regularization path from the
strongest penalty down, and each starts from the weights of the previous one on the same fold.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from nflkit.learners.validation import Fold, compute_log_loss, get_validation_labels

PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 1e-2, 1e-3, 1e-4)
MIN_RELATIVE_IMPROVEMENT = 0.002
MAX_ITERATIONS = 200
MIN_ITERATIONS = 40
LOGITS_PER_FIT = 200_000_000  # over all iterations. A warm start continues where the previous fit stopped.
ABSENT_CLASS_BIAS = -1e4

type Features = np.ndarray | sparse.csr_array


@dataclass(frozen=True)
class LinearModel:
    """`weight` has shape `(classes, features)`, and `bias` has shape `(classes,)`."""

    weight: np.ndarray
    bias: np.ndarray

    def compute_logits(self, features: Features) -> np.ndarray:
        return features @ self.weight.T + self.bias


class LogisticLearner:
    """Tunes the L2 penalty on construction, by decreasing it until the validation loss stops improving.

    No attribute changes after construction. `fit_model` returns the final model.

    Args:
        features: Features of about unit scale, of shape `(examples, features)`.
        labels: Class indices of shape `(examples,)`.
        class_count: Number of classes, which need not all occur in `labels`.
        folds: The folds to tune on.

    Attributes:
        validation_logits: Logits of the folds' validation examples, at the best penalty.
        validation_loss: Their mean log loss.
    """

    def __init__(self, features: Features, labels: np.ndarray, class_count: int, folds: list[Fold]) -> None:
        self.features = features
        self.labels = labels
        self.class_count = class_count
        self.validation_loss = np.inf
        self._tune_penalty(folds)

    def _tune_penalty(self, folds: list[Fold]) -> None:
        """Store the results of the last of `PENALTIES` that lowers the validation loss."""
        validation_labels = get_validation_labels(self.labels, folds)
        fold_models: list[LinearModel | None] = [None] * len(folds)
        for penalty in PENALTIES:
            fold_logits = []
            for fold_index, (train_indices, validation_indices) in enumerate(folds):
                model = self._fit_examples(train_indices, penalty, fold_models[fold_index])
                fold_logits.append(model.compute_logits(self.features[validation_indices]))
                fold_models[fold_index] = model
            logits = np.concatenate(fold_logits)
            loss = compute_log_loss(logits, validation_labels)
            if loss > self.validation_loss * (1 - MIN_RELATIVE_IMPROVEMENT):
                break
            self.validation_loss = loss
            self.validation_logits = logits
            self._penalty = penalty
            self._initial_model = fold_models[0]

    def fit_model(self) -> LinearModel:
        """Fit all examples with the best penalty."""
        return self._fit_examples(np.arange(len(self.labels)), self._penalty, self._initial_model)

    def _fit_examples(
        self, indices: np.ndarray, penalty: float, initial_model: LinearModel | None
    ) -> LinearModel:
        """Fit the examples at `indices`, starting from `initial_model` if there is one.

        scikit-learn fits only the classes that occur. The others get zero weights and `ABSENT_CLASS_BIAS`, so
        that the result always has `class_count` outputs.
        """
        labels = self.labels[indices]
        classes = np.unique(labels)
        weight = np.zeros((self.class_count, self.features.shape[1]), np.float32)
        bias = np.full(self.class_count, ABSENT_CLASS_BIAS, np.float32)
        bias[classes] = 0
        if len(classes) == 1:
            return LinearModel(weight, bias)

        fitted_classes = classes[1:] if len(classes) == 2 else classes  # a binary model has one output
        max_iteration_count = np.clip(
            LOGITS_PER_FIT // (len(labels) * len(classes)), MIN_ITERATIONS, MAX_ITERATIONS
        )
        estimator = LogisticRegression(alpha=penalty, max_iter=max_iteration_count, tol=1e-5, warm_start=True)
        if initial_model is not None:
            initial_bias = initial_model.bias[fitted_classes]
            estimator.coef_ = initial_model.weight[fitted_classes]
            estimator.intercept_ = np.where(initial_bias == ABSENT_CLASS_BIAS, 0, initial_bias)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            estimator.fit(self.features[indices], labels)
        weight[fitted_classes] = estimator.coef_
        bias[fitted_classes] = estimator.intercept_
        return LinearModel(weight, bias)
