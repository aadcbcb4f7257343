"""`nflkit report`."""

from argparse import ArgumentParser, Namespace

from nflkit.cli.startup import pause_gc_during_imports


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR", help="the directory that `nflkit fit` wrote")


def run(arguments: Namespace) -> None:
    with pause_gc_during_imports():
        from nflkit.reports.page import report

    print(f"The report is {report(arguments.run)}")
