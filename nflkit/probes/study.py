"""The result type of all probes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nflkit.utils.figure_files import publish_figures
from nflkit.utils.plotting import render_png
from nflkit.utils.results import write_result


@dataclass(frozen=True)
class Study:
    """`result` is the content of `result.json`, and `findings` summarizes it as lines of text."""

    result: dict[str, Any]
    figures: dict[str, Figure]
    findings: list[str]

    def save(self, output_directory: str | Path) -> None:
        publish_figures(
            {name: render_png(figure) for name, figure in self.figures.items()}, Path(output_directory)
        )
        write_result(Path(output_directory), self.result)
