"""Forked random number generators, which leave the user's global RNG state unchanged."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def get_random_states(device: torch.device) -> list[torch.Tensor]:
    """Return the CPU's RNG state, followed by that of `device` if it is not the CPU."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


@contextmanager
def fork_torch_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's CPU and `device` generators for the block, and restore their states afterwards."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        torch.default_generator.manual_seed(seed)
        if devices:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
        yield


@contextmanager
def fork_all_rngs(seed: int, device: torch.device) -> Iterator[None]:
    """Extend `fork_torch_rng` to NumPy's and Python's generators, which a user's dataset may draw from."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        with fork_torch_rng(seed, device):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
