"""Helpers shared by the commands: flag parsing, interrupt handling and result printing.

Results contain users' text, such as column names. It is printed without markup and with control characters
escaped.
"""

import errno
import re
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nflkit.config.recipe_files import parse_yaml
from nflkit.exceptions import SettingError, StorageError
from nflkit.reports.certificate import (
    create_class_table,
    describe_certificate,
    describe_holdout_certificate,
    list_checks,
)
from nflkit.reports.findings import ResultTable, create_result_sentences, create_result_tables

if TYPE_CHECKING:
    from nflkit.reports.comparison import Comparison

_STRING_KEY_SUFFIXES = (".path", ".test_path", ".root", ".target", ".decimal")
MAX_PRINTED_CLASSES = 30
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def parse_flags(flags: dict[str, str]) -> dict[str, Any]:
    """Parse flag values as YAML, except for keys that are always strings, such as a path named `2024`."""
    values = {}
    for key, text in flags.items():
        is_string = key.endswith(_STRING_KEY_SUFFIXES) and not key.startswith("sweep.")
        values[key] = text if is_string else parse_yaml(text, f"--{key}")
    return values


@contextmanager
def use_flag_names_in_errors(*parameters: str) -> Iterator[None]:
    """Make a `SettingError` about one of a Python function's `parameters` name its flag instead."""
    try:
        yield
    except SettingError as error:
        if error.key not in parameters:
            raise
        raise SettingError(f"--{error.key.replace('_', '-')}", error.problem) from error


@contextmanager
def handle_interruptions() -> Iterator[None]:
    """Tell the user how to resume after an interrupt or a full disk.

    SIGTERM is handled as `KeyboardInterrupt`, which Lightning converts to `SystemExit`.
    """
    threading.excepthook = _handle_thread_exception
    previous_handler = signal.signal(signal.SIGTERM, _raise_keyboard_interrupt)
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as error:
        causes = (error, error.__context__)
        if not any(isinstance(cause, KeyboardInterrupt) for cause in causes):
            raise
        print("\nInterrupted. The same command resumes this run.", file=sys.stderr)
        raise KeyboardInterrupt from None
    except OSError as error:
        if not _is_disk_full_error(error):
            raise
        raise StorageError(
            f"The disk is full ({error}). Saved files are intact. Free disk space, and run the same command "
            "to resume."
        ) from error
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _is_disk_full_error(error: BaseException | None) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def _handle_thread_exception(hook_args: threading.ExceptHookArgs) -> None:
    """Suppress disk-full errors in threads. TensorBoard's writer re-raises them in the main thread."""
    if not _is_disk_full_error(hook_args.exc_value):
        threading.__excepthook__(hook_args)


def _raise_keyboard_interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def print_findings(result: dict[str, Any]) -> None:
    """Print the tables and sentences for `result`, the content of a `result.json`."""
    for table in create_result_tables(result):
        _print_table(table)
    _print_sentences(create_result_sentences(result))


def print_comparison(comparison: "Comparison") -> None:
    # Imported here, because the other commands do not need scipy to start.
    from nflkit.reports.comparison_text import create_comparison_sentences, create_comparison_table

    _print_table(create_comparison_table(comparison))
    _print_sentences(create_comparison_sentences(comparison))


def _escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _print_table(result_table: ResultTable) -> None:
    def create_cells(texts: list[str]) -> list[Text]:
        return [Text(_escape_control_characters(text)) for text in texts]

    table = Table()
    for index, title in enumerate(create_cells(result_table.header)):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in result_table.rows:
        table.add_row(*create_cells(row))
    Console().print(table)


def _print_sentences(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        print(_escape_control_characters(sentence))


def print_certificate(
    certificate: Any, prefix: str = "", metrics: Mapping[str, float] = {}, notes: Sequence[str] = ()
) -> None:
    """Print a compression or a hold-out certificate, with its run's final `metrics` and `notes`."""
    from nflkit.certification.holdout.certificate import HoldoutCertificate  # imports torch

    is_holdout = isinstance(certificate, HoldoutCertificate)
    facts = (
        describe_holdout_certificate(certificate)
        if is_holdout
        else describe_certificate(certificate, metrics)
    )
    print(f"{prefix}{certificate.statement}\n")
    _print_sentences(f"  {name:16} {description}" for name, description in facts.items())
    if notes:
        _print_sentences(["", *notes])
    if is_holdout and certificate.classes:
        _print_class_bounds(certificate)
    _print_list("Checks made:", list_checks(certificate))
    _print_list("It rests on these assumptions, which no file can prove:", certificate.assumptions)


def _print_class_bounds(certificate: Any) -> None:
    table = create_class_table(certificate)
    print("\nThese bounds hold together with it:")
    _print_table(ResultTable(table.header, table.rows[:MAX_PRINTED_CLASSES]))
    if len(table.rows) > MAX_PRINTED_CLASSES:
        print(f"certificate.json has all {len(table.rows):,} classes.")


def _print_list(title: str, items: Sequence[str]) -> None:
    if items:
        print(f"\n{title}")
        _print_sentences(f"  - {item}" for item in items)
