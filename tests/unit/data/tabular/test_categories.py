import json
import string

import numpy as np
import pandas as pd
import pytest

from nflkit import TableData
from tests.helpers.tables import write_table


def load_column(values, **options):
    frame = pd.DataFrame({"a": values, "label": np.arange(len(values)) % 2})
    return TableData(write_table(frame.to_csv(index=False)), header=True, **options)


def draw_categories():
    return [f"v{code}" for code in np.random.default_rng(0).integers(100, size=10_000)]


def test_each_of_100_categories_has_an_indicator():
    inputs, _ = load_column(draw_categories()).datasets["test"].__getitems__(list(range(2000)))
    assert inputs.shape[1] == 100
    assert (inputs.sum(1) == 1).all()


def test_encoding_version_1_keeps_released_limits():
    data = load_column(draw_categories(), encoding_version=1)
    assert data.input_shape == (64,)
    assert "400 set aside" in data.summary


@pytest.mark.parametrize(
    "private_value", ["ann@example.org", "card 4111 1111 1111 1111", "called twice about her late husband"]
)
def test_private_category_is_encoded_but_not_stored(private_value):
    values = np.random.default_rng(0).choice([private_value, "other"], 300)
    data = load_column(values)
    dataset = data.datasets["counted"]
    inputs, _ = dataset.__getitems__(list(range(len(dataset))))
    index = 1 - data.encoding.rules[0].categories.index("other")
    assert private_value not in json.dumps(data.encoding.to_dict())
    assert inputs[:, index].tolist() == (values[dataset.rows] == private_value).tolist()


@pytest.mark.parametrize(("name_count", "version", "plain_count"), [(20, 2, 20), (21, 2, 0), (21, 1, 21)])
def test_column_with_many_values_is_stored_as_digests(name_count, version, plain_count):
    names = [f"ann {letter}ker" for letter in string.ascii_lowercase[:name_count]]
    data = load_column(np.random.default_rng(0).choice(names, 10_000), encoding_version=version)
    categories = data.encoding.rules[0].categories
    assert len(categories) == name_count
    assert len(set(categories) & set(names)) == plain_count


def test_long_integers_are_not_stored_exactly():
    values = np.random.default_rng(0).integers(10**7, 10**8, 300)
    _, knots, _ = load_column(values).encoding.rules[0].scales[0]
    assert len(set(knots) & set(values.tolist())) <= 1
    assert (np.diff(knots) > 0).all()
