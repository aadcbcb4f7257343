"""Model-dependent learners and their anti-learners, on a domain small enough to compute exact risks.

The instances are all strings of `FEATURE_COUNT` bits, with equal probability. A distribution is an array of
each instance's probability of label 1, and a classifier is an array of each instance's label. See Sterkenburg
and Grünwald (2021), section 3.3 and appendix A.

A risk is a probability of error: on a random instance (i.i.d.), or on one that is not in the training sample
(off-training-set). A learner selects the classifier with the fewest errors from a set of candidates, and its
anti-learner the one with the most. ERM (empirical risk minimization) counts those errors on the whole sample.
Validation fits its candidates to one half, and counts on the other.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from nflkit.model_selection.guarantee import compute_expected_regret

FEATURE_COUNT = 10
LABEL_NOISE = 0.1
NEIGHBOUR_COUNTS = (1, 3, 7, 15, 31)
LITERAL_COUNTS = (1, 2, 3)  # the model classes among which validation selects
# Shape: (instances, features).
INSTANCE_FEATURES = (np.arange(2**FEATURE_COUNT)[:, None] >> np.arange(FEATURE_COUNT)) & 1


@cache
def enumerate_conjunctions(literal_count: int) -> np.ndarray:
    """Return all conjunctions of `literal_count` literals and their negations: `(classifiers, instances)`."""
    truth_tables = [
        (INSTANCE_FEATURES[:, feature_indices] == signs).all(1)
        for feature_indices in combinations(range(FEATURE_COUNT), literal_count)
        for signs in product((0, 1), repeat=literal_count)
    ]
    table = np.stack(truth_tables)
    table = np.concatenate([table, ~table])
    return np.unique(table, axis=0)


def sample_distribution(simple: bool, generator: np.random.Generator) -> np.ndarray:
    """Sample a noisy two-literal conjunction if `simple`, and otherwise from the theorem's uniform prior."""
    if simple:
        conjunction = generator.choice(enumerate_conjunctions(2))
        return np.where(conjunction, 1 - LABEL_NOISE, LABEL_NOISE)
    return generator.uniform(size=len(INSTANCE_FEATURES))


def compute_losses(classifiers: np.ndarray, distribution: np.ndarray) -> np.ndarray:
    """Return the error probability at each instance."""
    return np.where(classifiers, 1 - distribution, distribution)


def count_errors(classifiers: np.ndarray, instances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the error count of each row of `classifiers` on the labeled `instances`."""
    return (classifiers[:, instances] != labels).sum(axis=1)


def fit_nearest_neighbours(instances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit one classifier for each of `NEIGHBOUR_COUNTS` by Hamming distance. Earlier examples win ties."""
    signs = 1 - 2 * INSTANCE_FEATURES.astype(np.float32)
    distances = (-signs @ signs[instances].T).astype(np.int8)  # 2 * Hamming distance - FEATURE_COUNT
    order = distances.argsort(1, kind="stable")
    classifiers = []
    for neighbour_count in NEIGHBOUR_COUNTS:
        neighbour_labels = labels[order[:, :neighbour_count]]
        classifiers.append(neighbour_labels.mean(axis=1) > 0.5)
    return np.stack(classifiers)


def _fit_conjunctions(instances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the conjunction with the fewest training errors for each of `LITERAL_COUNTS`."""
    classifiers = []
    for literal_count in LITERAL_COUNTS:
        hypotheses = enumerate_conjunctions(literal_count)
        best_index = count_errors(hypotheses, instances, labels).argmin()
        classifiers.append(hypotheses[best_index])
    return np.stack(classifiers)


def _fit_bayes_classifier(instances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the posterior-weighted majority vote of all two-literal conjunctions."""
    conjunctions = enumerate_conjunctions(2)
    error_counts = count_errors(conjunctions, instances, labels)
    error_odds = LABEL_NOISE / (1 - LABEL_NOISE)
    posterior = error_odds ** (error_counts - error_counts.min())
    return posterior @ conjunctions > posterior.sum() / 2


class LearnerRisks(NamedTuple):
    """The risks of the classifier that a learner returned.

    Attributes:
        iid: The risk on a random instance.
        off_training_set: The risk on a random instance that is not in the training sample.
        bound: The paper's bound on the expected i.i.d. risk: an upper bound for a learner, a lower bound for
            an anti-learner, and NaN if there is none.
    """

    iid: float
    off_training_set: float
    bound: float


@dataclass(frozen=True)
class _Problem:
    """A `distribution`, and the `instances` and `labels` of one training sample from it."""

    distribution: np.ndarray
    instances: np.ndarray
    labels: np.ndarray

    def evaluate_classifier(self, classifier: np.ndarray, bound: float = math.nan) -> LearnerRisks:
        losses = compute_losses(classifier, self.distribution)
        is_off_training_set = ~np.isin(np.arange(len(self.distribution)), self.instances)
        return LearnerRisks(losses.mean(), losses[is_off_training_set].mean(), bound)

    def evaluate_selection(self, candidates: np.ndarray, rows: slice) -> tuple[LearnerRisks, LearnerRisks]:
        """Return the risks of the candidates with the fewest and the most errors on the sample's `rows`."""
        error_counts = count_errors(candidates, self.instances[rows], self.labels[rows])
        risks = compute_losses(candidates, self.distribution).mean(1)
        regret = compute_expected_regret(len(candidates), len(self.labels[rows]))
        learner = self.evaluate_classifier(candidates[error_counts.argmin()], bound=risks.min() + regret)
        anti_learner = self.evaluate_classifier(candidates[error_counts.argmax()], bound=risks.max() - regret)
        return learner, anti_learner


def evaluate_learners(
    distribution: np.ndarray, sample_size: int, generator: np.random.Generator
) -> dict[str, LearnerRisks]:
    """Draw one training sample, and evaluate every learner on it.

    Args:
        distribution: Each instance's probability of label 1.
        sample_size: Number of training examples.
        generator: Source of the sample.

    Returns:
        The risks of each learner, by name. "Bayes" has no bound.
    """
    instances = generator.integers(len(distribution), size=sample_size)
    labels = generator.uniform(size=sample_size) < distribution[instances]
    problem = _Problem(distribution, instances, labels)

    train_rows = slice(sample_size // 2)
    val_rows = slice(sample_size // 2, None)
    fitted_conjunctions = _fit_conjunctions(instances[train_rows], labels[train_rows])
    neighbour_classifiers = fit_nearest_neighbours(instances[train_rows], labels[train_rows])

    erm, anti_erm = problem.evaluate_selection(enumerate_conjunctions(2), rows=slice(None))
    validation, anti_validation = problem.evaluate_selection(fitted_conjunctions, val_rows)
    nearest_neighbours, _ = problem.evaluate_selection(neighbour_classifiers, val_rows)
    return {
        "ERM": erm,
        "anti-ERM": anti_erm,
        "validation": validation,
        "anti-validation": anti_validation,
        "nearest neighbours": nearest_neighbours,
        "Bayes": problem.evaluate_classifier(_fit_bayes_classifier(instances, labels)),
    }
