"""How often a certificate's bounds fail, in repeated trials on independent, grouped and duplicated data."""

import argparse
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm
from torch.utils.data import TensorDataset

import nflkit
from benchmarks.common import print_table
from nflkit.runs.predict import StoredClassifier, predict

DELTA = 0.05
FEATURE_COUNT = 8
LABEL_NOISE = 0.25
ROW_COUNT = 600
SUBJECT_COUNT = 40
SUBJECT_NOISE = 0.05  # standard deviation of a row around its subject
POPULATION_SIZE = 20_000
COLUMNS = [f"x{index}" for index in range(FEATURE_COUNT)]
SEARCH_ROUNDS = 3


@dataclass(frozen=True)
class Scenario:
    """Rows are drawn from `subject_count` subjects, with `noise` around each. `has_groups` declares them."""

    subject_count: int
    noise: float
    has_groups: bool = False
    assume_independent: bool = False


SCENARIOS = {
    "independent": Scenario(ROW_COUNT, 0.0),
    "grouped, declared": Scenario(SUBJECT_COUNT, SUBJECT_NOISE, has_groups=True),
    "grouped, undeclared": Scenario(SUBJECT_COUNT, SUBJECT_NOISE),
    "duplicated": Scenario(SUBJECT_COUNT, 0.0),
    "duplicated, checks skipped": Scenario(SUBJECT_COUNT, 0.0, assume_independent=True),
}


@dataclass(frozen=True)
class Sample:
    features: np.ndarray
    labels: np.ndarray
    subjects: np.ndarray


@dataclass(frozen=True)
class TrialResult:
    """The headline `bound`, the classifier's `risk`, and whether any of the certificate's bounds failed."""

    bound: float
    risk: float
    is_violated: bool


def draw_sample(generator: np.random.Generator, scenario: Scenario) -> Sample:
    """Draw shuffled rows. A subject's label is the sign of its first feature, flipped with `LABEL_NOISE`."""
    centers = generator.normal(size=(scenario.subject_count, FEATURE_COUNT))
    labels = (centers[:, 0] > 0) ^ (generator.random(len(centers)) < LABEL_NOISE)
    subjects = generator.permutation(ROW_COUNT) % len(centers)
    features = centers[subjects] + scenario.noise * generator.normal(size=(ROW_COUNT, FEATURE_COUNT))
    return Sample(features, labels[subjects].astype(int), subjects)


def draw_population(generator: np.random.Generator, scenario: Scenario) -> tuple[np.ndarray, np.ndarray]:
    """Return one row of each of many new subjects, and its exact probability of the label 1."""
    scale = np.hypot(1, scenario.noise)
    features = scale * generator.normal(size=(POPULATION_SIZE, FEATURE_COUNT))
    is_positive = features[:, 0] > 0
    if scenario.noise:
        is_positive = norm.cdf(features[:, 0] / (scale * scenario.noise))
    return features, LABEL_NOISE + (1 - 2 * LABEL_NOISE) * is_positive


def compare_with_risk(certificate: Any, predictions: np.ndarray, positive_rates: np.ndarray) -> TrialResult:
    """Compare every bound of `certificate` with the rates of `predictions` on the population."""
    risk = float(np.where(predictions == 1, 1 - positive_rates, positive_rates).mean())
    is_violated = risk > certificate.bound
    for label, bounds in getattr(certificate, "class_bounds", {}).items():
        class_rates = positive_rates if int(label) == 1 else 1 - positive_rates
        is_predicted = predictions == int(label)
        is_violated |= class_rates[~is_predicted].sum() / class_rates.sum() > bounds.miss_rate
        if is_predicted.any():
            is_violated |= class_rates[is_predicted].mean() < bounds.precision
    return TrialResult(certificate.bound, risk, bool(is_violated))


def run_holdout(sample: Sample, scenario: Scenario, population: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return the certificate of `nflkit.certify`, and its stored classifier's predictions."""
    table = pd.DataFrame(sample.features, columns=COLUMNS)
    if scenario.has_groups:
        table["subject"] = sample.subjects
    table["label"] = sample.labels
    with TemporaryDirectory() as directory:
        table.to_parquet(Path(directory, "train.parquet"))
        pd.DataFrame(population, columns=COLUMNS).to_parquet(Path(directory, "new.parquet"))
        run = nflkit.certify(
            Path(directory, "train.parquet"),
            out=Path(directory, "run"),
            method="holdout",
            group="subject" if scenario.has_groups else None,
            assume_independent=scenario.assume_independent,
        )
        results = predict(StoredClassifier.open(run.path), Path(directory, "new.parquet"))
        return run.certificate, np.array([int(result.prediction) for result in results])


def run_compression(sample: Sample, scenario: Scenario, population: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return the certificate of a sparse linear classifier, and its predictions."""
    model = torch.nn.Linear(FEATURE_COUNT, 2)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    search = nflkit.SparseHeadSearch(model, rounds=SEARCH_ROUNDS)
    config = nflkit.BoundConfig(
        "untrained", DELTA, allowance=0, assume_independent=scenario.assume_independent
    )
    certifier = nflkit.Certifier(model, search.prior, config)
    data = TensorDataset(torch.from_numpy(sample.features).float(), torch.from_numpy(sample.labels))
    certifier.check_leaks(data, groups=sample.subjects if scenario.has_groups else None)
    certificate = certifier.issue_certificate(search.find_message(certifier))
    return certificate, model(torch.from_numpy(population).float()).argmax(1).numpy()


def run_fixed_model(sample: Sample, scenario: Scenario, population: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return the certificate of the Bayes classifier from `nflkit.certify_model`, and its predictions."""

    def classify_rows(features: np.ndarray) -> np.ndarray:
        return (features[:, 0] > 0).astype(int)

    certificate = nflkit.certify_model(
        classify_rows,
        (sample.features, sample.labels),
        groups=sample.subjects if scenario.has_groups else None,
        delta=DELTA,
        assume_independent=scenario.assume_independent,
    )
    return certificate, classify_rows(population)


METHODS = {"hold-out": run_holdout, "compression": run_compression, "certify_model": run_fixed_model}


def run_trials(method: Callable, scenario: Scenario, trial_count: int) -> list[TrialResult]:
    """Return the result of each trial that issued a certificate. The trial's index is its seed."""
    results = []
    for seed in range(trial_count):
        generator = np.random.default_rng(seed)
        sample = draw_sample(generator, scenario)
        population, positive_rates = draw_population(generator, scenario)
        try:
            certificate, predictions = method(sample, scenario, population)
        except nflkit.CertificationError:
            continue
        results.append(compare_with_risk(certificate, predictions, positive_rates))
    return results


def summarize_trials(results: list[TrialResult], trial_count: int) -> list[object]:
    means = ["", ""]
    if results:
        mean_bound = np.mean([result.bound for result in results])
        mean_risk = np.mean([result.risk for result in results])
        means = [f"{mean_bound:.1%}", f"{mean_risk:.1%}"]
    violation_count = sum(result.is_violated for result in results)
    return [trial_count, trial_count - len(results), violation_count, *means]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200, help="trials per method and scenario")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    logging.getLogger("nflkit").setLevel(logging.WARNING)
    rows = []
    for method_name in arguments.methods:
        for scenario_name, scenario in SCENARIOS.items():
            results = run_trials(METHODS[method_name], scenario, arguments.trials)
            rows.append([method_name, scenario_name, *summarize_trials(results, arguments.trials)])
    print_table(["Method", "Data", "Trials", "Refused", "Violated", "Mean bound", "Mean risk"], rows)


if __name__ == "__main__":
    main()
