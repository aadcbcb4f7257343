"""The Effective Degree penalty for training loops without a Trainer.

Effective Degree (Zhang et al. 2026) measures how far a network is from a low-degree polynomial. The network
is evaluated at several positions (*nodes*) on a *path* between two examples, and a polynomial with
coefficients `c_k` is fitted to its outputs. The degree is `Σ k·|c_k|`. An *anchored* path takes the two
examples' targets as the values at its endpoints.

The calls that the loss function makes are recorded (*traced*), and those that produce the prediction are
repeated (*replayed*) at the nodes. The loss function itself runs once per batch.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed, nn

from nflkit.functional.degree_penalty import DegreePenalty
from nflkit.functional.polynomial_fit import Basis
from nflkit.functional.readout import Outputs
from nflkit.functional.schedule import PenaltySchedule
from nflkit.tracing.overfitting import OverfittingTracker
from nflkit.tracing.penalty import PenaltyEvaluator, derive_batch_seed
from nflkit.tracing.step import NetworkArgument, Step, TracingOverrides
from nflkit.tracing.step_degree import (
    SEED_KEY,
    PathArgument,
    StepDegreePenalty,
    WeightArgument,
    resolve_path_argument,
)
from nflkit.tracing.tracer import Tracer
from nflkit.utils.validation import require

ZERO_WEIGHT_WARNING = "The weight stays at 0, because {}. To penalize anyway, pass a number as weight."


class EDRegularizedLoss:
    """Adds the scheduled Effective Degree penalty to a loss function, for a plain PyTorch or Fabric loop.

    It traces `loss_fn` as `EDRegularizer` traces `training_step`, and infers the same network, anchors and
    regression scale. With equal seeds, both sample the same paths.

    Args:
        model: Module that contains all trained parameters, without a Fabric or DDP wrapper.
        loss_fn: Function that maps a batch to the task loss. It may call `model` through a wrapper.
        total_batches: Number of batches in all epochs, at least 1. If None, the penalty starts immediately
            and its ramp takes 500 batches.
        weight: Coefficient of the penalty in the loss, finite and at least 0, or "auto" to set it in each
            epoch from how much the network can have memorized.
        batches_per_epoch: Number of batches in one epoch, at least 1. It is required for `weight="auto"`.
        path: "linear", "box" or "auto", which is "box" for image classification with `weight="auto"`.
        start: Fraction of training before the penalty begins, in [0, 1).
        ramp: Fraction of training over which the weight then rises from 0, in [0, 1].
        anchor: Whether to use the targets as the values at the endpoints of each path. By default, this is
            done if the targets are class labels.
        num_paths: Number of paths per batch (int) or fraction of the batch size (float), greater than 0.
        num_nodes: Number of nodes per path, at least 3. It includes anchored endpoints, which need no forward
            pass.
        max_degree: Degree of the fitted polynomial, from 1 to `num_nodes - 1`. Defaults to `min(num_nodes -
            1, 40)`.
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

    Attributes:
        last_penalty: The detached, unweighted penalty of the latest call, or None if that call computed none.
        last_weight: The coefficient of the penalty in the latest call.

    Raises:
        SettingError: If an argument is out of range.

    Examples:
        >>> import torch
        >>> from nflkit import EDRegularizedLoss
        >>> model = torch.nn.Linear(5, 3)
        >>> def compute_loss(batch):
        ...     return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        >>> regularized_loss = EDRegularizedLoss(model, compute_loss, total_batches=100, weight=0.8)
        >>> batch = torch.randn(16, 5), torch.randint(3, (16,))
        >>> bool(regularized_loss(batch, batch_index=50) > compute_loss(batch))
        True
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Tensor],
        total_batches: int | None,
        weight: WeightArgument = "auto",
        *,
        batches_per_epoch: int | None = None,
        path: PathArgument = "auto",
        start: float = PenaltySchedule.start,
        ramp: float = PenaltySchedule.ramp,
        anchor: bool | None = None,
        num_paths: int | float = DegreePenalty.num_paths,
        num_nodes: int = DegreePenalty.num_nodes,
        max_degree: int | None = None,
        normalized: bool = False,
        basis: Basis = "chebyshev",
        random_nodes: bool = True,
        components: int | None = None,
        network: NetworkArgument = None,
        layer: str | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        require(
            total_batches is None or total_batches > 0,
            "total_batches",
            f"must be at least 1 or None, got {total_batches}.",
        )
        path = resolve_path_argument(path, weight)
        require(
            weight != "auto" or (batches_per_epoch is not None and batches_per_epoch > 0),
            "batches_per_epoch",
            f'must be at least 1 if weight is "auto", got {batches_per_epoch}.',
        )
        self.model = model
        self.loss_fn = loss_fn
        self.total_batches = total_batches
        self.batches_per_epoch = batches_per_epoch
        self.schedule = PenaltySchedule(0.0 if weight == "auto" else weight, start, ramp)
        self.last_weight = 0.0
        self._tracker = OverfittingTracker() if weight == "auto" else None
        self.last_penalty: Tensor | None = None
        degree_penalty = DegreePenalty(
            num_paths=num_paths,
            num_nodes=num_nodes,
            max_degree=max_degree,
            normalized=normalized,
            basis=basis,
            random_nodes=random_nodes,
            components=components,
        )
        self._step_penalty = StepDegreePenalty(degree_penalty, anchor, path)
        self._overrides = TracingOverrides(network, layer, outputs)
        self._evaluator = PenaltyEvaluator(type(self).__name__)

    def __call__(self, batch: Any, batch_index: int) -> Tensor:
        """Compute the regularized loss of one batch. With gradients disabled, it has no penalty.

        Args:
            batch: Argument of `loss_fn`, on the model's device.
            batch_index: Number of batches before this one, over all epochs. It sets the weight and the seed.

        Returns:
            `loss_fn(batch)` plus the penalty times its scheduled weight.

        Raises:
            UnsupportedModelError: If the network cannot be inferred or replayed.
        """
        evaluator = self._evaluator
        evaluator.restore_model()
        self.last_penalty = None
        self.last_weight = 0.0
        is_disabled = self._tracker is None and not self.schedule.weight
        if is_disabled or not torch.is_grad_enabled():
            return self.loss_fn(batch)

        is_distributed = distributed.is_available() and distributed.is_initialized()
        world_size = distributed.get_world_size() if is_distributed else 1
        self.last_weight = self._update_weight(batch_index, world_size)
        # Compute the first batch's penalty even at weight 0, so that an unsupported model fails early.
        needs_penalty = self.last_weight > 0 or not evaluator.is_validated
        needs_tracking = self._tracker is not None and self._tracker.needs_step
        if not (needs_penalty or needs_tracking):
            return self.loss_fn(batch)

        tracer = Tracer(self.model, batch)
        step = Step(tracer, self._overrides, evaluator.disable_noise)
        with tracer.record_step():
            loss = self.loss_fn(batch)
        seed = derive_batch_seed(SEED_KEY, distributed.get_rank() if is_distributed else 0, batch_index)
        if self._tracker is not None and self._tracker.needs_step:
            evaluator.call_isolated(self._tracker.record_step, step, loss, seed)
            if self._tracker.zero_weight_reason is not None:
                warnings.warn(ZERO_WEIGHT_WARNING.format(self._tracker.zero_weight_reason), stacklevel=2)
        if not needs_penalty:
            return loss
        penalty = evaluator.compute_penalty(self._step_penalty, step, loss, seed, world_size)
        self.last_penalty = penalty.detach()
        return loss + self.last_weight * penalty if self.last_weight else loss

    def _update_weight(self, batch_index: int, world_size: int) -> float:
        """Advance the adaptive weight, if any, to `batch_index`, and return the scheduled coefficient."""
        if self._tracker is not None and self.batches_per_epoch is not None:
            epoch_index, index_in_epoch = divmod(batch_index, self.batches_per_epoch)
            self._tracker.start_batch(epoch_index, index_in_epoch, self.model.parameters(), world_size)
            self.schedule = replace(self.schedule, weight=self._tracker.weight)
        return self.schedule.get_weight(batch_index, self.total_batches)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of `weight="auto"`, to be saved with the model. A fixed weight has none."""
        return {} if self._tracker is None else self._tracker.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        if self._tracker is not None:
            self._tracker.load_state_dict(state)
