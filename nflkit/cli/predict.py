"""`nflkit predict`, which writes a stored classifier's predictions as CSV."""

import csv
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from nflkit.cli.parser import DATA_HELP
from nflkit.cli.startup import pause_gc_during_imports
from nflkit.exceptions import StorageError
from nflkit.utils.io import write_atomically
from nflkit.utils.logging import configure_logging

if TYPE_CHECKING:
    from nflkit.runs.predict import Prediction


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR", help="a run's directory, or one of its stages")
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--stage", help="whose model to use (default: the last stage's)")
    parser.add_argument("--out", metavar="CSV", type=Path, help="a new file (default: standard output)")


def run(arguments: Namespace) -> None:
    with pause_gc_during_imports():
        from nflkit.data.image.decoding import ImageFormat
        from nflkit.runs.predict import StoredClassifier, predict

    configure_logging()
    classifier = StoredClassifier.open(arguments.run, arguments.stage)
    predictions = predict(classifier, arguments.data)
    takes_images = isinstance(classifier.input_format, ImageFormat)
    id_column = "image" if takes_images else "line"
    example_noun = "image" if takes_images else "row"
    if arguments.out is None:
        _write_predictions(predictions, sys.stdout, id_column, example_noun)
        return
    if arguments.out.exists():
        raise StorageError(f"{arguments.out} exists, and was not overwritten. Choose another --out.")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with (
        write_atomically(arguments.out) as path,
        path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        _write_predictions(predictions, file, id_column, example_noun)


def _write_predictions(
    predictions: Iterable["Prediction"], file: TextIO, id_column: str, example_noun: str
) -> None:
    """Write one CSV row per prediction to `file`, and the count and accuracy to standard error."""
    rows = iter(predictions)
    first_row = next(rows)  # so that invalid input raises before the header is written
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([id_column, "prediction", "confidence", "label"])
    row_count = 0
    labelled_count = 0
    correct_count = 0
    for row in chain([first_row], rows):
        cells = [row.example, row.prediction, f"{row.confidence:.4f}", row.label or ""]
        writer.writerow(map(_escape_formula, cells))
        row_count += 1
        labelled_count += row.label is not None
        correct_count += row.prediction == row.label
    accuracy_message = (
        f" Accuracy on the {labelled_count:,} with labels: {correct_count / labelled_count:.2%}"
        if labelled_count
        else ""
    )
    print(f"Classified {row_count:,} {example_noun}(s).{accuracy_message}", file=sys.stderr)


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula (CSV injection)."""
    is_signed_integer = re.fullmatch(r"[+-]\d*", cell) is not None
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_signed_integer
    return f"'{cell}" if is_formula else cell
