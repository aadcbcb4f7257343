"""`nflkit.certify_model`, which certifies an already trained model on held-out data.

The data is read once, both to evaluate the model and to check that the examples are independent. The result
is the evidence, from which the certificate is computed, and which `nflkit.verify` collects again. A run is
the output directory of `nflkit.fit` or `nflkit.certify`, and its training data is also checked for overlap.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nflkit.certification.holdout.certificate import HoldoutCertificate
from nflkit.certification.holdout.data import Batch, HoldoutData, convert_to_array
from nflkit.certification.holdout.evaluation import evaluate_model
from nflkit.certification.holdout.evidence import HoldoutEvidence
from nflkit.certification.holdout.independence import IndependenceChecker, record_checks
from nflkit.certification.holdout.issuing import HoldoutConfig
from nflkit.certification.losses import LossSpec
from nflkit.data.tabular.encoding import TableEncoder
from nflkit.data.tabular.layout import Layout
from nflkit.data.tabular.raw_columns import read_group_keys
from nflkit.data.tabular.table import Table
from nflkit.models.serialization import find_model, load, read_card
from nflkit.runs.fit import Run
from nflkit.runs.holdout.evaluation import RunModule
from nflkit.runs.holdout.training_overlap import HeldOutGroups, check_no_training_examples
from nflkit.runs.predict import StoredClassifier, predict


def certify_model(
    model: Any,
    data: Any,
    *,
    loss: LossSpec = "error",
    groups: Any = None,
    delta: float = 0.05,
    periods: Any = None,
    classes: Sequence[Any] | None = None,
    candidates: int = 1,
    assume_independent: bool = False,
) -> HoldoutCertificate:
    """Bound the error, or another bounded loss, of a trained model on new data.

    Args:
        model: A torch module, a fitted scikit-learn estimator, a function from a batch of inputs to labels,
            probabilities, logits or values, or a run (a `Run` or its directory). A module is evaluated in
            eval mode, and its modes are restored.
        data: Examples that were not used to train or select the model: a DataLoader, a Dataset or
            `(inputs, targets)`. Each is counted once, whatever a loader's sampler or `drop_last`.
        loss: "error", "top_k", "log_loss", "hamming", "subset", "absolute_error", "squared_error" or
            "tolerance"; a mapping with that `name` and the loss's arguments; or a `BoundedLoss`.
        groups: The group of each example, such as a patient, in the dataset's order. The bounds are then on
            new groups, each weighted equally.
        delta: Probability that any of the bounds fails, in the open interval (0, 1).
        periods: The time period of each example, in the dataset's order, as values that sort in time order.
        classes: The label of each output column, if the targets are not column indices.
        candidates: Number of models that were compared on `data`, at least 1. `delta` is split among them.
        assume_independent: Whether to skip the checks for copies, repeated subjects, drift and a run's
            training examples. The certificate records this.

    Returns:
        The certificate, with `bound`, `statement` and, for the loss "error", `class_bounds[label]`.

    Raises:
        SettingError: If an argument is out of range, or `groups` or `periods` does not match `data`.
        DataError: If `data` is empty, or a target is missing or invalid for the loss.
        UnsupportedModelError: If `model` cannot be called, or its outputs have the wrong shape.
        CertificationError: If the examples are not independent, a run was trained on them or on their
            groups, its training data is missing or has changed, or the losses of the periods differ by more
            than chance.

    Examples:
        >>> import numpy as np
        >>> import nflkit
        >>> inputs = np.random.default_rng(0).normal(size=(1000, 2))
        >>> certificate = nflkit.certify_model(lambda batch: batch[:, 0] > 0, (inputs, inputs[:, 0] > 0))
        >>> certificate.statement
        'With 95% confidence, the error on new data from the same source is at most 0.31%.'
    """
    evidence = collect_model_evidence(
        model,
        data,
        loss=loss,
        groups=groups,
        periods=periods,
        classes=classes,
        delta=delta,
        candidates=candidates,
        assume_independent=assume_independent,
    )
    return evidence.issue_certificate()


def collect_model_evidence(
    model: Any,
    data: Any,
    *,
    loss: LossSpec,
    groups: Any,
    periods: Any,
    classes: Sequence[Any] | None,
    delta: float,
    candidates: int,
    assume_independent: bool,
) -> HoldoutEvidence:
    """Evaluate `model` and check `data`. The arguments are those of `certify_model`."""
    config = HoldoutConfig(delta, candidates, assume_independent=assume_independent)
    examples = HoldoutData.from_data(data)
    example_groups = examples.select_column(groups, "groups")
    example_periods = examples.select_column(periods, "periods")
    run_directory = model.path if isinstance(model, Run) else model
    classifier = None
    if isinstance(run_directory, str | Path):
        model, examples, run_classes, classifier = _open_run(run_directory, examples)
        classes = run_classes if classes is None else classes
    if assume_independent:
        evaluation = evaluate_model(model, examples, loss, classes)
        return HoldoutEvidence(evaluation, config, example_groups, example_periods)

    checker = IndependenceChecker(examples)
    evaluation = evaluate_model(model, examples, loss, classes, checker.add_batch)
    report = checker.run_checks(example_groups, has_times=periods is not None)
    checks = record_checks(report.checks)
    if classifier is not None and not isinstance(classifier.input_format, Layout):
        batches = _encode_batches(classifier, examples)
        held_out_groups = None
        if example_groups is not None and isinstance(classifier.input_format, TableEncoder):
            column = _find_group_column(classifier.input_format.layout, examples, groups)
            held_out_groups = _compute_group_keys(examples, example_groups, column)
        checks.append(check_no_training_examples(run_directory, classifier, batches, held_out_groups))
    config = replace(config, checks=checks, has_declared_groups=groups is not None)
    return HoldoutEvidence(evaluation, config, report.groups, example_periods)


class _OpenedRun(NamedTuple):
    """A run's `model`, the `examples` in the form that it takes, and any `classifier` of a known format."""

    model: Any
    examples: HoldoutData
    classes: list[str] | None
    classifier: StoredClassifier | None


def _open_run(directory: str | Path, examples: HoldoutData) -> _OpenedRun:
    """Load a run's model. A DataFrame goes through its table encoding, and other inputs go to the module."""
    card = read_card(find_model(directory))
    if not (card.classes and (card.table_encoding or card.text_layout or card.image_format)):
        return _OpenedRun(load(directory), examples, card.classes, None)
    classifier = StoredClassifier.open(directory)
    table = _get_input_table(examples)
    if table is None:
        return _OpenedRun(RunModule(classifier), examples, classifier.classes, classifier)
    _, targets = examples.source
    named_examples = HoldoutData.from_data((table, pd.Series(targets).astype(str)))
    return _OpenedRun(partial(_classify_table, classifier), named_examples, classifier.classes, classifier)


def _get_input_table(examples: HoldoutData) -> pd.DataFrame | None:
    inputs = examples.source[0] if isinstance(examples.source, tuple) else None
    return inputs if isinstance(inputs, pd.DataFrame) else None


def _find_group_column(layout: Layout, examples: HoldoutData, groups: Any) -> str | None:
    """Return the training table's column that `groups` is named after or that has the same partition."""
    if isinstance(groups, pd.Series) and groups.name in layout.names:
        return str(groups.name)
    table = _get_input_table(examples)
    group_indices, group_values = pd.factorize(convert_to_array(groups))
    if table is None or len(group_values) == len(group_indices):  # any column of distinct values would match
        return None
    for name, column in table.items():
        if name in layout.names and np.array_equal(pd.factorize(column)[0], group_indices):
            return str(name)
    return None


def _compute_group_keys(examples: HoldoutData, groups: np.ndarray, column: str | None) -> HeldOutGroups:
    """Parse `column` of the inputs if they have it, or else `groups`, as a training table's groups are."""
    table = _get_input_table(examples)
    values = table[column] if table is not None and column in table.columns else groups
    with _write_temporary_table(pd.DataFrame({"group": values})) as path:
        return HeldOutGroups(column, read_group_keys(Table.read(path, True), 0))


@contextmanager
def _write_temporary_table(table: pd.DataFrame) -> Iterator[Path]:
    """Yield `table` as a file, so that it goes through the same parser as in `nflkit predict`."""
    with TemporaryDirectory() as directory:
        path = Path(directory) / "data.parquet"
        table.rename(columns=str).to_parquet(path, index=False)
        yield path


def _classify_table(classifier: StoredClassifier, table: pd.DataFrame) -> list[str]:
    with _write_temporary_table(table) as path:
        return [result.prediction for result in predict(classifier, path)]


def _encode_batches(classifier: StoredClassifier, examples: HoldoutData) -> Iterator[Batch]:
    """Yield the batches of `examples`, with any DataFrame encoded as the classifier's inputs."""
    encoding = classifier.input_format
    for inputs, targets in examples.iterate_batches():
        if isinstance(inputs, pd.DataFrame) and isinstance(encoding, TableEncoder):
            with _write_temporary_table(inputs) as path:
                inputs = encoding.encode(encoding.layout.read_table(path)).create_inputs(slice(None))
        yield inputs, targets
