"""Verification of a hold-out certificate.

A hold-out certificate bounds a model's loss from examples that it was not trained on. The evidence, which is
the loss on each example and the results of the checks, is collected again and compared with the claimed
(stored) certificate. `nflkit certify` stores its model with a card, the metadata for rebuilding it. For
`certify_model`, the caller supplies the model.
"""

import logging
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from nflkit.certification.holdout.certificate import HoldoutCertificate
from nflkit.certification.holdout.evidence import HoldoutEvidence, verify_evidence
from nflkit.certification.holdout.storage import read_holdout_certificate
from nflkit.certification.independence.report import DependentDataError
from nflkit.certification.loss_records import restore_loss
from nflkit.certification.losses import LossSpec
from nflkit.certification.module_snapshot import copy_module
from nflkit.certification.prior import PriorState
from nflkit.certification.unverified_results import require_separate_test
from nflkit.data.image.datamodule import ImageData
from nflkit.data.tabular.classes import normalize_label
from nflkit.data.tabular.datamodule import TableData
from nflkit.exceptions import SettingError, UnsupportedModelError, VerificationError
from nflkit.models.serialization import MODEL_FILE, ModelCard, find_model, read_card
from nflkit.runs.certify_model import collect_model_evidence
from nflkit.runs.holdout.evaluation import collect_evidence
from nflkit.runs.holdout.examples import LabeledExamples, check_examples, list_examples, read_examples
from nflkit.runs.holdout.storage import HoldoutSettings, compute_file_digest, read_settings
from nflkit.runs.predict import StoredClassifier
from nflkit.runs.reconstruction import build_certified_data, build_named_classifier
from nflkit.utils.metric_formatting import get_last_stage
from nflkit.utils.results import RESULT_FILE, check_stored_metrics, find_selected_run, read_finished_stages
from nflkit.utils.validation import format_list, get_first_line, require

log = logging.getLogger(__name__)


def verify_holdout(
    directory: Path, data: Any, module: Any, test_data: Any, loss: LossSpec | None, groups: Any, periods: Any
) -> HoldoutCertificate:
    """Recompute the hold-out certificate in `directory`. The arguments are those of `nflkit.verify`."""
    claimed = read_holdout_certificate(directory)
    try:
        if MODEL_FILE in claimed.sha256:
            evidence = _collect_run_evidence(directory, claimed, data, module, test_data)
        else:
            evidence = _collect_model_evidence(claimed, data, module, loss, groups, periods)
    except DependentDataError as error:
        raise VerificationError(error.describe_failed_verification()) from error
    certificate = verify_evidence(evidence, claimed)
    if evidence.test_evaluation is None and "test" in claimed.sha256:
        log.warning(
            "Not verified: the stored test_error and the checks of the test data. Pass the test data with "
            "--test or test_data."
        )
    return certificate


def _collect_model_evidence(
    claimed: HoldoutCertificate, data: Any, model: Any, loss: LossSpec | None, groups: Any, periods: Any
) -> HoldoutEvidence:
    """Repeat the call of `certify_model` that issued `claimed`."""
    if model is None:
        raise UnsupportedModelError(
            "This certificate is from nflkit.certify_model, and stores no model. Verify it from Python, with "
            "nflkit.verify(directory, data, module=model)."
        )
    if "test" in claimed.sha256:
        raise VerificationError("The certificate claims a test_error, but certify_model takes no test data.")
    bounded_loss = loss or restore_loss(claimed.loss)
    assert bounded_loss is not None
    has_output_columns = claimed.output_type != "labels" and claimed.classes
    return collect_model_evidence(
        model,
        data,
        loss=bounded_loss,
        groups=groups,
        periods=periods,
        classes=list(claimed.class_bounds) if has_output_columns else None,
        delta=claimed.delta,
        candidates=claimed.candidates,
        assume_independent=claimed.assume_independent,
    )


def _collect_run_evidence(
    directory: Path, claimed: HoldoutCertificate, data: Any, module: nn.Module | None, test_path: Any
) -> HoldoutEvidence:
    """Evaluate the model that `nflkit certify` stored, with the settings in its file."""
    model_file = _find_certified_model(directory, claimed)
    _check_metrics(directory, claimed)
    settings = read_settings(model_file)
    card = read_card(model_file)
    classifier = StoredClassifier.from_card(_load_weights(model_file, card, module), card)
    examples, test_examples = _read_examples(classifier, card, settings, data, test_path)
    if test_path is None and (settings.has_separate_test or "test" not in claimed.sha256):
        test_examples = None
    if test_examples is None and "test" in claimed.sha256:
        require_separate_test(settings.has_separate_test)
    checked_examples = check_examples(examples, test_examples, settings.assume_independent)
    return collect_evidence(classifier, model_file, settings, checked_examples)


def _find_certified_model(directory: Path, claimed: HoldoutCertificate) -> Path:
    """Return the file that `predict` and `load` read, which must have the certified digest."""
    if find_selected_run(directory) != directory:
        raise VerificationError(f"{directory / RESULT_FILE} selects another run than the certified one.")
    model_file = find_model(directory)
    for file in (model_file, directory / MODEL_FILE):
        if file.is_file() and compute_file_digest(file) != claimed.sha256[MODEL_FILE]:
            raise VerificationError(f"{file} is not the certified model: its SHA-256 differs.")
    return model_file


def _check_metrics(directory: Path, claimed: HoldoutCertificate) -> None:
    """Raise if `result.json` reports other figures than `claimed`."""
    stages = read_finished_stages(directory)
    if stages:
        check_stored_metrics(directory / RESULT_FILE, get_last_stage(stages), claimed.get_metrics())


def _load_weights(model_file: Path, card: ModelCard, module: nn.Module | None) -> nn.Module:
    """Load the file into a copy of `module`, or else into a network that is known by name."""
    tensors = load_file(model_file)
    description = PriorState(tensors, encoded_names=[], calibrated_layers=[], card={"spec": card.spec})
    model = build_named_classifier(description) if module is None else copy_module(module)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise VerificationError(
            f"{model_file} does not fit its architecture ({get_first_line(error)})"
        ) from error
    return model.eval()


def _read_examples(
    classifier: StoredClassifier, card: ModelCard, settings: HoldoutSettings, data: Any, test_path: Any
) -> tuple[LabeledExamples, LabeledExamples | None]:
    """Read the examples and any test examples as they were read when the certificate was issued."""
    is_path = isinstance(data, str | Path)
    require(
        test_path is None or (is_path and isinstance(test_path, str | Path)),
        "test_data",
        f"must be a path for this certificate, as must data, got {type(test_path).__name__}.",
    )
    selection = settings.selection
    if is_path and settings.holdout_fraction is None:
        group = selection.get("group")
        time = selection.get("time")
        test_examples = None if test_path is None else read_examples(classifier, test_path, group, time)
        return read_examples(classifier, data, group, time), test_examples
    if is_path:
        data = build_certified_data(
            ModelCard({}, table_encoding=card.table_encoding, selection=selection), data, test_path
        )
    if not isinstance(data, TableData | ImageData):
        raise SettingError("data", f"must be the path that was certified, got {type(data).__name__}.")
    if list(map(normalize_label, data.classes)) != list(map(normalize_label, classifier.classes)):
        raise VerificationError(
            f"{data.path} is not the data that was certified: its classes are {format_list(data.classes, 5)}."
        )
    return list_examples(data)
