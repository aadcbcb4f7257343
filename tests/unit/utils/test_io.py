"""Stored keys are literals, so that renaming a field does not change the file format."""

from dataclasses import dataclass
from typing import Annotated

import pytest

from nflkit.utils.io import Key, from_record, to_record


@dataclass
class Point:
    position: Annotated[int, Key("x")]


@dataclass
class Polyline:
    origin: Annotated[Point, Key("start")]
    points: Annotated[list[Point], Key("rest")]
    tags: Annotated[list[str] | None, Key("labels")] = None


def test_record_uses_keys_instead_of_field_names():
    polyline = Polyline(Point(1), [Point(2)], ["a"])
    record = {"start": {"x": 1}, "rest": [{"x": 2}], "labels": ["a"]}
    assert to_record(polyline) == record
    assert from_record(Polyline, record) == polyline


def test_to_record_copies_containers():
    polyline = Polyline(Point(1), [], ["a"])
    to_record(polyline)["labels"].clear()
    assert polyline.tags == ["a"]


def test_missing_key_uses_field_default():
    assert from_record(Polyline, {"start": {"x": 1}, "rest": []}).tags is None


@pytest.mark.parametrize("record", [{}, {"position": 1}, {"x": 1, "y": 2}, [1], None])
def test_from_record_rejects_malformed_record(record):
    with pytest.raises(TypeError):
        from_record(Point, record)


def test_to_record_rejects_field_without_key():
    @dataclass
    class Unpinned:
        size: int

    with pytest.raises(TypeError, match="size"):
        to_record(Unpinned(1))
