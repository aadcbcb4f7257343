"""A self-contained HTML report on a run or a sweep, with no scripts or external resources.

A run is a directory with one subdirectory per training stage, and a sweep has one run, or trial, per
combination of settings. The page is made from their files alone, with images embedded as data URLs. For a
sweep it plots the last stage of each trial, and shows one example trial in detail.
"""

import base64
import shutil
from pathlib import Path
from typing import Any

from nflkit.reports.certificate import describe_certificate, load_template, write_certificate_report
from nflkit.reports.comparison import try_compare
from nflkit.reports.comparison_text import create_comparison_sentences, create_comparison_table
from nflkit.reports.curves import plot_curves
from nflkit.reports.events import EventLog
from nflkit.reports.findings import create_result_sentences, create_result_tables
from nflkit.reports.studies import publish_studies
from nflkit.utils.figure_files import publish_figures
from nflkit.utils.io import write_atomically
from nflkit.utils.metric_formatting import get_last_stage
from nflkit.utils.plotting import render_png
from nflkit.utils.results import CERTIFICATE_FILE, CONFIG_FILE, NOTES_KEY, read_result, read_run_identity

PAGE_FILE = "report.html"
CERTIFICATE_PAGE_FILE = "certificate.html"
MAX_TRIAL_CURVES = 50
CAPTIONS = {
    "sweep": "Each dot is a trial, and the lines follow their means.",
    "gap": "Each dot is a model. The gap is its accuracy on its training set less that on the test set.",
    "selection": "The best candidates, by their error on data that none of them was trained on.",
    "dynamics": "Complexity over the course of training.",
    "curves": "What was logged during training.",
}


def report(run: str | Path) -> Path:
    """Write `report.html` into the directory of a run or a sweep. This is `nflkit report`.

    A run with a certificate also gets `certificate.html`, the page for a reviewer. A hold-out run has no
    training curves, so its report is that page.

    Args:
        run: The directory that `nflkit.fit` wrote. The run or sweep need not have finished.

    Returns:
        The path of `report.html`.

    Raises:
        StorageError: If `run` has no `run.json`, or its result or certificate cannot be read.

    Examples:
        >>> import nflkit
        >>> overrides = {
        ...     "model.network": "mlp",
        ...     "callbacks": None,
        ...     "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False},
        ... }
        >>> run = nflkit.fit("certify_table", "reported_run", overrides)
        >>> nflkit.report(run.path).name
        'report.html'
    """
    run = Path(run).expanduser()
    if (run / CERTIFICATE_FILE).is_file():
        certificate_page = write_certificate_page(run)
        if _has_holdout_certificate(run):
            return Path(shutil.copyfile(certificate_page, run / PAGE_FILE))
    else:
        read_run_identity(run)  # raises unless the directory holds a run
    images = publish_studies(run)
    result = read_result(run)
    trials = [run / Path(row["name"]).name for row in result.get("trials", [])]
    example_run = _select_example_trial(trials, result.get("chosen")) if trials else run
    stages = _list_stage_directories(example_run)
    stage_logs = {stage.name: EventLog.read(stage) for stage in stages}
    plotted_logs = _read_last_stage_logs(trials[:MAX_TRIAL_CURVES]) or stage_logs
    figure = plot_curves({name: event_log.curves for name, event_log in plotted_logs.items()})
    if figure:
        images["curves"] = render_png(figure)
        publish_figures({"curves": images["curves"]}, run)

    tables = [table for table in create_result_tables(result) if table.rows]
    configs = {stage.name: (stage / CONFIG_FILE).read_text(encoding="utf-8") for stage in stages}
    page = load_template("page.html").render(
        name=run.resolve().name,
        example=example_run.name if trials else None,
        sentences=create_result_sentences(result),
        tables=tables,
        comparison=_create_comparison_context(run),
        certificate=_load_certificate_context(run, result),
        figures=_embed_figures(images),
        logged_images=_embed_logged_images(stage_logs),
        configs=configs,
    )
    with write_atomically(run / PAGE_FILE) as path:
        path.write_text(page, encoding="utf-8", errors="replace")
    return run / PAGE_FILE


def write_certificate_page(run_directory: Path) -> Path:
    """Write the reviewer's page on the certificate in `run_directory`, and return its path."""
    from nflkit.certification.holdout.storage import read_any_certificate  # imports torch

    result = read_result(run_directory)
    return write_certificate_report(
        read_any_certificate(run_directory),
        run_directory / CERTIFICATE_PAGE_FILE,
        get_last_stage(result.get("stages", {})),
        result.get(NOTES_KEY, []),
    )


def _has_holdout_certificate(run_directory: Path) -> bool:
    from nflkit.certification.holdout.storage import is_holdout_certificate  # imports torch

    return is_holdout_certificate(run_directory)


def _select_example_trial(trials: list[Path], chosen_name: str | None) -> Path:
    """Return the trial to show in detail: the selected one, or else the first that has started."""
    for trial in trials:
        if trial.name == chosen_name:
            return trial
    for trial in trials:
        if _list_stage_directories(trial):
            return trial
    return trials[0]


def _read_last_stage_logs(trials: list[Path]) -> dict[str, EventLog]:
    event_logs = {}
    for trial in trials:
        stages = _list_stage_directories(trial)
        if stages:
            event_logs[trial.name] = EventLog.read(stages[-1])
    return event_logs


def _embed_figures(images: dict[str, bytes]) -> list[tuple[str, str]]:
    """Return the caption and the data URL of each figure."""
    figures = []
    for name, content in images.items():
        kind, _, _ = name.partition("-")
        figures.append((CAPTIONS[kind], _to_data_url(content)))
    return figures


def _embed_logged_images(stage_logs: dict[str, EventLog]) -> list[tuple[str, str]]:
    """Return the caption and the data URL of each image that a stage logged."""
    images = []
    for stage, event_log in stage_logs.items():
        for tag, content in sorted(event_log.images.items()):
            images.append((f"{stage}: {tag}", _to_data_url(content)))
    return images


def _list_stage_directories(run_directory: Path) -> list[Path]:
    """Return the directories of the stages that have started, in execution order."""
    order = {name: index for index, name in enumerate(read_result(run_directory).get("stages", {}))}
    directories = [config.parent for config in run_directory.glob(f"*/{CONFIG_FILE}")]
    return sorted(directories, key=lambda directory: order.get(directory.name, len(order)))


def _to_data_url(content: bytes) -> str:
    image_type = "gif" if content.startswith(b"GIF") else "png"
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def _create_comparison_context(run_directory: Path) -> dict[str, Any] | None:
    comparison = try_compare(run_directory)
    if comparison is None:
        return None
    return {
        "table": create_comparison_table(comparison),
        "sentences": create_comparison_sentences(comparison),
    }


def _load_certificate_context(run_directory: Path, result: dict[str, Any]) -> dict[str, Any] | None:
    if not (run_directory / CERTIFICATE_FILE).is_file():
        return None
    from nflkit.certification.serialization import (
        read_certificate,  # imports torch, which other reports do not need
    )

    certificate = read_certificate(run_directory)
    descriptions = describe_certificate(certificate, get_last_stage(result.get("stages", {})))
    return certificate.to_dict() | {"statement": certificate.statement, "facts": descriptions}
