"""Run directories with given metrics, written without training."""

import json
from pathlib import Path


def write_run(directory, metrics, *, seed=0, lr=0.1, seconds=10.0, data=None, fingerprint="same"):
    """Write a run with the stage `main`, which is unfinished if `metrics` is None."""
    directory = Path(directory)
    directory.mkdir(parents=True)
    config = {
        "seed_everything": seed,
        "data": {"class_path": "nflkit.ImageData", "init_args": data or {}},
        "model": {"class_path": "nflkit.Classifier", "init_args": {"lr": lr}},
        "trainer": {},
        "fingerprint": fingerprint,
    }
    (directory / "run.json").write_text(json.dumps({"version": 1, "stages": {"main": config}}))
    if metrics is not None:
        result = {"version": 1, "stages": {"main": metrics}, "training_seconds": {"main": seconds}}
        (directory / "result.json").write_text(json.dumps(result))
    return directory


def write_seeds(name, values, metric="val/accuracy", **options):
    """Write one run for each of `values`, with seeds from 0, and return their directories."""
    return [
        write_run(f"{name}{seed}", {metric: value}, seed=seed, **options) for seed, value in enumerate(values)
    ]
