import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from nflkit import select
from nflkit.exceptions import CertificationError, DataError, UnsupportedModelError
from tests.helpers.dependence import draw_subjects

GENERATOR = np.random.default_rng(0)
INPUTS = GENERATOR.normal(size=(400, 2))
LABELS = np.where(INPUTS.sum(1) + GENERATOR.normal(size=400) / 2 > 0, "yes", "no")


def test_errors_match_scikit_learn_cross_validation():
    candidates = {
        "1-nn": KNeighborsClassifier(1),
        "linear": LogisticRegression(),
        "constant": DummyClassifier(),
    }
    selection = select(candidates, pd.DataFrame(INPUTS), pd.Series(LABELS), folds=4)
    for name, candidate in candidates.items():
        scores = cross_val_score(candidate, INPUTS, LABELS, cv=KFold(4, shuffle=True, random_state=0))
        assert selection.guarantee.errors[name] == pytest.approx(1 - scores.mean())
    assert selection.winner == "linear"
    assert len(selection.models) == 4
    assert (selection.predict(INPUTS) != LABELS).mean() < selection.guarantee.bound


def test_function_candidate_is_scored_on_unseen_examples():
    def fit_lookup_table(inputs, labels):
        label_by_input = dict(zip(inputs.tolist(), labels.tolist(), strict=True))
        return lambda new_inputs: [label_by_input.get(x, -1) for x in new_inputs.tolist()]

    selection = select(
        {"memory": fit_lookup_table, "rule": lambda *_: lambda x: x % 2},
        torch.arange(50),
        torch.arange(50) % 2,
    )
    assert selection.guarantee.errors == {"memory": 1, "rule": 0}


@pytest.mark.parametrize("folds", [None, 3])
def test_select_rejects_candidates_sharing_a_model(folds):
    shared_estimator = KNeighborsClassifier(1)
    candidates = {
        "a": lambda x, y: shared_estimator.fit(x, y).predict,
        "b": lambda x, y: shared_estimator.fit(-x, y).predict,
    }
    with pytest.raises(CertificationError, match="changed after it was scored"):
        select(candidates, INPUTS, LABELS, folds)


def test_select_rejects_continuous_predictions():
    with pytest.raises(UnsupportedModelError, match=r"'ridge' must predict one class.*non-integer"):
        select({"ridge": Ridge()}, INPUTS, LABELS == "yes")


def test_select_rejects_class_probabilities():
    candidates = {"linear": lambda x, y: LogisticRegression().fit(x, y).predict_proba}
    with pytest.raises(UnsupportedModelError, match=r"expected shape \(200,\), got \(200, 2\)"):
        select(candidates, INPUTS, LABELS)


def test_select_rejects_several_labels_per_example():
    with pytest.raises(DataError, match=r"shape \(200, 2\)"):
        select({"1-nn": KNeighborsClassifier(1)}, INPUTS, INPUTS > 0)


def test_copies_do_not_lower_the_bound_on_random_labels():
    generator = np.random.default_rng(0)
    sources = generator.integers(150, size=3000)
    inputs = generator.normal(size=(150, 8))[sources]
    selection = select({"1-nn": KNeighborsClassifier(1)}, inputs, generator.integers(2, size=150)[sources])
    assert selection.group_count == 150
    assert selection.guarantee.bound >= 0.5


def test_select_rejects_repeated_subjects():
    frame, labels = draw_subjects(np.random.default_rng(0), 500, id_column="patient")
    with pytest.raises(CertificationError, match="Pass 'patient' as groups="):
        select({"constant": DummyClassifier()}, frame, labels)


@pytest.mark.parametrize("folds", [None, 3])
def test_groups_bound_the_error_on_new_subjects(folds):
    frame, labels = draw_subjects(np.random.default_rng(0), 500, id_column="patient")
    groups = frame.pop("patient")
    assert (
        select({"1-nn": KNeighborsClassifier(1)}, frame, labels, folds, groups=groups).guarantee.bound >= 0.5
    )


def test_assume_independent_skips_the_checks():
    frame, labels = draw_subjects(np.random.default_rng(0), 500)
    assert select({"constant": DummyClassifier()}, frame, labels, assume_independent=True).checks == ()


@pytest.mark.parametrize(
    "inputs",
    [
        INPUTS.tolist(),
        sparse.csr_array(INPUTS),
        [f"text {row}" for row in INPUTS],
        [{"x": row[0]} for row in INPUTS],
        [list(range(index)) for index in range(400)],
        list(torch.from_numpy(INPUTS)),
    ],
    ids=["lists", "sparse", "texts", "dictionaries", "ragged", "tensors"],
)
def test_checks_accept_any_collection_of_examples(inputs):
    candidates = {"constant": lambda *_: lambda new_inputs: ["yes"] * 200}
    assert select(candidates, inputs, LABELS).checks[0].outcome == "No example repeats."
