"""`nflkit compare`."""

import json
from argparse import ArgumentParser, Namespace

from nflkit.cli.console import print_comparison, use_flag_names_in_errors

OPTIONS = ("metric", "mode", "baseline", "stage")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", metavar="DIR", nargs="+", help="a run's or a sweep's directory")
    parser.add_argument("--metric", metavar="NAME", help="(default: a validation metric)")
    parser.add_argument(
        "--mode", choices=["min", "max"], help="whether lower or higher is better (default: from the name)"
    )
    parser.add_argument("--baseline", metavar="NAME", help="the row to compare with (default: the first)")
    parser.add_argument("--stage", metavar="NAME", help="the only stage to compare (default: all)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(arguments: Namespace) -> None:
    from nflkit.reports.comparison import compare

    options = {name: getattr(arguments, name) for name in OPTIONS}
    with use_flag_names_in_errors(*OPTIONS):
        comparison = compare(*arguments.runs, **options)
    if arguments.json:
        print(json.dumps(comparison.to_dict(), indent=2))
    else:
        print_comparison(comparison)
