"""No-free-lunch theorems, by exact enumeration (Sterkenburg and Grünwald 2021, section 2).

An instance is an integer whose bits are its features. A labeling is a tuple with the binary label of each
instance, and a prior is a distribution over labelings. The off-training-set error is the error on the
instances that were not in the training set. Under the uniform prior it is 1/2 for every learner, whereas a
prior that favours simple labelings separates good learners from bad ones. All arithmetic is in fractions.
"""

from collections import defaultdict
from fractions import Fraction
from functools import cache
from itertools import combinations, product

Bits = tuple[int, ...]


def count_histories_by_errors(length: int = 3) -> set[Bits]:
    """Return the distinct error histograms of all rules that predict a bit from the preceding bits.

    Entry `k` of a histogram is the number of histories of `length` bits on which the rule makes `k` errors.
    """
    prefixes: list[Bits] = []
    for prefix_length in range(length):
        prefixes.extend(product((0, 1), repeat=prefix_length))
    histograms = set()
    for predictions in product((0, 1), repeat=len(prefixes)):
        rule = dict(zip(prefixes, predictions, strict=True))
        histogram = [0] * (length + 1)
        for history in product((0, 1), repeat=length):
            error_count = sum(rule[history[:step]] != history[step] for step in range(length))
            histogram[error_count] += 1
        histograms.add(tuple(histogram))
    return histograms


@cache
def count_tree_leaves(labels: Bits) -> int:
    """Return the minimum leaf count of a decision tree that computes the labeling `labels`."""
    if len(set(labels)) == 1:
        return 1
    feature_count = len(labels).bit_length() - 1
    leaf_counts = []
    for bit in range(feature_count):
        left_labels = tuple(label for instance, label in enumerate(labels) if (instance >> bit) & 1 == 0)
        right_labels = tuple(label for instance, label in enumerate(labels) if (instance >> bit) & 1 == 1)
        leaf_counts.append(count_tree_leaves(left_labels) + count_tree_leaves(right_labels))
    return min(leaf_counts)


def create_labeling_prior(feature_count: int, simple: bool) -> dict[Bits, Fraction]:
    """Return a prior over all labelings: uniform or, if `simple`, proportional to 4^-(leaf count)."""
    labelings = product((0, 1), repeat=2**feature_count)
    weights = {}
    for labels in labelings:
        weights[labels] = Fraction(1, 4 ** count_tree_leaves(labels)) if simple else Fraction(1)
    total = sum(weights.values())
    return {labels: weight / total for labels, weight in weights.items()}


def compute_off_training_set_errors(prior: dict[Bits, Fraction], sample_size: int) -> dict[str, Fraction]:
    """Return each learner's expected off-training-set error for `sample_size` distinct random instances.

    A learner is one prediction for each pair of a training set and a test instance, and its error is a sum
    over those pairs. So the better prediction for every pair gives the best possible learner, the opposite
    prediction gives the worst, and all other learners lie between them.

    Args:
        prior: Probability of each labeling of the instances, as `create_labeling_prior` returns.
        sample_size: Number of training instances, which is less than the number of instances.
    """
    instance_count = len(next(iter(prior)))
    instances = range(instance_count)
    errors: dict[str, Fraction] = defaultdict(Fraction)
    case_count = 0
    for train_instances in combinations(instances, sample_size):
        for test_instance in set(instances) - set(train_instances):
            case_count += 1
            for learner, error in _compute_case_errors(prior, train_instances, test_instance).items():
                errors[learner] += error
    return {learner: error / case_count for learner, error in errors.items()}


def _compute_case_errors(
    prior: dict[Bits, Fraction], train_instances: tuple[int, ...], test_instance: int
) -> dict[str, Fraction]:
    """Return each learner's probability of an error on `test_instance`, under `prior`."""
    # `joint[train_labels][test_label]` is the probability of both.
    joint: dict[Bits, list[Fraction]] = defaultdict(lambda: [Fraction(0), Fraction(0)])
    for labels, probability in prior.items():
        train_labels = tuple(labels[instance] for instance in train_instances)
        joint[train_labels][labels[test_instance]] += probability

    hamming_distances = [(instance ^ test_instance).bit_count() for instance in train_instances]
    nearest_index = hamming_distances.index(min(hamming_distances))
    errors: dict[str, Fraction] = defaultdict(Fraction)
    for train_labels, label_probabilities in joint.items():
        majority_label = int(2 * sum(train_labels) > len(train_labels))
        errors["best of all"] += min(label_probabilities)
        errors["nearest neighbour"] += label_probabilities[1 - train_labels[nearest_index]]
        errors["majority"] += label_probabilities[1 - majority_label]
        errors["minority"] += label_probabilities[majority_label]
        errors["worst of all"] += max(label_probabilities)
    return errors
