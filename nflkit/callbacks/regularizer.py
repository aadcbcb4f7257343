"""The base class of callbacks that add a penalty to a module's loss.

The calls that `training_step` makes are recorded (*traced*), to infer its network, prediction and targets.
The hooks of `Regularizer` run in this order:

1. `setup` resets the state, and `on_train_start` reads the length of training for the schedule.
2. `before_step` creates a `Step`, unless this batch needs no trace.
3. `_transform_loss` receives the step's loss, calls `penalty`, logs the result and adds it.
4. `on_first_penalty` is called within the first `_transform_loss` of a fit.
"""

import re
import warnings
from functools import partial
from typing import Any

from torch import Tensor

from nflkit import _compat
from nflkit.callbacks.base import TIMER_CLASSES
from nflkit.callbacks.steps.step_callback import StepCallback
from nflkit.callbacks.steps.wrapper import LossTransform
from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.readout import Outputs
from nflkit.functional.schedule import PenaltySchedule
from nflkit.tracing.penalty import PenaltyEvaluator
from nflkit.tracing.step import NetworkArgument, Step, TracingOverrides
from nflkit.tracing.tracer import Tracer
from nflkit.utils.pytree import collect_leaf_tensors


class Regularizer(StepCallback):
    """Adds `weight * self.penalty(step)` to the loss of any LightningModule. Subclasses implement `penalty`.

    Args:
        weight: Coefficient of the penalty in the loss, finite and at least 0. With 0, training is identical
            to training without the callback.
        start: Fraction of training before the penalty begins, in [0, 1).
        ramp: Fraction of training over which the weight then rises from 0 along a quarter sine, in [0, 1]. If
            the length of training is unknown or it may stop early, the penalty starts immediately and the
            ramp takes at most 500 batches.
        network: Name of a submodule, or a function of the module and the batch that returns the predictions.
            By default, the network is inferred from the trace.
        layer: Name of the submodule whose output is used instead of the input. By default, all embedding
            layers are used.
        outputs: Interpretation of the predictions: "softmax", "sigmoid", "probabilities" or "identity". By
            default, it is inferred from the step's loss.

    Raises:
        SettingError: If an argument is out of range.
        UnsupportedModelError: During `fit`, if the step has no loss or no network that the penalty can use.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, ImageData, Regularizer
        >>> class LogitNorm(Regularizer):
        ...     def penalty(self, step):
        ...         return step.outputs.square().mean()
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[LogitNorm(weight=0.1)], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> bool(trainer.callback_metrics["penalty/logit_norm"] > 0)
        True
    """

    def __init__(
        self,
        weight: float = 1.0,
        start: float = 0.0,
        ramp: float = 0.0,
        network: NetworkArgument = None,
        layer: str | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        self.weight = weight
        self.start = start
        self.ramp = ramp
        self.tracing_overrides = TracingOverrides(network, layer, outputs)
        self._reset_state()
        self._create_schedule()  # validates weight, start and ramp
        self.active = weight != 0

    def penalty(self, step: Step) -> Tensor:
        """Compute the penalty for one training step.

        Forward passes in this method run without dropout and do not update running statistics. torch's random
        numbers come from a separate stream.

        Args:
            step: The traced step, with its inputs, outputs, targets and network.

        Returns:
            A scalar tensor that requires grad.
        """
        raise NotImplementedError

    def on_first_penalty(self, step: Step) -> None:
        """Run once per fit, after the first penalty is computed. Subclasses may override it."""

    @property
    def name(self) -> str:
        """The name in the metric key. For example, `JacobianRegularizer` logs `penalty/jacobian`."""
        base_name = self.seed_key.removesuffix("Regularizer") or "penalty"
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", base_name).lower()

    def _create_schedule(self) -> PenaltySchedule:
        """Validate and return the schedule for the current values of `weight`, `start` and `ramp`."""
        return PenaltySchedule(self.weight, self.start, self.ramp)

    def _reset_state(self) -> None:
        self._total_batches: float | None = None  # None until training starts
        self._may_end_early = False
        self._evaluator = PenaltyEvaluator(type(self).__name__)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._reset_state()  # `lr_find` skips `on_train_start`, so it uses the full weight

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluator.restore_model()
        super().teardown(trainer, pl_module, stage)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._total_batches = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
        self._may_end_early = _may_end_early(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        has_weight = self._create_schedule().weight > 0
        if self.has_modified_step and has_weight and not self.get_current_weight(trainer):
            warnings.warn(
                f"Training ended before the penalty of {type(self).__name__} began at start={self.start}. "
                "Decrease start.",
                stacklevel=1,
            )

    def get_current_weight(self, trainer: Any) -> float:
        """Return the scheduled coefficient for the current batch, or the full one before training starts."""
        if self._total_batches is None:
            return self._create_schedule().weight
        batch_index = trainer.fit_loop.epoch_loop.total_batch_idx
        return self._create_schedule().get_weight(batch_index, self._total_batches, self._may_end_early)

    def before_step(self, module: Any, tracer: Tracer) -> LossTransform | None:
        if not self._needs_trace(module.trainer):
            return None
        return partial(
            self._transform_loss, Step(tracer, self.tracing_overrides, self._evaluator.disable_noise)
        )

    def _needs_penalty(self, trainer: Any) -> bool:
        # Compute the first batch's penalty even at weight 0, so that an unsupported setup fails early.
        return not self.has_modified_step or self.get_current_weight(trainer) > 0

    def _needs_trace(self, trainer: Any) -> bool:
        return self._needs_penalty(trainer)

    def _transform_loss(self, step: Step, loss: Tensor) -> Tensor:
        """Return `loss` plus the weighted penalty. On the first step, also validate the setup."""
        module = step.module
        if not self._needs_penalty(module.trainer):
            return loss
        is_first_step = not self.has_modified_step
        if is_first_step:
            self._check_optimizers(module, loss)
        seed = self.get_batch_seed(module.trainer)
        penalty = self._evaluator.compute_penalty(self.penalty, step, loss, seed, module.trainer.world_size)
        self.log_penalty(module, penalty.detach())
        if is_first_step:
            self.on_first_penalty(step)
            self.has_modified_step = True
        weight = self.get_current_weight(module.trainer)
        return loss + weight * penalty if weight else loss

    def log_penalty(self, module: Any, penalty: Tensor) -> None:
        self._log_value(module, f"penalty/{self.name}", penalty)

    def _log_value(self, module: Any, key: str, value: Tensor | float) -> None:
        """Log a value of this step. `log` costs as much as a small penalty, so unread values are skipped."""
        trainer = module.trainer
        if not self.has_modified_step or trainer.is_last_batch or _compat.is_logging_step(trainer):
            module.log(key, value, on_step=True, on_epoch=False, batch_size=1)

    def _check_optimizers(self, module: Any, loss: Tensor) -> None:
        """Reject several optimizers with separate losses, as in a GAN, where the penalized one is unclear."""
        optimizers = module.trainer.optimizers
        if module.automatic_optimization or len(optimizers) < 2:
            return
        reachable_ids = {id(leaf) for leaf in collect_leaf_tensors(loss)}
        for index, optimizer in enumerate(optimizers):
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if reachable_ids.isdisjoint(map(id, parameters)):
                raise UnsupportedModelError(
                    f"{type(self).__name__} does not support several optimizers with separate losses, and "
                    f"the first loss reaches no parameter of optimizer {index}. Add the penalty to the "
                    "intended loss explicitly, as with nflkit.ed_loss(network, inputs)."
                )


def _may_end_early(trainer: Any) -> bool:
    """Whether training may stop well before `estimated_stepping_batches`."""
    has_default_length = _compat.has_default_length(trainer)
    has_timer = any(isinstance(callback, TIMER_CLASSES) for callback in trainer.callbacks)
    return has_default_length or has_timer or bool(trainer.early_stopping_callbacks)
