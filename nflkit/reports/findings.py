"""Results as tables and sentences, shared by the terminal output and the HTML report.

`result` is the content of a directory's `result.json`. For a single run, its "stages" has the final metrics
of each `Trainer.fit`. For a sweep, its "trials" has one row per run, with the `name`, `state`, `settings` and
`stages` of that run. The gap is the generalization gap, with which complexity measures are correlated across
the trials.
"""

from dataclasses import dataclass
from typing import Any

from nflkit.reports.metric_selection import select_validation_metric
from nflkit.utils.metric_formatting import (
    COMPLEXITY_MEASURES,
    format_metric,
    format_setting,
    get_last_stage,
    select_headline_metrics,
    sort_metric_names,
)


@dataclass(frozen=True)
class ResultTable:
    header: list[str]
    rows: list[list[str]]


def create_result_tables(result: dict[str, Any]) -> list[ResultTable]:
    """Return a run's metrics by stage, or a sweep's trials followed by any correlations."""
    if "trials" not in result:
        return [_create_stage_table(result.get("stages", {}))]
    tables = [_create_trial_table(result["trials"])]
    if details := result.get("correlation_details"):
        tables.append(_create_correlation_table(details))
    return tables


def create_result_sentences(result: dict[str, Any]) -> list[str]:
    """Describe failed and pending trials, the selected trial, and any delayed generalization."""
    trials = result.get("trials", [])
    sentences = [f"{row['name']} failed: {row['error']}" for row in trials if row["state"] == "failed"]
    if pending_count := sum(row["state"] == "waiting" for row in trials):
        sentences.append(f"{pending_count:,} of the {len(trials):,} trials have yet to finish.")
    finished_stages = [row["stages"] for row in trials if row["state"] == "finished"]
    if finished_stages and not any(map(_has_validation_metric, finished_stages)):
        sentences.append("The trials logged no validation metric, so their settings are not compared.")
    if selection := result.get("selection"):
        sentences.append(f"{selection['statement']} See {', '.join(selection['trials'])}.")
    elif chosen := result.get("chosen"):
        sentences.append(f"{chosen} has the lowest certified bound.")
    for stage, grokking in result.get("grokking", {}).items():
        peaks = ", ".join(
            f"{COMPLEXITY_MEASURES[name][1]} at {step:,}" for name, step in grokking["peak_steps"].items()
        )
        sentences.append(
            f"Stage {stage} grokked: it fitted its training set by step {grokking['memorized_step']:,}, and "
            f"half of the validation set at step {grokking['transition_step']:,}. The peaks: {peaks}."
        )
    return sentences


def _has_validation_metric(stages: dict[str, dict[str, float]]) -> bool:
    return any(select_validation_metric(metrics) for metrics in stages.values())


def _format_cell(name: str, metrics: dict[str, float]) -> str:
    return format_metric(name, metrics[name]) if name in metrics else ""


def _create_stage_table(stages: dict[str, dict[str, float]]) -> ResultTable:
    names = sort_metric_names({name for metrics in stages.values() for name in metrics})
    rows = []
    for name in names:
        cells = [_format_cell(name, metrics) for metrics in stages.values()]
        rows.append([name, *cells])
    return ResultTable(["", *stages], rows)


def _select_trial_columns(metrics: set[str]) -> list[str]:
    """Select the headline metrics, preceded by the validation metric by which trials are compared."""
    columns = select_headline_metrics(metrics)
    validation_metric = select_validation_metric(metrics)
    if validation_metric is None:
        return columns
    return list(dict.fromkeys([validation_metric, *columns]))


def _create_trial_table(trials: list[dict[str, Any]]) -> ResultTable:
    """Tabulate each trial's settings and the headline metrics of its last stage."""
    final_metrics = [get_last_stage(row["stages"]) if row["state"] == "finished" else {} for row in trials]
    names = _select_trial_columns({name for metrics in final_metrics for name in metrics})
    rows = []
    for trial, metrics in zip(trials, final_metrics, strict=True):
        setting_cells = [format_setting(value) for value in trial["settings"].values()]
        metric_cells = [_format_cell(name, metrics) for name in names]
        rows.append([trial["name"], *setting_cells, *metric_cells])
    return ResultTable(["", *trials[0]["settings"], *names], rows)


def _create_correlation_table(details: dict[str, dict[str, Any]]) -> ResultTable:
    """Tabulate the correlation of each complexity measure with the generalization gap."""
    rows = []
    for name, correlation in details.items():
        _, title = COMPLEXITY_MEASURES[name]
        pearson = _format_coefficient(correlation, "pearson")
        kendall = _format_coefficient(correlation, "kendall")
        rows.append([title, pearson, kendall, str(correlation["models"])])
    return ResultTable(["Against the gap", "Pearson's r (95%)", "Kendall's τ (95%)", "Models"], rows)


def _format_coefficient(correlation: dict[str, Any], coefficient: str) -> str:
    lower, upper = correlation[f"{coefficient}_interval"]
    return f"{correlation[coefficient]:.2f} ({lower:.2f} to {upper:.2f})"
