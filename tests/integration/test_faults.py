"""Error messages and recovery after kills, interrupts, a full disk and a non-finite loss."""

import errno
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import nflkit
from nflkit.cli.main import main
from tests.helpers import run_python

FLAGS = [
    "--trainer.max_epochs=6",
    "--data.augment=[crop,flip]",
    "--stages.large.callbacks.ed=nflkit.EDRegularizer",
]
FLAGS += [f"--stages.small.callbacks.ed{setting}" for setting in ("=nflkit.EDMonitor", ".num_paths=2")]
FLAGS += ["--stages.small.callbacks.ed.every_n_epochs=6"]


def assert_same_run(run, reference):
    actual, expected = (
        json.loads(Path(directory, "result.json").read_text())["stages"] for directory in (run, reference)
    )
    assert list(actual) == list(expected)
    for stage in expected:
        assert actual[stage] == pytest.approx(expected[stage], rel=1e-4)
        torch.testing.assert_close(
            *(nflkit.load(directory, stage).state_dict() for directory in (run, reference)), atol=0, rtol=0
        )


def kill_during_write(write_index):
    """Patch `Path.write_bytes` to kill the process halfway through the write with index `write_index`."""
    remaining_writes = iter(range(write_index))

    def write_bytes(path, content, original_write_bytes=Path.write_bytes):
        if next(remaining_writes, None) is None:
            original_write_bytes(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return original_write_bytes(path, content)

    Path.write_bytes = write_bytes


def kill_repeatedly(recipe):
    """Fork each attempt from a process that has already run `recipe`, to avoid the startup time."""
    torch.set_num_threads(1)
    argv = ["fit", recipe, *FLAGS]
    main([*argv, "--out=warm", "--trainer.max_epochs=1"])
    start_time = time.perf_counter()
    main([*argv, "--out=reference"])
    reference_seconds = time.perf_counter() - start_time
    generator = random.Random(0)
    kill_count = 0

    def run_attempt(write_index):
        if write_index is not None:
            kill_during_write(write_index)
        sys.exit(main([*argv, "--out=run"]))

    while True:
        # The timeout grows, so that an attempt eventually completes the slowest epoch on any machine.
        timeout = generator.uniform(0.1, 0.4) * (1 + kill_count / 8) * reference_seconds
        write_index = generator.randrange(3) if kill_count % 2 else None
        (
            process := multiprocessing.get_context("fork").Process(target=run_attempt, args=[write_index])
        ).start()
        process.join(timeout if write_index is None else 60)
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            sys.exit(process.exitcode or kill_count < 3)
        kill_count += 1


def test_repeatedly_killed_run_matches_uninterrupted_run(staged_recipe):
    process = run_python("-c", f"from {__name__} import kill_repeatedly; kill_repeatedly('staged.yaml')")
    assert process.returncode == 0, process.stderr
    assert_same_run("run", "reference")


class FaultInjector(Callback):
    """Injects the fault named in the file `fault`, if that exists, in the third epoch."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (2, 1) and Path("fault").exists():
            if (kind := Path("fault").read_text()) == "nan":
                batch[0].fill_(torch.nan)
            else:
                signal.raise_signal(getattr(signal, kind))


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [
        ("SIGINT", 130, "The same command resumes"),
        ("SIGTERM", 130, "The same command resumes"),
        ("nan", 2, "The loss stopped being finite by step 16, in epoch 2"),
    ],
)
def test_run_resumed_after_fault_matches_uninterrupted_run(run_cli, recipe, kind, status, message):
    argv = ["fit", recipe, "--trainer.max_epochs=4", f"--callbacks.fault={__name__}.FaultInjector"]
    run_cli(*argv, "--out=reference")
    Path("fault").write_text(kind)
    handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    assert message in run_cli(*argv, "--out=run", status=status).err
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)
    Path("fault").unlink()
    assert "Resuming from" in run_cli(*argv, "--out=run").err
    assert_same_run("run", "reference")


@pytest.mark.parametrize("write_count", [1, 3])
def test_full_disk_preserves_last_checkpoint(run_cli, recipe, monkeypatch, write_count):
    run_cli(*(argv := ["fit", recipe, "--trainer.max_epochs=3"]), "--out=reference")
    remaining_writes = iter(range(write_count))

    def write_bytes(path, content, original_write_bytes=Path.write_bytes):
        if path.parts[0] == "run" and next(remaining_writes, None) is None:
            original_write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes)
        assert "The disk is full" in run_cli(*argv, "--out=run", status=2).err
    assert not list(Path("run").rglob("*.partial"))
    assert "Resuming from" in run_cli(*argv, "--out=run").err
    assert_same_run("run", "reference")
