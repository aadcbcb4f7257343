"""`nflkit certify` on a synthetic table at several sizes, beside subspace training of the paper's MLP."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.common import measure_python_process, print_table

ROW_COUNTS = (3_000, 30_000, 300_000)
SUBSPACE_ROW_COUNT = 30_000  # one of ROW_COUNTS
SUBSPACE_FLAGS = ["--data.balance=false", "--data.test_fraction=0"]


def write_table(path: Path, row_count: int) -> None:
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(row_count, 8)).round(4), columns=list("abcdefgh"))
    frame["town"] = generator.choice(list("uvwxyz"), row_count)
    frame["id"] = [f"r{row}" for row in range(row_count)]
    score = (
        frame.a
        + frame.b * frame.c
        + np.sin(2 * frame.d)
        + (frame.town == "x")
        + generator.normal(0, 0.5, row_count)
    )
    frame.assign(label=np.digitize(score, [-0.5, 0.8])).to_csv(path, index=False)


def measure_certification(output_directory: Path, *argv: object) -> list[str]:
    seconds, peak_gb = measure_python_process("-m", "nflkit", *argv, f"--out={output_directory}")
    bound = json.loads((output_directory / "certificate.json").read_text())["bound"]
    return [f"{seconds:.0f}", f"{peak_gb:.1f}", f"{bound:.2%}"]


def main() -> None:
    rows = []
    with TemporaryDirectory() as temporary_directory:
        for row_count in ROW_COUNTS:
            write_table(table := Path(temporary_directory, f"{row_count}.csv"), row_count)
            rows.append(
                [
                    "`nflkit certify --method compression`",
                    f"{row_count:,}",
                    *measure_certification(table.with_suffix(""), "certify", table, "--method=compression"),
                ]
            )
        subspace_flags = [f"--data.path={temporary_directory}/{SUBSPACE_ROW_COUNT}.csv", *SUBSPACE_FLAGS]
        rows.append(
            [
                "`paper/certify_mlp`",
                f"{SUBSPACE_ROW_COUNT:,}",
                *measure_certification(
                    Path(temporary_directory, "mlp"), "fit", "paper/certify_mlp", *subspace_flags
                ),
            ]
        )
    print_table(["Command", "Rows", "Seconds", "Peak memory, GB", "Certified error"], rows)


if __name__ == "__main__":
    main()
