"""Writes the fixtures that pin a release. `fixtures/README.md` says how to run it."""

import csv
import hashlib
import json
import re
import shutil
import sys
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import Callback
from PIL import Image
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nflkit
from nflkit.cli.main import main as run_command
from tests.helpers.tiny_models import WORDS, save_bert, save_clip

FINISHED_RUNS = ("staged", "sweep", "scattering", "subspace", "table")
INTERRUPTED_RUNS = ("interrupted_regularized", "interrupted_mixup", "interrupted_subspace")
NAME_ONLY_RUNS = ("transformer", "ppo", "text", "clip")  # only their names are stored, not their files
INTERRUPTED_EPOCH = 2
DIRECTORY_PLACEHOLDER = "WORKING_DIRECTORY"


class Interruption(BaseException):
    """Stands in for a killed process: no `except Exception` handles it."""


def generate_bytes(label, count):
    """Unlike NumPy's generators, a hash gives the same values in every version."""
    return np.frombuffer(hashlib.shake_256(label.encode()).digest(count), np.uint8).astype(int)


def write_inputs(fixture_directory):
    """Write the recipes, `images/` and `table.csv` into the working directory."""
    shutil.copytree(fixture_directory / "recipes", ".", dirs_exist_ok=True)
    for split, count in [("train", 60), ("test", 10)]:
        for channel, name in [(0, "red"), (2, "blue")]:
            directory = Path("images", split, name)
            directory.mkdir(parents=True)
            for index in range(count):
                pixels = generate_bytes(f"{split}/{name}/{index}", 8 * 8 * 3).reshape(8, 8, 3) * 3 // 4
                pixels[..., channel] += 60
                Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    lines = ["size,day,review,label"]
    for size, day, word in generate_bytes("table", 3 * 200).reshape(-1, 3):
        label = "yes" if size + day // 4 > 160 else "no"
        lines.append(f"{size / 4},2024-03-{1 + day % 28:02},the film was {WORDS[word % 2]},{label}")
    Path("table.csv").write_text("\n".join(lines) + "\n")


def get_data_path(name):
    return "table.csv" if name == "table" else "images"


def fit_run(name):
    return nflkit.fit(f"{name}.yaml", name, jobs=1)


def create_run(name):
    """Fit the recipe `name` from the start, and stop at `INTERRUPTED_EPOCH` if it is an interrupted run."""

    def interrupt(callback, trainer, module):
        if name in INTERRUPTED_RUNS and trainer.current_epoch == INTERRUPTED_EPOCH:
            raise Interruption

    if name == "text":
        save_bert(Path("bert"))
    if name == "clip":
        save_clip(Path("clip-weights"))
    with patch.object(Callback, "on_train_epoch_start", interrupt), suppress(Interruption):
        fit_run(name)


def predict_rows(name):
    """The prediction and the confidence for each test example, from `nflkit predict`."""
    assert run_command(["predict", name, get_data_path(name), f"--out={name}.predictions.csv"]) == 0
    with Path(f"{name}.predictions.csv").open() as file:
        return [[row["prediction"], float(row["confidence"])] for row in csv.DictReader(file)][:20]


def read_scalars(directory):
    """Each TensorBoard scalar's last value."""
    events = EventAccumulator(str(directory)).Reload()
    return {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}


def mask_hashes(text):
    return re.sub(r"[0-9a-f]{64}", "HASH", text)


@contextmanager
def record_seed_labels():
    """Yields the labels that seed SHAKE-128, with any SHA-256 in them masked."""
    with patch.object(hashlib, "shake_128", wraps=hashlib.shake_128) as shake:
        labels = set()
        yield labels
    labels.update(mask_hashes(call.args[0].decode()) for call in shake.call_args_list)


def list_keys(value, prefix=""):
    """The path of every key in nested dictionaries and lists."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}{key}"
            if key != "param_groups":  # its keys belong to torch
                yield from list_keys(item, f"{prefix}{key}.")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from list_keys(item, prefix)


def list_file_names(file, own_tensors_only):
    """The keys or metric names that `file` holds."""

    def shorten(key):
        return key.partition(".")[0] if own_tensors_only else key

    if file.name in ("run.json", "result.json", "certificate.json"):
        yield from map(mask_hashes, list_keys(json.loads(file.read_text())))
    elif file.suffix == ".safetensors":
        with safe_open(file, "pt") as content:
            yield from (f"tensor {shorten(key)}" for key in content.keys())  # noqa: SIM118
            yield from list_keys(json.loads((content.metadata() or {}).get("nflkit", "{}")))
    elif file.suffix == ".ckpt":
        # `weights_only` refuses a pickled nflkit class, whose import path would be part of the format.
        checkpoint = torch.load(file, weights_only=True)
        yield from (f"tensor {shorten(key)}" for key in checkpoint["state_dict"])
        yield from list_keys({"callbacks": checkpoint["callbacks"]})
    elif "tfevents" in file.name:
        tags = EventAccumulator(str(file)).Reload().Tags()
        yield from [*tags["scalars"], *tags["images"]]


def collect_names(name):
    """Create the run `name`, and return its seed labels and the names in each of its files."""
    with record_seed_labels() as labels:
        create_run(name)
    names = {"seed labels": labels}
    for file in Path(name).rglob("*"):
        # The other names under an encoder or a CLIP model belong to its library.
        found = set(list_file_names(file, own_tensors_only=name in ("text", "clip")))
        if found:
            path = re.sub(r"tfevents.*", "tfevents", file.relative_to(name).as_posix())
            names.setdefault(path, set()).update(found)
    return {path: sorted(found) for path, found in sorted(names.items())}


def store_run(name, destination):
    """Copy a run without its lock files, its figures, and the host name in its event files' names."""
    shutil.copytree(name, destination, ignore=shutil.ignore_patterns(".*", "*.png"))
    for index, file in enumerate(sorted(destination.rglob("*tfevents*"))):
        file.rename(file.with_name(f"events.out.tfevents.{index:010}"))
    replace_in_run_files(destination, str(Path.cwd()), DIRECTORY_PLACEHOLDER)


def restore_run(fixture_directory, name):
    """Copy a stored run and its inputs into the working directory."""
    write_inputs(fixture_directory)
    run = Path(shutil.copytree(fixture_directory / "runs" / name, name))
    replace_in_run_files(run, DIRECTORY_PLACEHOLDER, str(Path.cwd()))
    return run


def replace_in_run_files(run, old, new):
    """`run.json` identifies the data by its absolute path."""
    for file in run.rglob("run.json"):
        file.write_text(file.read_text().replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1]))


def store_examples(checkout, destination):
    destination.mkdir()
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)):
            (destination / f"{page.stem}-{index}.txt").write_text(code, "utf-8")


def write_fixtures(fixture_directory):
    names = {}
    expected = {"predictions": {}, "results": {}, "scalars": {}}
    write_inputs(fixture_directory)
    for name in (*FINISHED_RUNS, *INTERRUPTED_RUNS, *NAME_ONLY_RUNS):
        names[name] = collect_names(name)
        if name not in NAME_ONLY_RUNS:
            store_run(name, fixture_directory / "runs" / name)
    for name in FINISHED_RUNS:
        expected["predictions"][name] = predict_rows(name)
    for name in INTERRUPTED_RUNS:
        expected["results"][name] = fit_run(name).results["main"]
        scalars = read_scalars(Path(name, "main"))
        expected["scalars"][name] = {tag: value for tag, value in scalars.items() if "per_second" not in tag}
    for file, content in [("names.json", names), ("expected.json", expected)]:
        (fixture_directory / file).write_text(json.dumps(content, indent=1) + "\n")
    store_examples(Path(nflkit.__file__).parents[1], fixture_directory / "examples")


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    print(f"Writing {output_directory} with {nflkit.__file__}")
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        write_fixtures(output_directory)
