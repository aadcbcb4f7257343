"""The interface between `PACBayesBound` and the callback that produces the compressed message.

The *prior* is the module's weights before training. The *message* is a byte string from which the trained
weights are decoded, given the prior. A shorter message gives a tighter generalization bound. `PACBayesBound`
computes that bound with a `Certifier`, and issues it as a *certificate*.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from torch import Tensor

from nflkit.callbacks.base import Callback, get_callback_classes
from nflkit.certification.certifier import Certifier
from nflkit.compression.codec import Message, read_message


@runtime_checkable
class _ModelCheckpoint(Protocol):
    """The `ModelCheckpoint` of either Lightning package."""

    best_model_path: str
    last_model_path: str
    best_k_models: dict[str, Tensor]


class CompressionCallback(Callback):
    """Base class of the callbacks that encode a module's weights as a message.

    The methods are called in this order:

    1. `attach_to_module`, at the start of the fit.
    2. `start_compression`, before the first step, if the Trainer has a `PACBayesBound`.
    3. `finish_compression`, at the end of the fit. It calls `create_message`, and leaves the decoded weights
       in the module.

    Attributes:
        message: The bytes of `model.nfl`, or None until `finish_compression` sets them.
        prior: Pre-training values of the tensors that the message encodes. `attach_to_module` sets it.
        is_resuming: Whether this fit resumes a checkpoint or an earlier fit, and keeps its prior.
            `attach_to_module` sets it.
        deferred_metrics: The `(metrics, step)` pairs that `defer_metrics` has received.
    """

    requires_unsharded_weights = True
    incompatible_callbacks = get_callback_classes(
        "ModelPruning", "StochasticWeightAveraging", "WeightAveraging"
    )
    incompatibility_reason = "the message cannot encode pruned or averaged weights"
    message: bytes | None = None
    prior: dict[str, Tensor]
    is_resuming = False
    deferred_metrics: Sequence[tuple[dict[str, float], int]] = ()

    def attach_to_module(self, trainer: Any, module: Any) -> None:
        """Set `prior` and `is_resuming`. This method may be called more than once per fit."""
        raise NotImplementedError

    def reject_finders(self, trainer: Any) -> None:
        """Call this after the finders' `on_fit_start`, where `Tuner` ends its fit, so that it still works."""
        self.reject_callbacks(
            trainer,
            get_callback_classes("BatchSizeFinder", "LearningRateFinder"),
            "it restores a checkpoint without the prior, so run it in a separate fit",
        )

    def start_compression(self, trainer: Any, certifier: Certifier) -> None:
        """Receive the certifier after its leak checks, before the first training step."""

    def create_message(self) -> Message:
        """Return the message that encodes the current weights."""
        raise NotImplementedError

    def finish_compression(self, trainer: Any, module: Any) -> bytes:
        """Serialize the message and load its decoded weights into `module`. Later calls only return it."""
        if self.message is None:
            self.message = trainer.strategy.broadcast(self.create_message().to_bytes())
            decoded = read_message(self.message, self.prior)
            trained_weights = self.copy_encoded_weights(module)
            for name, weights in decoded.decode_weights(self.prior).items():
                module.get_parameter(name).data.copy_(weights)
            update_final_checkpoints(trainer, module, trained_weights)
        return self.message

    def copy_encoded_weights(self, module: Any) -> dict[str, Tensor]:
        return {name: module.get_parameter(name).detach().cpu().clone() for name in self.prior}

    def defer_metrics(self, metrics: dict[str, float], step: int) -> None:
        """Keep estimates of the bound until a certificate is issued, since the test data may refute them."""
        self.deferred_metrics = [*self.deferred_metrics, (metrics, step)]


def update_final_checkpoints(trainer: Any, module: Any, final_weights: dict[str, Tensor]) -> None:
    """Write the state of `module` into the checkpoints that were saved after the last training step.

    Args:
        trainer: The Trainer, whose fit has ended.
        module: The module, which holds the decoded weights.
        final_weights: Weights that identify those checkpoints, since a path can be from an earlier fit.
    """
    if trainer.is_global_zero:
        checkpoint_io = trainer.strategy.checkpoint_io
        for path in _list_checkpoint_paths(trainer):
            checkpoint = checkpoint_io.load_checkpoint(path, weights_only=False)
            if checkpoint["global_step"] == trainer.global_step and _has_weights(checkpoint, final_weights):
                checkpoint["state_dict"] = module.state_dict()
                checkpoint_io.save_checkpoint(checkpoint, path)
        checkpoint_io.teardown()  # waits for an asynchronous writer
    trainer.strategy.barrier()


def _list_checkpoint_paths(trainer: Any) -> list[str]:
    """Return the existing files that the Trainer's `ModelCheckpoint` callbacks track."""
    paths = set()
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, _ModelCheckpoint):
            paths.update([callback.best_model_path, callback.last_model_path, *callback.best_k_models])
    existing_paths = [path for path in paths if path and get_filesystem(path).exists(path)]
    # A symbolic link, as from `save_last="link"`, points to another of these paths.
    return sorted(path for path in existing_paths if not Path(path).is_symlink())


def _has_weights(checkpoint: dict[str, Any], weights: dict[str, Tensor]) -> bool:
    state = checkpoint["state_dict"]
    return all(name in state and torch.equal(state[name].cpu(), value) for name, value in weights.items())
