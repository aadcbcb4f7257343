"""The argument parser, and the help texts that several commands share."""

import argparse
from typing import NoReturn

from nflkit.exceptions import UsageError
from nflkit.utils.validation import suggest_choice

DATA_HELP = "a table, a dataset name, or a directory of IDX files or of images"


class Parser(argparse.ArgumentParser):
    """Raises `UsageError` instead of exiting, and suggests the closest choice for an unknown one."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: object) -> None:
        if action.choices is not None and value not in action.choices:
            raise UsageError(
                f"{value!r} is not known to `{self.prog}`.{suggest_choice(value, action.choices)}"
            )


def add_command(subparsers: argparse._SubParsersAction, name: str, description: str) -> Parser:
    return subparsers.add_parser(
        name,
        help=description,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
