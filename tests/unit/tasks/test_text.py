"""Text classification on a tiny BERT with random weights."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import f1_score, matthews_corrcoef
from torch.utils.data import DataLoader

from nflkit import EDMonitor, EDRegularizer, TextClassifier, TextData
from tests.helpers import create_quiet_trainer
from tests.helpers.glue import GLUE_FORMATS, create_reviews, write_glue_directory
from tests.helpers.tiny_models import save_bert


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("task", GLUE_FORMATS)
def test_classification_metrics_match_scikit_learn(bert_directory, task):
    header, row_template, metrics, _ = GLUE_FORMATS[task]
    data = TextData(write_glue_directory(header, row_template), val_fraction=0, batch_size=16)
    test_dataset = data.datasets["test"]
    torch.manual_seed(0)
    model = TextClassifier(data.classes, bert_directory, metrics, lr=1e-2)
    trainer = create_quiet_trainer(max_steps=5)
    trainer.fit(model, data)
    [results] = trainer.test(model, data, verbose=False)
    predictions = [
        model.eval()(**model.tokenizer(*texts, return_tensors="pt")).argmax().item()
        for texts in test_dataset.texts
    ]
    reference_metrics = {
        "f1": f1_score,
        "matthews": matthews_corrcoef,
        "accuracy": lambda a, b: np.mean(a == b),
    }
    for name in metrics:
        assert results[f"test/{name}"] == pytest.approx(
            reference_metrics[name](test_dataset.labels.numpy(), np.array(predictions)), abs=1e-6
        )


def test_regression_correlations_match_scipy(bert_directory):
    data = TextData(write_glue_directory("index\tsentence1\tsentence2\tscore", "0\t{text}\tthe film\t{size}"))
    torch.manual_seed(0)
    model = TextClassifier(data.classes, bert_directory, data.metrics, lr=1e-2)
    (trainer := create_quiet_trainer(max_epochs=2, callbacks=[EDRegularizer(0.8)])).fit(model, data)
    [results] = trainer.test(model, data, verbose=False)
    labels = data.datasets["test"].labels
    scores = torch.cat(trainer.predict(model, data.test_dataloader()))
    assert results["test/pearson"] == pytest.approx(pearsonr(scores, labels)[0], abs=1e-3)
    assert results["test/spearman"] == pytest.approx(spearmanr(scores, labels)[0], abs=1e-3)


def test_penalty_and_gradients_are_independent_of_padding(bert_directory):
    texts, labels = create_reviews(8)

    def run_step(*callbacks, **padding):
        torch.manual_seed(0)
        model = TextClassifier(["bad", "good"], bert_directory)
        gradients = []
        batch = dict(model.tokenizer(texts, return_tensors="pt", **padding)) | {
            "labels": torch.tensor(labels)
        }
        gradient_recorder = LambdaCallback(
            on_after_backward=lambda *_: gradients.extend(p.grad.clone() for p in model.parameters())
        )
        (trainer := create_quiet_trainer(max_steps=1, callbacks=[*callbacks, gradient_recorder])).fit(
            model, DataLoader([batch], None)
        )
        return trainer.callback_metrics.get("penalty/ed", torch.zeros(())), gradients

    minimal_padding, extra_padding = (
        run_step(EDRegularizer(0.8, num_paths=6, start=0, ramp=0), **padding)
        for padding in ({"padding": True}, {"padding": "max_length", "max_length": 90})
    )
    torch.testing.assert_close(minimal_padding, extra_padding, atol=1e-5, rtol=1e-4)
    assert minimal_padding[0] > 0
    assert not torch.allclose(minimal_padding[1][0], run_step(padding=True)[1][0], atol=1e-4)


def test_ed_monitor_measures_text_classifier(bert_directory):
    data = TextData(write_glue_directory(*GLUE_FORMATS["CoLA"][:2]))
    trainer = create_quiet_trainer(max_epochs=1, callbacks=[EDMonitor(num_paths=4, num_nodes=8)])
    trainer.fit(TextClassifier(data.classes, bert_directory), data)
    assert trainer.callback_metrics["ed/val/raw"] > 0


@pytest.mark.pretrained
def test_pretrained_encoder_generalizes_to_unseen_words():
    def write_sentences(name, positive_words, negative_words):
        rows = [
            (f"the {subject} was {word}", word in positive_words)
            for subject in ("film", "meal", "hotel", "book")
            for word in positive_words + negative_words
        ]
        pd.DataFrame(rows, columns=["text", "liked"]).to_csv(name, index=False)
        return name

    train_path = write_sentences(
        "train.csv", ["good", "great", "lovely", "superb"], ["bad", "awful", "dull", "poor"]
    )
    data = TextData(
        train_path,
        test_path=write_sentences("test.csv", ["wonderful", "excellent"], ["terrible", "horrible"]),
        batch_size=8,
        val_fraction=0,
    )
    torch.manual_seed(0)
    model = TextClassifier(data.classes, "sentence-transformers/all-MiniLM-L6-v2", lr=1e-4)
    (trainer := create_quiet_trainer(max_epochs=6, callbacks=[EDRegularizer(0.8)])).fit(model, data)
    assert trainer.test(model, data, verbose=False)[0]["test/accuracy"] > 0.9
