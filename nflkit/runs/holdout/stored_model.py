"""`nflkit certify --model`, which certifies a stored run on held-out data."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from nflkit.data.tabular.datamodule import TableDataset
from nflkit.runs.column_importance import compute_column_importances
from nflkit.runs.directory import RunDirectory
from nflkit.runs.holdout.evaluation import collect_evidence
from nflkit.runs.holdout.examples import check_examples, read_examples
from nflkit.runs.holdout.results import STAGE_NAME, write_holdout_result
from nflkit.runs.holdout.storage import HoldoutSettings, write_model
from nflkit.runs.holdout.training_data import TRAINING_DATA_KEY, list_training_records
from nflkit.runs.holdout.training_overlap import HeldOutGroups, check_no_training_examples
from nflkit.runs.predict import StoredClassifier, load_classifier
from nflkit.utils.io import to_record

RUN_NAME = "certify_model"


def certify_stored_model(
    run: str | Path,
    data: str | Path,
    test: str | Path | None,
    settings: HoldoutSettings,
    out: str | Path | None,
) -> Path:
    """Certify the last stage of `run` on all of `data`, and return a new run directory with a copy of it.

    Args:
        run: The directory of the trained model. It is not modified.
        data: The path of the held-out examples.
        test: The path of test data that may contradict the bound, or None.
        settings: The settings of the bound. Its `selection` has the `group` and `time` columns.
        out: The output directory, or None for one under `runs/`.
    """
    model, card = load_classifier(run)
    classifier = StoredClassifier.from_card(model, card)
    examples = read_examples(classifier, data, **settings.selection)
    test_examples = None if test is None else read_examples(classifier, test, **settings.selection)
    if not settings.assume_independent:
        groups = (
            None if examples.groups is None else HeldOutGroups(settings.selection["group"], examples.groups)
        )
        check = check_no_training_examples(run, classifier, examples.create_loader(classifier), groups)
        settings = replace(settings, checks=[check])
    checked_examples = check_examples(examples, test_examples, settings.assume_independent)
    if isinstance(examples.dataset, TableDataset):
        importances = compute_column_importances(classifier, examples.dataset.encoded)
        settings = replace(settings, column_importances=importances)

    with TemporaryDirectory() as temporary_directory:
        model_file = write_model(Path(temporary_directory), model, card, settings)
        certificate = collect_evidence(classifier, model_file, settings, checked_examples).issue_certificate()
    stage_identity = {
        "method": "holdout",
        "fingerprint": json.dumps(certificate.sha256),
        TRAINING_DATA_KEY: [to_record(record) for record in list_training_records(run)],
    }
    directory = RunDirectory.select_directory(out, RUN_NAME, {STAGE_NAME: stage_identity})
    with directory.lock_run():
        write_model(directory.path / STAGE_NAME, model, card, settings)
        write_holdout_result(directory.path, certificate, notes=[])
    return directory.path
