import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import nflkit
from nflkit.runs.predict import StoredClassifier, predict


def create_table(seed):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"size": generator.normal(size=300), "colour": generator.choice(["red", "blue"], 300)}
    )
    scores = table["size"] + (table["colour"] == "red") + generator.normal(size=300) / 2
    return table, pd.Series(np.where(scores > 0.5, "yes", "no"))


def test_a_pipeline_is_certified_on_a_dataframe_with_string_labels():
    encoder = make_column_transformer((OneHotEncoder(), ["colour"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression()).fit(*create_table(0))
    table, labels = create_table(1)
    certificate = nflkit.certify_model(model, (table, labels))
    assert certificate.empirical_error == pytest.approx(1 - model.score(table, labels))
    assert certificate.class_bounds["yes"].example_count == (labels == "yes").sum()


def test_a_run_is_certified_with_the_predictions_of_predict(tmp_path):
    for seed, name in enumerate(["train.csv", "new.csv"]):
        table, labels = create_table(seed)
        table.assign(label=labels).to_csv(tmp_path / name, index=False)
    overrides = {
        "data.path": str(tmp_path / "train.csv"),
        "model.network": "mlp",
        "callbacks": None,
        "trainer": {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False},
    }
    run = nflkit.fit("certify_table", tmp_path / "run", overrides)
    results = predict(StoredClassifier.open(run.path), tmp_path / "new.csv")
    expected = np.mean([result.prediction != result.label for result in results])
    assert nflkit.certify_model(run, (table, labels)).empirical_error == pytest.approx(expected)


def test_groups_follow_the_dataset_under_a_shuffling_sampler():
    predictions = torch.tensor([0, 0, 1, 1, 1, 0])
    dataset = TensorDataset(predictions, torch.ones(6).long())
    loader = DataLoader(dataset, 2, sampler=SubsetRandomSampler([5, 4, 3, 2]))
    certificate = nflkit.certify_model(lambda batch: batch, loader, groups=list("aabbbc"))
    assert (certificate.n, certificate.group_count, certificate.empirical_error) == (4, 2, 0.5)


def test_a_regression_bound_is_in_the_unit_of_the_targets():
    targets = np.linspace(0, 1000, 5000)
    loss = {"name": "absolute_error", "clip": 50}
    assert 7 < nflkit.certify_model(lambda batch: batch + 7, (targets, targets), loss=loss).bound < 7.2


def test_a_custom_loss_outside_its_range_is_rejected():
    class UnclippedLoss:
        def get_range(self, output_count):
            return 0.0, 1.0

        def score_batch(self, outputs, targets):
            return outputs[:, 0] - targets

        def compute_losses(self, scores, targets, output_count):
            return scores

    with pytest.raises(nflkit.SettingError, match="range"):
        nflkit.certify_model(lambda batch: batch, (np.zeros(3), np.ones(3)), loss=UnclippedLoss())


def test_an_image_run_scales_uint8_pixels_as_predict_does(tmp_path):
    pixels = np.random.default_rng(0).integers(128, size=(40, 8, 8), dtype=np.uint8)
    pixels[20:] += 100
    labels = ["dark"] * 20 + ["light"] * 20
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (tmp_path / "images" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "images" / label / f"{index}.png")
    recipe = {
        "model": {"class_path": "nflkit.Classifier", "init_args": {"network": "mlp"}},
        "data": {"class_path": "nflkit.ImageData", "init_args": {"path": str(tmp_path / "images")}},
        "trainer": {"max_epochs": 3, "accelerator": "cpu", "enable_progress_bar": False},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    run = nflkit.fit(tmp_path / "recipe.yaml", tmp_path / "run")
    results = predict(StoredClassifier.open(run.path), tmp_path / "images")
    expected = Counter((result.label, result.prediction) for result in results)
    data = (pixels[:, None], labels)
    assert nflkit.certify_model(run.path, data, assume_independent=True).confusion_matrix == expected
    with pytest.raises(nflkit.CertificationError, match="was trained on this data"):
        nflkit.certify_model(run.path, data)
