"""`nflkit measure`."""

import json
import math
from argparse import ArgumentParser, Namespace

from rich.console import Console
from rich.table import Column, Table

from nflkit.cli.startup import pause_gc_during_imports
from nflkit.utils.logging import configure_logging
from nflkit.utils.progress import show_progress

TITLES = {
    "ed_raw": "Effective Degree, raw",
    "ed_normalized": "Effective Degree, normalized",
    "sharpness": "sharpness",
    "adaptive_sharpness": "adaptive sharpness",
    "weight_norm": "weight norm",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run's directory, one of its stages, or a timm model's name"
    )
    parser.add_argument(
        "data", metavar="DATA", help="a dataset name, or a directory of IDX files or of images"
    )
    parser.add_argument("--stage", help="whose model to measure (default: the last stage's)")
    parser.add_argument("--split", choices=["train", "val", "test"], help="(default: train, if DATA has it)")
    parser.add_argument("--num-paths", type=int, default=100, metavar="N", help="(default: %(default)s)")
    parser.add_argument(
        "--num-nodes", type=int, default=100, metavar="N", help="on each path (default: %(default)s)"
    )
    parser.add_argument("--max-degree", type=int, metavar="K", help="(default: as the nodes allow, up to 40)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the images (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(arguments: Namespace) -> None:
    with pause_gc_during_imports():
        from nflkit.runs.measure import measure

    configure_logging()
    options = {
        name: getattr(arguments, name)
        for name in ("stage", "split", "num_paths", "num_nodes", "max_degree", "seed")
    }
    estimates = measure(arguments.model, arguments.data, track=show_progress, **options)
    standard_errors = {
        name: None if math.isnan(e.standard_error) else e.standard_error for name, e in estimates.items()
    }
    if arguments.json:
        print(
            json.dumps(
                {n: {"value": e.mean, "standard_error": standard_errors[n]} for n, e in estimates.items()},
                indent=2,
            )
        )
        return
    table = Table("", Column("value", justify="right"), Column("standard error", justify="right"))
    for name, estimate in estimates.items():
        table.add_row(
            TITLES[name],
            f"{estimate.mean:.4g}",
            f"{standard_errors[name]:.2g}" if standard_errors[name] else "",
        )
    Console().print(table)
