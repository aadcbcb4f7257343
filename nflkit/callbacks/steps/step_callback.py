"""The base class of callbacks that modify the training step. `wrapper.py` defines the step modes."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from nflkit.callbacks.base import Callback
from nflkit.callbacks.steps.wrapper import LossTransform, install_wrapper, remove_wrapper
from nflkit.capture.loss import PenaltyInputs
from nflkit.exceptions import UnsupportedModelError
from nflkit.tracing.penalty import derive_batch_seed
from nflkit.tracing.tracer import Tracer
from nflkit.utils.random import fork_torch_rng

MAX_UNMODIFIED_BATCH_COUNT = 100


class StepCallback(Callback):
    """A callback that modifies the training step.

    In every mode, `wrap_step` encloses the step, and that of the last callback is outermost. Within it, the
    hooks are called in this order:

    - Functional: `sample_penalty`, the loss, `record_predictions`, `log_penalty`. Only the callback that
      `has_penalty` receives these calls.
    - Automatic: `before_step`, `training_step`, then the transform that `before_step` returned.
    - Manual: `before_step`, then for each `manual_backward` the transform, the backward pass, and
      `before_step` again.

    Attributes:
        has_functional_form: Whether this callback allows the functional mode.
        has_penalty: Whether it implements `sample_penalty`. The functional mode allows one such callback.
        needs_predictions: Whether to call `record_predictions` for the current step.
        has_modified_step: Whether it has modified a step in this fit. `setup` clears it and subclasses set
            it. If training proceeds while it is False, the callback raises `UnsupportedModelError`.
    """

    has_functional_form = False
    has_penalty = False
    needs_predictions = False
    has_modified_step = False
    _unmodified_batch_count = 0

    def before_step(self, module: Any, tracer: Tracer) -> LossTransform | None:
        """Configure `tracer`, and return a function to apply to the step's loss, or None."""
        return None

    def sample_penalty(self, module: Any, batch: Any) -> PenaltyInputs | None:
        """Return the inputs of this batch's penalty for an untraced step, or None if it has no penalty."""
        return None

    def record_predictions(self, module: Any, batch: Any, predictions: Tensor) -> None:
        """Receive the detached predictions of an untraced step, if `needs_predictions` is True."""

    def log_penalty(self, module: Any, penalty: Tensor) -> None:
        """Log the penalty that was computed from the result of `sample_penalty`."""

    def wrap_step(self, module: Any, run: Callable[[Any], Any], batch: Any) -> Any:
        """Return the step's output. `run(batch)` runs the step, and may be called more than once."""
        return run(batch)

    @property
    def seed_key(self) -> str:
        """The string that distinguishes this callback's random stream from those of other callbacks."""
        # `stored_name` is deliberately not inherited, so that a subclass has its own random stream.
        return vars(type(self)).get("stored_name", type(self).__name__)

    def get_batch_seed(self, trainer: Any) -> int:
        batch_index = trainer.fit_loop.epoch_loop.total_batch_idx
        return derive_batch_seed(self.seed_key, trainer.global_rank, batch_index)

    def fork_batch_rng(self, module: Any) -> Any:
        """Seed torch's generators for this batch within the block, and restore their state afterwards."""
        return fork_torch_rng(self.get_batch_seed(module.trainer), module.device)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit" or not self.active:
            return
        self.has_modified_step = False
        self._unmodified_batch_count = 0
        wrapper = install_wrapper(pl_module)
        if self not in wrapper.callbacks:
            wrapper.callbacks.append(self)

    @property
    def _is_awaiting_loss(self) -> bool:
        return self.active and not self.has_modified_step

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._is_awaiting_loss and any(parameter.grad is not None for parameter in pl_module.parameters()):
            self._raise_missing_loss_error()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # An optimizer that Lightning does not manage steps without a hook. Allow a few skipped batches.
        if not self._is_awaiting_loss:
            return
        self._unmodified_batch_count += 1
        if self._unmodified_batch_count >= min(MAX_UNMODIFIED_BATCH_COUNT, trainer.num_training_batches):
            self._raise_missing_loss_error()

    def _raise_missing_loss_error(self) -> NoReturn:
        raise UnsupportedModelError(
            f"{type(self).__name__} received no loss. Return the loss from training_step or, under manual "
            "optimization, pass it to self.manual_backward."
        )

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        remove_wrapper(pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
