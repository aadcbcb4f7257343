"""The default mixing stage beside the paper's ten epochs, on the same two members.

python -m benchmarks.mixing [RUN]    (a finished googlenet_vit run; without one, short members are trained)
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import nflkit
from benchmarks.common import print_table
from nflkit.utils.logging import configure_logging

PAPER_OVERRIDES = {"model.procedure": "paper", "model.simplicity": 5e-6, "trainer.max_epochs": 10}


def measure_mixing(
    member_directory: Path, output_directory: Path, overrides: dict[str, object]
) -> tuple[float, dict[str, float]]:
    """The whole stage: validating the recipe, loading the members, fitting, testing and saving."""
    mixing_overrides = {
        "stages.googlenet": None,
        "stages.vit": None,
        "model.members": {name: str(member_directory / name) for name in ("googlenet", "vit")},
        "trainer.enable_progress_bar": False,
    }
    start_time = time.perf_counter()
    results = nflkit.fit("googlenet_vit", output_directory, mixing_overrides | overrides).results["mix"]
    return time.perf_counter() - start_time, results


def main(run: str | None = None) -> None:
    configure_logging()
    with TemporaryDirectory() as temporary_directory:
        member_overrides = {"trainer.max_epochs": 2, "trainer.enable_progress_bar": False}
        member_directory = (
            Path(run)
            if run
            else nflkit.fit("googlenet_vit", Path(temporary_directory, "members"), member_overrides).path
        )
        measurements = {
            "held-out (default)": measure_mixing(member_directory, Path(temporary_directory, "default"), {}),
            "the paper's ten epochs": measure_mixing(
                member_directory, Path(temporary_directory, "paper"), PAPER_OVERRIDES
            ),
        }
    max_seconds = max(seconds for seconds, _ in measurements.values())
    rows = [
        [
            name,
            f"{seconds:.1f}",
            f"{max_seconds / seconds:.1f}×",
            f"{metrics['mixture/weight/vit']:.2f}",
            f"{metrics['test/accuracy']:.1%}",
        ]
        for name, (seconds, metrics) in measurements.items()
    ]
    print_table(["Procedure", "Seconds", "Speed", "ViT's weight", "Test accuracy"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
