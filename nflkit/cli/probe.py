"""`nflkit probe`.

A probe is an experiment that trains no network. Each is a module of `nflkit.probes` with a function `study`,
which receives the parsed options as keyword arguments. Its result is printed and saved.
"""

from argparse import ArgumentParser, Namespace, _SubParsersAction
from importlib import import_module
from pathlib import Path

from nflkit.cli.parser import add_command
from nflkit.cli.startup import pause_gc_during_imports
from nflkit.exceptions import StorageError
from nflkit.utils.io import find_free_path
from nflkit.utils.progress import show_progress
from nflkit.utils.results import RESULT_FILE


def add_arguments(parser: ArgumentParser) -> None:
    """Add a subcommand for each probe. Its options are the parameters of `nflkit.probes.NAME.study`."""
    studies = parser.add_subparsers(dest="study", metavar="NAME", required=True)
    _add_compress_study(studies)
    polynomial = _add_study(studies, "polynomial", "one penalized polynomial for all sample sizes")
    _add_integer_option(polynomial, "--repeats", 100, "training sets")
    nfl = _add_study(studies, "nfl", "no free lunch, and what learners guarantee")
    _add_integer_option(nfl, "--repeats", 200, "samples")
    trees = _add_trees_study(studies)
    bits = _add_bits_study(studies)
    for study in (polynomial, nfl, trees, bits):
        _add_integer_option(study, "--seed", 0, "random seed")
    for study in (trees, bits):
        help_text = "a Hugging Face name or a directory; can be repeated (default: GPT-2)"
        study.add_argument("--model", dest="models", metavar="MODEL", action="append", help=help_text)


def _add_study(studies: _SubParsersAction, name: str, description: str) -> ArgumentParser:
    parser = add_command(studies, name, description)
    parser.add_argument("--out", metavar="DIR", type=Path, help=f"(default: runs/{name})")
    return parser


def _add_integer_option(parser: ArgumentParser, flag: str, default: int, help_text: str) -> None:
    parser.add_argument(
        flag, type=int, default=default, metavar="N", help=f"{help_text} (default: {default})"
    )


def _add_compress_study(studies: _SubParsersAction) -> None:
    parser = _add_study(
        studies, "compress", "compress a file or a directory, and a copy with its bytes shuffled"
    )
    parser.add_argument("path", metavar="PATH", type=Path)
    parser.add_argument("--codec", choices=["bzip2", "xz", "gzip"], default="bzip2", help="(default: bzip2)")


def _add_trees_study(studies: _SubParsersAction) -> ArgumentParser:
    parser = _add_study(
        studies, "trees", "a language model's probabilities for the sequences of expression trees"
    )
    _add_integer_option(parser, "--max-complexity", 7, "operators in a tree")
    _add_integer_option(parser, "--samples", 100, "sequences of each complexity")
    parser.add_argument("--full-vocabulary", action="store_true", help="do not restrict the model to digits")
    return parser


def _add_bits_study(studies: _SubParsersAction) -> ArgumentParser:
    parser = _add_study(
        studies, "bits", "whether trained and untrained language models prefer repetitive bit strings"
    )
    _add_integer_option(parser, "--samples", 5000, "strings of 10 bits from fresh initializations")
    _add_integer_option(parser, "--long-samples", 200, "strings of 100 bits")
    parser.add_argument(
        "--context",
        choices=["full", "one"],
        default="full",
        help="of the fresh models; the paper's code has one",
    )
    return parser


def run(arguments: Namespace) -> None:
    options = dict(vars(arguments))
    name = options.pop("study")
    output_directory = options.pop("out")
    del options["command"], options["flags"]
    output_directory = output_directory or find_free_path(Path("runs", name))
    if (output_directory / RESULT_FILE).exists() or output_directory.is_file():
        raise StorageError(
            f"{output_directory} already holds a result, and was not overwritten. Choose another --out."
        )
    with pause_gc_during_imports():
        probe = import_module(f"nflkit.probes.{name}")
    study = probe.study(**options, track=show_progress)
    print(*study.findings, sep="\n")
    study.save(output_directory)
    print(f"The result and its figures are in {output_directory}")
