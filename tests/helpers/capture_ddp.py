"""Compares captured with traced training under DDP.

Usage: `python -m tests.helpers.capture_ddp ACCELERATOR BACKEND PROCESS_COUNT`

All processes share one device, which only the gloo backend allows.
"""

import sys

import torch
from lightning.pytorch.strategies import DDPStrategy

from nflkit import StepCompiler
from tests.helpers.capture_cases import CASES, assert_same_training, get_weights, train_case

CASE_NAMES = ["penalty-batchnorm", "accumulation", "subspace"]


def main(accelerator, backend, process_count):
    device = torch.device("cuda", 0) if accelerator == "cuda" else torch.device("cpu")

    def train(name, compiler):
        strategy = DDPStrategy(parallel_devices=[device] * int(process_count), process_group_backend=backend)
        options = {"accelerator": accelerator, "devices": "auto", "strategy": strategy, "max_epochs": 8}
        return train_case(CASES[name], compiler, traced=compiler is None, **options)

    for name in CASE_NAMES:
        compiler = StepCompiler(True)
        actual = train(name, compiler)
        assert actual.trainer.world_size == int(process_count)
        assert (compiler.captured_step.gradient_function.graphed.replay_count > 0) == (accelerator == "cuda")
        assert_same_training(CASES[name], actual, train(name, None))
        if name != "penalty-batchnorm":  # each process keeps its own running statistics
            weights = [None] * int(process_count)
            torch.distributed.all_gather_object(weights, get_weights(actual))
            assert torch.equal(weights[0], weights[-1])
    print("All cases agree.")


if __name__ == "__main__":
    with (
        torch.compiler.set_stance("force_eager"),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        main(*sys.argv[1:])
