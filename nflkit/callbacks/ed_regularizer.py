"""The Effective Degree penalty as a callback.

Effective Degree (Zhang et al. 2026) measures how far a network is from a low-degree polynomial. The network
is evaluated at several positions (*nodes*) on a *path* between two examples, and a polynomial with
coefficients `c_k` is fitted to its outputs. The degree is `Σ k·|c_k|`. An *anchored* path takes the two
examples' targets as the values at its endpoints.

The first step is *traced*: its calls are recorded, to infer the network and the targets. If the module is a
`FunctionalTask`, which declares its step as functions of tensors, that result is stored as a *plan*. Later
steps then run untraced, through `sample_penalty`. The steps of other modules stay traced, and use `penalty`.
"""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nflkit.callbacks.base import find_unknown_callback
from nflkit.callbacks.regularizer import Regularizer
from nflkit.callbacks.steps.wrapper import get_wrapped_step
from nflkit.capture.loss import PenaltyInputs, PenaltyPlan, get_path_targets
from nflkit.capture.planning import create_penalty_plan
from nflkit.functional.degree_penalty import DegreePenalty
from nflkit.functional.polynomial_fit import Basis
from nflkit.functional.readout import Outputs
from nflkit.functional.schedule import PenaltySchedule
from nflkit.tracing.overfitting import OverfittingTracker
from nflkit.tracing.step import NetworkArgument, Step, TracingOverrides
from nflkit.tracing.step_degree import (
    SEED_KEY,
    PathArgument,
    StepDegreePenalty,
    WeightArgument,
    resolve_path_argument,
)

# A child of Lightning's logger, so that its records go to the same handlers as Lightning's.
log = logging.getLogger("lightning.pytorch.nflkit")

ZERO_WEIGHT_MESSAGE = "EDRegularizer: the weight %s at 0, because %s. Pass a number as weight to override."


class EDRegularizer(Regularizer):
    """Penalizes the Effective Degree of the network along paths between the examples of each batch.

    Args:
        weight: Coefficient of the penalty in the loss, finite and at least 0. The penalty is summed over
            classes whereas the paper averages, so the paper's λ equals `weight * num_classes`. "auto" sets it
            in each epoch from how much the network can have memorized, and leaves it at 0 unless an image
            classifier overfits. The coefficient in effect is logged as `penalty/ed_weight`.
        num_paths: Number of paths per batch (int) or fraction of the batch size (float), greater than 0. The
            paper uses 0.5.
        num_nodes: Number of nodes per path, at least 3. It includes anchored endpoints, which need no forward
            pass.
        max_degree: Degree of the fitted polynomial, from 1 to `num_nodes - 1`. Defaults to `min(num_nodes -
            1, 40)`.
        path: How a path runs between two examples: "linear" blends them, and "box" grows a rectangle of one
            image inside the other. "auto" is "box" for image classification with `weight="auto"`, and
            otherwise "linear".
        anchor: Whether to use the targets as the values at the endpoints of each path. By default, this is
            done if the targets are class labels.
        start: Fraction of training before the penalty begins, in [0, 1).
        ramp: Fraction of training over which the weight then rises from 0, in [0, 1].
        normalized: Whether to divide each path's `Σ k·|c_k|` by `Σ |c_k|`.
        basis: Polynomial basis of the fit, "chebyshev" or "legendre".
        random_nodes: Whether to sample new nodes for each path instead of using the Chebyshev nodes.
        components: Number of principal components of each path's outputs to keep, at least 1. None keeps the
            outputs unprojected.
        network: Name of a submodule, or a function of the module and the batch that returns the predictions.
            By default, the network is inferred from the trace.
        layer: Name of the submodule whose output is used instead of the input. By default, all embedding
            layers are used.
        outputs: Interpretation of the predictions: "softmax", "sigmoid", "probabilities" or "identity". By
            default, it is inferred from the step's loss.

    Raises:
        SettingError: If an argument is out of range or, during `fit`, `path` is "box" without images.
        UnsupportedModelError: During `fit`, if the network cannot be inferred, or `anchor` is True and no
            targets are found.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, EDRegularizer, ImageData
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[EDRegularizer(weight=0.5)], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> bool(trainer.callback_metrics["penalty/ed"] > 0)
        True
    """

    stored_name = SEED_KEY
    has_penalty = True

    def __init__(
        self,
        weight: WeightArgument = "auto",
        num_paths: int | float = DegreePenalty.num_paths,
        num_nodes: int = DegreePenalty.num_nodes,
        max_degree: int | None = None,
        *,
        path: PathArgument = "auto",
        anchor: bool | None = None,
        start: float = PenaltySchedule.start,
        ramp: float = PenaltySchedule.ramp,
        normalized: bool = False,
        basis: Basis = "chebyshev",
        random_nodes: bool = True,
        components: int | None = None,
        network: NetworkArgument = None,
        layer: str | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        self.path = resolve_path_argument(path, weight)
        self._tracker = OverfittingTracker()
        super().__init__(weight, start, ramp, network, layer, outputs)  # type: ignore[arg-type]
        self.degree_penalty = DegreePenalty(
            num_paths=num_paths,
            num_nodes=num_nodes,
            max_degree=max_degree,
            normalized=normalized,
            basis=basis,
            random_nodes=random_nodes,
            components=components,
        )
        self.anchor = anchor

    @property
    def has_functional_form(self) -> bool:  # type: ignore[override]
        return self._plan is not None

    @property
    def _step_penalty(self) -> StepDegreePenalty:
        return StepDegreePenalty(self.degree_penalty, self.anchor, self.path)

    @property
    def _is_adaptive(self) -> bool:
        return self.weight == "auto"

    def _reset_state(self) -> None:
        super()._reset_state()
        self._plan: PenaltyPlan | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.current_epoch == 0:  # a later fit of the same Trainer continues
            self._tracker = OverfittingTracker()

    def _create_schedule(self) -> PenaltySchedule:
        if self._is_adaptive:
            return PenaltySchedule(self._tracker.weight, self.start, self.ramp)
        return super()._create_schedule()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning refuses two callbacks of one class if they override `state_dict`.
        if self._is_adaptive:
            checkpoint[self._get_checkpoint_key(trainer)] = self._tracker.state_dict()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(self._get_checkpoint_key(trainer))
        if state is not None:
            self._tracker.load_state_dict(state)

    def _get_checkpoint_key(self, trainer: Any) -> str:
        """Return a key that distinguishes this callback from the Trainer's other `EDRegularizer`s."""
        regularizers = [callback for callback in trainer.callbacks if isinstance(callback, EDRegularizer)]
        return f"adaptive_ed_weight/{regularizers.index(self)}"

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        """Update the adaptive weight at the start of an epoch, and log the current coefficient."""
        # `lr_find` skips `on_train_start`, and its epochs are not part of the training.
        if self._is_adaptive and self._total_batches is not None:
            parameters = _iterate_optimized_parameters(trainer)
            is_truncated = isinstance(trainer.limit_train_batches, int) or trainer.limit_train_batches < 1
            is_new_epoch = self._tracker.start_batch(
                trainer.current_epoch, batch_idx, parameters, trainer.world_size, is_truncated
            )
            if is_new_epoch:
                # Sharded modules communicate in each pass, so all processes must make the same passes.
                adaptive = self._tracker.adaptive
                adaptive.weight = trainer.strategy.broadcast(adaptive.weight)
        if self.active:
            self._log_value(pl_module, f"penalty/{self.name}_weight", self.get_current_weight(trainer))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        tracker = self._tracker
        if (
            self._is_adaptive
            and not (tracker.has_risen or tracker.zero_weight_reason)
            and trainer.is_global_zero
        ):
            log.info(ZERO_WEIGHT_MESSAGE, "stayed", tracker.adaptive.limiting_factor)

    def _needs_trace(self, trainer: Any) -> bool:
        return self._needs_penalty(trainer) or self.needs_predictions

    @property
    def needs_predictions(self) -> bool:  # type: ignore[override]
        return self._is_adaptive and self._tracker.needs_step

    def _transform_loss(self, step: Step, loss: Tensor) -> Tensor:
        """Record the step for the adaptive weight if it needs this batch, and then add the penalty."""
        if self.needs_predictions:
            seed = self.get_batch_seed(step.module.trainer)
            self._evaluator.call_isolated(self._tracker.record_step, step, loss, seed)
        return super()._transform_loss(step, loss)

    def record_predictions(self, module: Any, batch: Any, predictions: Tensor) -> None:
        assert self._plan is not None
        inputs = module.prepare_inputs(batch)
        targets = get_path_targets(module, batch)
        self._tracker.record_tensors([inputs], predictions, len(inputs), self._plan.readout, targets)

    def sample_penalty(self, module: Any, batch: Any) -> PenaltyInputs | None:
        """Sample this batch's paths for an untraced step. Return None at weight 0 or for one example."""
        assert self._plan is not None
        weight = self.get_current_weight(module.trainer)
        batch_size = len(batch[0])
        if not weight or batch_size < 2:
            return None
        generator = torch.Generator().manual_seed(self.get_batch_seed(module.trainer))
        sample = self._plan.degree_penalty.sample_paths(batch_size, self._plan.anchored, generator)
        return PenaltyInputs(self._plan, sample, torch.tensor(weight))

    def _create_plan(self, step: Step) -> PenaltyPlan | None:
        """Return a plan for running later steps untraced, if `step` matches its task's functional form."""
        # A plan computes this class's penalty directly, so it would ignore a subclass's override.
        has_default_penalty = type(self).penalty is EDRegularizer.penalty
        if not has_default_penalty or self.tracing_overrides != TracingOverrides():
            return None
        if self._evaluator.disable_noise or self._evaluator.is_checkpointed or step.size < 2:
            return None
        return create_penalty_plan(
            step,
            self._step_penalty,
            accepts_custom_code=get_wrapped_step(step.module).accepts_custom_code,
            has_unknown_callback=find_unknown_callback(step.module.trainer) is not None,
        )

    def penalty(self, step: Step) -> Tensor:
        return self._step_penalty(step)

    def on_first_penalty(self, step: Step) -> None:
        """Create the plan for later steps, and log what was inferred from the trace."""
        self._plan = self._create_plan(step)
        if not step.module.trainer.is_global_zero:
            return
        anchoring = "anchored to the targets" if self._step_penalty.is_anchored(step) else "unanchored"
        shape = "box" if self._step_penalty.has_box_paths(step) else "linear"
        log.info("EDRegularizer: %s, %s, on %s paths.", step.format_description(), anchoring, shape)
        if self._is_adaptive and self._tracker.zero_weight_reason is not None:
            log.warning(ZERO_WEIGHT_MESSAGE, "stays", self._tracker.zero_weight_reason)


def _iterate_optimized_parameters(trainer: Any) -> Iterator[Tensor]:
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]
