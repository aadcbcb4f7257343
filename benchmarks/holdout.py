"""The table learner's hold-out bound, beside default boosting and logistic regression on a 25% hold-out.

Run `python -m benchmarks.holdout [TABLE ...]`. The label is a table's last column.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.certify import write_table
from benchmarks.common import print_table
from nflkit.certification.bounds import compute_clopper_pearson_bound
from nflkit.certification.holdout.issuing import CLASS_DELTA_FRACTION
from nflkit.data.tabular.cells import Notation
from nflkit.data.tabular.classes import ClassEncoder
from nflkit.data.tabular.datamodule import SAMPLE
from nflkit.data.tabular.table import Table
from nflkit.learners.candidate import choose_holdout_fraction
from nflkit.learners.table_features import fit_table_encoding
from nflkit.learners.tables import fit_table_candidates

DELTA = 0.05
BASELINE_FRACTION = 0.25
BATCH_SIZE = 1024
GENERATED_ROW_COUNT = 30_000


def split_rows(rows: np.ndarray, holdout_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    holdout_count = round(holdout_fraction * len(rows))
    return rows[holdout_count:], rows[:holdout_count]


def compute_learner_bound(table: Table, labels: np.ndarray, rows: np.ndarray, fraction: float) -> float:
    train_rows, holdout_rows = split_rows(rows, fraction)
    encoding = fit_table_encoding(table, len(table.names) - 1, set(), train_rows, Notation())
    encoded = encoding.encode(table)
    class_count = int(labels.max()) + 1
    (candidate,) = fit_table_candidates(encoding, encoded, torch.from_numpy(labels), train_rows, class_count)
    error_count = 0
    for batch_rows in torch.from_numpy(holdout_rows).split(BATCH_SIZE):
        predictions = candidate.model(encoded.create_inputs(batch_rows)).argmax(1)
        error_count += np.count_nonzero(predictions.numpy() != labels[batch_rows.numpy()])
    return compute_clopper_pearson_bound(error_count, len(holdout_rows), DELTA * (1 - CLASS_DELTA_FRACTION))


def create_frame(table: Table) -> pd.DataFrame:
    frame = pd.DataFrame(table.cells[:, :-1]).add_prefix("column_")
    for name in frame:
        numbers = pd.to_numeric(frame[name], errors="coerce")
        frame[name] = numbers if numbers.notna().mean() > 0.5 else frame[name].astype("category")
    return frame


def compute_baseline_bounds(frame: pd.DataFrame, labels: np.ndarray, rows: np.ndarray) -> list[float]:
    """Return the bounds of boosting and of logistic regression, each with all of delta."""
    train_rows, holdout_rows = split_rows(rows, BASELINE_FRACTION)
    preprocessing = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    boosting = lightgbm.LGBMClassifier(verbosity=-1, n_jobs=torch.get_num_threads())
    bounds = []
    for estimator in (boosting, make_pipeline(preprocessing, LogisticRegression(max_iter=300))):
        estimator.fit(frame.iloc[train_rows], labels[train_rows])
        error_count = np.count_nonzero(estimator.predict(frame.iloc[holdout_rows]) != labels[holdout_rows])
        bounds.append(compute_clopper_pearson_bound(error_count, len(holdout_rows), DELTA))
    return bounds


def measure_table(path: Path, row_limit: int | None, split_count: int) -> list[str]:
    """Return the table's name and size, the mean bounds over random splits, and the learner's CPU time."""
    table = Table.read(path, None)
    target = len(table.names) - 1
    labels = ClassEncoder.from_table(table, target).encode_labels(table, target)
    frame = create_frame(table)
    bounds = []
    durations = []
    for seed in range(split_count):
        rows = np.random.default_rng(seed).permutation(len(table))[:row_limit]
        start_time = time.process_time()
        bound = compute_learner_bound(table, labels, rows, choose_holdout_fraction(len(rows)))
        durations.append(time.process_time() - start_time)
        bounds.append([bound, *compute_baseline_bounds(frame, labels, rows)])
    mean_bounds = [f"{bound:.2%}" for bound in np.mean(bounds, axis=0)]
    return [path.name, f"{len(rows):,}", *mean_bounds, f"{np.mean(durations):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, help="default: the sample and a generated table")
    parser.add_argument("--rows", type=int, help="number of random rows to use")
    parser.add_argument("--splits", type=int, default=5, help="number of random splits to average")
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        generated_path = Path(temporary_directory, "generated.csv")
        write_table(generated_path, GENERATED_ROW_COUNT)
        paths = arguments.tables or [SAMPLE, generated_path]
        rows = [measure_table(path, arguments.rows, arguments.splits) for path in paths]
    print_table(["Table", "Rows", "nflkit", "Boosting", "Logistic regression", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
