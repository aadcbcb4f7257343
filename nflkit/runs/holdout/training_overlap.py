"""Detection of held-out examples that a stored run was trained on.

A run is the output directory of a training command, and records the data arguments of each of its stages.
That data is read again, converted to the classifier's input format, and searched for copies, near copies and
groups of the held-out examples. If it is missing or has changed, there is no certificate.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nflkit.certification.holdout.certificate import Check
from nflkit.certification.holdout.data import convert_to_array
from nflkit.certification.independence.checks import check_overlap
from nflkit.certification.independence.examples import Examples
from nflkit.data.image.decoding import ImageFormat
from nflkit.data.tabular.datamodule import TableDataset
from nflkit.data.tabular.raw_columns import read_group_keys
from nflkit.exceptions import CertificationError, InputError
from nflkit.runs.holdout.examples import LabeledExamples, list_examples
from nflkit.runs.holdout.training_data import (
    TrainingDataUnavailableError,
    list_training_records,
    read_training_data,
)
from nflkit.runs.predict import StoredClassifier
from nflkit.utils.results import RUN_FILE

CHECK_NAME = "the model's training data"
_REMEDY = "Pass examples that the run has not seen."


class HeldOutGroups(NamedTuple):
    """The group `keys` of the held-out rows, and their `column`, or None for the run's own group column."""

    column: str | int | None
    keys: np.ndarray


def check_no_training_examples(
    run: str | Path,
    classifier: StoredClassifier,
    batches: Iterable[tuple[Any, Any]],
    groups: HeldOutGroups | None,
) -> Check:
    """Compare held-out examples with the data that `run` records, in the input format of its `classifier`.

    Args:
        run: The directory of a run, or of one of its stages.
        classifier: The run's classifier.
        batches: The held-out `(inputs, labels)`.
        groups: The declared groups of a held-out table, or None.

    Raises:
        CertificationError: If the run was trained on the examples, on near copies or on their groups, or if
            its training data is missing or has changed.
    """
    try:
        training_sets = _read_training_examples(run, classifier)
    except TrainingDataUnavailableError as error:
        raise CertificationError(
            f"The examples cannot be compared with the training data of {run}, as {error}. Restore that "
            "data or, if the run has seen none of these examples, pass --assume-independent "
            "(assume_independent=True), which the certificate records."
        ) from error
    held_out = Examples.from_batches(_normalize_batches(classifier, batches))
    for examples, loader in training_sets:
        findings = check_overlap(_normalize_batches(classifier, loader), held_out).findings
        if findings:
            evidence = findings[0].description.replace("test examples", "examples")
            raise CertificationError(f"{run} was trained on this data. {evidence} {_REMEDY}")
        if groups is not None:
            _check_no_shared_groups(run, examples, groups)
    return Check(CHECK_NAME, "The held-out examples do not recur in it more often than chance explains.")


def _normalize_batches(
    classifier: StoredClassifier, batches: Iterable[tuple[Any, Any]]
) -> Iterator[tuple[Any, Any]]:
    """Convert inputs to one dtype, so that equal examples have equal hashes."""
    takes_images = isinstance(classifier.input_format, ImageFormat)
    for inputs, labels in batches:
        array = convert_to_array(inputs)
        if takes_images and array.dtype != np.uint8:
            array = np.round(255 * array)
        yield array.astype(np.float32), labels


def _read_training_examples(
    run: str | Path, classifier: StoredClassifier
) -> list[tuple[LabeledExamples, Iterable[tuple[Any, Any]]]]:
    """Return the training examples of each stage with the inputs of `classifier`, and a loader of them."""
    training_sets: list[tuple[LabeledExamples, Iterable[tuple[Any, Any]]]] = []
    for record in list_training_records(run):
        examples, _ = list_examples(read_training_data(record))
        try:
            training_sets.append((examples, examples.create_loader(classifier)))
        except InputError:  # an earlier stage had other columns, or another type of data
            continue
    if not training_sets:
        raise TrainingDataUnavailableError(f"no {RUN_FILE} records it")
    return training_sets


def _check_no_shared_groups(run: str | Path, examples: LabeledExamples, groups: HeldOutGroups) -> None:
    """Raise if a key of `groups` occurs in the training `examples`."""
    training_keys = _read_training_keys(examples, groups.column)
    shared_count = 0 if training_keys is None else len(np.intersect1d(training_keys, groups.keys))
    if shared_count:
        source = "groups=" if groups.column is None else repr(groups.column)
        raise CertificationError(f"{run} was trained on {shared_count:,} group(s) of {source}. {_REMEDY}")


def _read_training_keys(examples: LabeledExamples, column: str | int | None) -> np.ndarray | None:
    """Return each example's key in `column`, or else in its declared group column, or None without one."""
    if column is None:
        return examples.groups
    assert isinstance(examples.dataset, TableDataset)
    table = examples.dataset.table
    try:
        return read_group_keys(table, table.find_column_index(column))[examples.indices]
    except InputError:  # the training table has no such column
        return None
