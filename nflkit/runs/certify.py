"""`nflkit.certify`, which finds a classifier for a table or for images, and bounds its error.

The arguments become overrides of a bundled recipe (a YAML training configuration). There are two methods. A
hold-out bounds the error from examples that were excluded from training. Compression bounds it from the
training errors and the bits that encode the weights. With `model`, nothing is trained and all data is held
out.
"""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from nflkit.certification.holdout.issuing import HoldoutConfig
from nflkit.certification.independence.report import DependentDataError
from nflkit.config.overrides import expand_override
from nflkit.config.recipe import Recipe
from nflkit.config.recipe_files import list_bundled_recipes
from nflkit.exceptions import SettingError
from nflkit.reports.page import write_certificate_page
from nflkit.runs.certify_methods import (
    ASSUME_INDEPENDENT_KEY,
    DELTA_KEY,
    Method,
    add_compression_notes,
    find_compression_setting,
    has_compression_run,
)
from nflkit.runs.fit import Run, fit
from nflkit.runs.holdout.examples import IMAGE_OPTIONS, TABLE_OPTIONS
from nflkit.runs.holdout.storage import HoldoutSettings
from nflkit.runs.holdout.stored_model import certify_stored_model
from nflkit.utils.logging import is_main_process
from nflkit.utils.results import CERTIFICATE_FILE
from nflkit.utils.validation import require, require_choice

TIME_TEST_FRACTION = 0.2  # of the latest rows, on which a compression bound is tested
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")


def certify(
    data: str | Path,
    target: str | int | None = None,
    test: str | Path | None = None,
    ignore: Sequence[str | int] = (),
    balance: bool = False,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    method: Method = "auto",
    model: str | Path | Run | None = None,
    group: str | int | None = None,
    time: str | int | None = None,
    assume_independent: bool = False,
) -> Run:
    """Train a classifier on `data`, and certify its error. This is `nflkit certify`.

    Args:
        data: The path of a table, or images in any form that `ImageData` accepts.
        target: A table's label column, by name or by 1-based index. The default is the last column.
        test: The path of the test data, if `data` has no test split of its own.
        ignore: The columns of a table to exclude from the inputs, by name or by 1-based index.
        balance: Whether to use equally many rows of each class of a table, and bound the error averaged over
            the classes.
        out: The run directory. The default is a directory under `runs/`.
        overrides: Values that override the recipe's settings, by dotted key.
        method: "holdout" bounds the error of the best learner on held-out examples, and "compression" that of
            a classifier with a short code. "auto" splits delta between them, and selects the lower bound.
        model: A finished run or its directory, to certify on all of `data` in place of training.
        group: A table's column that identifies a subject with several rows. The bound is then on new groups.
        time: A table's column of times. The latest rows are then held out.
        assume_independent: Whether to skip the checks for copies, repeated subjects, drift and overlap. The
            certificate records this.

    Returns:
        The finished run. Its `certificate` property holds the certificate.

    Raises:
        SettingError: If a table's option is set for images, or an option does not suit `method` or `model`.
        CertificationError: If the examples are not independent, `model` was trained on them or its training
            data is missing or has changed, or the test data or the time periods contradict the bound.
        RecipeError: If an override is invalid.
        DataError: If the data is malformed.
        StorageError: If `out` is in use or holds anything but this run.

    Examples:
        Certify a classifier of the bundled sample table, after a short search:

        >>> import nflkit
        >>> from importlib.resources import files
        >>> path = files("nflkit") / "data/tabular/table_sample/wdbc.csv"
        >>> overrides = {
        ...     "callbacks.compression.rounds": 2,
        ...     "trainer": {"accelerator": "cpu", "enable_progress_bar": False},
        ... }
        >>> run = nflkit.certify(path, out="certified_run", overrides=overrides)
        >>> run.certificate.bound < 0.5
        True
    """
    require_choice(method, get_args(Method), "--method")
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    training_options = {"target": target, "ignore": ignore or None, "balance": balance or None}
    table_options = training_options | {"group": group, "time": time}
    is_table = _is_table(data)
    if not is_table:
        _require_unset(table_options, f"applies to tables, and {str(data)!r} is not a table file.")
    settings = {"path": data, "test_path": test} | table_options
    flags = {f"data.{name}": value for name, value in settings.items() if value is not None}
    if assume_independent:
        flags[ASSUME_INDEPENDENT_KEY] = True

    if model is None:
        recipe_path = list_bundled_recipes()["certify_table" if is_table else "certify_images"]
        try:
            directory = _train_and_certify(recipe_path, flags | dict(overrides or {}), method, out)
        except DependentDataError as error:
            options = TABLE_OPTIONS if is_table else IMAGE_OPTIONS
            raise DependentDataError(error.findings, options, error.has_times) from None
    else:
        require(method != "compression", "--method", "must be auto or holdout with --model, got compression.")
        _require_unset(training_options, "must not be set with --model, whose run determines the columns.")
        holdout_settings = HoldoutSettings(
            selection={"group": group, "time": time},
            holdout_fraction=None,
            delta=_get_delta(overrides or {}),
            assume_independent=assume_independent,
            has_separate_test=test is not None,
        )
        model_directory = model.path if isinstance(model, Run) else model
        directory = certify_stored_model(model_directory, data, test, holdout_settings, out)
    if is_main_process() and (directory / CERTIFICATE_FILE).is_file():
        write_certificate_page(directory)
    return Run(directory)


def _is_table(data: str | Path) -> bool:
    path = Path(data).expanduser()
    return path.is_file() or (path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir())


def _require_unset(options: Mapping[str, Any], problem: str) -> None:
    for name, value in options.items():
        require(value is None, f"--{name}", problem)


def _get_delta(overrides: Mapping[str, Any]) -> float:
    """Return delta, which is the only override that applies to a stored model."""
    flags = dict(expand_override(key, value) for key, value in overrides.items())
    for key in flags:
        if key != DELTA_KEY and not key.startswith("trainer"):
            raise SettingError(f"--{key}", "must not be set with --model, which trains nothing.")
    return HoldoutConfig(flags.get(DELTA_KEY, HoldoutConfig.delta)).delta


def _train_and_certify(
    recipe_path: Path, flags: dict[str, Any], method: Method, out: str | Path | None
) -> Path:
    """Run `method`, or only compression if "auto" has a setting that a hold-out does not support."""
    recipe = Recipe.read(recipe_path, flags)
    setting = find_compression_setting(recipe)
    if method == "holdout" and setting is not None:
        raise SettingError(setting, "is not supported by --method holdout. Use --method compression.")
    notes = []
    if method == "auto" and setting is not None:
        notes.append(f"A hold-out was not tried, as only compression supports {setting}.")
    if method == "compression" or notes or (method == "auto" and has_compression_run(out)):
        directory = _run_compression(recipe_path, flags, out)
    else:
        from nflkit.runs.holdout.comparison import run_holdout  # imports LightGBM and scikit-learn

        directory = run_holdout(recipe, method, out)
    if is_main_process() and (directory / CERTIFICATE_FILE).is_file() and not recipe.get_sweep_axes():
        add_compression_notes(directory, recipe.flags["data.init_args.path"], notes)
    return directory


def _run_compression(recipe_path: Path, flags: dict[str, Any], out: str | Path | None) -> Path:
    """Fit the recipe, and return its run directory."""
    defaults = {"data.test_fraction": TIME_TEST_FRACTION} if "data.time" in flags else {}
    is_new_directory = out is not None and not Path(out).expanduser().exists()
    try:
        return fit(recipe_path, out, defaults | flags).path
    except DependentDataError:
        # Nothing was trained, and the run's identity would reject the same command with the remedy added.
        if out is not None and is_new_directory and is_main_process():
            shutil.rmtree(Path(out).expanduser())
        raise
