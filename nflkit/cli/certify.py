"""`nflkit certify`."""

import logging
import shlex
from argparse import ArgumentParser, Namespace

from nflkit.cli.console import handle_interruptions, parse_flags, print_certificate
from nflkit.cli.parser import DATA_HELP
from nflkit.cli.startup import pause_gc_during_imports
from nflkit.utils.logging import configure_logging, is_main_process
from nflkit.utils.metric_formatting import get_last_stage
from nflkit.utils.results import NOTES_KEY

OPTION_NAMES = (
    "target",
    "test",
    "ignore",
    "balance",
    "out",
    "method",
    "model",
    "group",
    "time",
    "assume_independent",
)
EXAMPLES = """\
A dotted flag overrides the recipe, certify_table or certify_images, as for `nflkit fit`:
  --callbacks.bound.delta=0.01       99% confidence
  --callbacks.compression.rounds=20  a shorter search"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--target", metavar="COLUMN", help="a table's classes, by name or number (default: the last)"
    )
    parser.add_argument("--test", metavar="DATA", help="test data, unless DATA has its own")
    parser.add_argument(
        "--ignore", metavar="COLUMN", action="append", default=[], help="a column not to use; can be repeated"
    )
    parser.add_argument("--balance", action="store_true", help="use equally many rows of each class")
    parser.add_argument(
        "--method",
        choices=["auto", "holdout", "compression"],
        default="auto",
        help="bound the error on held-out examples or by compression (default: auto, the lower bound)",
    )
    parser.add_argument("--model", metavar="DIR", help="certify this run on DATA, which it has not seen")
    parser.add_argument("--group", metavar="COLUMN", help="bound the error on new subjects of this column")
    parser.add_argument("--time", metavar="COLUMN", help="evaluate on the latest rows by this column")
    parser.add_argument(
        "--assume-independent", action="store_true", help="skip the checks for dependent examples"
    )
    parser.add_argument("--out", metavar="DIR", help="the run's directory (default: under runs/)")


def run(arguments: Namespace) -> None:
    with pause_gc_during_imports():
        from nflkit.reports.page import CERTIFICATE_PAGE_FILE
        from nflkit.runs.certify import certify

    configure_logging()
    logging.getLogger("lightning.pytorch.nflkit").setLevel(logging.WARNING)  # would duplicate the output
    options = {name: getattr(arguments, name) for name in OPTION_NAMES}
    with handle_interruptions():
        finished_run = certify(arguments.data, **options, overrides=parse_flags(arguments.flags))
    if is_main_process():
        notes = finished_run.summary.get(NOTES_KEY, [])
        print_certificate(finished_run.certificate, "\n", get_last_stage(finished_run.results), notes)
        verify_argv = ["nflkit", "verify", str(finished_run.path), "--data", arguments.data]
        if arguments.test:
            verify_argv += ["--test", arguments.test]
        print(f"\nThe run is in {finished_run.path}")
        print(f"The page for a reviewer is {finished_run.path / CERTIFICATE_PAGE_FILE}")
        print(f"Check it with: {shlex.join(verify_argv)}")
