"""The callback base class for both Lightning packages, and predicates on the Trainer's state."""

from typing import Any, ClassVar

import lightning.pytorch
from lightning_utilities.core import rank_zero

from nflkit.exceptions import UnsupportedModelError

# Importing either Lightning package replaces `rank_zero.log`, so restore it after the import.
_logger = rank_zero.log
import pytorch_lightning  # noqa: E402

rank_zero.log = _logger

_PACKAGES: tuple[Any, ...] = (lightning.pytorch, pytorch_lightning)


def get_callback_classes(*names: str) -> tuple[type, ...]:
    """Return the callback classes with these names from both Lightning packages."""
    return tuple(getattr(package.callbacks, name) for package in _PACKAGES for name in names)


TIMER_CLASSES = get_callback_classes("Timer")
_PASSIVE_CALLBACK_CLASSES = get_callback_classes(
    "DeviceStatsMonitor",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "Timer",
)
SHARDING_STRATEGY_CLASSES = tuple(
    getattr(package.strategies, name)
    for package in _PACKAGES
    for name in ("DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")
)


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback that the Trainers of both `lightning.pytorch` and `pytorch_lightning` accept.

    The two packages define unrelated `Trainer` and `LightningModule` classes, so the hooks of this class and
    of its subclasses annotate them as `Any`.

    Attributes:
        active: Whether the callback has any effect with its settings.
        incompatible_callbacks: Classes of the callbacks beside which `fit` is refused.
        incompatibility_reason: The clause that explains such a refusal.
        requires_unsharded_weights: Whether `fit` is refused under a strategy that shards the weights.
        stored_name: The name in checkpoint keys, seeds and metric names, which survives a class's renaming.
    """

    active = True
    incompatible_callbacks: ClassVar[tuple[type, ...]] = ()
    incompatibility_reason: ClassVar[str] = ""
    requires_unsharded_weights = False
    stored_name: ClassVar[str]

    @property
    def state_key(self) -> str:
        """The checkpoint key. `stored_name` is not inherited, so a subclass has a key of its own."""
        return vars(type(self)).get("stored_name", super().state_key)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if self.active:
            self.reject_callbacks(trainer, self.incompatible_callbacks, self.incompatibility_reason)
        if self.requires_unsharded_weights and is_sharded(trainer):
            raise UnsupportedModelError(
                f"{type(self).__name__} needs whole weights in each process, but "
                f"{type(trainer.strategy).__name__} shards them. Use strategy='ddp'."
            )

    def reject_callbacks(self, trainer: Any, classes: tuple[type, ...], reason: str) -> None:
        """Raise `UnsupportedModelError` with `reason` if another callback is an instance of `classes`."""
        for callback in trainer.callbacks:
            if callback is not self and isinstance(callback, classes):
                raise UnsupportedModelError(
                    f"{type(self).__name__} cannot be combined with {type(callback).__name__}: {reason}. "
                    "Remove one of them from the Trainer's callbacks."
                )


def is_sharded(trainer: Any) -> bool:
    return isinstance(trainer.strategy, SHARDING_STRATEGY_CLASSES)


def find_callback(trainer: Any, classes: type | tuple[type, ...]) -> Any:
    """Return the Trainer's first callback that is an instance of `classes`, or None."""
    return next((callback for callback in trainer.callbacks if isinstance(callback, classes)), None)


def find_unknown_callback(trainer: Any) -> Any:
    """Return the first callback that might change the network's modes or layers during a fit, or None."""
    for callback in trainer.callbacks:
        callback_class = type(callback)
        if (
            not callback_class.__module__.startswith("nflkit.")
            and callback_class not in _PASSIVE_CALLBACK_CLASSES
        ):
            return callback
    return None


def is_last_epoch(trainer: lightning.pytorch.Trainer) -> bool:
    """Whether training ends after the current epoch, at a limit or by early stopping."""
    has_reached_limit = (
        trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
    )
    return has_reached_limit or trainer.should_stop


def is_measurement_epoch(trainer: lightning.pytorch.Trainer, every_n_epochs: int) -> bool:
    return (trainer.current_epoch + 1) % every_n_epochs == 0 or is_last_epoch(trainer)
