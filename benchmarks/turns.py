"""Timing several training loops side by side on one device.

Each loop has a process of its own. All warm up at once, since compilation takes far longer than measuring,
and are then timed one at a time, in alternating rounds.
"""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class LoopStopped(Exception):
    """Ends a fit after its last turn."""


class TurnClock(Callback):
    """Pauses a loop after its warm-up, and times it whenever the parent process grants a turn."""

    def __init__(self, connection: Connection, warmup_step_count: int) -> None:
        self.connection = connection
        self._step_count = -warmup_step_count
        self._start_time: float | None = None

    def record_steps(self, count: int = 1) -> bool:
        """Count `count` finished steps, and return whether the loop should go on."""
        self._step_count += count
        if self._start_time is None:
            if self._step_count < 0:
                return True
        elif time.perf_counter() - self._start_time < self._turn_seconds:
            return True
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        elapsed = None if self._start_time is None else time.perf_counter() - self._start_time
        self.connection.send(elapsed and elapsed / self._step_count)
        self._turn_seconds = self.connection.recv()
        self._step_count = 0
        self._start_time = time.perf_counter()
        return self._turn_seconds is not None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if not self.record_steps():
            raise LoopStopped


def measure_step_seconds(
    loops: Mapping[str, Callable[[Connection], None]], turn_seconds: float = 0.7, round_count: int = 3
) -> dict[str, float]:
    """Return the median seconds per step of each loop. A loop that fails prints its error and is left out."""
    context = multiprocessing.get_context("spawn")
    processes = []
    connections = {}
    for name, loop in loops.items():
        connections[name], child_connection = context.Pipe()
        processes.append(context.Process(target=loop, args=(child_connection,)))
        processes[-1].start()
        child_connection.close()

    samples: dict[str, list[float]] = {}
    for name, connection in connections.items():
        with suppress(EOFError):
            connection.recv()
            samples[name] = []
    for _ in range(round_count):
        for name in samples:
            connections[name].send(turn_seconds)
            samples[name].append(connections[name].recv())
    for name in samples:
        connections[name].send(None)
    for process in processes:
        process.join()
    return {name: median(seconds) for name, seconds in samples.items()}
