"""A synthetic table, and helpers that write and load it."""

from pathlib import Path

import numpy as np
import pandas as pd

from nflkit import TableData


def create_customer_table(row_count=300, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"c{seed}-{row}" for row in range(row_count)],
            "income": generator.uniform(500, 9000, row_count).round(2),
            "town": generator.choice(["Zürich", "Sion, VS", "Bern"], row_count),
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(generator.integers(0, 900, row_count), "D"),
        }
    )
    frame["stays"] = np.where((frame.income > 4000) | (frame.town == "Bern"), "yes", "no")
    frame.loc[::7, "income"] = np.nan
    return frame


def write_table(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def create_csv(**options):
    return create_customer_table().to_csv(**{"index": False} | options)


def load_tensors(path, **options):
    dataset = TableData(path, test_fraction=0, **options).datasets["counted"]
    return dataset.__getitems__(list(range(len(dataset))))
