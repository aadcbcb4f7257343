import lightgbm
import numpy as np
import pytest
import torch

from nflkit.learners.tree_conversion import convert_booster

CODE_COUNT = 300


def draw_features(generator, row_count, code_count):
    numbers = generator.integers(-5, 6, (row_count, 2))
    return np.column_stack([numbers, generator.integers(code_count, size=row_count)])


def train_booster(features, labels, class_count):
    objective = {"objective": "binary"}
    if class_count > 2:
        objective = {"objective": "multiclass", "num_class": class_count}
    parameters = objective | {"verbosity": -1, "num_threads": 1, "min_data_per_group": 5}
    return lightgbm.train(parameters, lightgbm.Dataset(features, labels, categorical_feature=[2]), 15)


@pytest.mark.parametrize("class_count", [2, 5])
def test_logits_equal_lightgbm_scores_including_unseen_categories(class_count):
    generator = np.random.default_rng(0)
    features = draw_features(generator, 5000, CODE_COUNT - 50)
    labels = (features[:, 2] + (features[:, 0] > -1) + (features[:, 1] > 0)) % class_count
    booster = train_booster(features, labels, class_count)
    new_features = draw_features(generator, 3000, CODE_COUNT)

    ensemble = convert_booster(booster, class_count, {2: CODE_COUNT}, scale=0.5)
    logits = ensemble(torch.from_numpy(new_features).int()).numpy()

    assert len(ensemble.masks) > CODE_COUNT
    scores = logits[:, 1] - logits[:, 0] if class_count == 2 else logits
    np.testing.assert_allclose(scores, 0.5 * booster.predict(new_features, raw_score=True), atol=1e-5)


def test_booster_without_a_split_predicts_the_class_frequencies():
    features = np.zeros((100, 3))
    booster = train_booster(features, np.arange(100) < 20, 2)
    logits = convert_booster(booster, 2, {2: 1})(torch.zeros(1, 3, dtype=torch.int32))
    assert logits.softmax(1)[0].tolist() == pytest.approx([0.8, 0.2], abs=1e-5)
