"""`nflkit verify`."""

from argparse import ArgumentParser, Namespace

from nflkit.cli.console import print_certificate
from nflkit.cli.startup import pause_gc_during_imports
from nflkit.utils.logging import configure_logging


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR", help="the directory that holds certificate.json")
    parser.add_argument("--data", metavar="DATA", required=True, help="the data that was certified")
    parser.add_argument("--test", metavar="DATA", help="its test data, if that was given separately")


def run(arguments: Namespace) -> None:
    with pause_gc_during_imports():
        from nflkit.runs.verify import verify

    configure_logging()
    print_certificate(verify(arguments.run, arguments.data, test_data=arguments.test), "Verified. ")
