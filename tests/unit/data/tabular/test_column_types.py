import numpy as np
import pandas as pd
import pytest

from nflkit import TableData
from tests.helpers.tables import write_table

ROW_COUNT = 1000
IDENTIFIERS = {
    "descending": lambda generator: np.arange(ROW_COUNT)[::-1],
    "shuffled with gaps": lambda generator: generator.permutation(10 * ROW_COUNT)[:ROW_COUNT],
    "large gaps": lambda generator: generator.integers(1, 5000, ROW_COUNT).cumsum(),
    "repeated cards": lambda generator: generator.choice(generator.integers(4e15, 5e15, 50), ROW_COUNT),
    "repeated e-mail": lambda generator: [
        f"p{n}@example.org" for n in generator.integers(20, size=ROW_COUNT)
    ],
    "repeated serials": lambda generator: [f"S{n:05}" for n in generator.integers(100, size=ROW_COUNT)],
}
MEASUREMENTS = {
    "fractions": lambda generator: generator.normal(size=ROW_COUNT),
    "large integers": lambda generator: generator.lognormal(17, 1, ROW_COUNT).astype(int),
    "sorted integers": lambda generator: np.sort(generator.integers(10**7, size=ROW_COUNT)),
    "dense integers": lambda generator: generator.integers(5000, size=ROW_COUNT),
    "Unix times": lambda generator: generator.integers(1.6e9, 1.7e9, ROW_COUNT),
}


def list_input_columns(draw_column):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"a": draw_column(generator), "b": generator.normal(size=ROW_COUNT)})
    frame["label"] = np.arange(ROW_COUNT) < ROW_COUNT / 2
    return TableData(write_table(frame.to_csv(index=False))).input_columns


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_identifier_is_not_an_input(name):
    assert list_input_columns(IDENTIFIERS[name]) == ["b"]


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurement_is_an_input(name):
    assert list_input_columns(MEASUREMENTS[name]) == ["a", "b"]
