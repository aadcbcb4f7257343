"""`nflkit fit`.

It runs a recipe, which is a YAML file with the model, the data and the Trainer of each training stage. A
recipe with a sweep runs one trial per combination of settings. Imports of torch are deferred to `run`, so
that help and usage errors are immediate.
"""

import os
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from nflkit.cli.console import (
    handle_interruptions,
    parse_flags,
    print_comparison,
    print_findings,
    use_flag_names_in_errors,
)
from nflkit.cli.startup import pause_gc_during_imports
from nflkit.exceptions import TrialError
from nflkit.utils.logging import configure_logging, is_main_process

EXAMPLES = """\
Any other flag overrides the recipe's key of that name:
  --data.path=my_images              your data (short for --data.init_args.path)
  --trainer.max_epochs=20            in every stage
  --stages.vit.model.lr=3e-4         in one stage
  --callbacks.NAME=package.Class     add a callback; =null drops it
  --sweep.model.lr='[1e-3, 1e-2]'    run a trial for each value

The same command again resumes an interrupted run."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a bundled recipe's name")
    parser.add_argument("--out", metavar="DIR", help="the run's directory (default: runs/RECIPE)")
    parser.add_argument(
        "--index", type=int, metavar="N", help="run one trial of a sweep, from 0, as in a job array"
    )
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="number of parallel trials (default: one for each GPU or core)"
    )


def run(arguments: Namespace) -> None:
    from nflkit.config.recipe import Recipe

    overrides = parse_flags(arguments.flags)
    Recipe.read(arguments.recipe, overrides)  # report an invalid file before importing torch

    with pause_gc_during_imports():
        from nflkit.runs.fit import fit

    configure_logging()
    with handle_interruptions(), use_flag_names_in_errors("index", "jobs"):
        finished_run = fit(arguments.recipe, arguments.out, overrides, arguments.index, arguments.jobs)
    if is_main_process():
        summary = finished_run.summary
        _print_results(finished_run.path, summary)
        _check_trials(finished_run.path, summary.get("trials", []), arguments.index)


def _print_results(run_directory: Path, summary: dict[str, Any]) -> None:
    from nflkit.reports.comparison import try_compare

    print_findings(summary)
    comparison = try_compare(run_directory)
    if comparison:
        print_comparison(comparison)
    figures_note = ", with its figures" if (run_directory / "figures").is_dir() else ""
    print(f"The run is in {run_directory}{figures_note}")
    print(f"See its curves with: {find_tensorboard_command()} --logdir {shlex.quote(str(run_directory))}")


def _check_trials(sweep_directory: Path, trials: list[dict[str, Any]], index: int | None) -> None:
    """Raise `TrialError` if the trial at `index` failed or, without an index, if any trial did."""
    selected_trials = trials if index is None else [trials[index]]
    failure_count = sum(row["state"] == "failed" for row in selected_trials)
    if failure_count:
        raise TrialError(
            f"{failure_count} trial(s) failed; see {sweep_directory / 'failures'}. "
            "The same command retries them."
        )


def find_tensorboard_command() -> str:
    """Return `tensorboard` if it is on the PATH, or else its path next to the Python executable.

    After `make run`, the virtual environment is not activated, so its executables are not on the PATH.
    """
    executable_path = Path(sys.executable).with_name("tensorboard")
    return "tensorboard" if shutil.which("tensorboard") else shlex.quote(os.path.relpath(executable_path))
