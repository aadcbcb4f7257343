"""Verification of the files beside a certificate from which `load`, `predict` and `report` read.

A certificate covers only the classifier that is decoded from its prior (the initial state) and its message
(the encoded weights). A run also has a model file with a card, which describes the architecture and the
inputs, as well as metrics and copies of the certificate for each training stage. All must agree with that
classifier.
"""

import json
import logging
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from nflkit.certification.certificate import Certificate
from nflkit.certification.holdout.storage import is_holdout_certificate, read_any_certificate
from nflkit.certification.prior import PriorState, strip_compile_prefix
from nflkit.certification.serialization import CERTIFICATE_FILE, CertificateBundle, read_certificate
from nflkit.exceptions import VerificationError
from nflkit.models.serialization import MODEL_FILE, ModelCard, read_card
from nflkit.reports.certificate import read_page_name, render_certificate_page
from nflkit.reports.page import CERTIFICATE_PAGE_FILE, PAGE_FILE
from nflkit.utils.metric_formatting import get_last_stage
from nflkit.utils.results import (
    NOTES_KEY,
    RESULT_FILE,
    check_stored_metrics,
    find_selected_run,
    read_finished_stages,
    read_result,
)

log = logging.getLogger(__name__)

# BatchNorm's statistics are recomputed in float32, which differs slightly between machines.
STATISTIC_RTOL = 1e-3
STATISTIC_ATOL = 1e-5
_CARD_FIELDS = ("spec", "classes", "image_format", "table_encoding", "text_layout")
_METRIC_KEYS = ("bound", "empirical_error", "bits")


def check_stored_files(directory: Path, bundle: CertificateBundle, classifier: nn.Module) -> None:
    """Compare the copies of the certificate, the model files and the metrics in `directory` with `bundle`.

    Args:
        directory: The directory of a certificate, a run or a sweep.
        bundle: The verified certificate, message and prior.
        classifier: The classifier that `bundle` decodes to.

    Raises:
        VerificationError: If a file disagrees with `bundle`.
    """
    run_directory = find_selected_run(directory)
    _check_trial_count(directory, bundle.certificate)
    directories = [directory, run_directory]
    for result_directory in dict.fromkeys([directory, run_directory]):
        stages = read_finished_stages(result_directory)
        if stages:
            stage = _find_certified_stage(run_directory, stages)
            _check_metrics(result_directory / RESULT_FILE, stages[stage], bundle.certificate)
            directories.append(run_directory / stage)
    for stored_directory in dict.fromkeys(directories):
        if (stored_directory / CERTIFICATE_FILE).is_file():
            _check_certificate_copy(stored_directory, bundle.certificate)
        if (stored_directory / MODEL_FILE).is_file():
            _check_model_card(stored_directory / MODEL_FILE, bundle.prior)
            _check_model_tensors(stored_directory / MODEL_FILE, bundle.prior, classifier)


def check_certificate_pages(directory: Path) -> None:
    """Raise `VerificationError` unless each page on the verified certificate in `directory` repeats it."""
    if not (directory / CERTIFICATE_FILE).is_file():
        directory = find_selected_run(directory)
    result = read_result(directory)
    notes = result.get(NOTES_KEY, [])
    metrics = get_last_stage(result.get("stages", {}))
    files = [directory / CERTIFICATE_PAGE_FILE]
    if is_holdout_certificate(directory):  # its report is a copy of the page
        files.append(directory / PAGE_FILE)
    for file in filter(Path.is_file, files):
        actual = file.read_text(encoding="utf-8", errors="replace")
        name = read_page_name(actual)  # the directory may have been renamed since
        expected = render_certificate_page(read_any_certificate(directory), name, metrics, notes)
        if actual.splitlines() != expected.splitlines():
            raise VerificationError(
                f"{file} differs from the page of the verified certificate. Write it again with "
                f"`nflkit report {directory}`."
            )
    if notes:
        log.info("The notes in %s are not part of the certificate, and were not checked.", RESULT_FILE)


def _check_trial_count(directory: Path, certificate: Certificate) -> None:
    """Raise unless the bound accounts for the selection among all trials of a sweep."""
    trial_count = len(read_result(directory).get("trials", []))
    if certificate.terms.candidates < trial_count:
        raise VerificationError(
            f"The certificate pays for a selection among {certificate.terms.candidates:,} candidate(s), but "
            f"{directory} is a sweep of {trial_count:,} trials."
        )


def _find_certified_stage(run_directory: Path, stages: dict[str, dict[str, float]]) -> str:
    """Return the last stage that issued a certificate, and warn if `predict` would use a later one."""
    certified_stages = [name for name, metrics in stages.items() if "certificate/bound" in metrics]
    if not certified_stages:
        raise VerificationError(f"{run_directory / RESULT_FILE} lists no stage that issued the certificate.")
    stage = certified_stages[-1]
    last_stage = list(stages)[-1]
    if stage != last_stage:
        log.warning(
            "The certificate is for stage %r. By default, predict and load use the uncertified stage %r.",
            stage,
            last_stage,
        )
    return stage


def _check_metrics(file: Path, metrics: dict[str, float], certificate: Certificate) -> None:
    record = certificate.to_dict()
    check_stored_metrics(file, metrics, {f"certificate/{key}": record[key] for key in _METRIC_KEYS})


def _check_certificate_copy(directory: Path, certificate: Certificate) -> None:
    if read_certificate(directory) != certificate:
        raise VerificationError(f"{directory / CERTIFICATE_FILE} differs from the verified certificate.")
    CertificateBundle.read(directory)  # checks the digests of the message and the prior


def _check_model_card(file: Path, prior: PriorState) -> None:
    actual = read_card(file)
    expected = ModelCard.from_dict(prior.card)
    # Version 0.1.0 omitted the layout of a text table from the prior.
    has_input_format = bool(expected.image_format or expected.table_encoding or expected.text_layout)
    for name in _CARD_FIELDS:
        if name == "text_layout" and not has_input_format:
            continue
        if json.dumps(getattr(actual, name)) != json.dumps(getattr(expected, name)):
            raise VerificationError(
                f"{file} is not the certified model: its {name} differs from the prior's."
            )


def _check_model_tensors(file: Path, prior: PriorState, classifier: nn.Module) -> None:
    """Require equal tensors, except for rounding in recomputed BatchNorm statistics."""
    actual = _get_named_tensors(load_file(file))
    expected = _get_named_tensors(classifier.state_dict())
    for name in expected | actual:
        layer, _, attribute = name.rpartition(".")
        is_statistic = layer in prior.calibrated_layers and attribute in ("running_mean", "running_var")
        if not _are_tensors_equal(actual.get(name), expected.get(name), is_statistic):
            raise VerificationError(
                f"{file} is not the certified model: {name} differs from what the message decodes to."
            )


def _get_named_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {strip_compile_prefix(name): value for name, value in state.items() if isinstance(value, Tensor)}


def _are_tensors_equal(actual: Tensor | None, expected: Tensor | None, is_statistic: bool) -> bool:
    if actual is None or expected is None or actual.shape != expected.shape:
        return False
    rtol, atol = (STATISTIC_RTOL, STATISTIC_ATOL) if is_statistic else (0.0, 0.0)
    if actual.dtype == torch.float64:  # the certified classifier is float32
        actual = actual.float()
    return torch.allclose(actual.double(), expected.cpu().double(), rtol, atol, equal_nan=True)
