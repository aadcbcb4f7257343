"""The optimizer and learning-rate schedule that the tasks share."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch import nn, optim

from nflkit import _compat
from nflkit.utils.precision import get_gradient_scaler
from nflkit.utils.validation import require

OptimizerName = Literal["adamw", "sgd"]
SGD_MOMENTUM = 0.9


def check_schedule(lr: float, weight_decay: float, warmup: float) -> None:
    require(lr >= 0, "lr", f"must be at least 0, got {lr}.")
    require(weight_decay >= 0, "weight_decay", f"must be at least 0, got {weight_decay}.")
    require(0 <= warmup <= 1, "warmup", f"must be a fraction of the training steps in [0, 1], got {warmup}.")


def compute_warmup_cosine_factor(step: int, total: float, warmup: float) -> float:
    """Return the learning rate factor: linear warmup over `warmup * total` steps, then cosine decay to 0."""
    warmup_step_count = math.floor(warmup * total)
    if step < warmup_step_count:
        return (step + 1) / warmup_step_count
    decay_step_count = max(1, total - warmup_step_count)
    decay_progress = min(1, (step - warmup_step_count) / decay_step_count)
    return (1 + math.cos(math.pi * decay_progress)) / 2


def create_fused_optimizer(
    trainer: Trainer,
    optimizer_class: Callable[..., optim.Optimizer],
    groups: Any,
    clips_gradients: bool,
    **options: Any,
) -> optim.Optimizer:
    """Create the optimizer with its fused kernel, unless a gradient scaler rules that out.

    With a scaler, Lightning cannot clip for a fused optimizer, and fused SGD is left with uninitialized
    momentum if its first step is skipped.

    Args:
        trainer: The Trainer, whose precision determines whether there is a scaler.
        optimizer_class: An optimizer class that accepts `fused`.
        groups: The parameters or parameter groups.
        clips_gradients: Whether gradients are clipped before each step.
        options: Further arguments of `optimizer_class`.
    """
    if get_gradient_scaler(trainer) is not None:
        can_fuse = not clips_gradients and optimizer_class is not optim.SGD
        return optimizer_class(groups, fused=True if can_fuse else None, **options)
    optimizer = optimizer_class(groups, fused=True, **options)
    _compat.disable_fused_unscaling(optimizer)
    return optimizer


def create_optimizer_and_scheduler(
    trainer: Trainer,
    parameters: Iterable[nn.Parameter],
    optimizer_name: OptimizerName,
    lr: float,
    weight_decay: float = 0.0,
    warmup: float = 0.0,
    lr_overrides: Mapping[nn.Parameter, float] = {},
) -> Any:
    """Create the return value of `configure_optimizers`.

    Args:
        trainer: The Trainer, which determines the number of steps.
        parameters: The parameters. Those that do not require grad are omitted.
        optimizer_name: "sgd", with momentum 0.9, or "adamw", which does not decay one-dimensional parameters.
        lr: Peak learning rate.
        weight_decay: Weight decay coefficient.
        warmup: Fraction of the steps with linear warmup, which cosine decay follows.
        lr_overrides: Learning rates that replace `lr` for individual parameters.

    Returns:
        The optimizer with a per-step scheduler, or the optimizer alone if the number of steps is unknown.
    """
    groups = _group_parameters(parameters, optimizer_name, lr, weight_decay, lr_overrides)
    clips_gradients = bool(trainer.gradient_clip_val)
    if optimizer_name == "sgd":
        optimizer = create_fused_optimizer(
            trainer, optim.SGD, groups, clips_gradients, lr=lr, momentum=SGD_MOMENTUM
        )
    else:
        optimizer = create_fused_optimizer(trainer, optim.AdamW, groups, clips_gradients, lr=lr)

    step_count = trainer.estimated_stepping_batches
    if not 0 < step_count < math.inf:
        return optimizer
    scheduler = optim.lr_scheduler.LambdaLR(
        optimizer, partial(compute_warmup_cosine_factor, total=step_count, warmup=warmup)
    )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _group_parameters(
    parameters: Iterable[nn.Parameter],
    optimizer_name: OptimizerName,
    lr: float,
    weight_decay: float,
    lr_overrides: Mapping[nn.Parameter, float],
) -> list[dict[str, Any]]:
    """Return one parameter group per pair of learning rate and weight decay, the decayed ones first."""

    def is_exempt_from_decay(parameter: nn.Parameter) -> bool:
        return optimizer_name == "adamw" and parameter.ndim <= 1

    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for parameter in sorted(trainable, key=is_exempt_from_decay):
        group_lr = lr_overrides.get(parameter, lr)
        decay = 0.0 if is_exempt_from_decay(parameter) else weight_decay
        group = groups.setdefault((group_lr, decay), {"params": [], "lr": group_lr, "weight_decay": decay})
        group["params"].append(parameter)
    return list(groups.values())
