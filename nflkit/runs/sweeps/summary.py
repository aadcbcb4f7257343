"""Aggregation of a sweep's results into its `result.json`, from only the trials' files.

A sweep runs one trial per combination of settings, and each trial gives one row. When none is waiting, the
summary adds the correlation of each complexity measure with the generalization gap, and selects a trial: by
its error on a held-out fold of the data, or else by its certified bound.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nflkit.certification import serialization
from nflkit.model_selection.correlation import Correlation
from nflkit.model_selection.guarantee import Guarantee
from nflkit.runs.sweeps.trials import Trial
from nflkit.utils.io import to_record
from nflkit.utils.metric_formatting import (
    COMPLEXITY_MEASURES,
    compute_generalization_gap,
    format_settings,
    get_last_stage,
)
from nflkit.utils.results import REFUSAL_FILE, read_finished_stages

Row = dict[str, Any]
FOLD_KEYS = ("data.fold", "data.init_args.fold")
TASK_KEY_SUFFIXES = (".path", ".target")  # trials that differ in these are not comparable


def summarize_sweep(trials: Sequence[Trial], sweep_directory: Path) -> dict[str, Any]:
    """Return the content of `result.json`. Its `stages` are the metrics of the selected trial."""
    rows = [_create_trial_row(trial, sweep_directory) for trial in trials]
    finished = [row for row in rows if row["state"] == "finished"]
    summary: dict[str, Any] = {}
    if all(row["state"] != "waiting" for row in rows):
        summary = _compute_correlations(finished)
        if not any(key.endswith(TASK_KEY_SUFFIXES) for key in trials[0].settings):
            summary |= _select_candidate(rows) or _select_best_certificate(finished, sweep_directory)
    chosen = next((row for row in finished if row["name"] == summary.get("chosen")), {})
    return {"stages": chosen.get("stages", {})} | summary | {"trials": rows}


def _create_trial_row(trial: Trial, sweep_directory: Path) -> Row:
    row: Row = {
        "name": trial.name,
        "settings": trial.settings,
        "stages": read_finished_stages(sweep_directory / trial.name),
    }
    failure_file = trial.get_failure_file(sweep_directory)
    if failure_file.is_file():
        return row | {"state": "failed", "error": failure_file.read_text(encoding="utf-8").partition("\n")[0]}
    is_finished = row["stages"] and list(row["stages"]) == list(trial.recipe.resolve_stages())
    return row | {"state": "finished" if is_finished else "waiting"}


def _compute_correlations(rows: list[Row]) -> dict[str, Any]:
    """Correlate each complexity measure with the generalization gap over the finished `rows`."""
    summary: dict[str, Any] = defaultdict(dict)
    final_metrics = [get_last_stage(row["stages"]) for row in rows]
    final_metrics = [metrics for metrics in final_metrics if compute_generalization_gap(metrics) is not None]
    for name, (metric, _) in COMPLEXITY_MEASURES.items():
        measured = [metrics for metrics in final_metrics if metric in metrics]
        complexities = [metrics[metric] for metrics in measured]
        gaps = [compute_generalization_gap(metrics) or 0.0 for metrics in measured]
        correlation = Correlation.from_samples(complexities, gaps)
        if correlation:
            summary["correlations"][name] = correlation.pearson
            summary["correlation_details"][name] = to_record(correlation)
    return dict(summary)


def _select_candidate(rows: list[Row]) -> dict[str, Any]:
    """Select the best candidate by fold error. Trials that differ only in their fold are one candidate."""
    candidates: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        settings = {key: value for key, value in row["settings"].items() if key not in FOLD_KEYS}
        candidates[json.dumps(settings)].append(row)
    complete_candidates = {}
    fold_counts = {}
    for settings_json, folds in candidates.items():
        if all(_has_fold_error(row) for row in folds):
            name = format_settings(json.loads(settings_json)) or "the recipe"
            complete_candidates[name] = folds
            fold_counts[name] = [_get_fold_counts(get_last_stage(row["stages"])) for row in folds]
    if not complete_candidates:
        return {}
    guarantee = Guarantee.from_counts(fold_counts, compared=len(candidates))
    names = [row["name"] for row in complete_candidates[guarantee.winner]]
    selection = to_record(guarantee) | {"statement": guarantee.statement, "trials": names}
    # With several folds, the guarantee applies to their mean, so no single trial is selected.
    if len(names) != 1:
        return {"selection": selection}
    return {"selection": selection, "chosen": names[0]}


def _has_fold_error(row: Row) -> bool:
    return row["state"] == "finished" and "fold/error" in get_last_stage(row["stages"])


def _get_fold_counts(metrics: dict[str, float]) -> tuple[int, int]:
    example_count = metrics["fold/examples"]
    error_count = metrics["fold/error"] * example_count
    return round(error_count), round(example_count)


def _select_best_certificate(rows: list[Row], sweep_directory: Path) -> dict[str, Any]:
    """Select the trial with the lowest bound, and copy its certificate to `sweep_directory`.

    Each bound already accounts for this selection. Certificates that differ in `delta` or in class balancing
    are not comparable, so then no trial is selected. Neither is one if the test data contradicted any trial's
    bound, which is evidence against the assumptions of all of them.
    """
    if any(sweep_directory.glob(f"*/*/{REFUSAL_FILE}")):
        return {}
    names = [
        row["name"]
        for row in rows
        if (sweep_directory / row["name"] / serialization.CERTIFICATE_FILE).is_file()
    ]
    certificates = {name: serialization.read_certificate(sweep_directory / name) for name in names}
    bound_settings = {
        (certificate.delta, certificate.terms.balanced) for certificate in certificates.values()
    }
    if len(bound_settings) != 1:
        return {}
    best = min(names, key=lambda name: certificates[name].bound)
    serialization.copy_certificate(sweep_directory / best, sweep_directory)
    return {"chosen": best}
