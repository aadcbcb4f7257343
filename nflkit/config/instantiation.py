"""Validation and instantiation of specs, which have the form `{class_path: ..., init_args: {...}}`.

`check_spec` validates a spec without constructing anything, so that a whole recipe can be checked before
training. `instantiate_spec` constructs the object. Both convert the arguments with a jsonargparse parser that
is derived from the constructor's signature. An argument may itself be a spec, and each level prefixes its key
to an error, as in `model.init_args.lr`.
"""

import argparse
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from nflkit.exceptions import SettingError
from nflkit.utils.validation import convert_lightning_errors, get_first_line, require, suggest_choice

Spec = dict[str, Any]
SPEC_KEYS = ("class_path", "init_args")
_PARSER_ERROR_PATTERN = re.compile(r'.*?Parser key "(?P<name>\w+)[^"]*":\s*(?P<reason>.*)')
_NULLABLE_TYPE_PATTERN = re.compile("None|Optional|Any")


def add_import_directory(directory: Path) -> None:
    """Append `directory` to `sys.path` for `class_path` imports. Installed packages keep precedence."""
    entry = str(directory.resolve())
    if entry not in sys.path:
        sys.path.append(entry)


def import_class(class_path: object) -> type:
    """Import the class that a dotted name such as "package.Class" refers to.

    Raises:
        SettingError: If `class_path` is not such a name, or its module or class does not exist.
    """
    key = "class_path"
    module_name, _, name = str(class_path).rpartition(".")
    has_valid_parts = all(part.isidentifier() for part in str(class_path).split("."))
    if not module_name or not has_valid_parts:
        exports = dir(import_module("nflkit"))
        exported_classes = [f"nflkit.{export}" for export in exports if export[0].isupper()]
        hint = suggest_choice(f"nflkit.{class_path}", exported_classes)
        raise SettingError(key, f"expected a name like 'package.Class', got {class_path!r}.{hint}")
    try:
        module = import_module(module_name)
        cls = getattr(module, name, None)
    except ModuleNotFoundError as error:
        imported_packages = {imported.partition(".")[0] for imported in sys.modules}
        hint = suggest_choice(error.name, imported_packages)
        problem = (
            f"{class_path} needs the module {error.name!r}, which is not installed or on the PYTHONPATH."
        )
        raise SettingError(key, problem + hint) from error
    if not isinstance(cls, type):
        raise SettingError(key, f"{module_name} has no class {name!r}.{suggest_choice(name, dir(module))}")
    return cls


@cache
def _get_parser(cls: type) -> tuple[ArgumentParser, list[str]]:
    """Return a parser for the constructor of `cls`, and the names of its parameters."""
    parser = ArgumentParser(exit_on_error=False)
    added_keys = parser.add_class_arguments(cls, fail_untyped=False)
    names = [key.partition(".")[0] for key in added_keys]  # a dataclass parameter adds one key per field
    return parser, list(dict.fromkeys(names))


def get_argument_names(cls: type) -> list[str]:
    """Return the names of the constructor's parameters, including those forwarded through `**kwargs`."""
    _, names = _get_parser(cls)
    return names


@contextmanager
def prefix_setting_errors(key: str) -> Iterator[None]:
    """Prepend `key` to the dotted key of any `SettingError` raised in the block."""
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{key}.{error.key}", error.problem) from error


def is_spec(value: object) -> bool:
    return isinstance(value, Mapping) and "class_path" in value


def merge_configs(base: Any, override: Any) -> Any:
    """Merge `override` into a copy of `base`, recursively.

    A spec with a different `class_path` replaces the old spec, including its arguments. If `override` has
    every key of `base`, it also determines the key order.
    """
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return deepcopy(override)
    if is_spec(base) and is_spec(override) and base["class_path"] != override["class_path"]:
        return deepcopy(override)
    merged = {key: merge_configs(base.get(key), value) for key, value in override.items()}
    if base.keys() <= override.keys():
        return merged
    return deepcopy(base) | merged


def check_keys(mapping: Mapping[str, Any], valid_keys: list[str]) -> None:
    for key in mapping:
        require(key in valid_keys, str(key), f"unknown key.{suggest_choice(key, valid_keys)}")


def check_spec(spec: Spec, base: type = object, deferred_names: tuple[str, ...] = ()) -> type:
    """Validate the spec's class and its argument names and types without instantiating it.

    Args:
        spec: The spec to validate, including the specs nested in its arguments.
        base: Required base class.
        deferred_names: Required arguments that may be missing, because the caller supplies them later.

    Returns:
        The class, which is a subclass of `base`.

    Raises:
        SettingError: If the spec is invalid.
    """
    for key in spec:
        hint = suggest_choice(key, SPEC_KEYS) + " Arguments go under init_args."
        require(key in SPEC_KEYS, str(key), f"unknown key.{hint}")
    require("class_path" in spec, "class_path", f"is missing, got only the keys {list(spec)}.")
    cls = import_class(spec["class_path"])
    require(issubclass(cls, base), "class_path", f"{spec['class_path']} is not a {base.__name__}.")
    arguments = spec.get("init_args") or {}
    require(isinstance(arguments, dict), "init_args", f"expected a mapping of arguments, got {arguments!r}.")
    with prefix_setting_errors("init_args"):
        check_arguments(cls, arguments, deferred_names)
    return cls


def check_arguments(cls: type, arguments: Spec, deferred_names: tuple[str, ...] = ()) -> None:
    """Validate constructor `arguments` for `cls`. See `check_spec` for `deferred_names`."""
    accepted_names = get_argument_names(cls)
    check_keys(arguments, accepted_names)
    for name, value in arguments.items():
        if is_spec(value):
            with prefix_setting_errors(name):
                check_spec(value, deferred_names=deferred_names)
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.default is parameter.empty and name in accepted_names:
            require(name in arguments or name in deferred_names, name, "is required, and missing.")
        if name in arguments and arguments[name] is None:
            require(_accepts_none(parameter), name, "needs a value, got null.")
    _parse_arguments(cls, arguments, require_complete=False)


def _accepts_none(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty or parameter.default is None:
        return True
    return _NULLABLE_TYPE_PATTERN.search(str(parameter.annotation)) is not None


def _parse_arguments(cls: type, arguments: Spec, require_complete: bool = True) -> Any:
    """Convert `arguments` to the types that `cls` declares.

    Returns:
        A jsonargparse namespace, or None if a required argument is missing and `require_complete` is false.
    """
    parser, _ = _get_parser(cls)
    try:
        return parser.parse_object(deepcopy(arguments))
    except argparse.ArgumentError as error:
        if not require_complete and "required" in str(error):
            return None
        raise _convert_parser_error(error, cls, arguments) from error


def _convert_parser_error(error: argparse.ArgumentError, cls: type, arguments: Spec) -> SettingError:
    """Return an error that names the rejected argument, its value and the expected type."""
    match = _PARSER_ERROR_PATTERN.match(str(error))
    if match is None:
        return SettingError(cls.__name__, get_first_line(error))
    name = match["name"]
    value = arguments.get(name)
    expected = _describe_expected_type(cls, name, match["reason"])

    literal_types = re.findall(r"Literal\[.*?\]", expected)
    choices = re.findall(r"'([\w-]+)'", " ".join(literal_types))
    # A valid choice is rejected only where a list of choices is expected.
    hint = f" Write a list, as in [{value}]." if value in choices else suggest_choice(value, choices)
    return SettingError(name, f"cannot use {value!r}. {expected}.{hint}")


def _describe_expected_type(cls: type, name: str, parser_reason: str) -> str:
    """Describe the parameter `name` by its annotation if it has one, as `parser_reason` varies by version."""
    parameter = inspect.signature(cls).parameters.get(name)
    if parameter is None or parameter.annotation is parameter.empty:
        description, _, _ = parser_reason.partition(". Got value")
    else:
        description = f"Expected {inspect.formatannotation(parameter.annotation)}"
    return re.sub(r"typing\.|collections\.abc\.", "", description).rstrip(".")


def add_default_arguments(spec: Spec, defaults: Mapping[str, Any]) -> Spec:
    """Return `spec` with the `defaults` that its class accepts and it does not set, also in nested specs."""
    accepted_names = get_argument_names(import_class(spec["class_path"]))
    arguments = dict(spec.get("init_args") or {})
    for name, value in arguments.items():
        if is_spec(value):
            arguments[name] = add_default_arguments(value, defaults)
    for name, value in defaults.items():
        if name in accepted_names:
            arguments.setdefault(name, value)
    return {"class_path": spec["class_path"], "init_args": arguments}


def build_arguments(cls: type, arguments: Spec) -> dict[str, Any]:
    """Convert `arguments` to the types that `cls` declares, and instantiate nested specs."""
    parser, _ = _get_parser(cls)
    instantiated = parser.instantiate(_parse_arguments(cls, arguments))
    return {name: instantiated[name] for name in arguments}


def instantiate_spec(spec: Spec) -> Any:
    """Return an instance of the spec's class, constructed with its `init_args`."""
    cls = import_class(spec["class_path"])
    with convert_lightning_errors("init_args"), prefix_setting_errors("init_args"):
        arguments = build_arguments(cls, spec.get("init_args") or {})
        return cls(**arguments)
