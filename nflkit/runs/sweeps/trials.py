"""A sweep's trials, and the worker that runs them and keeps its imports and data between trials.

A sweep runs a recipe once for each combination of its swept values, and each of those runs is a trial. A
failed trial writes a log to `FAILURES_DIRECTORY`, and the sweep continues.
"""

import traceback
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch

from nflkit.config.recipe import Recipe
from nflkit.data.file_cache import use_file_cache
from nflkit.exceptions import InputError
from nflkit.runs.directory import DirectoryInUseError, flatten_config
from nflkit.runs.preflight import RunPlan, validate_recipe
from nflkit.runs.stages import run_stages
from nflkit.utils.io import write_atomically
from nflkit.utils.logging import is_main_process
from nflkit.utils.validation import get_input_error_message

FAILURES_DIRECTORY = "failures"
_DEVICE_KEY_SUFFIXES = (".trainer.devices", ".trainer.num_nodes")


@dataclass(frozen=True)
class Trial:
    """One of a sweep's `trial_count` trials.

    `settings` holds its value for each swept key, and `recipe` has those values applied.
    """

    index: int
    trial_count: int
    settings: dict[str, Any]
    recipe: Recipe

    @property
    def name(self) -> str:
        digit_count = len(str(self.trial_count - 1))
        return f"trial-{self.index:0{digit_count}}"

    @property
    def is_parallelizable(self) -> bool:
        """Whether the trial can run in a worker process.

        It must use one device, not specified by index, and no class that is defined in `__main__`.
        """
        try:
            settings = flatten_config(self.recipe.resolve_stages())
        except InputError:
            return True  # it fails in any process
        is_single_device = all(
            value == 1 for key, value in settings.items() if key.endswith(_DEVICE_KEY_SUFFIXES)
        )
        return is_single_device and not any(str(value).startswith("__main__.") for value in settings.values())

    def get_failure_file(self, sweep_directory: Path) -> Path:
        """Return the path of the failure log, which has the cause on its first line, then the traceback."""
        return sweep_directory / FAILURES_DIRECTORY / f"{self.name}.txt"


def create_trials(recipe: Recipe) -> list[Trial]:
    """Create a trial for each combination of the swept values. The last key varies fastest."""
    axes = recipe.get_sweep_axes()
    combinations = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return [
        Trial(index, len(combinations), settings, recipe.create_trial(settings))
        for index, settings in enumerate(combinations)
    ]


@dataclass
class Worker:
    """Runs trials, and caches the files and DataModules of the latest one.

    User-defined DataModules may be stateful, so they are not cached.

    Attributes:
        file_cache: The parsed data files. `validate_trial` updates it.
        data_cache: DataModules by their JSON config. `validate_trial` drops those that its trial does not
            use.
    """

    file_cache: dict = field(default_factory=dict)
    data_cache: dict = field(default_factory=dict)

    def validate_trial(self, trial: Trial, offline: bool = False) -> RunPlan:
        """Build the stages of `trial` without training, and return them with their loaded data."""
        with use_file_cache(self.file_cache):
            plan = validate_recipe(trial.recipe, offline, self.data_cache, trial.trial_count)
        reusable = [data for data in plan.data.values() if type(data).__module__.startswith("nflkit.")]
        self.data_cache = {key: data for key, data in self.data_cache.items() if data in reusable}
        return plan

    def run(self, trial: Trial, sweep_directory: Path) -> None:
        """Run `trial`, and record any failure. Re-raise it only if other processes wait for this one."""
        try:
            run_stages(trial.recipe, self.validate_trial(trial), sweep_directory / trial.name)
        except DirectoryInUseError:  # another job is running this trial
            if not trial.is_parallelizable:
                raise
        except Exception as error:
            cause = (get_input_error_message(error) or repr(error)).partition("\n")[0]
            if is_main_process():
                record_failure(trial, sweep_directory, f"{cause}\n\n{traceback.format_exc()}")
            if torch.distributed.is_initialized():
                raise
        else:
            trial.get_failure_file(sweep_directory).unlink(missing_ok=True)


def record_failure(trial: Trial, sweep_directory: Path, message: str) -> None:
    file = trial.get_failure_file(sweep_directory)
    file.parent.mkdir(exist_ok=True)
    with write_atomically(file) as path:
        path.write_text(message, encoding="utf-8", errors="replace")
