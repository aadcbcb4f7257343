"""File I/O: atomic writes, format versions, and stored keys that are independent of field names.

A record is the dictionary form of a dataclass, as stored in JSON files and checkpoints. Each field declares
its key in the record with a `Key` annotation, so renaming a field does not change the file format. A
versioned file is a JSON object with a "version" number, which lets a reader reject newer formats.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import Field, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from nflkit.exceptions import StorageError


@dataclass(frozen=True)
class Key:
    """The key of a dataclass field in files and metrics, as in `sample_count: Annotated[int, Key("n")]`."""

    name: str


def to_record(instance: Any) -> dict[str, Any]:
    """Convert a dataclass to a dictionary that uses each field's `Key`.

    Nested dataclasses are converted too. Dictionaries, lists and tuples are copied, and other values are not.
    """
    record = {}
    for key, field in get_stored_fields(instance).items():
        record[key] = _encode_value(getattr(instance, field.name))
    return record


def from_record[T](cls: type[T], record: Mapping[str, Any]) -> T:
    """Build the dataclass `cls` from the output of `to_record`.

    Raises:
        TypeError: If `record` is not a mapping, has an unknown key, or lacks a key that has no default.
    """
    stored_fields = get_stored_fields(cls)
    if not isinstance(record, Mapping):
        raise TypeError(f"expected a mapping, got {type(record).__name__}")
    arguments = {}
    for key, value in record.items():
        if key not in stored_fields:
            raise TypeError(f"unknown key {key!r}")
        field = stored_fields[key]
        field_type, _ = get_args(field.type)
        arguments[field.name] = _decode_value(field_type, value)
    return cls(**arguments)


def get_stored_fields(class_or_instance: Any) -> dict[str, Field]:
    """Return a dataclass's fields by stored key. Every field must be annotated with a `Key`."""
    stored_fields = {}
    for field in fields(class_or_instance):
        match get_args(field.type):
            case (_, Key(name)):
                stored_fields[name] = field
            case _:
                raise TypeError(f"The stored field {field.name!r} needs the type Annotated[..., Key(...)].")
    return stored_fields


def _encode_value(value: Any) -> Any:
    if is_dataclass(value):
        return to_record(value)
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_encode_value(item) for item in value)
    return value


def _decode_value(annotation: Any, value: Any) -> Any:
    """Rebuild `value` if `annotation` is a dataclass or a list of dataclasses, and otherwise return it."""
    if isinstance(annotation, type) and is_dataclass(annotation):
        return from_record(annotation, value)
    if get_origin(annotation) is list:
        [item_type] = get_args(annotation)
        if is_dataclass(item_type):
            return [_decode_value(item_type, item) for item in value]
    return value


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block exits without an exception."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_versioned(path: Path, content: dict[str, Any], version: int) -> None:
    """Write `content` atomically as JSON, with `version` under the key "version"."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps({"version": version} | content, indent=2) + "\n")


def read_versioned(text: str | bytes, source: Path, max_version: int) -> dict[str, Any]:
    """Parse the JSON `text` that `write_versioned` wrote to the file `source`.

    Raises:
        StorageError: If `text` is malformed, or its format version is above `max_version`.
    """
    try:
        content = json.loads(text)
        is_too_new = content["version"] > max_version
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(
            f"{source} is damaged, or was not written by nflkit: expected a JSON object with a numeric "
            "'version'."
        ) from error
    if is_too_new:
        raise StorageError(
            f"{source} has format version {content['version']}, expected at most {max_version}. Upgrade "
            "nflkit to read it."
        )
    return content


def find_free_path(path: Path, is_taken: Callable[[Path], object] = Path.exists) -> Path:
    """Return the first of `path`, `path-2`, `path-3`, ... for which `is_taken` is false."""
    candidate = path
    number = 1
    while is_taken(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate
