"""Execution of a sweep, or of one of its trials.

A sweep runs a recipe once for each combination of its swept values. Each run is a trial, in a subdirectory of
its own. An axis is a swept key with its values, and a plan is a trial's validated stages and data. The
identity is what a directory must have stored for the sweep to resume in it.

The summary, `result.json`, is always rebuilt from the trials' directories. So the jobs of a job array can
each run one trial by `index`, in any order.
"""

import hashlib
import json
import logging
import math
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from nflkit.config.recipe import Recipe
from nflkit.exceptions import InputError
from nflkit.reports.studies import publish_studies
from nflkit.runs.directory import SAMPLED_DATA_KEY, RunDirectory
from nflkit.runs.preflight import RunPlan
from nflkit.runs.stages import compute_stage_identity
from nflkit.runs.sweeps.pool import create_worker_environments, run_in_parallel
from nflkit.runs.sweeps.summary import summarize_sweep
from nflkit.runs.sweeps.trials import Trial, Worker, create_trials
from nflkit.utils.logging import is_main_process
from nflkit.utils.metric_formatting import format_settings
from nflkit.utils.results import write_result
from nflkit.utils.validation import require

log = logging.getLogger(__name__)

MAX_PREFLIGHT_TRIALS = 16
SUMMARY_TIME_FRACTION = 0.02  # the maximum fraction of wall time spent updating result.json


def run_sweep(
    recipe: Recipe, output_directory: str | Path | None, index: int | None, job_count: int | None
) -> Path:
    """Run or resume a sweep, and summarize the current state of all of its trials.

    Args:
        recipe: A recipe with at least one swept key.
        output_directory: The sweep's directory, or None for one under `runs/`.
        index: The only trial to run, or None for all.
        job_count: The number of parallel trials, or None for one per GPU or core.

    Returns:
        The sweep's directory.
    """
    trials = create_trials(recipe)
    selected_trials = _select_trials(trials, index)
    worker = Worker()
    plan = _find_first_valid_plan(worker, trials)
    identity = _compute_sweep_identity(recipe, trials, plan)
    directory = RunDirectory.select_directory(output_directory, recipe.path.stem, identity)
    completed_trials = _run_trials(selected_trials, directory.path, worker, plan, job_count)
    if not is_main_process():
        list(completed_trials)  # take part in the trials, and leave the files to the main process
        return directory.path

    with directory.lock_summary():
        directory.write_identity()
    run_lock = directory.lock_run() if index is None else nullcontext()  # array jobs run concurrently
    with run_lock:
        try:
            with closing(completed_trials):
                _track_progress(completed_trials, len(selected_trials), directory, trials)
        finally:
            _write_summary(directory, trials, plot_figures=True)
    return directory.path


def _select_trials(trials: list[Trial], index: int | None) -> list[Trial]:
    if index is None:
        return trials
    require(0 <= index < len(trials), "index", f"must be from 0 to {len(trials) - 1}, got {index}.")
    return [trials[index]]


def _track_progress(
    completed_trials: Iterable[Trial],
    expected_count: int,
    directory: RunDirectory,
    all_trials: Sequence[Trial],
) -> None:
    """Log each of the `expected_count` trials as it ends, and periodically summarize `all_trials`."""
    next_summary_time = 0.0
    for completed_count, trial in enumerate(completed_trials, start=1):
        outcome = "failed" if trial.get_failure_file(directory.path).exists() else "ended"
        settings = format_settings(trial.settings)
        log.info("%d/%d %s %s: %s", completed_count, expected_count, trial.name, outcome, settings)
        start_time = time.monotonic()
        if completed_count < expected_count and start_time > next_summary_time:
            _write_summary(directory, all_trials, plot_figures=False)
            duration = time.monotonic() - start_time
            next_summary_time = start_time + duration / SUMMARY_TIME_FRACTION


def _write_summary(directory: RunDirectory, trials: Sequence[Trial], plot_figures: bool) -> None:
    """Rewrite `result.json`. With `plot_figures`, also publish the figures if no trial is still waiting."""
    with directory.lock_summary():
        summary = summarize_sweep(trials, directory.path)
        write_result(directory.path, summary)
        if plot_figures and all(row["state"] != "waiting" for row in summary["trials"]):
            publish_studies(directory.path)


def _find_first_valid_plan(worker: Worker, trials: Sequence[Trial]) -> RunPlan:
    """Return the plan of the first valid trial among at most `MAX_PREFLIGHT_TRIALS` evenly spaced ones.

    An invalid trial fails individually. If all of these are invalid, the recipe is considered invalid, and
    the first error is raised.
    """
    errors = []
    for trial in trials[:: math.ceil(len(trials) / MAX_PREFLIGHT_TRIALS)]:
        try:
            return worker.validate_trial(trial)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _compute_sweep_identity(recipe: Recipe, trials: Sequence[Trial], plan: RunPlan) -> dict[str, Any]:
    """Return the first resolvable trial's identity, the sweep axes and the data fingerprints of `plan`.

    That trial and the axes determine all other trials.
    """
    first_identity: dict[str, Any] = {}
    for trial in trials:
        with suppress(InputError):
            first_identity = {
                name: compute_stage_identity(config) for name, config in trial.recipe.resolve_stages().items()
            }
            break
    fingerprints = {}
    for stage in plan.stages:
        stage_identity = compute_stage_identity(stage.config, plan.data.get(stage.name))
        key = hashlib.sha256(json.dumps(stage_identity["data"], sort_keys=True).encode()).hexdigest()
        fingerprints[key] = {"fingerprint": stage_identity["fingerprint"]}
    return first_identity | {
        ".sweep": [list(axis) for axis in recipe.get_sweep_axes().items()],
        SAMPLED_DATA_KEY: fingerprints,
    }


def _run_trials(
    trials: Sequence[Trial], sweep_directory: Path, worker: Worker, plan: RunPlan, job_count: int | None
) -> Generator[Trial, None, None]:
    """Run `trials` lazily and yield each as it ends: in worker processes if possible, or else in `worker`."""
    if len(trials) > 1 and job_count != 1 and all(trial.is_parallelizable for trial in trials):
        environments = create_worker_environments(plan.on_gpu, job_count, len(trials))
        log.info("Running %d trials in %s, %d at a time", len(trials), sweep_directory, len(environments))
        for cache in (worker.file_cache, worker.data_cache, plan.data):
            cache.clear()  # the worker processes load their own copies
        yield from run_in_parallel(trials, sweep_directory, environments)
        return
    for trial in trials:
        worker.run(trial, sweep_directory)
        yield trial
