"""False alarms, power and duration of the independence checks.

Usage: `python -m benchmarks.independence [--trials N] [--tables FILE ...] [--images DIRECTORY ...]`
"""

import argparse
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from nflkit import ImageData, TableData
from nflkit.certification.independence.checks import check_independence
from nflkit.certification.independence.report import IndependenceReport
from tests.helpers import dependence

ROW_COUNTS = (100, 300, 1000, 3000)
TEST_FRACTION = 0.2
AUGMENTED_IMAGE_COUNT = 2000
LARGE_SHAPE = (1_000_000, 16)


def describe_alarms(report: IndependenceReport) -> str:
    kinds = [finding.kind for finding in report.findings]
    return ", ".join(kinds if report.groups is None else ["copies", *kinds])


def measure_generators(generators: Mapping[str, Callable], trial_count: int, has_test: bool) -> None:
    """Print the number of alarms for each generator and size. `has_test` adds the checks of a test split."""
    rows = []
    for index, (name, draw_data) in enumerate(generators.items()):
        row = [name]
        for row_count in ROW_COUNTS:
            alarm_count = 0
            for trial in range(trial_count):
                generator = np.random.default_rng([index, row_count, trial])
                inputs, labels = draw_data(generator, row_count)
                is_test = generator.random(len(labels)) < (TEST_FRACTION if has_test else 0)
                test = (inputs[is_test], labels[is_test]) if has_test else None
                report = dependence.check_data(inputs[~is_test], labels[~is_test], test)
                alarm_count += bool(describe_alarms(report))
            row.append(f"{alarm_count}/{trial_count}")
        rows.append(row)
    print_table(["Data", *(f"{row_count:,} rows" for row_count in ROW_COUNTS)], rows)


def measure_check(name: str, check: Callable[..., IndependenceReport], *args: object) -> list[str]:
    start_time = time.process_time()
    report = check(*args)
    return [name, describe_alarms(report) or "none", f"{time.process_time() - start_time:.1f}"]


def measure_table(path: str) -> list[list[str]]:
    datasets = TableData(path).datasets
    counted = datasets["counted"].get_table_rows()
    test = datasets["test"].get_table_rows()
    shuffled = replace(counted, positions=np.random.default_rng(0).permutation(counted.positions))
    return [
        measure_check(path, check_independence, counted, test),
        measure_check(f"{path}, shuffled", check_independence, shuffled, test),
    ]


def measure_images(path: str) -> list[list[str]]:
    counted, test = ImageData(path).certification_loaders()
    images, labels = counted.dataset.__getitems__(list(range(AUGMENTED_IMAGE_COUNT)))
    gray_images = images.float().mean(1).numpy()
    augmented = dependence.augment_images(np.random.default_rng(0), gray_images, labels.numpy())
    return [
        measure_check(path, check_independence, counted, test),
        measure_check(f"{path}, shifted and flipped", dependence.check_data, *augmented),
    ]


def measure_large_table() -> list[str]:
    generator = np.random.default_rng(0)
    features = generator.normal(size=LARGE_SHAPE)
    labels = dependence.draw_labels(generator, features)
    return measure_check(f"Gaussian, {LARGE_SHAPE}", dependence.check_data, pd.DataFrame(features), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=15, help="data sets per generator and size")
    parser.add_argument("--tables", nargs="*", default=["sample"])
    parser.add_argument("--images", nargs="*", default=["sample"])
    arguments = parser.parse_args()
    if arguments.trials:
        measure_generators(dependence.INDEPENDENT_GENERATORS, arguments.trials, has_test=True)
        measure_generators(dependence.DEPENDENT_GENERATORS, arguments.trials, has_test=False)
    rows = [measure_large_table()]
    for path in arguments.tables:
        rows += measure_table(path)
    for path in arguments.images:
        rows += measure_images(path)
    print_table(["Data", "Alarms", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
