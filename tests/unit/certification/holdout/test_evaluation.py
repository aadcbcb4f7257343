import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.multioutput import MultiOutputClassifier
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

from nflkit import DataError, UnsupportedModelError
from nflkit.certification.holdout.evaluation import evaluate_model

LOGITS = torch.randn(301, 3, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(301) % 3
DATASET = TensorDataset(LOGITS, LABELS)
EXPECTED_LOSSES = (LOGITS.argmax(1) != LABELS).tolist()


class Stream(torch_data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        yield from self.examples


def return_inputs(inputs):
    return inputs


@pytest.mark.parametrize(
    "data",
    [
        DATASET,
        (LOGITS, LABELS),
        (LOGITS.numpy(), LABELS.tolist()),
        (pd.DataFrame(LOGITS.numpy()), pd.Series(LABELS.numpy())),
        [{"inputs": inputs, "label": label} for inputs, label in DATASET],
        DataLoader(DATASET, 100, shuffle=True, drop_last=True),
        DataLoader(DATASET, 100, sampler=torch_data.RandomSampler(DATASET, True, 5000)),
        DataLoader(DATASET, 100, sampler=torch_data.WeightedRandomSampler(LABELS + 1.0, 5000)),
        DataLoader(Stream(DATASET), 100, drop_last=True, num_workers=2),
    ],
)
def test_each_example_is_counted_once_in_dataset_order(data):
    assert evaluate_model(nn.Identity(), data).losses.tolist() == EXPECTED_LOSSES


def test_a_single_use_stream_is_counted_completely():
    assert evaluate_model(nn.Identity(), Stream(iter(DATASET))).losses.tolist() == EXPECTED_LOSSES


def test_inputs_are_released_while_streaming():
    references = []
    live_counts = []

    def predict(inputs):
        references.append(weakref.ref(inputs))
        live_counts.append(sum(reference() is not None for reference in references))
        return inputs

    evaluate_model(predict, DataLoader(DATASET, 10))
    assert max(live_counts) <= 2


def test_a_module_runs_in_eval_mode_and_keeps_its_modes():
    model = nn.Sequential(nn.Dropout(0.9), nn.Dropout(0.9).eval())
    assert evaluate_model(model, DATASET).losses.tolist() == EXPECTED_LOSSES
    assert [module.training for module in model.modules()] == [True, True, False]


def test_batch_norm_without_running_statistics_is_rejected():
    with pytest.raises(UnsupportedModelError, match="running statistics"):
        evaluate_model(nn.BatchNorm1d(3, track_running_stats=False), DATASET)


@pytest.mark.parametrize(
    ("predict", "output_type"),
    [(return_inputs, "logits"), (torch.sigmoid, "probabilities"), (lambda logits: logits > 0, "labels")],
)
def test_a_single_output_is_read_by_its_type(predict, output_type):
    logits = LOGITS[:, 0]
    evaluation = evaluate_model(predict, (logits, (logits > 0).long()))
    assert (evaluation.output_type, evaluation.losses.sum()) == (output_type, 0)


def test_a_late_batch_can_show_that_outputs_are_logits():
    logits = np.array([0.2] * 300 + [-3.0])
    assert evaluate_model(return_inputs, (logits, logits > 0)).losses.sum() == 0


@pytest.mark.parametrize("outputs", [np.full((4, 2), np.nan), np.full(4, np.nan), np.full(4, np.inf)])
def test_non_finite_outputs_are_errors(outputs):
    assert evaluate_model(return_inputs, (outputs, [0, 0, 1, 1])).losses.tolist() == [1] * 4


@pytest.mark.parametrize(
    "targets",
    [[0, 1, 3], [0, 1, -1], [0, 1, np.nan], [0, 1, 0.5], ["a", "b", "c"], np.eye(3), [0, 1]],
)
def test_invalid_targets_are_rejected(targets):
    with pytest.raises(DataError):
        evaluate_model(return_inputs, (np.eye(3), targets))


def test_targets_of_another_type_than_the_predictions_are_rejected():
    with pytest.raises(DataError, match="as in training"):
        evaluate_model(return_inputs, ([0, 1, 1], ["0", "1", "1"]))


def test_empty_data_is_rejected():
    with pytest.raises(DataError, match="at least 1 example"):
        evaluate_model(return_inputs, (LOGITS[:0], LABELS[:0]))


@pytest.mark.parametrize("predict", [lambda inputs: inputs[1:], lambda inputs: inputs[..., None], torch.sum])
def test_outputs_of_a_wrong_shape_are_rejected(predict):
    with pytest.raises(UnsupportedModelError, match="must return shape"):
        evaluate_model(predict, DATASET)


def test_classes_name_the_output_columns():
    evaluation = evaluate_model(return_inputs, (np.eye(2), ["dog", "dog"]), classes=["dog", "cat"])
    assert evaluation.losses.tolist() == [0, 1]


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_matrix, torch.tensor])
def test_only_exact_copies_have_equal_hashes(convert):
    inputs = convert(np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]]))
    hashes = evaluate_model(lambda _: [0, 0, 0], (inputs, [0, 0, 1])).input_hashes
    assert hashes[0] == hashes[2] != hashes[1]


def test_an_estimators_top_k_error_matches_scikit_learn():
    labels = np.array(["c", "a", "b"])[LABELS]
    model = LogisticRegression().fit(LOGITS.numpy(), labels)
    expected = 1 - metrics.top_k_accuracy_score(labels, model.predict_proba(LOGITS.numpy()), k=2)
    evaluation = evaluate_model(model, (LOGITS.numpy(), labels), {"name": "top_k", "k": 2})
    assert evaluation.losses.mean() == pytest.approx(expected)


def test_an_estimators_log_loss_matches_scikit_learn():
    inputs = LOGITS.double().numpy()
    model = LogisticRegression().fit(inputs, LABELS.numpy())
    expected = metrics.log_loss(LABELS.numpy(), 0.99 * model.predict_proba(inputs) + 0.01 / 3)
    assert evaluate_model(model, (inputs, LABELS), "log_loss").losses.mean() == pytest.approx(expected)


@pytest.mark.parametrize("threshold", [0.5, 0.8])
def test_an_estimators_hamming_loss_matches_scikit_learn(threshold):
    inputs = LOGITS.numpy()
    targets = (inputs + inputs[::-1] > 0).astype(int)
    model = MultiOutputClassifier(LogisticRegression()).fit(inputs, targets)
    predictions = threshold < np.stack(model.predict_proba(inputs))[..., 1].T
    evaluation = evaluate_model(model, (inputs, targets), {"name": "hamming", "threshold": threshold})
    assert evaluation.losses.mean() == pytest.approx(metrics.hamming_loss(targets, predictions))


def test_an_estimators_squared_error_matches_scikit_learn():
    inputs = LOGITS.double().numpy()
    model = LinearRegression().fit(inputs, LABELS.numpy())
    expected = metrics.mean_squared_error(LABELS.numpy(), model.predict(inputs))
    evaluation = evaluate_model(model, (inputs, LABELS), {"name": "squared_error", "clip": 10})
    assert evaluation.losses.mean() == pytest.approx(expected)


def test_predicted_indices_refer_to_named_classes():
    evaluation = evaluate_model(return_inputs, ([0, 1, 2], ["c", "a", "a"]), classes=["c", "a", "b"])
    assert evaluation.losses.tolist() == [0, 0, 1]


def test_ragged_inputs_reach_a_function():
    evaluation = evaluate_model(lambda batch: list(map(len, batch)), ([["x", [1]], ["y"]], [2, 2]))
    assert evaluation.losses.tolist() == [0, 1]
