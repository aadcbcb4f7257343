"""Reading a labeled table for a model that was trained on another one."""

from functools import partial
from pathlib import Path

import torch

from nflkit.data.tabular.classes import ClassEncoder
from nflkit.data.tabular.datamodule import TableDataset, locate_table
from nflkit.data.tabular.encoding import TableEncoder
from nflkit.data.tabular.raw_columns import read_group_keys, read_raw_columns, read_times


def read_held_out_table(
    path: str | Path,
    encoding: TableEncoder,
    classes: list[str],
    group: str | int | None = None,
    time: str | int | None = None,
) -> TableDataset:
    """Return all rows of the table at `path`, in file order.

    Args:
        path: A table with the model's input columns and its target column.
        encoding: The model's encoding.
        classes: The model's class names.
        group: Column that identifies a subject with several rows, or None.
        time: Column that orders the rows, or None.
    """
    layout = encoding.layout
    table = layout.read_table(locate_table(path))
    column_map = layout.locate_columns(table, needs_target=True)
    labels = ClassEncoder(classes).encode_labels(table, column_map[layout.target])
    notation = table.notation.fill_missing(encoding.notation)
    return TableDataset(
        table=table,
        encoded=encoding.encode(table),
        labels=torch.from_numpy(labels),
        rows=torch.arange(len(table)),
        read_columns=partial(read_raw_columns, table, encoding, column_map),
        groups=None if group is None else read_group_keys(table, table.find_column_index(group)),
        times=None if time is None else read_times(table, table.find_column_index(time), notation),
    )
