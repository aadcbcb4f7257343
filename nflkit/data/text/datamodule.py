"""The DataModule for single texts or text pairs, from a GLUE task or a custom table.

On first use, `_prepared_data` reads the table, finds its layout (which columns are the texts and which is the
target), encodes the labels and splits the rows. Texts stay strings, so the data is independent of the model's
tokenizer.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nflkit.data.base import BatchedDataModule
from nflkit.data.splits import check_training_size, split_indices
from nflkit.data.tabular.classes import ClassEncoder
from nflkit.data.tabular.layout import Layout
from nflkit.data.tabular.table import Table
from nflkit.data.text import glue
from nflkit.data.text.batches import LengthGroupedSampler, TextDataset
from nflkit.exceptions import DataError, SettingError
from nflkit.protocols import DatasetInfo, TokenCounter
from nflkit.utils import portable_rng
from nflkit.utils.io import to_record
from nflkit.utils.validation import require, suggest_choice

DEFAULT_METRICS = ("accuracy", "macro_f1")
# A column holds sentences if its first rows have enough words per cell and enough distinct values.
DETECTION_ROW_COUNT = 1000
MIN_MEAN_WORD_COUNT = 3
MAX_CATEGORY_COUNT = 20
_WORD_PATTERN = re.compile(r"[\u2e80-\ud7ff]|[^\W\d_]+")  # in CJK scripts, each character is a word


@dataclass(frozen=True)
class _PreparedData:
    """The column layout, class names, metric names and non-empty splits of a dataset."""

    layout: Layout
    classes: list[str]
    metrics: list[str]
    datasets: dict[str, TextDataset]


class TextData(BatchedDataModule):
    r"""DataModule for labeled texts or text pairs.

    A batch is `(one list of texts per column, labels)`. The model tokenizes it.

    Args:
        path: Name or directory of a GLUE task, whose development set is the test set, or path of a table.
        text: One or two text columns of a table, by name or 1-based number. By default, the columns that
            contain sentences are detected.
        target: Label column of a table, by name or 1-based number. -1 is the last column.
        test_path: Path of a test table with the same columns.
        batch_size: Number of examples per batch on each device, at least 1.
        group_by_length: Whether to group training examples of similar length into batches, to reduce padding.
        test_fraction: Fraction of a table's rows to test on if `test_path` is None, in [0, 1).
        val_fraction: Fraction of the training examples to hold out for validation, in [0, 1).
        train_size: Maximum number of training examples, at least 1, including those held out for validation.
            None uses all of them.
        header: Whether a table's first row contains the column names. None detects it.
        download: Whether to download a GLUE task that is specified by name and is not cached.

    Raises:
        SettingError: If an argument is out of range, `path` is neither an existing path nor a GLUE task, or
            `text` or `target` is set for a GLUE task.
        DataError: On first use of the data, if the table is malformed or its text columns are ambiguous.

    Examples:
        >>> from pathlib import Path
        >>> from nflkit import TextData
        >>> rows = ["review,sentiment"] + ["a great film,positive", "a dull film,negative"] * 10
        >>> _ = Path("reviews.csv").write_text("\n".join(rows))
        >>> TextData("reviews.csv", text="review", target="sentiment", header=True).classes
        ['negative', 'positive']
    """

    def __init__(
        self,
        path: str | Path = "rte",
        text: Sequence[str | int] | str | int = (),
        target: str | int = -1,
        test_path: str | Path | None = None,
        batch_size: int = 32,
        group_by_length: bool = True,
        test_fraction: float = 0.2,
        val_fraction: float = 0.1,
        train_size: int | None = None,
        header: bool | None = None,
        download: bool = True,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction)
        self.text = [text] if isinstance(text, str | int) else list(text)
        require(len(self.text) <= 2, "text", f"expected one column, or two for pairs, got {self.text}.")
        require(train_size is None or train_size > 0, "train_size", f"must be at least 1, got {train_size}.")
        self.path = Path(path).expanduser()
        self.test_path = test_path
        self.download = download
        self.target = target
        self.header = header
        self.group_by_length = group_by_length
        self.train_size = train_size
        if not self.path.exists() and not glue.find_task(str(path)):
            siblings = [str(sibling) for sibling in self.path.parent.glob("*")]
            hint = suggest_choice(path, [*glue.TASKS, *siblings], show_choices=False)
            raise SettingError(
                "path",
                f"expected a file, a directory or a GLUE task ({', '.join(glue.TASKS)}), "
                f"got {str(path)!r}.{hint}",
            )
        column_options_apply = self.path.is_file() or (not self.text and target == -1)
        require(
            column_options_apply,
            "text" if self.text else "target",
            f"applies to a table and must be unset for a GLUE task, got {self.text or target!r}.",
        )

    def _read_tables(self) -> tuple[glue.GlueTask | None, Table, Table | None]:
        """Return the GLUE task, the training table and the test table. A custom table has only the second."""
        if self.path.is_file():
            return None, Table.read(self.path, self.header), None
        if self.path.is_dir():
            return glue.read_task_directory(self.path)
        return glue.download_task(glue.find_task(str(self.path)) or "", self.download)

    @cached_property
    def _prepared_data(self) -> _PreparedData:
        task, train_table, test_table = self._read_tables()
        layout = self._find_layout(train_table, task)
        is_regression = task is not None and not task.classes
        class_encoder = None if is_regression else ClassEncoder.from_table(train_table, layout.target)
        full_dataset = _create_dataset(train_table, layout, class_encoder)
        if self.test_path:
            test_table = layout.read_test(self.test_path, train_table)

        splits = self._split_dataset(full_dataset, has_test_set=bool(test_table))
        check_training_size(train_table.path, len(splits["train"]))
        if test_table:
            splits["test"] = _create_dataset(test_table, layout, class_encoder)
        # Metrics do not depend on the order, and sorting by length reduces padding.
        for name in ("val", "test"):
            splits[name] = _sort_by_length(splits[name])
        return _PreparedData(
            layout=layout,
            classes=class_encoder.names if class_encoder else [],
            metrics=list(task.metrics if task else DEFAULT_METRICS),
            datasets={name: dataset for name, dataset in splits.items() if len(dataset)},
        )

    def _find_layout(self, table: Table, task: glue.GlueTask | None) -> Layout:
        """Locate the text and target columns that the task or the arguments name, or else detect them."""
        target = table.find_column_index(task.target if task else self.target)
        text_names = task.text if task else self.text
        if text_names:
            text_columns = [table.find_column_index(name) for name in text_names]
        else:
            text_columns = _detect_text_columns(table, target)
        require(target not in text_columns, "text", f"names the target column, {table.names[target]!r}.")
        return Layout(table.names, table.has_header, target, text_columns)

    def _split_dataset(self, dataset: TextDataset, has_test_set: bool) -> dict[str, TextDataset]:
        """Divide `dataset` into "train", "val" and "test". The last is empty if `has_test_set` is true."""
        order = portable_rng.draw_permutation("texts", len(dataset))
        test_count = 0 if has_test_set else math.ceil(self.test_fraction * len(dataset))
        indices = split_indices(order, test_count, self.val_fraction, self.train_size)
        return {name: dataset.select(indices[name]) for name in ("train", "val", "test")}

    @property
    def classes(self) -> list[str]:
        """The class names, or an empty list for a regression task."""
        return self._prepared_data.classes

    @property
    def metrics(self) -> list[str]:
        return self._prepared_data.metrics

    @property
    def layout(self) -> Layout:
        return self._prepared_data.layout

    @property
    def datasets(self) -> dict[str, TextDataset]:
        return self._prepared_data.datasets

    def get_dataset_info(self) -> DatasetInfo:
        return DatasetInfo(
            has_separate_test=bool(self.test_path),
            batch_size=self.batch_size,
            metrics=self.metrics,
            text_layout=to_record(self.layout),
        )

    @property
    def summary(self) -> str:
        layout = self.layout
        input_names = " and ".join(repr(layout.names[column]) for column in layout.inputs)
        return self._format_summary(
            self.datasets, f"{input_names} to predict {layout.names[layout.target]!r}"
        )

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for split in self.datasets.values():
            digest.update(json.dumps([split.texts.tolist(), split.labels.tolist()]).encode())
        return digest.hexdigest()

    def prepare_data(self) -> None:
        _ = self._prepared_data  # one process downloads, while the others wait

    def train_dataloader(self) -> DataLoader:
        """Return a loader that groups by token count, or by characters if the model has no tokenizer."""
        if not self.group_by_length:
            return super().train_dataloader()
        dataset = self.datasets["train"]
        trainer = self.trainer
        model = trainer.lightning_module if trainer else None
        if isinstance(model, TokenCounter):
            lengths = torch.tensor(model.count_tokens(dataset.texts.T.tolist()))
        else:
            lengths = _count_characters(dataset)
        seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
        rank = trainer.global_rank if trainer else 0
        sampler = LengthGroupedSampler(dataset, lengths, self.batch_size, seed, self._world_size, rank)
        return self._create_loader(dataset, sampler=sampler)


def extract_texts(table: Table, columns: list[int]) -> np.ndarray:
    """Return the cells of `columns` without surrounding whitespace, of shape `(rows, columns)`."""
    strip_cells = np.frompyfunc(str.strip, nin=1, nout=1)
    return strip_cells(table.cells[:, columns])


def _create_dataset(table: Table, layout: Layout, class_encoder: ClassEncoder | None) -> TextDataset:
    """Read the columns of `layout` from `table`. Without `class_encoder`, the labels are numbers."""
    column_map = layout.locate_columns(table, needs_target=True)
    texts = extract_texts(table, [column_map[column] for column in layout.inputs])
    target = column_map[layout.target]
    if class_encoder is None:
        labels = _parse_regression_targets(table, target)
    else:
        labels = class_encoder.encode_labels(table, target)
    return TextDataset(texts, torch.from_numpy(labels))


def _sort_by_length(dataset: TextDataset) -> TextDataset:
    return dataset.select(_count_characters(dataset).argsort(stable=True))


def _count_characters(dataset: TextDataset) -> Tensor:
    return torch.tensor([sum(map(len, row)) for row in dataset.texts], dtype=torch.long)


def _parse_regression_targets(table: Table, target: int) -> np.ndarray:
    """Return the column at index `target` as float32. A cell that is not a number raises `DataError`."""
    column = table.get_column(target)
    scores = column.parse_numbers(".")[column.codes].astype(np.float32)
    invalid_rows = np.flatnonzero(np.isnan(scores))
    if len(invalid_rows):
        line = table.lines[invalid_rows[0]]
        cell = table.cells[invalid_rows[0], target]
        raise DataError(
            f"{table.path}, line {line}: expected a number in column {column.name!r}, got {cell!r}."
        )
    return scores


def _has_sentences(cells: np.ndarray) -> bool:
    """Return whether `cells` have several words on average, and too many values to be categories."""
    word_counts = [len(_WORD_PATTERN.findall(cell)) for cell in cells]
    is_categorical = len(set(cells)) <= min(MAX_CATEGORY_COUNT, len(cells) / 2)
    return bool(np.mean(word_counts) >= MIN_MEAN_WORD_COUNT) and not is_categorical


def _detect_text_columns(table: Table, target: int) -> list[int]:
    """Return the only column besides `target`, or else the one or two columns that hold sentences."""
    candidates = [index for index in range(len(table.names)) if index != target]
    if len(candidates) == 1:
        return candidates
    first_rows = table.cells[:DETECTION_ROW_COUNT]
    text_columns = [index for index in candidates if _has_sentences(first_rows[:, index])]
    if not 1 <= len(text_columns) <= 2:
        raise DataError(
            f"Expected 1 or 2 text columns in {table.path} besides the target {table.names[target]!r}, "
            f"detected {len(text_columns)}. Name one or two, as in --data.text=[NAME]. "
            f"Its columns are: {', '.join(table.names[:60])}."
        )
    return text_columns
