"""Argument validation, and helpers for error messages.

An `InputError` reports something that the user can fix, and the command line prints it without a traceback.
Its subclass `SettingError` also has a `key`, the name of the invalid argument or configuration entry. The
functions here raise such errors, and recognize them when Lightning or a worker process has reported them with
another type.
"""

import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from nflkit.exceptions import InputError, MissingDependencyError, SettingError

# The invalid settings that Lightning detects during a fit and does not raise as `MisconfigurationException`.
_LIGHTNING_SETTING_MESSAGES = ("`val_check_interval`", "Early stopping conditioned on metric")
_TRACEBACK_HEADER = "Traceback (most recent call last):\n"
MAX_LISTED_CHOICES = 16


@contextmanager
def convert_lightning_errors(key: str) -> Iterator[None]:
    """Convert Lightning's configuration errors to a `SettingError` at `key`.

    These are a `MisconfigurationException`, a constructor's rejection of its arguments, and the errors in
    `_LIGHTNING_SETTING_MESSAGES`. Any other exception propagates unchanged, with its traceback.
    """
    try:
        yield
    except Exception as error:
        if _is_lightning_configuration_error(error):
            raise SettingError(key, get_first_line(error)) from error
        raise


def _is_lightning_configuration_error(error: Exception) -> bool:
    """Return whether Lightning's own code raised `error` to reject a setting, judging by its traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    lightning_frames = [
        frame for frame in frames if frame.f_globals.get("__name__", "").startswith("lightning.")
    ]
    if frames[-1] not in lightning_frames or isinstance(error, OSError):
        return False
    # The class is matched by name because this module must not import Lightning.
    if type(error).__name__ == "MisconfigurationException":
        return True
    if get_first_line(error).startswith(_LIGHTNING_SETTING_MESSAGES):
        return True
    # Constructors validate with built-in exception types, so only the `raise` statement distinguishes a
    # rejected argument from a bug. `Trainer.__init__` is the second frame, after that of its decorator.
    is_in_constructor = any(frame.f_code.co_name == "__init__" for frame in lightning_frames[:2])
    source_line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return is_in_constructor and source_line.startswith("raise ")


def get_input_error_message(error: BaseException) -> str | None:
    """Return the message of `error` if it is an `InputError` or relays one from a child process, else None.

    A DataLoader re-raises a worker's exception with the traceback as its message, and as a `RuntimeError` if
    the class needs more than one argument, as `SettingError` does.
    """
    text = str(error).strip()
    _, header, last_traceback = text.rpartition(_TRACEBACK_HEADER)
    # The stack entries are indented, and the exception follows them.
    match = re.search(r"^(?P<type>\S+): (?P<message>.*)", last_traceback, re.MULTILINE | re.DOTALL)
    if header and match and match["type"] in _iterate_class_names(InputError):
        return match["message"]
    return text if isinstance(error, InputError) else None


def _iterate_class_names(cls: type) -> Iterator[str]:
    """Yield the names of `cls` and all of its subclasses, as a traceback prints them."""
    yield f"{cls.__module__}.{cls.__qualname__}".removeprefix("__main__.")
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield from _iterate_class_names(subclass)


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise a `MissingDependencyError` that names the `extra` that provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"The module {error.name} is not installed. It is part of nflkit's [{extra}] extra, so "
            f"reinstall nflkit with: pip install '.[{extra}]'"
        ) from error


def require(condition: bool, key: str, problem: str) -> None:
    """Raise a `SettingError` for the setting `key`, with the text `problem`, unless `condition` holds."""
    if not condition:
        raise SettingError(key, problem)


def require_choice(value: object, choices: Iterable[str], key: str) -> None:
    """Raise a `SettingError` for `key`, with a spelling suggestion, unless `value` is in `choices`."""
    choices = list(choices)
    if value not in choices:
        raise SettingError(key, f"{value!r} is not known.{suggest_choice(value, choices)}")


def suggest_choice(name: object, choices: Iterable[str], show_choices: bool = True) -> str:
    """Return a sentence to append to an error message, which suggests the closest match to `name`.

    Without a close match, it lists `choices` if `show_choices` is true and there are at most 16, and is
    otherwise empty.
    """
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(name).lower(), by_lowercase, n=1)
    if matches:
        return f" Did you mean {by_lowercase[matches[0]]!r}?"
    if show_choices and 0 < len(by_lowercase) <= MAX_LISTED_CHOICES:
        return f" Choose from: {', '.join(by_lowercase.values())}."
    return ""


def format_list(items: Sequence[object], max_items: int) -> str:
    listing = ", ".join(map(str, items[:max_items]))
    return f"{listing}, ..." if len(items) > max_items else listing


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
