"""Accuracy, log loss and time of each regularizer, tuned on validation data and tested on three other seeds.

python -m benchmarks.regularizers {vit,mlp} DATA DIRECTORY

Each training uses one thread and leaves its result in DIRECTORY. Start the command once for each core:
the processes share the work, and a new one resumes where the others stopped.
"""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from lightning.pytorch import Callback, seed_everything
from torch import nn

from benchmarks.common import create_quiet_trainer, print_table
from benchmarks.jobs import collect_job_results
from nflkit import ASAM, SAM, Classifier, EDRegularizer, ImageData, JacobianRegularizer, Mixup
from nflkit.config.recipe import Recipe

TRAIN_SIZE = 4096
VAL_SIZE = 4096
TUNING_SEED = 0
TEST_SEEDS = (1, 2, 3)
WEIGHT_DECAY = 0.05
PAPER_ED = "ED, the paper's setting"
FIXED_ED = "ED, a quarter of the batch as paths"
LONGER_MIXUP = "mixup, 1.5× the epochs"

# For each method: the tuned hyperparameter, its candidate values, and a callback factory.
METHODS: dict[str, tuple[str, list[Any], Any]] = {
    "none": ("weight decay", [WEIGHT_DECAY, 0.3, 1.0], lambda value: []),
    PAPER_ED: (
        "weight",
        [0.3, 0.8, 2.0],
        lambda value: [EDRegularizer(value, num_paths=0.5, start=0, ramp=0.3)],
    ),
    FIXED_ED: ("weight", [0.8], lambda value: [EDRegularizer(value)]),
    "mixup": ("alpha", [0.3, 1.0, 3.0], lambda value: [Mixup(value)]),
    "SAM": ("rho", [0.05, 0.15, 0.4], lambda value: [SAM(value)]),
    "ASAM": ("rho", [0.5, 1.5, 4.0], lambda value: [ASAM(value)]),
    "Jacobian": ("weight", [0.01, 0.05, 0.25], lambda value: [JacobianRegularizer(value)]),
    LONGER_MIXUP: ("alpha", [], lambda value: [Mixup(value)]),
}


class Study:
    def __init__(self, network: str, path: str, output_directory: str) -> None:
        self.network = network
        self.output_directory = Path(output_directory)
        self.data = ImageData(
            path, train_size=TRAIN_SIZE + VAL_SIZE, val_fraction=VAL_SIZE / (TRAIN_SIZE + VAL_SIZE)
        )
        self.recipe = Recipe.read("ed_vit").resolve_stages()["plain"]

    def create_model(self, weight_decay: float) -> Classifier:
        if self.network == "vit":
            settings = self.recipe["model"]["init_args"]
            return Classifier(**settings, num_classes=self.data.num_classes, weight_decay=weight_decay)
        layers = [
            nn.Linear(torch.Size(self.data.input_shape).numel(), 256),
            nn.ReLU(),
            nn.Linear(256, 256),
            nn.ReLU(),
        ]
        network = nn.Sequential(nn.Flatten(), *layers, nn.Linear(256, self.data.num_classes))
        return Classifier(network, normalization=([0.5], [0.5]), lr=3e-3, weight_decay=weight_decay)

    def train(self, method: str, value: Any, seed: int) -> dict[str, float]:
        seed_everything(seed, verbose=False)
        model = self.create_model(value if method == "none" else WEIGHT_DECAY)
        callbacks: list[Callback] = METHODS[method][2](value)
        epoch_count = round(self.recipe["trainer"]["max_epochs"] * (1.5 if method == LONGER_MIXUP else 1))
        trainer = create_quiet_trainer(
            callbacks=callbacks, max_epochs=epoch_count, check_val_every_n_epoch=epoch_count + 1
        )
        _ = self.data.datasets
        start_time = time.process_time()
        trainer.fit(model, self.data)
        seconds = time.process_time() - start_time
        evaluate = trainer.validate if seed == TUNING_SEED else trainer.test
        scores = evaluate(model, self.data, verbose=False)[0]
        return {name.partition("/")[2]: score for name, score in scores.items()} | {"seconds": seconds}

    def collect_results(
        self, jobs: Iterable[tuple[str, Any, int]]
    ) -> dict[tuple[str, Any, int], dict[str, float]]:
        return collect_job_results(self.train, jobs, self.output_directory)


def main(network: str, path: str, output_directory: str) -> None:
    torch.set_num_threads(1)
    study = Study(network, path, output_directory)
    tunable = {method: values for method, (_, values, _) in METHODS.items() if len(values) > 1}
    tuning_results = study.collect_results(
        (method, value, TUNING_SEED) for method in tunable for value in tunable[method]
    )
    selected = {method: (method, values[0]) for method, (_, values, _) in METHODS.items() if values}
    for method, values in tunable.items():
        selected[method] = (
            method,
            max(values, key=lambda value: tuning_results[method, value, TUNING_SEED]["accuracy"]),
        )
    selected = {"none, at the weight decay of the others": ("none", WEIGHT_DECAY)} | selected
    selected[LONGER_MIXUP] = LONGER_MIXUP, selected["mixup"][1]
    test_results = study.collect_results(
        (*setting, seed) for setting in selected.values() for seed in TEST_SEEDS
    )

    def get_metric_values(row_name: str, name: str) -> list[float]:
        return [test_results[(*selected[row_name], seed)][name] for seed in TEST_SEEDS]

    rows = []
    for row_name, (method, value) in selected.items():
        accuracies = [100 * accuracy for accuracy in get_metric_values(row_name, "accuracy")]
        time_ratio = mean(get_metric_values(row_name, "seconds")) / mean(get_metric_values("none", "seconds"))
        rows.append(
            [
                row_name,
                f"{METHODS[method][0]} {value}",
                f"{mean(accuracies):.1f} ± {stdev(accuracies):.1f}",
                f"{mean(get_metric_values(row_name, 'loss')):.3f}",
                f"{time_ratio:.2f}×",
            ]
        )
    print_table(["Regularizer", "Setting", "Test accuracy, %", "Log loss", "Time"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
