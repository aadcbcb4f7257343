"""Readers for the GLUE tasks (Wang et al. 2019), from the original files or the Hugging Face Hub.

The test labels of GLUE are not public, so a task's development set serves as its test set. Both sources give
tables with the same column names and labels. A directory's task is recognized by its columns.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nflkit.data.names import normalize_name
from nflkit.data.tabular.table import Table
from nflkit.exceptions import DataError, DataUnavailableError
from nflkit.utils.validation import format_list, get_first_line, import_extra


@dataclass(frozen=True)
class GlueTask:
    """The columns and metrics of one task.

    Attributes:
        text: Names of the one or two text columns in the original files, or 1-based numbers without a header.
        target: Name or number of the label column in the original files.
        metrics: Names of the metrics to report.
        classes: The labels of the original files, in the order of the Hub's indices. Empty for regression.
        hub_text_columns: Names of the text columns on the Hub, if they differ from `text`.
    """

    text: tuple[str, ...]
    target: str
    metrics: tuple[str, ...] = ("accuracy",)
    classes: tuple[str, ...] = ("0", "1")
    hub_text_columns: tuple[str, ...] = ()


_PAIR_COLUMNS = ("sentence1", "sentence2")
_ENTAILMENT_CLASSES = ("entailment", "not_entailment")
TASKS = {
    "rte": GlueTask(_PAIR_COLUMNS, "label", classes=_ENTAILMENT_CLASSES),
    "wnli": GlueTask(_PAIR_COLUMNS, "label"),
    "mrpc": GlueTask(
        ("#1 String", "#2 String"), "Quality", ("f1", "accuracy"), hub_text_columns=_PAIR_COLUMNS
    ),
    "qqp": GlueTask(("question1", "question2"), "is_duplicate", ("f1", "accuracy")),
    "qnli": GlueTask(("question", "sentence"), "label", classes=_ENTAILMENT_CLASSES),
    "mnli": GlueTask(
        _PAIR_COLUMNS,
        "gold_label",
        classes=("entailment", "neutral", "contradiction"),
        hub_text_columns=("premise", "hypothesis"),
    ),
    "stsb": GlueTask(_PAIR_COLUMNS, "score", ("pearson", "spearman"), classes=()),
    "sst2": GlueTask(("sentence",), "label"),
    "cola": GlueTask(("4",), "2", ("matthews", "accuracy"), hub_text_columns=("sentence",)),
}


def find_task(name: str) -> str | None:
    key = name.lower().replace("-", "")
    return key if key in TASKS else None


def read_task_directory(directory: Path) -> tuple[GlueTask, Table, Table]:
    """Return the task, its training table and its development table. GLUE's test labels are not public."""
    train_path = directory / "train.tsv"
    dev_path = directory / "dev.tsv"
    if not dev_path.is_file():
        dev_path = directory / "dev_matched.tsv"  # MNLI
    if not train_path.is_file() or not dev_path.is_file():
        task_directories = [str(path.parent) for path in sorted(directory.glob("*/train.tsv"))]
        if task_directories:
            hint = f"Pass one task's directory: {', '.join(task_directories)}."
        else:
            hint = "For a table of your own, pass the path of its file."
        raise DataError(f"{directory} does not hold GLUE's train.tsv and dev.tsv. {hint}")

    train = Table.read(train_path, quoted=False)
    test = Table.read(dev_path, quoted=False)
    column_names = {normalize_name(name) for name in train.names}
    for task in TASKS.values():
        required_names = {normalize_name(name) for name in (*task.text, task.target)}
        if required_names <= column_names:
            return task, train, test
    raise DataError(
        f"{train.path} has the columns of no GLUE task, got {format_list(train.names, 10)}. Pass the path "
        "of the file itself, and set text and target."
    )


def download_task(name: str, allow_download: bool) -> tuple[GlueTask, Table, Table]:
    """Return the task, its training table and its development table from the Hub.

    The tables are converted to the column names and labels of the original files. CoLA's files have no
    header, so its columns keep the Hub's names.
    """
    task = TASKS[name]
    if name == "cola":
        task = replace(task, text=("sentence",), target="label")
    dev_split = "validation_matched" if name == "mnli" else "validation"
    train = _convert_hub_table(_download_split(name, "train", allow_download), task)
    test = _convert_hub_table(_download_split(name, dev_split, allow_download), task)
    return task, train, test


def _download_split(name: str, split: str, allow_download: bool) -> Table:
    hub = import_extra("huggingface_hub", "text")
    filename = f"{name}/{split}-00000-of-00001.parquet"
    try:
        path = hub.hf_hub_download(
            "nyu-mll/glue", filename, repo_type="dataset", local_files_only=not allow_download
        )
    except OSError as error:
        reason = "is not downloaded yet"
        if allow_download:
            reason = f"could not be downloaded ({get_first_line(error)[:120]})"
        raise DataUnavailableError(
            f"GLUE's {name} {reason}. A directory with its train.tsv and dev.tsv works as the data path."
        ) from error
    return Table.read(path)


def _convert_hub_table(table: Table, task: GlueTask) -> Table:
    """Keep the text and label columns, under the names in `task`, and replace label indices by names."""
    text_names = task.hub_text_columns or task.text
    column_indices = [table.find_column_index(name) for name in (*text_names, "label")]
    cells = table.cells[:, column_indices]
    if task.classes:
        label_indices = cells[:, -1].astype(int)
        cells[:, -1] = np.array(task.classes, dtype=object)[label_indices]
    return replace(table, names=[*task.text, task.target], cells=cells)
