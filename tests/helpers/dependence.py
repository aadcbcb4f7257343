"""Generators of independent and of dependent data sets. Each returns `(inputs, labels)`."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from nflkit.certification.independence.checks import check_independence
from nflkit.certification.independence.conversion import convert_inputs


def check_data(inputs, labels, test=None, groups=None):
    test_data = None if test is None else convert_inputs(*test)
    return check_independence(convert_inputs(inputs, labels), test_data, groups)


def draw_labels(generator, features, noise=0.5):
    """Threshold a noisy linear score at a random quantile."""
    scores = features @ generator.normal(size=features.shape[1])
    scores = scores / scores.std() + noise * generator.normal(size=len(scores))
    return (scores > np.quantile(scores, generator.uniform(0.5, 0.9))).astype(int)


def draw_gaussian(generator, row_count):
    features = generator.normal(size=(row_count, generator.choice([2, 3, 6, 12, 40, 100])))
    return features, draw_labels(generator, features, generator.choice([0, 0.5, 5]))


def draw_heavy_tailed(generator, row_count):
    features, labels = draw_gaussian(generator, row_count)
    return np.exp(2 * features), labels


def draw_rounded(generator, row_count):
    latent = generator.normal(size=(row_count, 1))
    features = latent + generator.uniform(0.1, 1) * generator.normal(
        size=(row_count, generator.integers(2, 7))
    )
    return (features * generator.choice([1, 3, 10])).round(), draw_labels(generator, features)


def draw_sparse(generator, row_count):
    features, labels = draw_gaussian(generator, row_count)
    return np.maximum(features - generator.uniform(0, 1.5), 0), labels


def draw_manifold(generator, row_count):
    latent = generator.normal(size=(row_count, generator.integers(1, 4)))
    return np.tanh(latent @ generator.normal(size=(latent.shape[1], 8))), draw_labels(generator, latent)


def draw_mixture(generator, row_count):
    class_count = generator.choice([2, 5, 30])
    labels = generator.integers(class_count, size=row_count)
    centers = generator.choice([1, 10]) * generator.normal(size=(class_count, 6))
    return centers[labels] + generator.normal(size=(row_count, 6)), labels


def draw_categorical(generator, row_count):
    category_count = generator.choice([2, 4, 10, 100])
    codes = generator.integers(category_count, size=(row_count, generator.integers(2, 12)))
    labels = (codes[:, 0] % 2) ^ (generator.random(row_count) < generator.choice([0, 0.2]))
    return pd.DataFrame(codes).map("v{}".format), labels


def draw_mixed(generator, row_count):
    features = generator.normal(size=(row_count, 4))
    towns = generator.zipf(1.5, row_count) % 80
    frame = pd.DataFrame(features, columns=list("abcd")).mask(generator.random(features.shape) < 0.1)
    frame["town"] = [f"town {town}" for town in towns]
    frame["age"] = (40 + 10 * features[:, 0]).round()
    frame["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.integers(900, size=row_count), "D")
    frame["customer_id"] = generator.integers(5 * row_count, size=row_count)
    return frame, draw_labels(generator, np.column_stack([features, towns % 2]))


def draw_sorted_by_class(generator, row_count):
    features, labels = draw_gaussian(generator, row_count)
    order = labels.argsort()
    return features[order], labels[order]


def draw_sorted_by_feature(generator, row_count):
    features = np.sort(generator.normal(size=(row_count, 1)), axis=0)
    labels = (np.sin(3 * features[:, 0]) > 0).astype(int)
    return pd.DataFrame(np.hstack([generator.normal(size=(row_count, 3)), features])), labels


def draw_copies(generator, row_count):
    features, labels = draw_gaussian(generator, row_count // 3)
    rows = generator.integers(len(labels), size=row_count)
    return features[rows], labels[rows]


def draw_subjects(generator, row_count, noise=0.1, id_column=None):
    """Draw shuffled rows of subjects with 5 rows on average, whose labels cannot be predicted."""
    subject_count = row_count // 5
    subjects = generator.integers(subject_count, size=row_count)
    features = generator.normal(size=(subject_count, 6))[subjects]
    frame = pd.DataFrame(features + noise * generator.normal(size=features.shape))
    if id_column:
        frame[id_column] = [f"s{subject}" for subject in subjects]
    return frame, generator.integers(2, size=subject_count)[subjects]


def draw_noisy_copies(generator, row_count):
    features = generator.normal(size=(row_count // 2, 10))
    labels = draw_labels(generator, features)
    return np.vstack([features, features + 0.05 * generator.normal(size=features.shape)]), np.tile(labels, 2)


def draw_smote(generator, row_count):
    features = generator.normal(size=(row_count, 8))
    labels = (features[:, 0] + generator.normal(size=row_count) > 1.5).astype(int)
    minority = features[labels == 1]
    sources = generator.integers(len(minority), size=row_count - 2 * len(minority))
    neighbors = KDTree(minority).query(minority, 6)[1][sources, generator.integers(1, 6, len(sources))]
    weights = generator.random((len(sources), 1))
    synthetic = weights * minority[sources] + (1 - weights) * minority[neighbors]
    order = generator.permutation(row_count + len(synthetic))
    return np.vstack([features, synthetic]).round(3)[order], np.append(labels, np.ones(len(sources), int))[
        order
    ]


def draw_rate_drift(generator, row_count):
    positive_rates = np.linspace(0.15, 0.7, row_count)
    return generator.normal(size=(row_count, 5)), (generator.random(row_count) < positive_rates).astype(int)


def draw_concept_drift(generator, row_count):
    """Draw shuffled rows whose rule is reversed in the second half of the dates."""
    days = generator.integers(700, size=row_count)
    frame = pd.DataFrame(generator.normal(size=(row_count, 4)))
    frame["sold"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    return frame, ((frame[0] > 0) ^ (days < 350)).to_numpy(int)


def augment_images(generator, images, labels, copy_count=3, padding=3):
    """Return shuffled copies of `(n, height, width)` images, each randomly shifted and flipped."""
    height, width = images.shape[1:]
    padded = np.pad(images, [(0, 0), (padding, padding), (padding, padding)])
    sources = generator.permutation(np.repeat(np.arange(len(images)), copy_count))
    copies = []
    for source in sources:
        top, left = generator.integers(2 * padding + 1, size=2)
        window = padded[source, top : top + height, left : left + width]
        copies.append(window[:, :: generator.choice([-1, 1])])
    return np.stack(copies), labels[sources]


INDEPENDENT_GENERATORS = {
    "Gaussian": draw_gaussian,
    "heavy tails": draw_heavy_tailed,
    "rounded": draw_rounded,
    "sparse": draw_sparse,
    "manifold": draw_manifold,
    "mixture": draw_mixture,
    "categorical": draw_categorical,
    "mixed types": draw_mixed,
    "sorted by class": draw_sorted_by_class,
    "sorted by a feature": draw_sorted_by_feature,
}
DEPENDENT_GENERATORS = {
    "exact copies": draw_copies,
    "noisy copies": draw_noisy_copies,
    "SMOTE": draw_smote,
    "subjects without an identifier": draw_subjects,
    "noisy subjects with an identifier": lambda *args: draw_subjects(*args, noise=2, id_column="patient"),
    "noisy subjects with an unnamed identifier": lambda *args: draw_subjects(*args, noise=0.7, id_column="x"),
    "drifting rate": draw_rate_drift,
    "reversed rule": draw_concept_drift,
}
