"""The contract of a task whose training step is a function of its batch and its weights."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nflkit import _compat

STATIC_PACKAGES = ("nflkit", "stable_baselines3", "timm", "torch", "torchvision")


class FunctionalTask:
    """A mixin for a LightningModule that splits `training_step` into tensor code and logging.

    `prepare_inputs`, `run_network` and `compute_loss` must neither synchronize with the device nor change
    Python state, because a CUDA graph replays their kernels without running them.

    Attributes:
        label_smoothing: The label smoothing of the loss.
    """

    label_smoothing = 0.0

    def prepare_inputs(self, batch: Any) -> Tensor:
        """Return the network's input, with one row per example."""
        raise NotImplementedError

    def run_network(self, inputs: Tensor) -> Sequence[Tensor]:
        """Return the network's outputs, each with one row per input. The first is the prediction."""
        raise NotImplementedError

    def compute_loss(self, outputs: Sequence[Tensor], batch: Any) -> tuple[Tensor, Tensor]:
        """Return the loss, and a detached vector of metrics for `log_training_metrics`."""
        raise NotImplementedError

    def get_targets(self, batch: Any) -> Tensor | None:
        """Return the targets of the prediction, if the task has any."""
        return None

    def get_target_weights(self, batch: Any) -> Tensor | None:
        """Return the weight that the loss gives each target, or None if all are equal."""
        return None

    def log_training_metrics(self, metrics: Tensor, batch: Any) -> None:
        raise NotImplementedError

    def training_step(self, batch: Any) -> Tensor:
        loss, metrics = self.compute_loss(self.run_network(self.prepare_inputs(batch)), batch)
        self.log_training_metrics(metrics, batch)
        return loss


def is_functional(module: Any) -> bool:
    """Whether the class of `module` inherits `FunctionalTask.training_step` unchanged."""
    return type(module).training_step is FunctionalTask.training_step


def find_custom_code(root: nn.Module) -> str | None:
    """Describe the first submodule of `root` that may run arbitrary Python in a pass, or return None.

    The layers of `STATIC_PACKAGES` are known to depend only on their inputs, weights and mode.
    """
    for name, module in root.named_modules():
        description = f"{name or 'the model'} ({type(module).__name__})"
        if type(module).__module__.partition(".")[0] not in STATIC_PACKAGES:
            return f"{description} is a custom module"
        if "forward" in vars(module) or _compat.is_compiled_in_place(module):
            return f"{description} is already compiled or wrapped"
        if _compat.has_hooks(module):
            return f"{description} has hooks"
    return None
