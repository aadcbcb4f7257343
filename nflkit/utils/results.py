"""Reading and writing `result.json`, which holds the results of a run, a sweep or a probe."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nflkit.exceptions import StorageError, VerificationError
from nflkit.utils.io import read_versioned, write_versioned

RESULT_FILE = "result.json"
RESULT_VERSION = 1
TRAINING_TIME_KEY = "training_seconds"  # in result.json, by stage name
NOTES_KEY = "notes"  # in result.json: sentences on what `nflkit certify` compared and found
RUN_FILE = "run.json"
RUN_VERSION = 1
CONFIG_FILE = "config.yaml"
CERTIFICATE_FILE = "certificate.json"
REFUSAL_FILE = "refusal.json"
Results = dict[str, dict[str, float]]


def write_result(directory: Path, content: dict[str, Any]) -> None:
    write_versioned(directory / RESULT_FILE, content, RESULT_VERSION)


def read_result(directory: Path) -> dict[str, Any]:
    file = directory / RESULT_FILE
    return read_versioned(file.read_bytes(), file, RESULT_VERSION) if file.is_file() else {}


def read_run_identity(directory: Path) -> dict[str, Any]:
    """Return each stage's configuration and data fingerprint from `run.json`, by stage name."""
    file = directory / RUN_FILE
    if not file.is_file():
        raise StorageError(
            f"{directory} holds no run: {RUN_FILE} is missing. Pass the output directory of `nflkit fit`."
        )
    return read_versioned(file.read_bytes(), file, RUN_VERSION)["stages"]


def read_finished_stages(run_directory: Path) -> Results:
    """Return the final metrics of each finished stage, by stage name."""
    return read_result(run_directory).get("stages", {})


def find_selected_run(directory: Path) -> Path:
    """Return the directory of the selected trial if `directory` is a sweep, and otherwise `directory`."""
    result = read_result(directory)
    if "trials" in result and "chosen" not in result:
        first_trial = directory / result["trials"][0]["name"]
        raise StorageError(
            f"{directory} is a sweep that has chosen no trial. Pass a trial's directory, such as "
            f"{first_trial}."
        )
    return directory / Path(result.get("chosen", "")).name


def check_stored_metrics(file: Path, stored: Mapping[str, Any], expected: Mapping[str, float]) -> None:
    """Raise `VerificationError` unless the metrics `stored` in `file` include the `expected` values."""
    for key, expected_value in expected.items():
        value = stored.get(key)
        if not isinstance(value, int | float) or not math.isclose(value, expected_value):
            raise VerificationError(f"{file} has {key} = {value}, expected {expected_value}.")
