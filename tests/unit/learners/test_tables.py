import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch

from nflkit.data.tabular.cells import Notation
from nflkit.data.tabular.encoding import TableEncoder
from nflkit.data.tabular.table import Table
from nflkit.learners import boosting
from nflkit.learners.candidate import Candidate
from nflkit.learners.table_features import fit_table_encoding
from nflkit.learners.tables import fit_table_candidates
from nflkit.runs.predict import StoredClassifier, predict

HOLDOUT_SIZE = 500


@pytest.fixture(autouse=True)
def limit_rounds(monkeypatch):
    monkeypatch.setattr(boosting, "MAX_ROUNDS", 60)


@dataclass
class FittedTable:
    candidate: Candidate
    encoding: TableEncoder
    holdout_inputs: torch.Tensor
    holdout_labels: torch.Tensor

    def compute_error(self):
        predictions = self.candidate.model(self.holdout_inputs).argmax(1)
        return float((predictions != self.holdout_labels).float().mean())


def fit_frame(frame, labels, directory):
    """Fit to all rows after the first `HOLDOUT_SIZE`."""
    labels = torch.from_numpy(np.array(labels, np.int64))
    frame.assign(label=labels.numpy()).to_csv(directory / "table.csv", index=False)
    table = Table.read(directory / "table.csv", True)
    rows = np.arange(HOLDOUT_SIZE, len(frame))
    encoding = fit_table_encoding(table, frame.shape[1], set(), rows, Notation())
    encoded = encoding.encode(table)
    (candidate,) = fit_table_candidates(encoding, encoded, labels, rows, int(labels.max()) + 1)
    return FittedTable(candidate, encoding, encoded.create_inputs(slice(HOLDOUT_SIZE)), labels[:HOLDOUT_SIZE])


def draw_numbers(row_count, columns="abc"):
    values = np.random.default_rng(0).normal(size=(row_count, len(columns)))
    return pd.DataFrame(values.round(4), columns=list(columns))


@pytest.fixture(scope="module")
def interaction(tmp_path_factory):
    """The label is the exclusive or of a number's sign and a category."""
    frame = draw_numbers(2500)
    frame["shape"] = np.random.default_rng(1).choice(["round", "flat", "long"], len(frame))
    frame["email"] = [f"user{row}@example.org" for row in range(len(frame))]
    labels = (frame.a > 0) ^ (frame["shape"] == "flat")
    directory = tmp_path_factory.mktemp("interaction")
    return fit_frame(frame, labels, directory), directory / "table.csv"


def test_interaction_is_learned(interaction):
    assert interaction[0].compute_error() < 0.02


def test_importances_name_the_deciding_columns(interaction):
    importances = interaction[0].candidate.column_importances
    assert set(list(importances)[:2]) == {"a", "shape"}
    assert sum(importances.values()) == pytest.approx(1)


def test_stored_description_has_no_identifier(interaction):
    fitted, _ = interaction
    assert "example.org" not in json.dumps([fitted.encoding.to_dict(), fitted.candidate.classifier_args])


def test_stored_model_predicts_the_file(interaction, save_and_load, tmp_path):
    fitted, path = interaction
    save_and_load(fitted.candidate, classes=["0", "1"], table_encoding=fitted.encoding.to_dict())
    predictions = [int(row.prediction) for row in predict(StoredClassifier.open(tmp_path), path)]
    assert predictions[:HOLDOUT_SIZE] == fitted.candidate.model(fitted.holdout_inputs).argmax(1).tolist()


def test_linear_rule_of_skewed_values_is_learned(tmp_path):
    frame = np.exp(draw_numbers(1000, "abcdef")).round(4)
    labels = frame.a + frame.b + frame.c > frame.d + frame.e + frame.f
    assert fit_frame(frame, labels, tmp_path).compute_error() < 0.03


def test_missing_value_is_informative(tmp_path):
    frame = draw_numbers(800)
    labels = frame.b > 0.5
    frame = frame.drop(columns="b").assign(a=frame.a.mask(labels))
    assert fit_frame(frame, labels, tmp_path).compute_error() == 0


def test_hundreds_of_categories_and_classes_are_learned(tmp_path):
    codes = np.random.default_rng(0).integers(300, size=4000)
    frame = pd.DataFrame({"town": [f"town {code}" for code in codes]})
    assert fit_frame(frame, codes, tmp_path).compute_error() < 0.01


def test_classes_with_one_or_no_training_row_do_not_harm_the_others(tmp_path):
    frame = draw_numbers(700)
    labels = np.where(frame.a > 0, 2, 0)
    labels[0] = 1
    labels[-1] = 3
    assert fit_frame(frame, labels, tmp_path).compute_error() < 0.04


def test_single_training_class_is_always_predicted(tmp_path):
    labels = np.arange(540) > 0
    assert fit_frame(draw_numbers(540), labels, tmp_path).compute_error() == pytest.approx(1 / HOLDOUT_SIZE)


def test_holdout_rows_do_not_affect_the_model(tmp_path):
    frame = draw_numbers(650)
    labels = np.array(frame.a * frame.b > 0)
    expected = fit_frame(frame, labels, tmp_path)
    frame.iloc[:HOLDOUT_SIZE] *= 8
    labels[:HOLDOUT_SIZE] ^= True

    actual = fit_frame(frame, labels, tmp_path)

    assert actual.encoding == expected.encoding
    torch.testing.assert_close(actual.candidate.model.state_dict(), expected.candidate.model.state_dict())
