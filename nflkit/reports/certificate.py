"""The human-readable description of a certificate, for the terminal and as a page for a reviewer.

A compression certificate bounds the error from the training errors and the bits that encode the weights. A
hold-out certificate bounds it from examples that the model was not trained on. Each `describe_*` function
returns a certificate's figures as text by title, which the terminal and the HTML template both show.
"""

import html
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from nflkit.reports.findings import ResultTable
from nflkit.utils.io import write_atomically
from nflkit.utils.metric_formatting import format_bound

if TYPE_CHECKING:
    from nflkit.certification.certificate import Certificate
    from nflkit.certification.holdout.certificate import HoldoutCertificate

MAX_MATRIX_CLASSES = 20
MAX_LISTED_COLUMNS = 15
MAX_LISTED_CONFUSIONS = 25
NO_PREDICTION_TITLE = "(invalid output)"
_INEQUALITY_TITLES = {"clopper_pearson": "exact binomial (Clopper–Pearson) bound", "betting": "betting bound"}


def describe_certificate(certificate: "Certificate", metrics: Mapping[str, float]) -> dict[str, str]:
    """Return the figures of a compression certificate as text, by title. `metrics` are those of its run."""
    if certificate.defects:
        return {}
    bit_breakdown = ", ".join(f"{name} {bits:,}" for name, bits in certificate.itemized_bits.items())
    bits_description = {"bits": f"{certificate.bits:,} ({bit_breakdown})"}
    if certificate.loss is not None:
        return _describe_losses(certificate) | bits_description
    errors = f"{certificate.errors:,} ({certificate.empirical_error:.2%}), with n = {certificate.n:,}"
    descriptions = {"errors": errors} | bits_description
    if certificate.test_error is not None:
        descriptions["test error"] = f"{certificate.test_error:.2%}"
    if certificate.test_bound is not None:
        descriptions["hold-out bound"] = f"{format_bound(certificate.test_bound)}, from the test data alone"
    if certificate.majority_error is not None:
        descriptions["majority class"] = _describe_majority(certificate.bound, certificate.majority_error)
    if certificate.prior_bound is not None:
        descriptions["the prior alone"] = f"at most {format_bound(certificate.prior_bound)}"
    if certificate.log_loss_bound is not None:
        descriptions["log loss"] = (
            f"{certificate.log_loss:.4f}, and at most {certificate.log_loss_bound:.4f} on new data"
        )
    if "labels/label_bits" in metrics:
        descriptions["the labels"] = _describe_label_code(metrics)
    return descriptions


def _describe_losses(certificate: "Certificate") -> dict[str, str]:
    descriptions = {"mean loss": f"{certificate.empirical_error:.4g}, with n = {certificate.n:,}"}
    if certificate.test_error is not None:
        descriptions["test loss"] = f"{certificate.test_error:.4g}"
    return descriptions


def describe_holdout_certificate(certificate: "HoldoutCertificate") -> dict[str, str]:
    """Return the figures of a hold-out certificate as text, by title."""
    quantity = "error" if certificate.classes else "mean loss"
    sample = f"{certificate.n:,} examples"
    if certificate.is_deduplicated:
        sample += f", of which {certificate.group_count:,} distinct ones are each counted once"
    elif certificate.group_count is not None:
        sample += f" in {certificate.group_count:,} equally weighted groups"
    descriptions = {
        f"held-out {quantity}": f"{certificate.format_loss(certificate.empirical_error)}, on {sample}"
    }
    if certificate.group_count is not None:
        example_error = certificate.format_loss(certificate.example_error)
        descriptions["per example"] = f"{example_error}, with equal weight for every held-out example"
    if certificate.test_error is not None:
        test_error = certificate.format_loss(certificate.test_error)
        descriptions[f"test {quantity}"] = f"{test_error}, on {certificate.test_count:,} examples"
    if certificate.majority_error is not None:
        descriptions["majority class"] = _describe_majority(certificate.bound, certificate.majority_error)
    descriptions["method"] = f"hold-out, with the {_INEQUALITY_TITLES[certificate.inequality]}"
    if certificate.candidates > 1:
        descriptions["candidates"] = f"{certificate.candidates:,}, among which delta is split"
    if certificate.learner is None:
        descriptions["outputs read as"] = certificate.output_type
    else:
        descriptions["classifier"] = certificate.learner
    if certificate.columns:
        descriptions["relies on"] = describe_columns(certificate.columns, certificate.column_importances)
    return descriptions


def describe_columns(names: Sequence[str], importances: Sequence[float]) -> str:
    """List the first columns of `names`, each with its fraction in `importances` if that is given."""
    descriptions = list(names)
    if len(importances) == len(names):
        descriptions = [f"{name} ({fraction:.0%})" for name, fraction in zip(names, importances, strict=True)]
    listing = ", ".join(descriptions[:MAX_LISTED_COLUMNS])
    omitted_count = len(names) - MAX_LISTED_COLUMNS
    return f"{listing} and {omitted_count:,} more" if omitted_count > 0 else listing


def list_checks(certificate: "Certificate | HoldoutCertificate") -> list[str]:
    return [
        check if isinstance(check, str) else f"{check.name}: {check.outcome}" for check in certificate.checks
    ]


def create_class_table(certificate: "HoldoutCertificate") -> ResultTable:
    """Tabulate each class's counts and bounds. Each bound is rounded in its conservative direction."""
    header = ["Class", "Examples", "Predicted", "Correct", "Miss rate at most", "Precision at least"]
    rows = []
    for entry in certificate.classes:
        counts = [
            f"{count:,}" for count in (entry.example_count, entry.prediction_count, entry.correct_count)
        ]
        precision = math.floor(entry.precision * 10_000) / 10_000
        rows.append([str(entry.label), *counts, format_bound(entry.miss_rate), f"{precision:.2%}"])
    return ResultTable(header, rows)


def write_certificate_report(
    certificate: "Certificate | HoldoutCertificate",
    path: str | Path,
    metrics: Mapping[str, float] | None = None,
    notes: Sequence[str] = (),
) -> Path:
    """Write a self-contained HTML page on `certificate`, and return its path.

    Args:
        certificate: A hold-out or a compression certificate.
        path: The file to write. The name of its directory is the page's title.
        metrics: The final metrics of the run that issued a compression certificate.
        notes: Further sentences on the methods and the classifier.
    """
    path = Path(path).expanduser()
    page = render_certificate_page(certificate, path.resolve().parent.name, metrics or {}, notes)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return path


def render_certificate_page(
    certificate: "Certificate | HoldoutCertificate",
    name: str,
    metrics: Mapping[str, float],
    notes: Sequence[str],
) -> str:
    """Return the HTML that `write_certificate_report` writes into a directory named `name`."""
    from nflkit.certification.holdout.certificate import HoldoutCertificate  # imports torch

    if isinstance(certificate, HoldoutCertificate):
        context = _create_holdout_context(certificate)
    else:
        context = _create_compression_context(certificate, metrics)
    template = load_template("certificate.html")
    page = template.render(name=name, certificate=certificate, notes=notes, **context)
    return page.encode(errors="replace").decode()  # a file name can have surrogates, which UTF-8 lacks


def read_page_name(page: str) -> str:
    """Return the `name` with which `page` was rendered, or "" if it has no such heading."""
    match = re.search("<h1>Certificate of ([^<]*)</h1>", page)
    return html.unescape(match[1]) if match else ""


def load_template(name: str) -> Template:
    """Load a template of this package. It escapes all values, which can contain users' text."""
    loader = PackageLoader("nflkit.reports", "")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template(name)


def _create_compression_context(certificate: "Certificate", metrics: Mapping[str, float]) -> dict[str, Any]:
    return {
        "is_holdout": False,
        "facts": describe_certificate(certificate, metrics),
        "checks": list_checks(certificate),
    }


def _create_holdout_context(certificate: "HoldoutCertificate") -> dict[str, Any]:
    is_full_matrix = len(certificate.classes) <= MAX_MATRIX_CLASSES
    create_confusion_table = _create_confusion_matrix if is_full_matrix else _create_confusion_list
    return {
        "is_holdout": True,
        "facts": describe_holdout_certificate(certificate),
        "checks": list_checks(certificate),
        "class_table": create_class_table(certificate),
        "period_table": _create_period_table(certificate),
        "is_full_matrix": is_full_matrix,
        "confusion_table": create_confusion_table(certificate),
    }


def _create_confusion_matrix(certificate: "HoldoutCertificate") -> ResultTable:
    counts = certificate.confusion_matrix
    columns = list(certificate.class_bounds)
    if any(prediction is None for _, prediction in counts):
        columns.append(None)
    rows = []
    for target in certificate.class_bounds:
        cells = [f"{counts.get((target, prediction), 0):,}" for prediction in columns]
        rows.append([str(target), *cells])
    return ResultTable(["True class", *map(_format_prediction, columns)], rows)


def _create_confusion_list(certificate: "HoldoutCertificate") -> ResultTable:
    """List the most frequent errors, for more classes than fit in a matrix."""
    cells = sorted(certificate.confusion_matrix.items(), key=lambda cell: -cell[1])
    rows = []
    for (target, prediction), count in cells:
        if target != prediction:
            rows.append([str(target), _format_prediction(prediction), f"{count:,}"])
    return ResultTable(["True class", "Predicted class", "Examples"], rows[:MAX_LISTED_CONFUSIONS])


def _create_period_table(certificate: "HoldoutCertificate") -> ResultTable:
    rows = []
    for number, period in enumerate(certificate.periods, start=1):
        rows.append([str(number), f"{period.size:,}", certificate.format_loss(period.mean_loss)])
    size_title = "Examples" if certificate.group_count is None else "Groups"
    return ResultTable(["Period, earliest first", size_title, "Mean loss"], rows)


def _format_prediction(label: Any) -> str:
    return NO_PREDICTION_TITLE if label is None else str(label)


def _describe_majority(bound: float, majority_error: float) -> str:
    vacuous_note = ", so the bound shows nothing learned" if bound >= majority_error else ""
    return f"always predicting it errs on {majority_error:.2%}{vacuous_note}"


def _describe_label_code(metrics: Mapping[str, float]) -> str:
    """Compare the bits of the labels, compressed with the classifier, with those of a uniform code."""
    model_bits, label_bits, code_bits, uniform_bits = (
        metrics[f"labels/{part}_bits"] for part in ("model", "label", "code", "uniform")
    )
    description = (
        f"take {label_bits:,.0f} bits, against {uniform_bits:,.0f} "
        f"(model {model_bits:,.0f}, code {code_bits:,.0f})"
    )
    exponent = int(metrics["labels/log10_p"])
    # Without this metric, the p-value is from version 0.1.0, which assumed equally frequent classes.
    if exponent and "labels/permutation_bits" in metrics:
        description += f"; p < 1e{exponent} if they were randomly permuted"
    return description
