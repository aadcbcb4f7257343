"""`EDRegularizer()` against no regularizer in each regime, and against baselines where networks overfit.

python -m benchmarks.regimes DATA OUTPUT_DIRECTORY [--split val] [--regimes NAME ...]

DATA holds `cifar10/`, `fashion-mnist/` and a long `text.txt`. Each training uses one thread. Start the
command once for each core: the processes share the work, and a new one resumes where the others stopped.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything

from benchmarks.common import create_quiet_trainer, print_table
from benchmarks.jobs import collect_job_results
from benchmarks.regimes import control, images, tables, text
from benchmarks.regimes.problem import DEFAULT_WEIGHT_DECAY, Problem, Source
from nflkit import CutMix, EDRegularizer, Mixup
from nflkit.model_selection.paired_difference import compute_paired_difference

TUNING_SEED = 0
WEIGHT_DECAYS = (0.3, 1.0, 3.0)
CALLBACKS: dict[str, Callable[[], list[Callback]]] = {
    "none": list,
    "default": lambda: [EDRegularizer()],
    "mixup": lambda: [Mixup()],
    "CutMix": lambda: [CutMix()],
}


@dataclass(frozen=True)
class Regime:
    """`seed_count` is larger where a run is short. `has_baselines` marks the networks that overfit most."""

    create_problem: Callable[[Source], Problem]
    metric: str
    seed_count: int = 3
    has_baselines: bool = False


REGIMES = {
    "vit": Regime(partial(images.create_vit, augmented=False), "accuracy", has_baselines=True),
    "convnet-augmented": Regime(partial(images.create_convnet, augmented=True), "accuracy"),
    "noisy-labels": Regime(images.create_noisy_labels, "accuracy", 6, has_baselines=True),
    "class-weights": Regime(images.create_class_weights, "balanced accuracy", 8),
    "few-images": Regime(images.create_few_images, "accuracy", 12),
    "few-columns": Regime(tables.create_few_columns, "accuracy"),
    "regression": Regime(tables.create_regression, "squared error"),
    "lora": Regime(text.create_lora, "perplexity"),
    "vit-augmented": Regime(partial(images.create_vit, augmented=True), "accuracy"),
    "convnet": Regime(partial(images.create_convnet, augmented=False), "accuracy", 4, has_baselines=True),
    "pretrained": Regime(images.create_pretrained, "accuracy"),
    "multi-label": Regime(images.create_multi_label, "mean average precision", 6),
    "segmentation": Regime(images.create_segmentation, "mean IoU"),
    "text-classifier": Regime(text.create_text_classifier, "accuracy"),
    "contrastive": Regime(images.create_contrastive, "20-NN accuracy"),
    "ppo": Regime(control.create_ppo, "return"),
}


class WeightRecorder(Callback):
    def __init__(self) -> None:
        self.max_weight = 0.0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.max_weight = max(self.max_weight, float(trainer.callback_metrics.get("penalty/ed_weight", 0)))


def train_once(
    data_directory: Path,
    name: str,
    split: Any,
    method: str,
    epoch_factor: float,
    weight_decay: float,
    seed: int,
) -> dict[str, float]:
    """Return the score, the CPU seconds of `fit`, and the penalty's largest weight."""
    seed_everything(seed, verbose=False)
    problem = REGIMES[name].create_problem(Source(data_directory, split))
    problem.module.weight_decay = weight_decay
    recorder = WeightRecorder()
    trainer = create_quiet_trainer(
        callbacks=[*CALLBACKS[method](), recorder],
        max_epochs=round(epoch_factor * problem.epoch_count),
        limit_val_batches=0,
    )
    start_time = time.process_time()
    trainer.fit(problem.module, problem.data)
    seconds = time.process_time() - start_time
    problem.module.cpu()
    return {"score": problem.evaluate(), "seconds": seconds, "weight": recorder.max_weight}


@dataclass(frozen=True)
class Study:
    data_directory: Path
    output_directory: Path
    split: str

    def collect_runs(self, jobs: Sequence[tuple]) -> list[dict[str, float]]:
        results = collect_job_results(partial(train_once, self.data_directory), jobs, self.output_directory)
        return [results[job] for job in jobs]

    def run_seeds(
        self, name: str, method: str, epoch_factor: float = 1.0, weight_decay: float = DEFAULT_WEIGHT_DECAY
    ) -> list[dict[str, float]]:
        seeds = range(1, REGIMES[name].seed_count + 1)
        return self.collect_runs([(name, self.split, method, epoch_factor, weight_decay, s) for s in seeds])

    def tune_weight_decay(self, name: str, epoch_factor: float) -> float:
        jobs = [(name, "val", "none", epoch_factor, value, TUNING_SEED) for value in WEIGHT_DECAYS]
        scores = [run["score"] for run in self.collect_runs(jobs)]
        return WEIGHT_DECAYS[scores.index(max(scores))]

    def create_default_row(self, name: str) -> list[object]:
        plain = self.run_seeds(name, "none")
        default = self.run_seeds(name, "default")
        return [
            name,
            REGIMES[name].metric,
            len(plain),
            format_score(plain),
            format_score(default),
            format_difference(plain, default),
            f"{max(run['weight'] for run in default):.2g}",
            f"{compute_time_ratio(plain, default):.2f}×",
        ]

    def create_baseline_rows(self, name: str) -> list[list[object]]:
        """Each baseline trains for as many more epochs as the default takes longer than plain training."""
        plain = self.run_seeds(name, "none")
        default = self.run_seeds(name, "default")
        epoch_factor = round(compute_time_ratio(plain, default), 1)
        weight_decay = self.tune_weight_decay(name, epoch_factor)
        baselines = {
            "mixup": self.run_seeds(name, "mixup", epoch_factor),
            "CutMix": self.run_seeds(name, "CutMix", epoch_factor),
            f"weight decay {weight_decay:g}": self.run_seeds(name, "none", epoch_factor, weight_decay),
        }
        return [
            [name, method, f"{epoch_factor}×", format_score(runs), format_difference(runs, default)]
            for method, runs in baselines.items()
        ]


def compute_time_ratio(baseline: list[dict[str, float]], candidate: list[dict[str, float]]) -> float:
    return sum(run["seconds"] for run in candidate) / sum(run["seconds"] for run in baseline)


def format_score(runs: list[dict[str, float]]) -> str:
    return f"{mean(run['score'] for run in runs):#.3g}".rstrip(".")


def format_difference(baseline: list[dict[str, float]], candidate: list[dict[str, float]]) -> str:
    baseline_scores = [run["score"] for run in baseline]
    candidate_scores = [run["score"] for run in candidate]
    if baseline_scores == candidate_scores:
        return "identical"
    difference = compute_paired_difference(baseline_scores, candidate_scores)
    low, high = difference.interval
    return f"{difference.mean:+.1f} ({low:+.1f} to {high:+.1f})"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--regimes", nargs="+", choices=REGIMES, default=list(REGIMES))
    arguments = parser.parse_args(argv)
    torch.set_num_threads(1)
    study = Study(arguments.data_directory, arguments.output_directory, arguments.split)

    header = ["Regime", "Metric", "Seeds", "Without", "Default", "Difference", "Largest weight", "Time"]
    print_table(header, [study.create_default_row(name) for name in arguments.regimes])
    overfitting_names = [name for name in arguments.regimes if REGIMES[name].has_baselines]
    rows = [row for name in overfitting_names for row in study.create_baseline_rows(name)]
    print_table(["Regime", "Baseline", "Epochs", "Accuracy", "Default minus baseline"], rows)


if __name__ == "__main__":
    main()
