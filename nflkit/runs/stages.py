"""Sequential execution of a recipe's stages."""

import logging
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path

from nflkit.config.recipe import Config, Recipe
from nflkit.protocols import get_fingerprint, get_summary
from nflkit.runs.directory import RunDirectory
from nflkit.runs.preflight import RunPlan
from nflkit.utils.logging import is_main_process
from nflkit.utils.results import TRAINING_TIME_KEY, read_finished_stages, read_result, write_result

log = logging.getLogger(__name__)


def compute_stage_identity(config: Config, data: object = None) -> Config:
    """Return the settings and the data fingerprint that determine a stage's results.

    Data paths are resolved, so equivalent paths compare equal. The order of a mixture's members is
    significant.
    """
    config = deepcopy(config)
    config.pop("compile", None)
    (config.get("trainer") or {}).pop("enable_progress_bar", None)
    data_arguments = _get_init_args(config, "data")
    model_arguments = _get_init_args(config, "model")
    data_arguments.pop("num_workers", None)
    for key in ("path", "test_path"):
        value = data_arguments.get(key)
        if value is not None and (path := Path(str(value)).expanduser()).exists():
            data_arguments[key] = str(path.resolve())
    if isinstance(members := model_arguments.get("members"), dict):
        model_arguments["members"] = [list(member) for member in members.items()]
    return config | {"fingerprint": get_fingerprint(data)}


def _get_init_args(config: Config, section: str) -> Config:
    """Return the `init_args` of `config[section]` for editing in place, and add the key if it is absent."""
    spec = config.get(section) or {}
    return spec.setdefault("init_args", {}) or {}


def run_stages(recipe: Recipe, plan: RunPlan, output_directory: str | Path | None) -> Path:
    """Run the stages that have not finished, and return the run directory."""
    identity = {
        stage.name: compute_stage_identity(stage.config, plan.data.get(stage.name)) for stage in plan.stages
    }
    summaries = filter(None, map(get_summary, plan.data.values()))
    for summary in dict.fromkeys(summaries):
        log.info("%s", summary)
    directory = RunDirectory.select_directory(output_directory, recipe.path.stem, identity)

    # Under DDP every process runs this function. Those that Lightning starts during a later stage
    # skip the finished stages, after which all processes run each stage together.
    with directory.lock_run() if is_main_process() else nullcontext():
        results = read_finished_stages(directory.path)
        training_seconds = read_result(directory.path).get(TRAINING_TIME_KEY, {})
        for stage_number, stage in enumerate(plan.stages, start=1):
            is_finished = stage.name in results
            status_suffix = " (finished earlier)" if is_finished else ""
            log.info("Stage %d of %d: %s%s", stage_number, len(plan.stages), stage.name, status_suffix)
            if is_finished:
                continue
            with recipe.add_config_source_to_errors(stage.name):
                data = plan.data.get(stage.name) or stage.build_data(directory.path)
                stage_result = stage.run(data, directory.path)
            results[stage.name] = stage_result.metrics
            training_seconds[stage.name] = stage_result.training_seconds
            if is_main_process():
                write_result(directory.path, {"stages": results, TRAINING_TIME_KEY: training_seconds})
    return directory.path
