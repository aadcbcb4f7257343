"""Resolution of `precision: auto`.

On a CPU, bfloat16 speeds up some networks and slows down others, so both precisions are benchmarked.
"""

import time
from copy import deepcopy

import torch
from torch import Tensor, nn

from nflkit import _compat

MIN_BFLOAT16_SPEEDUP = 1.25


def select_precision(model: nn.Module, inputs: Tensor | None, device: torch.device) -> str:
    if device.type == "cuda":
        use_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu" and inputs is not None and cpu_has_bfloat16():
        model_copy = deepcopy(model)
        with torch.random.fork_rng(devices=[]):
            use_bfloat16 = measure_step_seconds(
                model_copy, inputs, False
            ) > MIN_BFLOAT16_SPEEDUP * measure_step_seconds(model_copy, inputs, True)
    else:
        use_bfloat16 = False
    return "bf16-mixed" if use_bfloat16 else "32-true"


def cpu_has_bfloat16() -> bool:
    return _compat.is_onednn_bfloat16_supported()


def measure_step_seconds(model: nn.Module, inputs: Tensor, bfloat16: bool) -> float:
    """Return the minimum time of three forward and backward passes, as the first includes warm-up."""
    durations = []
    for _ in range(3):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            outputs = model(inputs)
        outputs.float().square().mean().backward()
        durations.append(time.perf_counter() - start)
    return min(durations)
