"""Field-by-field comparison of the JSON records of a stored and a recomputed certificate."""

import math
from collections.abc import Iterator
from typing import Any


def pair_fields(
    actual: Any, expected: Any, key: str = "", *, expand_lists: bool = False
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key and both values of each leaf of two nested records.

    A missing value is None. A list is one leaf unless `expand_lists`, which keys its items by index.
    """
    if expand_lists and isinstance(actual, list) and isinstance(expected, list):
        actual = dict(enumerate(actual))
        expected = dict(enumerate(expected))
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        yield key, actual, expected
        return
    for name in expected | actual:
        nested_key = f"{key}.{name}".lstrip(".")
        yield from pair_fields(actual.get(name), expected.get(name), nested_key, expand_lists=expand_lists)


def are_values_close(actual: Any, expected: Any, rel_tol: float, abs_tol: float = 0.0) -> bool:
    """Compare two floats with the tolerances of `math.isclose`, and other values exactly."""
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=rel_tol, abs_tol=abs_tol)
    return actual == expected
