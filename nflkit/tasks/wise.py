"""Accuracy along the interpolation from zero-shot to fine-tuned weights (WiSE-FT; Wortsman et al. 2022).

The weights at `alpha` are `(1 − alpha) · zero-shot + alpha · fine-tuned`. The in-distribution test set comes
from the distribution of the training data. The shifted sets have the same classes, but other kinds of images.
"""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nflkit.utils.io import write_atomically
from nflkit.utils.plotting import create_panels, escape_label

SHIFTED_MEAN_COLUMN = "shifted"
ENDPOINT_LABELS = {0: "zero-shot", -1: "tuned"}  # by index on the curve


@dataclass(frozen=True)
class InterpolationCurve:
    """`accuracies` has one value per element of `alphas` for each test set. The first is in-distribution."""

    alphas: list[float]
    accuracies: dict[str, list[float]]

    @property
    def columns(self) -> dict[str, list[float]]:
        """The accuracies by test set, and their mean over the shifted sets if there are any."""
        _, *shifted = self.accuracies.values()
        if not shifted:
            return dict(self.accuracies)
        shifted_means = [fmean(values) for values in zip(*shifted, strict=True)]
        return self.accuracies | {SHIFTED_MEAN_COLUMN: shifted_means}

    @property
    def rows(self) -> list[tuple[float, ...]]:
        """For each alpha, a tuple of that alpha and the value of each of `columns`."""
        return list(zip(self.alphas, *self.columns.values(), strict=True))

    def format_table(self) -> str:
        """Format the curve as a Markdown table."""
        header = ["α", *self.columns]
        table = [header, ["---"] * len(header)]
        for alpha, *accuracies in self.rows:
            percentages = [f"{accuracy:.2%}" for accuracy in accuracies]
            table.append([f"{alpha:g}", *percentages])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = []
        for row in table:
            cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
            lines.append("| " + " | ".join(cells) + " |")
        return "\n".join(lines)

    def write_files(self, directory: Path) -> None:
        """Write the curve to `wise.csv` and `wise.png` in `directory`."""
        with (
            write_atomically(directory / "wise.csv") as path,
            path.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(["alpha", *self.columns])
            writer.writerows(self.rows)
        with write_atomically(directory / "wise.png") as path:
            plot_interpolation_curves({"": self}).savefig(path, format="png", dpi=150)


def plot_interpolation_curves(curves: Mapping[str, InterpolationCurve]) -> Figure:
    """Plot shifted against in-distribution accuracy or, without shifted sets, accuracy against α."""
    figure, [axes] = create_panels(size=(5.5, 4))
    for name, curve in curves.items():
        in_distribution = next(iter(curve.accuracies.values()))
        shifted = curve.columns.get(SHIFTED_MEAN_COLUMN)
        x, y = (in_distribution, shifted) if shifted else (curve.alphas, in_distribution)
        [line] = axes.plot(x, y, marker=".", label=escape_label(name))
        for index, annotation in ENDPOINT_LABELS.items():
            axes.annotate(
                annotation,
                xy=(x[index], y[index]),
                xytext=(4, 4),
                textcoords="offset points",
                color=line.get_color(),
                fontsize="small",
            )
    if shifted:
        axes.set(xlabel="accuracy in distribution", ylabel="mean accuracy on the shifted sets")
        axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    else:
        axes.set(xlabel="α, the tuned weights' share", ylabel="accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.margins(0.12)
    if any(curves):
        axes.legend(frameon=False)
    return figure
