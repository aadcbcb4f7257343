"""Every route to a certificate refuses dependent examples, or counts each group once."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from scipy import sparse
from torch.utils.data import DataLoader, TensorDataset

import nflkit
from tests.helpers import create_quiet_trainer, dependence
from tests.helpers.tables import create_customer_table

FAST_FLAGS = ("--callbacks.compression.rounds=2", "--trainer.enable_progress_bar=false", "--out=run")
each_method = pytest.mark.parametrize("method", ["--method=holdout", "--method=compression"])


def write_data(features, labels, path="train.csv"):
    table = pd.DataFrame(features).rename(columns=lambda name: f"x{name}" if isinstance(name, int) else name)
    table.assign(label=labels).to_csv(path, index=False)


def draw_copies():
    """Return 60 rows with unpredictable labels, 10 times each."""
    generator = np.random.default_rng(0)
    rows = generator.permutation(600) % 60
    return generator.normal(size=(60, 4))[rows], generator.integers(2, size=60)[rows]


def write_subjects():
    write_data(*dependence.draw_subjects(np.random.default_rng(0), 400, id_column="patient"))


@each_method
def test_exact_copies_count_once(run_cli, method):
    write_data(*draw_copies())
    run_cli("certify", "train.csv", method, *FAST_FLAGS)
    certificate = nflkit.verify("run", "train.csv")
    assert certificate.group_count < 60
    assert "distinct examples from the same source, each counted once" in certificate.statement
    assert certificate.bound >= 0.5


def test_balanced_certificate_counts_equally_many_distinct_rows_of_each_class(run_cli):
    write_data(*draw_copies())
    run_cli("certify", "train.csv", "--balance", *FAST_FLAGS)
    certificate = nflkit.verify("run", "train.csv")
    assert certificate.n <= 60
    assert certificate.majority_error == 0.5


@each_method
def test_repeated_subjects_are_refused_with_column_and_flag(run_cli, method):
    write_subjects()
    output = run_cli("certify", "train.csv", method, *FAST_FLAGS, status=2)
    assert "'patient' as --group" in output.err
    assert "at most" not in output.out
    assert not Path("run").exists()


@each_method
def test_group_flag_bounds_error_on_new_groups(run_cli, method):
    write_subjects()
    assert "on new groups" in run_cli("certify", "train.csv", "--group=patient", method, *FAST_FLAGS).out
    assert nflkit.verify("run", "train.csv").bound >= 0.5


@each_method
def test_assume_independent_is_recorded(run_cli, method):
    write_subjects()
    run_cli("certify", "train.csv", "--assume-independent", method, *FAST_FLAGS)
    assert "assume_independent" in " ".join(nflkit.verify("run", "train.csv").assumptions)


@each_method
def test_drift_is_refused_with_column_and_flag(run_cli, method):
    write_data(*dependence.draw_concept_drift(np.random.default_rng(0), 600))
    assert "'sold' as --time" in run_cli("certify", "train.csv", method, *FAST_FLAGS, status=2).err


@each_method
def test_time_flag_gives_no_bound_if_latest_periods_differ(run_cli, method):
    features = np.random.default_rng(0).normal(size=(1000, 3))
    days = np.arange(1000)
    write_data(pd.DataFrame(features).assign(day=days), (features[:, 0] > 0) ^ (days > 870))
    output = run_cli("certify", "train.csv", "--time=day", method, *FAST_FLAGS, status=2)
    assert "changes over time" in output.err or "contradicts" in output.err


@each_method
def test_time_flag_states_assumption_on_future(run_cli, method):
    create_customer_table(600).to_csv("train.csv", index=False)
    run_cli("certify", "train.csv", "--time=joined", method, *FAST_FLAGS)
    assert "Future data is distributed like" in " ".join(nflkit.verify("run", "train.csv").assumptions)


@each_method
def test_subset_of_training_file_is_refused_as_test_data(run_cli, method):
    table = create_customer_table(600)
    table.to_csv("train.csv", index=False)
    table.sample(100, random_state=0).to_csv("test.csv", index=False)
    output = run_cli("certify", "train.csv", "--test=test.csv", method, *FAST_FLAGS, status=2)
    assert "also in the training data" in output.err


def create_subject_dataset():
    generator = np.random.default_rng(0)
    table, labels = dependence.draw_subjects(generator, 400, id_column="patient")
    subjects = table.pop("patient").to_numpy()
    return TensorDataset(torch.tensor(table.to_numpy()).float(), torch.from_numpy(labels)), subjects


class FailingCallback(Callback):
    def on_train_batch_start(self, *args):
        pytest.fail("Training started.")


def fit_with_bound(dataset, *callbacks, **arguments):
    torch.manual_seed(0)
    bound = nflkit.PACBayesBound("untrained", dirpath="direct", **arguments)
    trainer = create_quiet_trainer(
        max_epochs=1, callbacks=[nflkit.SubspaceCompression(10), bound, *callbacks]
    )
    trainer.fit(nflkit.Classifier("mlp", 2, (6,)), DataLoader(dataset, 100))
    return bound.certificate


def test_callback_refuses_subjects_before_training():
    dataset, _ = create_subject_dataset()
    with pytest.raises(nflkit.CertificationError, match="groups="):
        fit_with_bound(dataset, FailingCallback())


def test_callback_counts_one_example_per_group():
    dataset, subjects = create_subject_dataset()
    certificate = fit_with_bound(dataset, groups=subjects)
    assert certificate.n == len(set(subjects))
    assert nflkit.verify("direct", dataset, groups=subjects) == certificate
    with pytest.raises(nflkit.VerificationError, match="groups="):
        nflkit.verify("direct", dataset)


def test_callback_counts_all_examples_with_assume_independent():
    dataset, _ = create_subject_dataset()
    assert fit_with_bound(dataset, assume_independent=True).n == len(dataset)


@pytest.mark.parametrize("is_loader", [False, True])
def test_certify_model_counts_exact_copies_once(is_loader):
    data = tuple(map(torch.from_numpy, draw_copies()))
    if is_loader:
        data = DataLoader(TensorDataset(*data), 50, shuffle=True)
    assert nflkit.certify_model(lambda batch: batch[:, 0] > 0, data).group_count == 60


def test_statement_on_distinct_examples_has_error_of_all_rows():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(2000, 5))
    inputs[:600] = generator.normal(size=(8, 5))[np.arange(600) % 8]
    labels = (inputs[:, 0] > 0) ^ (np.arange(2000) < 600)
    rows = generator.permutation(2000)
    statement = nflkit.certify_model(lambda batch: batch[:, 0] > 0, (inputs[rows], labels[rows])).statement
    assert "on new distinct examples" in statement
    assert statement.endswith("Counting every copy, the held-out error is 30.00%.")


def test_statement_says_that_one_period_is_not_tested_for_drift():
    inputs = np.random.default_rng(0).normal(size=(200, 2))
    data = (inputs, inputs[:, 0] > 0)
    certificate = nflkit.certify_model(lambda batch: batch[:, 0] > 0, data, periods=np.zeros(200))
    assert "Drift was not tested" in certificate.statement


def test_time_flag_compares_latest_period_with_much_smaller_one(run_cli):
    features = np.random.default_rng(0).normal(size=(1000, 3))
    years = np.repeat([2020, 2021, 2022], [500, 50, 450])
    write_data(pd.DataFrame(features).assign(year=years), (features[:, 0] > 0) ^ (years == 2021))
    assert "changes over time" in run_cli("certify", "train.csv", "--time=year", status=2).err


def test_certify_model_finds_copies_in_wide_sparse_matrix():
    generator = np.random.default_rng(0)
    distinct_rows = sparse.random_array((60, 2**20), density=2e-5, format="csr", rng=generator)
    rows = generator.permutation(600) % 60
    certificate = nflkit.certify_model(
        lambda batch: np.zeros(batch.shape[0]), (distinct_rows[rows], rows % 2)
    )
    assert certificate.group_count == 60
