"""The choice between the methods of `nflkit certify`, and what a finished run gets under any of them."""

from pathlib import Path
from typing import Literal

from nflkit.certification.holdout.storage import is_holdout_certificate
from nflkit.config.recipe import Recipe
from nflkit.data.tabular.datamodule import locate_table
from nflkit.data.tabular.encoding import TableEncoder
from nflkit.reports.certificate import describe_columns
from nflkit.runs.column_importance import compute_column_importances
from nflkit.runs.holdout.results import STAGE_NAME
from nflkit.runs.predict import StoredClassifier
from nflkit.utils.results import NOTES_KEY, RUN_FILE, read_result, read_run_identity, write_result

Method = Literal["auto", "holdout", "compression"]
DELTA_KEY = "callbacks.bound.init_args.delta"
ASSUME_INDEPENDENT_KEY = "callbacks.bound.init_args.assume_independent"
_HOLDOUT_KEY_PREFIXES = (
    "data.init_args.",
    "callbacks.compression.",
    "trainer",
    "seed_everything",
    "compile",
    DELTA_KEY,
    ASSUME_INDEPENDENT_KEY,
)


def find_compression_setting(recipe: Recipe) -> str | None:
    """Return the flag of a setting that only the compression route supports, or None if there is none."""
    for key in recipe.flags:
        if not key.startswith(_HOLDOUT_KEY_PREFIXES):
            return f"--{key.replace('.init_args', '')}"
    config = recipe.resolve_stages()[STAGE_NAME]
    if config["data"]["init_args"].get("balance"):
        return "--balance"
    trainer_config = config.get("trainer")
    if isinstance(trainer_config, dict) and trainer_config.get("devices", 1) != 1:
        return "--trainer.devices"
    return None


def has_compression_run(out: str | Path | None) -> bool:
    """Return whether `out` holds a run of the compression route, which the default method then resumes."""
    if out is None or not Path(out, RUN_FILE).expanduser().is_file():
        return False
    return "method" not in read_run_identity(Path(out).expanduser()).get(STAGE_NAME, {})


def add_compression_notes(directory: Path, data: str | Path, notes: list[str]) -> None:
    """Add `notes`, and the columns that a compressed table classifier relies on, to the run's result."""
    if is_holdout_certificate(directory):
        return
    classifier = StoredClassifier.open(directory)
    encoding = classifier.input_format
    if isinstance(encoding, TableEncoder):
        encoded = encoding.encode(encoding.layout.read_table(locate_table(data)))
        importances = compute_column_importances(classifier, encoded)
        columns = describe_columns(list(importances), list(importances.values()))
        notes = [*notes, f"The classifier relies on {columns or 'no column'}."]
    result = read_result(directory)
    all_notes = dict.fromkeys([*result.get(NOTES_KEY, []), *notes])
    write_result(directory, result | {NOTES_KEY: list(all_notes)})
