"""`nflkit.fit`, which runs a recipe as a single run or as a sweep.

A recipe is a YAML file with the model, the data, the callbacks and the Trainer of one or more stages, which
are trained in order. A sweep runs it once for each combination of settings, and each such run is a trial.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nflkit.certification.certificate import Certificate
from nflkit.certification.holdout.certificate import HoldoutCertificate
from nflkit.certification.holdout.storage import read_any_certificate
from nflkit.config.recipe import Recipe
from nflkit.reports.studies import publish_studies
from nflkit.runs.preflight import validate_recipe
from nflkit.runs.stages import run_stages
from nflkit.utils.logging import is_main_process
from nflkit.utils.results import Results, read_finished_stages, read_result
from nflkit.utils.validation import require


@dataclass(frozen=True)
class Run:
    """The results of a finished run or sweep, read from the directory `path`."""

    path: Path

    @property
    def results(self) -> Results:
        """The final metrics by stage name. For a sweep, those of the selected trial, if there is one."""
        return read_finished_stages(self.path)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `result.json`. A sweep's has `trials`, and any `selection` or `correlations`."""
        return read_result(self.path)

    @property
    def certificate(self) -> Certificate | HoldoutCertificate:
        """The certificate of a compression callback, or the one that `nflkit.certify` selected."""
        return read_any_certificate(self.path)


def fit(
    recipe: str | Path,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    index: int | None = None,
    jobs: int | None = None,
) -> Run:
    """Run a recipe, or resume it if it was interrupted. This is `nflkit fit`.

    Args:
        recipe: The path of a YAML file, or the name of a bundled recipe.
        out: The run directory. The default is a directory under `runs/`.
        overrides: Values that override the recipe's settings, by dotted key, such as `{"trainer.max_epochs":
            1}`.
        index: The index of the only trial of a sweep to run, from 0 to the trial count minus 1. By default,
            all trials run.
        jobs: The number of trials to run in parallel, at least 1. The default is one per GPU or, on the CPU,
            one per physical core up to 8. A recipe without a sweep is one trial.

    Returns:
        The finished run or sweep. A sweep records its failed trials in `summary`, and raises their errors
            only in distributed training.

    Raises:
        SettingError: If `jobs` is less than 1, or `index` is not that of a trial.
        RecipeError: If the recipe or an override is invalid.
        DataError: If the data is malformed.
        StorageError: If `out` is in use or holds anything but this run.
        DivergenceError: If the loss or the weights become non-finite in a run that is not a sweep.

    Examples:
        Train an MLP on the bundled sample table, without the recipe's callbacks:

        >>> import nflkit
        >>> overrides = {
        ...     "model.network": "mlp",
        ...     "callbacks": None,
        ...     "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False},
        ... }
        >>> run = nflkit.fit("certify_table", "fitted_run", overrides)
        >>> list(run.results)
        ['main']
    """
    require(jobs is None or jobs >= 1, "jobs", f"must be at least 1, got {jobs}.")
    parsed_recipe = Recipe.read(recipe, overrides)
    if parsed_recipe.get_sweep_axes():
        from nflkit.runs.sweeps.sweep import run_sweep

        return Run(run_sweep(parsed_recipe, out, index, jobs))
    require(index is None, "index", f"{parsed_recipe.path} has no sweep, got index {index}.")
    run_directory = run_stages(parsed_recipe, validate_recipe(parsed_recipe), out)
    if is_main_process():
        publish_studies(run_directory)
    return Run(run_directory)
