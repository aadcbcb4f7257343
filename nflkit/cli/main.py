"""The `nflkit` entry point.

A recipe is a YAML file of training settings, and an override is a flag such as `--model.lr=0.1` that replaces
one. argparse cannot know those flags, so they are removed first and passed as `arguments.flags`.

Each command is a module of this package with `add_arguments(parser)` and `run(arguments)`. It defers slow
imports to `run`, so that help and usage errors are immediate.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType

from nflkit.cli.parser import Parser, add_command
from nflkit.exceptions import UsageError
from nflkit.utils.validation import get_input_error_message

COMMANDS = {
    "fit": "run a recipe",
    "recipes": "list, copy or check recipes",
    "compare": "compare runs, stages or a sweep's settings, paired by seed",
    "predict": "classify images or rows with a trained model",
    "measure": "measure how complex a trained network is",
    "certify": "find a classifier for your data, and bound its error",
    "verify": "recompute a certificate from its stored model and the data",
    "report": "write one HTML page about a run or a sweep",
    "probe": "run a study that trains no network",
}
INPUT_ERROR_STATUS = 2
INTERRUPTED_STATUS = 130


def _import_command(name: str) -> ModuleType:
    return import_module(f"nflkit.cli.{name}")


def _create_parser(argv: Sequence[str]) -> Parser:
    """Create a parser that lists every command, and has the arguments of the one that `argv` names."""
    parser = Parser(
        prog="nflkit",
        description="Measure how simple a network is, make it simpler, and prove that it generalizes.",
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, description in COMMANDS.items():
        command_parser = add_command(subparsers, name, description)
        if name in argv:
            _import_command(name).add_arguments(command_parser)
    return parser


def _split_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Split `argv` into the arguments for argparse and the recipe overrides, if its command takes any."""
    if argv[:1] == ["fit"] or argv[:2] == ["recipes", "check"]:
        fit_flags = _list_fit_flags()
        return _extract_overrides(argv, is_override=lambda key: key not in fit_flags)
    if argv[:1] == ["certify"]:
        return _extract_overrides(argv, is_override=lambda key: "." in key)
    return argv, {}


def _list_fit_flags() -> set[str]:
    """Return the names of the flags of `nflkit fit` itself, without their leading dashes."""
    parser = Parser()
    _import_command("fit").add_arguments(parser)
    destinations = vars(parser.parse_args(["RECIPE"])).keys() - {"recipe"}
    return {"help", *(name.replace("_", "-") for name in destinations)}


def _extract_overrides(
    argv: Sequence[str], is_override: Callable[[str], bool]
) -> tuple[list[str], dict[str, str]]:
    """Remove each `--key=value` or `--key value` whose key `is_override`, and return the rest and those."""
    parser_argv = []
    overrides = {}
    remaining = iter(argv)
    for argument in remaining:
        key, separator, value = argument.removeprefix("--").partition("=")
        if not argument.startswith("--") or not is_override(key):
            parser_argv.append(argument)
            continue
        if value.startswith("[") and value.endswith(","):
            raise UsageError(
                f"--{key} has an incomplete list, got {value!r}. Quote a list that contains a space: "
                f"--{key}='[1, 2]'."
            )
        if not separator:
            value = next(remaining, "--")
            if value.startswith("--"):
                raise UsageError(f"--{key} needs a value, as in --{key}=VALUE.")
        overrides[key] = value
    return parser_argv, overrides


def _run_command(argv: list[str]) -> None:
    parser = _create_parser(argv)
    parser_argv, overrides = _split_overrides(argv)
    arguments = parser.parse_args(parser_argv, argparse.Namespace(flags=overrides))
    if arguments.command is None:
        parser.print_help()
    else:
        _import_command(arguments.command).run(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    try:
        _run_command(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        message = str(error).strip() if isinstance(error, OSError) else get_input_error_message(error)
        if message is None:
            raise
        print(f"nflkit: {message}", file=sys.stderr)
        return INPUT_ERROR_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    return 0
