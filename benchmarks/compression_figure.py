"""The three panels of Figure 2 of Goldblum et al. (2024), from finished runs. Bars are named by directory.

python -m benchmarks.compression_figure OUT.png --tables RUN ... --images RUN ... --packed RUN ...
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from nflkit.certification.serialization import read_certificate
from nflkit.utils.plotting import create_panels
from nflkit.utils.results import read_finished_stages


def plot_label_bits(axes: Axes, runs: list[Path], title: str) -> None:
    results = [read_finished_stages(run)["main"] for run in runs]
    bottom = np.zeros(len(runs))
    for part in ("label", "model", "code"):
        fractions = [result[f"labels/{part}_bits"] / result["labels/uniform_bits"] for result in results]
        axes.bar(
            [run.name for run in runs],
            fractions,
            bottom=bottom,
            label=f"{part} bits",
            color="0.8" if part == "code" else None,
        )
        bottom += fractions
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label="n·log₂C")
    axes.set(title=title, ylabel="share of n·log₂C", ylim=(0, 1.6))


def plot_bounds(axes: Axes, runs: list[Path]) -> None:
    certificates = list(map(read_certificate, runs))
    positions = np.arange(len(runs))
    for offset, field, name in [(-0.2, "bound", "certified error"), (0.2, "test_error", "test error")]:
        axes.bar(
            positions + offset, [getattr(certificate, field) for certificate in certificates], 0.4, label=name
        )
    majority_errors = [certificate.majority_error for certificate in certificates]
    axes.hlines(majority_errors, positions - 0.4, positions + 0.4, "black", "--", linewidth=1, label="chance")
    axes.set(
        title="The convnet on tables", xticks=positions, xticklabels=[run.name for run in runs], ylim=(0, 1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=Path)
    for name in ("--tables", "--images", "--packed"):
        parser.add_argument(name, nargs="+", type=Path, required=True)
    arguments = parser.parse_args()
    figure, (left, middle, right) = create_panels(3, size=(4, 3.6))
    plot_label_bits(left, arguments.tables, "Labels of tables")
    plot_label_bits(middle, arguments.images, "Labels of images")
    plot_bounds(right, arguments.packed)
    for axes in (left, middle, right):
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    for axes in (middle, right):
        axes.legend(frameon=False, loc="upper left", ncols=2 if axes is middle else 1)
    figure.savefig(arguments.figure, dpi=110)


if __name__ == "__main__":
    main()
