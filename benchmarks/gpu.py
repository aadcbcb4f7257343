"""Training steps on a GPU beside plain Lightning and stable-baselines3, with and without `torch.compile`.

python -m benchmarks.gpu
"""

import os
from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.common import print_table
from benchmarks.gpu_loops import (
    Workload,
    train_classifier,
    train_plain_classifier,
    update_ppo,
    update_stable_baselines,
)
from benchmarks.turns import measure_step_seconds

WORKLOADS = {
    "GoogLeNet, 32 px": Workload("googlenet", 32),
    "ViT-Tiny/4, 32 px": Workload("vit_tiny_patch16_224", 32, {"patch_size": 4}),
    "ViT-S/16, 224 px": Workload("vit_small_patch16_224", 224, epoch_batch_count=40),
}
WORKER_COUNT = min(12, os.cpu_count())
PPO_NAME = "PPO update"
HEADER = ["Step, ms", "Baseline", "Baseline, compiled", "nflkit, graphs", "nflkit, graphs and compiled"]


def create_loops(workloads: Mapping[str, Workload], ppo_batch_size: int) -> dict[str, dict[str, Callable]]:
    """Return the loops of each table row by column. A missing baseline is that of the row's plain step."""
    loops = {}
    for name, workload in workloads.items():
        loops[name] = {
            HEADER[1]: partial(train_plain_classifier, workload, WORKER_COUNT, None),
            HEADER[2]: partial(train_plain_classifier, workload, WORKER_COUNT, "reduce-overhead"),
            HEADER[3]: partial(train_classifier, workload, False, None),
            HEADER[4]: partial(train_classifier, workload, True, None),
        }
        loops[f"{name}, with ED"] = {
            HEADER[3]: partial(train_classifier, workload, False, "ed"),
            HEADER[4]: partial(train_classifier, workload, True, "ed"),
        }
        loops[f"{name}, in a subspace"] = {HEADER[3]: partial(train_classifier, workload, False, "subspace")}
    loops[PPO_NAME] = {
        HEADER[1]: partial(update_stable_baselines, ppo_batch_size, False),
        HEADER[2]: partial(update_stable_baselines, ppo_batch_size, True),
        HEADER[3]: partial(update_ppo, ppo_batch_size, False, "32-true"),
        HEADER[4]: partial(update_ppo, ppo_batch_size, True, "32-true"),
    }
    loops[f"{PPO_NAME}, in bfloat16"] = {
        HEADER[3]: partial(update_ppo, ppo_batch_size, False, "bf16-mixed"),
        HEADER[4]: partial(update_ppo, ppo_batch_size, True, "bf16-mixed"),
    }
    return loops


def main(workloads: Mapping[str, Workload] = WORKLOADS, ppo_batch_size: int = 2048) -> None:
    loops = create_loops(workloads, ppo_batch_size)
    seconds = measure_step_seconds(
        {(row, column): loop for row, columns in loops.items() for column, loop in columns.items()}
    )
    rows = [
        [row, *(f"{1000 * seconds[row, c]:.2f}" if (row, c) in seconds else "" for c in HEADER[1:])]
        for row in loops
    ]
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
