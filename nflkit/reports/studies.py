"""The figures generated at the end of a run: trial comparisons, or complexity during training."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nflkit.reports.curves import detect_grokking, plot_dynamics
from nflkit.reports.events import EventLog
from nflkit.reports.sweep_figures import plot_generalization_gap, plot_selection, plot_settings
from nflkit.utils.figure_files import publish_figures
from nflkit.utils.plotting import render_png
from nflkit.utils.results import read_result, write_result


def publish_studies(run_directory: Path) -> dict[str, bytes]:
    """Write the figures to `run_directory/figures`, and return their PNG data by name.

    Detected grokking is also recorded in `result.json`.
    """
    result = read_result(run_directory)
    is_sweep = "trials" in result
    figures = _plot_sweep_figures(result) if is_sweep else _plot_stage_figures(run_directory, result)
    images = {name: render_png(figure) for name, figure in figures.items() if figure is not None}
    if images:
        publish_figures(images, run_directory)
    return images


def _plot_sweep_figures(result: dict[str, Any]) -> dict[str, Figure | None]:
    finished = [row for row in result["trials"] if row["state"] == "finished"]
    figures = {"sweep": plot_settings(finished)}
    if details := result.get("correlation_details"):
        figures["gap"] = plot_generalization_gap(finished, details)
    if selection := result.get("selection"):
        figures["selection"] = plot_selection(selection)
    return figures


def _plot_stage_figures(run_directory: Path, result: dict[str, Any]) -> dict[str, Figure | None]:
    figures: dict[str, Figure | None] = {}
    grokking = {}
    for stage, metrics in result.get("stages", {}).items():
        if "fitted/accuracy" not in metrics:
            continue
        curves = EventLog.read(run_directory / stage, downsample=False).curves
        if len(curves.get("fitted/accuracy", {})) > 1:
            figures[f"dynamics-{stage}"] = plot_dynamics(curves)
        if stage_grokking := detect_grokking(curves):
            grokking[stage] = stage_grokking
    if grokking != result.get("grokking", {}):
        write_result(run_directory, result | {"grokking": grokking})
    return figures
