import errno
import tempfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.io import TorchCheckpointIO

from nflkit.exceptions import StorageError
from nflkit.runs.callbacks import AtomicCheckpoint, TrainingTimer


def fit_with_checkpoint(directory, max_epochs=1, plugins=None, callbacks=()):
    callback = AtomicCheckpoint(directory)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=max_epochs,
        limit_train_batches=2,
        limit_val_batches=0,
        callbacks=[callback, *callbacks],
        plugins=plugins,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(BoringModel(), ckpt_path=callback.find_checkpoint(), weights_only=False)
    return trainer


def test_checkpoint_is_written_without_system_temporary_directory(tmp_path, monkeypatch):
    fit_with_checkpoint(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    trainer = fit_with_checkpoint(tmp_path, max_epochs=2)
    checkpoint = torch.load(AtomicCheckpoint(tmp_path).path, weights_only=False)
    assert checkpoint["global_step"] == 4
    assert checkpoint["optimizer_states"]
    torch.testing.assert_close(checkpoint["state_dict"], trainer.lightning_module.state_dict())


def test_full_disk_is_reported_and_preserves_previous_checkpoint(tmp_path, monkeypatch):
    fit_with_checkpoint(tmp_path)
    path = AtomicCheckpoint(tmp_path).path
    expected_content = path.read_bytes()

    def write_partially(path, content, original_write_bytes=Path.write_bytes):
        original_write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(OSError, match="No space left"):
        fit_with_checkpoint(tmp_path, max_epochs=2)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == expected_content


def test_trainer_keeps_its_checkpoint_plugin(tmp_path):
    plugin = TorchCheckpointIO()
    assert fit_with_checkpoint(tmp_path, plugins=[plugin]).strategy.checkpoint_io is plugin


def test_truncated_checkpoint_is_rejected(tmp_path):
    fit_with_checkpoint(tmp_path)
    callback = AtomicCheckpoint(tmp_path)
    callback.path.write_bytes(callback.path.read_bytes()[:100])
    with pytest.raises(StorageError, match="is damaged"):
        callback.find_checkpoint()


def test_training_time_includes_time_before_resuming(tmp_path):
    first_timer = TrainingTimer()
    first_timer.load_state_dict({"seconds": 1000.0})
    fit_with_checkpoint(tmp_path, callbacks=[first_timer])
    resumed_timer = TrainingTimer()
    fit_with_checkpoint(tmp_path, max_epochs=2, callbacks=[resumed_timer])
    assert 1000 < resumed_timer.get_elapsed_seconds() < 1100


def test_training_time_is_unknown_after_checkpoint_without_it(tmp_path):
    fit_with_checkpoint(tmp_path)
    timer = TrainingTimer()
    fit_with_checkpoint(tmp_path, max_epochs=2, callbacks=[timer])
    assert timer.get_elapsed_seconds() is None
