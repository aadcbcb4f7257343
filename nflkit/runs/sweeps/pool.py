"""Parallel execution of trials, with one worker process per GPU or per group of CPU cores.

A trial is one run of a sweep, with one value for each swept setting.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

import loky
import torch

from nflkit.runs.sweeps.trials import Trial, Worker, record_failure
from nflkit.utils.logging import configure_logging

MAX_DEFAULT_JOBS = 8  # each worker holds a copy of torch and of the data
_worker = Worker()  # one per worker process, so that its caches persist between trials


def create_worker_environments(on_gpu: bool, job_count: int | None, trial_count: int) -> list[dict[str, str]]:
    """Return the environment variables that assign each worker its thread count and its GPU."""
    gpu_count = torch.cuda.device_count() if on_gpu else 0
    core_count = loky.cpu_count(only_physical_cores=True)
    job_count = min(trial_count, job_count or gpu_count or min(core_count, MAX_DEFAULT_JOBS))
    environments = [{"OMP_NUM_THREADS": str(max(1, core_count // job_count))} for _ in range(job_count)]
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    if not gpu_count:
        return environments
    for job_index, environment in enumerate(environments):
        environment["CUDA_VISIBLE_DEVICES"] = visible_devices[job_index % gpu_count]
    return environments


class _TrialScheduler:
    """Assigns trials to workers. Each worker is a pool of one process, so a crash fails only one trial.

    Attributes:
        pending: The trials that have not started. `submit_next_trial` consumes them.
        running: The worker index and the trial of each future. `submit_next_trial` adds an entry, and
            `finish_trial` removes it.
        pools: The pool of each worker. `finish_trial` replaces one that may be broken.
    """

    def __init__(
        self, trials: Sequence[Trial], sweep_directory: Path, environments: list[dict[str, str]]
    ) -> None:
        self.sweep_directory = sweep_directory
        self.environments = environments
        self.pending = iter(trials)
        self.running: dict[Future, tuple[int, Trial]] = {}
        self.pools = [_start_pool(environment) for environment in environments]

    def submit_next_trial(self, worker_index: int) -> None:
        trial = next(self.pending, None)
        if trial is not None:
            future = self.pools[worker_index].submit(_run_trial, trial, self.sweep_directory)
            self.running[future] = (worker_index, trial)

    def finish_trial(self, future: Future) -> Trial:
        """Record a crash if there was one, give the worker its next trial, and return the finished trial."""
        worker_index, trial = self.running.pop(future)
        crash = future.exception()  # a worker records ordinary exceptions itself
        if crash is not None:
            message = f"The worker process terminated, possibly out of memory.\n\n{crash!r}"
            record_failure(trial, self.sweep_directory, message)

        # After an error on a GPU, every later call in that process may fail too.
        environment = self.environments[worker_index]
        uses_gpu = "CUDA_VISIBLE_DEVICES" in environment
        if crash is not None or (uses_gpu and trial.get_failure_file(self.sweep_directory).exists()):
            self.pools[worker_index].shutdown(kill_workers=True)
            self.pools[worker_index] = _start_pool(environment)
        self.submit_next_trial(worker_index)
        return trial


def run_in_parallel(
    trials: Sequence[Trial], sweep_directory: Path, environments: list[dict[str, str]]
) -> Iterator[Trial]:
    """Run `trials` with one worker per element of `environments`, and yield each trial as it ends."""
    scheduler = _TrialScheduler(trials, sweep_directory, environments)
    try:
        for worker_index in range(len(environments)):
            scheduler.submit_next_trial(worker_index)
        while scheduler.running:
            for future in wait(scheduler.running, return_when=FIRST_COMPLETED).done:
                yield scheduler.finish_trial(future)
    finally:
        for pool in scheduler.pools:
            pool.shutdown(kill_workers=True)


def _start_pool(environment: dict[str, str]) -> loky.ProcessPoolExecutor:
    return loky.ProcessPoolExecutor(
        max_workers=1, initializer=_initialize_worker, initargs=[os.getpid()], env=environment
    )


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and start a thread that exits when the parent does."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    configure_logging(progress=False)


def _run_trial(trial: Trial, sweep_directory: Path) -> None:
    _worker.run(trial, sweep_directory)
