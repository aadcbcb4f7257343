"""The data that a stored run was trained on: its record in `run.json`, and reading it again unchanged.

A run is the output directory of a training command. It records the DataModule arguments of each stage, and a
fingerprint, which is a digest of that data. A run of `nflkit certify --model` trains nothing, and has the
records of the run that its model was copied from.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from nflkit.config import instantiation
from nflkit.data.image.datamodule import ImageData
from nflkit.data.image.shifted_datamodule import ShiftedImageData
from nflkit.data.tabular.datamodule import TableData
from nflkit.exceptions import CertificationError, InputError
from nflkit.utils.io import Key, from_record
from nflkit.utils.results import RUN_FILE, find_selected_run, read_run_identity
from nflkit.utils.validation import get_first_line

TRAINING_DATA_KEY = "training_data"  # in the stage of a run that trained nothing
_DATA_CLASSES = {cls.__name__: cls for cls in (TableData, ImageData, ShiftedImageData)}


class TrainingDataUnavailableError(CertificationError):
    """A run's training data is missing or has changed, so held-out examples cannot be compared with it."""


@dataclass(frozen=True)
class TrainingDataRecord:
    """The training data of one stage.

    Attributes:
        spec: The `class_path` and the `init_args` of the DataModule.
        fingerprint: The DataModule's fingerprint at the start of training, or None if it had none.
        timestamp: The start of training, in seconds since the epoch.
    """

    spec: Annotated[dict[str, Any], Key("data")]
    fingerprint: Annotated[str | None, Key("fingerprint")]
    timestamp: Annotated[float, Key("timestamp")]


def list_training_records(run: str | Path) -> list[TrainingDataRecord]:
    """Return the distinct records of `run`, or of the run that it is a stage of. Without one, it has none."""
    path = find_selected_run(Path(run).expanduser()).resolve()
    directories = [directory for directory in (path, *path.parents[:2]) if (directory / RUN_FILE).is_file()]
    if not directories:
        return []
    timestamp = (directories[0] / RUN_FILE).stat().st_mtime
    records = []
    for config in read_run_identity(directories[0]).values():
        record = TrainingDataRecord(config.get("data") or {}, config.get("fingerprint"), timestamp)
        if TRAINING_DATA_KEY in config:
            records += [from_record(TrainingDataRecord, entry) for entry in config[TRAINING_DATA_KEY]]
        elif record not in records:
            records.append(record)
    return records


def read_training_data(record: TrainingDataRecord) -> TableData | ImageData:
    """Return the data of `record` without folds, or raise `TrainingDataUnavailableError`."""
    class_path = record.spec.get("class_path")
    data_class = _DATA_CLASSES.get(str(class_path).rpartition(".")[2])
    if data_class is None or record.fingerprint is None:
        raise TrainingDataUnavailableError(f"its DataModule, {class_path}, cannot be read again")
    arguments = (record.spec.get("init_args") or {}) | {"download": False}
    candidates = [arguments]
    if data_class is TableData and "encoding_version" not in arguments:
        candidates.append(arguments | {"encoding_version": 1})  # the default of nflkit 0.1.0
    try:
        for candidate in candidates:
            data = _build_data(data_class, candidate)
            if _is_unchanged(data, record):
                has_folds = candidate.get("folds") is not None
                return _build_data(data_class, candidate | {"folds": None, "fold": 0}) if has_folds else data
    except (InputError, OSError) as error:
        raise TrainingDataUnavailableError(f"it cannot be read ({get_first_line(error)})") from error
    paths = [str(path) for path in (data.path, data.test_path) if path]
    raise TrainingDataUnavailableError(f"{' or '.join(paths)} has changed since training")


def _build_data(data_class: type, arguments: dict[str, Any]) -> TableData | ImageData:
    accepted_names = instantiation.get_argument_names(data_class)
    return data_class(**{name: value for name, value in arguments.items() if name in accepted_names})


def _is_unchanged(data: TableData | ImageData, record: TrainingDataRecord) -> bool:
    """Compare the fingerprint and, as that has only their names, the modification times of image files."""
    if data.fingerprint != record.fingerprint:
        return False
    if isinstance(data, TableData):
        return True
    images = data.datasets["train"].images
    return isinstance(images, Tensor) or all(file.stat().st_mtime <= record.timestamp for file in images)
