"""Each command, from the shell and from Python, beside a plain script that does its central job.

The inputs are synthetic, at a typical size and at ten times that. Python's times exclude the imports.
"""

import bz2
import io
import math
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import nflkit
from benchmarks.certify import write_table
from benchmarks.common import measure_python_process, measure_seconds, print_table
from nflkit.cli.main import main as run_cli
from nflkit.models.small_networks import create_mlp

IMAGE_COUNT = 1000
ROW_COUNT = 3000
EPOCH_COUNT = 10
TRIAL_COUNT = 4
SCALES = (1, 10)
RECIPE = """\
data: {class_path: nflkit.ImageData, init_args: {path: images, val_fraction: 0}}
model: {class_path: nflkit.Classifier, init_args: {network: mlp}}
"""


def write_inputs(scale: int) -> None:
    generator = np.random.default_rng(scale)
    for split, image_count in [("train", IMAGE_COUNT * scale), ("test", IMAGE_COUNT * scale // 2)]:
        for index in range(image_count):
            (directory := Path("images", split, str(index % 5))).mkdir(parents=True, exist_ok=True)
            pixels = generator.integers(20 * (index % 5), 256, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(directory / f"{index}.png")
    write_table(Path("table.csv"), ROW_COUNT * scale)
    Path("mlp.yaml").write_text(
        f"{RECIPE}trainer: {{max_epochs: {EPOCH_COUNT}, enable_progress_bar: false}}\n"
    )


def run_baseline_training(run_count: int = 1) -> None:
    for _ in range(run_count):
        network = create_mlp(3 * 32 * 32, 5)
        optimizer = torch.optim.AdamW(network.parameters())
        for _ in range(EPOCH_COUNT):
            for images, labels in DataLoader(ImageFolder("images/train", ToTensor()), 128, shuffle=True):
                optimizer.zero_grad()
                F.cross_entropy(network(images), labels).backward()
                optimizer.step()


@torch.no_grad()
def run_baseline_prediction() -> None:
    network = create_mlp(3 * 32 * 32, 5)
    for images, _ in DataLoader(ImageFolder("images/test", ToTensor()), 256):
        network(images).softmax(1).max(1)


def run_baseline_passes(path_count: int) -> None:
    """Run the passes of `measure`: 100 nodes per path, and 8 with gradients per batch of endpoints."""
    network = create_mlp(3 * 32 * 32, 5)
    points = torch.rand(200, 3, 32, 32)
    with torch.no_grad():
        for _ in range(path_count // 2):
            network(points)
    for _ in range(8 * math.ceil(path_count / 16)):
        network(points[:32]).sum().backward()


def run_baseline_compression() -> None:
    content = Path("table.csv").read_bytes()
    bz2.compress(content)
    bz2.compress(np.random.default_rng(0).permutation(np.frombuffer(content, np.uint8)).tobytes())


def measure_command(command: str, baseline: Callable[[], object] | None) -> list[str]:
    """`{}` in `command` is a placeholder for a name that differs between the shell and Python runs."""
    shell_seconds, peak_gb = measure_python_process("-m", "nflkit", *command.format("shell").split())
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        python_seconds = measure_seconds(run_cli, command.format("python").split())
    baseline_seconds = measure_seconds(baseline) if baseline else None
    baseline_cells = (
        [f"{baseline_seconds:.2f}", f"{baseline_seconds / python_seconds:.2f}×"]
        if baseline_seconds
        else ["", ""]
    )
    return [f"{shell_seconds:.1f}", f"{peak_gb:.2f}", f"{python_seconds:.2f}", *baseline_cells]


def measure_selection() -> list[str]:
    table = pd.read_csv("table.csv")
    neighbor_counts = [1, 5, 25]
    inputs = table[list("abcd")].to_numpy()
    labels = table["label"].to_numpy()
    nflkit_seconds = measure_seconds(
        nflkit.select, {str(k): KNeighborsClassifier(k) for k in neighbor_counts}, inputs, labels, 5
    )
    baseline_seconds = measure_seconds(
        GridSearchCV(KNeighborsClassifier(), {"n_neighbors": neighbor_counts}).fit, inputs, labels
    )
    return [
        "",
        "",
        f"{nflkit_seconds:.2f}",
        f"{baseline_seconds:.2f}",
        f"{baseline_seconds / nflkit_seconds:.2f}×",
    ]


def measure_rows(scale: int) -> list[list[str]]:
    write_inputs(scale)
    nflkit.certify(
        "table.csv", out="certified", method="compression", overrides={"callbacks.compression.rounds": 3}
    )
    seeds = ",".join(map(str, range(TRIAL_COUNT)))
    jobs = {
        "fit": ("fit mlp.yaml --out={}", run_baseline_training),
        "fit, a sweep": (
            f"fit mlp.yaml --sweep.seed_everything=[{seeds}] --out={{}}-sweep",
            partial(run_baseline_training, TRIAL_COUNT),
        ),
        "predict": ("predict {} images", run_baseline_prediction),
        "measure": (
            f"measure {{}} images --num-paths={50 * scale}",
            partial(run_baseline_passes, 50 * scale),
        ),
        "verify": ("verify certified --data=table.csv", None),
        "report": ("report {}-sweep", None),
        "probe compress": ("probe compress table.csv --out={}-probe", run_baseline_compression),
    }
    rows = [[name, f"{scale}×", *measure_command(*job)] for name, job in jobs.items()]
    return [*rows, ["nflkit.select", f"{scale}×", *measure_selection()]]


def main() -> None:
    startup_commands = {
        "nflkit --help": ["-m", "nflkit", "--help"],
        "import lightning": ["-c", "import lightning"],
        "nflkit recipes check select": ["-m", "nflkit", "recipes", "check", "select", "--sweep=null"],
    }
    timings = {name: measure_python_process(*argv) for name, argv in startup_commands.items()}
    print_table(
        ["Start", "Seconds", "GB"],
        [[name, f"{seconds:.2f}", f"{peak_gb:.2f}"] for name, (seconds, peak_gb) in timings.items()],
    )
    rows = []
    for scale in SCALES:
        with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
            rows += measure_rows(scale)
    header = ["Command", "Size", "Shell, s", "Peak GB", "Python, s", "Baseline, s", "Baseline / Python"]
    print_table(header, sorted(rows, key=lambda row: row[0]))


if __name__ == "__main__":
    main()
