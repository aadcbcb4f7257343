"""Labeled table rows or images: reading them, checking their independence, and holding some out.

Held-out examples are excluded from training, so that a bound can be computed on them. A group is a set of
dependent examples, such as the rows of one subject or exact copies. A unit is a group or, without groups, one
example, and is never divided between training and the hold-out.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch.utils.data import DataLoader

from nflkit.certification.holdout.certificate import Check
from nflkit.certification.holdout.independence import record_checks
from nflkit.certification.independence.checks import check_independence, check_overlap, find_groups
from nflkit.certification.independence.examples import Examples
from nflkit.certification.independence.report import OptionNames, require_no_findings
from nflkit.data.image.datamodule import ImageData
from nflkit.data.image.datasets import ImageDataset, LabeledImages
from nflkit.data.image.decoding import ImageFormat
from nflkit.data.image.sources import read_images
from nflkit.data.tabular.datamodule import TableData, TableDataset
from nflkit.data.tabular.encoding import TableEncoder
from nflkit.data.tabular.held_out import read_held_out_table
from nflkit.exceptions import DataError, UnsupportedModelError
from nflkit.protocols import TableRows
from nflkit.runs.predict import StoredClassifier
from nflkit.utils import portable_rng
from nflkit.utils.validation import format_list, require

TABLE_OPTIONS = OptionNames("--group", "--time", "--assume-independent")
IMAGE_OPTIONS = OptionNames("groups= of nflkit.certify_model", None, "--assume-independent")
PERIOD_COUNT = 8
SUMMARY_BATCH_SIZE = 64


@dataclass(frozen=True)
class LabeledExamples:
    """Examples of one dataset.

    Attributes:
        dataset: All rows of a table in file order, or images.
        indices: Ascending indices of the examples in `dataset`.
        groups: The group of each element of `indices`, or None.
    """

    dataset: TableDataset | ImageDataset
    indices: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def from_dataset(cls, dataset: TableDataset | ImageDataset) -> "LabeledExamples":
        if isinstance(dataset, ImageDataset):
            return cls(dataset, np.arange(len(dataset)))
        indices = np.sort(dataset.rows.numpy())
        groups = None if dataset.groups is None else dataset.groups[indices]
        return cls(replace(dataset, rows=torch.arange(len(dataset.labels))), indices, groups)

    @property
    def times(self) -> np.ndarray | None:
        if isinstance(self.dataset, ImageDataset) or self.dataset.times is None:
            return None
        return self.dataset.times[self.indices]

    def select_examples(self, mask: np.ndarray) -> "LabeledExamples":
        return LabeledExamples(
            self.dataset, self.indices[mask], None if self.groups is None else self.groups[mask]
        )

    def compute_unit_indices(self) -> np.ndarray:
        """Return the index of each example's group or, without groups, of the example."""
        return np.arange(len(self.indices)) if self.groups is None else pd.factorize(self.groups)[0]

    def compute_periods(self) -> np.ndarray | None:
        """Divide the examples into up to `PERIOD_COUNT` periods of similar size. Equal times share one."""
        times = self.times
        if times is None:
            return None
        # With average ranks, the first and the last time are in different periods, however frequent they are.
        ranks = rankdata(times, "average").astype(np.int64) - 1
        return ranks * PERIOD_COUNT // len(times)

    def create_loader(self, classifier: StoredClassifier) -> DataLoader:
        """Return a loader of the examples in the input format of `classifier`."""
        dataset = self.dataset
        input_format = classifier.input_format
        if isinstance(dataset, TableDataset) and isinstance(input_format, TableEncoder):
            dataset = replace(dataset, encoded=input_format.encode(dataset.table))
        elif isinstance(dataset, ImageDataset) and isinstance(input_format, ImageFormat):
            dataset = ImageDataset(LabeledImages(dataset.images, dataset.labels), input_format)
        else:
            raise DataError("The model and the data must both be for tables, or both be for images.")
        return dataset.create_loader(classifier.batch_size, sampler=self.indices.tolist())

    def create_summary(self) -> TableRows | Examples:
        """Return the form of the examples that the independence checks read."""
        if isinstance(self.dataset, TableDataset):
            return self.dataset.get_table_rows().select_rows(self.indices)
        return Examples.from_batches(
            self.dataset.create_loader(SUMMARY_BATCH_SIZE, sampler=self.indices.tolist())
        )


@dataclass(frozen=True)
class CheckedExamples:
    """`examples` and any `test_examples`, whose groups include exact copies, and their `checks`."""

    examples: LabeledExamples
    test_examples: LabeledExamples | None
    checks: list[Check]


def list_examples(data: TableData | ImageData) -> tuple[LabeledExamples, LabeledExamples | None]:
    """Return the examples of `data` that are not test examples, and the test examples if there are any."""
    counted_loader, _ = data.certification_loaders()
    dataset = data.get_non_test_dataset() if isinstance(data, TableData) else counted_loader.dataset
    assert isinstance(dataset, TableDataset | ImageDataset)
    test_dataset = data.datasets.get("test")
    test_examples = None if test_dataset is None else LabeledExamples.from_dataset(test_dataset)
    return LabeledExamples.from_dataset(dataset), test_examples


def read_examples(
    classifier: StoredClassifier, path: str | Path, group: str | int | None, time: str | int | None
) -> LabeledExamples:
    """Read a table's rows, or the images that `nflkit predict` would use, with the classifier's labels."""
    input_format = classifier.input_format
    if isinstance(input_format, TableEncoder):
        return LabeledExamples.from_dataset(
            read_held_out_table(path, input_format, classifier.classes, group, time)
        )
    if not isinstance(input_format, ImageFormat):
        raise UnsupportedModelError(
            "--model must classify tables or images. For text, use nflkit.certify_model."
        )
    image_set = read_images(path)
    images = image_set.select_prediction_images()
    names = image_set.match_class_names(classifier.classes)
    if not names or images.labels.min() < 0:
        raise DataError(
            f"Every image in {path} must be in a directory named after one of the model's classes "
            f"({format_list(classifier.classes, 5)}), got {format_list(image_set.classes, 5) or 'none'}."
        )
    model_labels = torch.tensor([classifier.classes.index(name) for name in names.values()])
    labeled_images = LabeledImages(images.images, model_labels[images.labels])
    return LabeledExamples.from_dataset(ImageDataset(labeled_images, input_format))


def check_examples(
    examples: LabeledExamples, test_examples: LabeledExamples | None, assume_independent: bool
) -> CheckedExamples:
    """Run the independence checks, unless `assume_independent`. A finding raises `DependentDataError`."""
    if assume_independent:
        return CheckedExamples(examples, test_examples, [])
    summary = examples.create_summary()
    report = check_independence(summary)
    checks = list(report.checks)
    if test_examples is not None:
        test_summary = test_examples.create_summary()
        checks += check_overlap(summary, test_summary).checks
        test_examples = replace(test_examples, groups=find_groups(test_summary))
    require_no_findings(checks, TABLE_OPTIONS if isinstance(summary, TableRows) else IMAGE_OPTIONS)
    return CheckedExamples(replace(examples, groups=report.groups), test_examples, record_checks(checks))


def split_examples(examples: LabeledExamples, fraction: float) -> tuple[LabeledExamples, LabeledExamples]:
    """Return the training and the held-out examples: a random or else the latest `fraction` of the units."""
    units = examples.compute_unit_indices()
    unit_count = int(units.max()) + 1
    held_out_count = math.ceil(fraction * unit_count)
    times = examples.times
    if times is None:
        is_unit_held_out = portable_rng.draw_permutation("holdout", unit_count).numpy() < held_out_count
    else:
        unit_times = pd.Series(times).groupby(units).max().to_numpy()
        is_unit_held_out = unit_times >= _find_first_held_out_time(unit_times, held_out_count)
    is_held_out = is_unit_held_out[units]
    return examples.select_examples(~is_held_out), examples.select_examples(is_held_out)


def _find_first_held_out_time(times: np.ndarray, held_out_count: int) -> float:
    """Keep equal times together, leave one time to train on, and if possible hold out two to compare."""
    distinct_times = np.unique(times)
    require(len(distinct_times) > 1, "--time", "must name a column with at least 2 different times, got 1.")
    first_time = min(np.sort(times)[-held_out_count], distinct_times[-2])
    return float(max(first_time, distinct_times[1]))
