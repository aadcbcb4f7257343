"""The learner for tables: a weighted sum of the logits of boosted trees and logistic regression.

The sum is `tree_weight · tree logits + (1 − tree_weight) · linear logits`.

Both learners are tuned on the same validation folds of the training rows, and `tree_weight` minimizes the log
loss on those folds. The learners are then refitted, and stored in fixed point as one `TableEnsemble`, whose
predictions are the same on every device. A `Candidate` is that model with its description. Its error is
bounded later, on held-out rows that this module never reads.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn

from nflkit.data.tabular.encoding import EncodedRows, TableEncoder
from nflkit.learners.boosting import MAX_CLASSES, BoostingLearner
from nflkit.learners.candidate import Candidate, assemble_model
from nflkit.learners.logistic import LinearModel, LogisticLearner
from nflkit.learners.table_features import TableFeatures
from nflkit.learners.tree_conversion import convert_booster
from nflkit.learners.validation import (
    MAX_LOGITS,
    compute_error,
    compute_log_loss,
    create_folds,
    get_validation_labels,
    sample_indices,
)
from nflkit.models.table_ensemble import (
    WEIGHT_RESOLUTION,
    FixedPointLinear,
    TableEnsemble,
    convert_to_fixed_point,
)

TREE_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
MIN_ROWS_PER_CLASS_FOR_RANKS = 50  # with fewer, a second weight per numeric column overfits
IMPORTANCE_SAMPLE_SIZE = 1_000


def fit_table_candidates(
    encoding: TableEncoder,
    encoded: EncodedRows,
    labels: Tensor,
    rows: np.ndarray,
    class_count: int,
    groups: np.ndarray | None = None,
) -> list[Candidate]:
    """Fit classifiers to the training rows of a table.

    The learners are combined by inner validation. That leaves one candidate, so the bound on its error needs
    no correction for multiple comparisons.

    Args:
        encoding: The encoding, from `fit_table_encoding` on the same `rows`.
        encoded: The encoded rows of the whole table.
        labels: Class index of each row of the whole table.
        rows: Indices of the training rows. No other row is read.
        class_count: Number of classes, at least 2.
        groups: Group key of each row of the whole table, or None. Inner validation keeps groups intact.

    Raises:
        DataError: If there are fewer than 2 training rows or groups.
    """
    rows = rows[sample_indices(len(rows), MAX_LOGITS // class_count)]
    features = TableFeatures(encoding, encoded.ranks[rows], encoded.indicator_indices[rows])
    train_labels = labels.numpy()[rows]
    folds = create_folds(len(rows), class_count, None if groups is None else groups[rows])
    validation_labels = get_validation_labels(train_labels, folds)

    include_ranks = len(rows) >= MIN_ROWS_PER_CLASS_FOR_RANKS * class_count
    logistic = LogisticLearner(
        features.create_linear_features(include_ranks), train_labels, class_count, folds
    )
    logits = logistic.validation_logits
    boosting = None
    tree_weight = 0.0
    if class_count <= MAX_CLASSES:
        tree_features = features.create_tree_features()
        boosting = BoostingLearner(
            tree_features, list(features.code_counts), train_labels, class_count, folds
        )
        tree_weight, logits = _blend_logits(
            linear_logits=logits, tree_logits=boosting.validation_logits, labels=validation_labels
        )

    builder = _EnsembleBuilder(features, class_count)
    if tree_weight < 1:
        builder.add_linear_model(logistic, 1 - tree_weight)
    if boosting is not None and tree_weight > 0:
        builder.add_trees(boosting, tree_weight)
    return [builder.create_candidate(compute_error(logits, validation_labels))]


def _blend_logits(
    linear_logits: np.ndarray, tree_logits: np.ndarray, labels: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the weight of the trees that minimizes the log loss, and the weighted sum of the logits."""

    def compute_blend(tree_weight: float) -> np.ndarray:
        return tree_weight * tree_logits + (1 - tree_weight) * linear_logits

    best_weight = min(TREE_WEIGHTS, key=lambda weight: compute_log_loss(compute_blend(weight), labels))
    return best_weight, compute_blend(best_weight)


class _EnsembleBuilder:
    """Collects the weighted terms of a `TableEnsemble`, with their names and column importances.

    Attributes:
        network: The ensemble, which starts empty. `add_linear_model` and `add_trees` each set one term, and
            extend `learner_names` and `importances`. `create_candidate` is called last.
        learner_names: Description of each term, for the user.
        importances: Fraction of the ensemble's effect that is due to each table column.
    """

    def __init__(self, features: TableFeatures, class_count: int) -> None:
        self.features = features
        self.class_count = class_count
        self.input_count = features.encoding.numeric_count + features.encoding.indicator_count
        self.network = TableEnsemble(self.input_count, class_count, features.category_counts)
        self.network.linear = None
        self.learner_names: list[str] = []
        self.importances: dict[str, float] = defaultdict(float)

    def add_linear_model(self, learner: LogisticLearner, term_weight: float) -> None:
        """Refit `learner`, and add its logits times `term_weight`."""
        model = learner.fit_model()
        state = {
            "quantiles": self.features.quantiles,
            "weight": convert_to_fixed_point(torch.from_numpy(term_weight * model.weight), WEIGHT_RESOLUTION),
            "bias": convert_to_fixed_point(torch.from_numpy(term_weight * model.bias), WEIGHT_RESOLUTION),
        }
        self.network.linear = FixedPointLinear(self.input_count, self.network.numeric_count, self.class_count)
        self.network.linear.load_state_dict(state)
        self.learner_names.append("logistic regression")
        variances = _compute_column_variances(learner, model, self.features.get_linear_columns())
        self._add_importances(list(variances), np.array(list(variances.values())), term_weight)

    def add_trees(self, learner: BoostingLearner, term_weight: float) -> None:
        """Refit `learner`, and add its calibrated logits times `term_weight`."""
        booster = learner.fit_model()
        scale = term_weight * learner.logit_scale
        self.network.trees = convert_booster(booster, self.class_count, self.features.code_counts, scale)
        self.learner_names.append("boosted trees")
        self._add_importances(
            self.features.get_tree_columns(), booster.feature_importance("gain"), term_weight
        )

    def _add_importances(self, columns: list[str], effects: np.ndarray, term_weight: float) -> None:
        """Divide `term_weight` among `columns` in proportion to `effects`. A column may occur repeatedly."""
        total_effect = effects.sum()
        for column, effect in zip(columns, effects, strict=True):
            if effect > 0:
                self.importances[column] += float(term_weight * effect / total_effect)

    def create_candidate(self, validation_error: float) -> Candidate:
        return Candidate(
            name=" and ".join(self.learner_names),
            model=assemble_model(nn.Identity(), self.network).eval(),
            classifier_args={
                "network": "table_ensemble",
                "num_classes": self.class_count,
                "input_shape": [self.input_count],
                "network_args": self.network.get_network_args(),
            },
            validation_error=validation_error,
            column_importances=dict(sorted(self.importances.items(), key=lambda item: -item[1])),
        )


def _compute_column_variances(
    learner: LogisticLearner, model: LinearModel, feature_columns: list[str]
) -> dict[str, float]:
    """Return the variance of each column's contribution to the logits, summed over the classes."""
    sample = learner.features[sample_indices(len(learner.labels), IMPORTANCE_SAMPLE_SIZE)]
    indices_by_column = defaultdict(list)
    for index, column in enumerate(feature_columns):
        indices_by_column[column].append(index)
    variances = {}
    for column, indices in indices_by_column.items():
        contributions = sample[:, indices] @ model.weight[:, indices].T
        variances[column] = float(contributions.var(axis=0).sum())
    return variances
