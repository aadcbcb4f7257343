"""Sharpness-aware minimization (Foret et al. 2021; Kwon et al. 2021), baselines for Effective Degree.

With the gradient `g` at the weights `w`, SAM updates `w` with the gradient at `w + rho·g/‖g‖`. The
perturbation must last until Lightning's backward pass has ended, after `training_step` returns. It is
therefore kept in an `ExitStack`, which `_perturb_weights` fills and an autograd callback closes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from nflkit import _compat
from nflkit.callbacks.steps.derived_weights import preserve_derived_weights
from nflkit.callbacks.steps.step_callback import StepCallback
from nflkit.callbacks.steps.wrapper import get_loss
from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.sharpness import compute_ascent_step, perturb_parameters
from nflkit.tracing.recomputation import is_reentrant
from nflkit.utils.module_state import disable_logging, freeze_running_statistics
from nflkit.utils.precision import get_gradient_scaler
from nflkit.utils.pytree import collect_autograd_nodes, map_tensors
from nflkit.utils.validation import require


class SAM(StepCallback):
    """Computes each batch's gradient at the weights that maximize the linearized loss within a radius.

    `training_step` runs twice, and the first pass determines the perturbation. The second pass does not log,
    and updates neither TorchMetrics metrics nor BatchNorm's running statistics.

    Args:
        rho: L2 radius of the weight perturbation, at least 0. With 0, the callback is inactive.

    Raises:
        SettingError: If `rho` is negative.
        UnsupportedModelError: During `fit`, with manual optimization, a `dataloader_iter`, reentrant
            activation checkpointing or sharded weights.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, ImageData, SAM
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[SAM(rho=0.05)], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> trainer.global_step
        2
    """

    adaptive = False
    requires_unsharded_weights = True

    def __init__(self, rho: float = 0.05) -> None:
        require(rho >= 0, "rho", f"must be at least 0, got {rho}.")
        self.rho = rho
        self.active = rho > 0
        self._perturbation_stack = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self.active and not pl_module.automatic_optimization:
            raise UnsupportedModelError(
                f"{type(self).__name__} runs training_step twice, so it requires automatic optimization, "
                "got automatic_optimization=False."
            )
        super().setup(trainer, pl_module, stage)

    def wrap_step(self, module: Any, run: Callable[[Any], Any], batch: Any) -> Any:
        """Run the step twice. The weights stay perturbed until the backward pass has ended."""
        if _compat.skips_backward(module.trainer):
            # Lightning steps the optimizer once more in this epoch, and would apply the last gradient again.
            module.zero_grad()
            return run(batch)
        if isinstance(batch, Iterator):
            raise UnsupportedModelError(
                f"{type(self).__name__} runs each batch twice, so training_step must take a batch, "
                "got a dataloader_iter."
            )
        # Clone the batch, since the step may modify it in place.
        cloned_batch = map_tensors(Tensor.clone, batch)
        output = run(cloned_batch)
        loss = get_loss(output)
        if loss is None:
            return output
        if not self.has_modified_step and any(map(is_reentrant, collect_autograd_nodes(loss))):
            raise UnsupportedModelError(
                f"{type(self).__name__} requires activation checkpointing with use_reentrant=False, "
                "got use_reentrant=True."
            )
        self._perturb_weights(module, loss)
        with disable_logging(module):
            output = run(batch)
        self._restore_after_backward(get_loss(output))
        return output

    def _perturb_weights(self, module: Any, loss: Tensor) -> None:
        """Move the weights along the gradient of `loss`, until `_perturbation_stack` is closed."""
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        gradients = _compute_gradients(module, loss, parameters)
        ascent_step = compute_ascent_step(parameters, gradients, self.rho, self.adaptive)
        self._perturbation_stack.enter_context(perturb_parameters(parameters, ascent_step))
        self._perturbation_stack.enter_context(preserve_derived_weights(module))
        self.has_modified_step = True
        # Stay frozen until after backward, where activation checkpointing recomputes the forward pass.
        self._perturbation_stack.enter_context(freeze_running_statistics(module))

    def _restore_after_backward(self, loss: Tensor | None) -> None:
        """Undo the perturbation through autograd, because Lightning's finders call no callback hooks."""
        if loss is None:
            self._perturbation_stack.close()
        else:
            loss.register_hook(lambda _: _compat.call_after_backward(self._perturbation_stack.close))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._perturbation_stack.close()
        super().teardown(trainer, pl_module, stage)


class ASAM(SAM):
    """Adaptive SAM, which measures the perturbation of each weight relative to that weight's magnitude.

    Args:
        rho: Radius of the normalized weight perturbation, at least 0. With 0, the callback is inactive.

    Raises:
        SettingError: If `rho` is negative.
        UnsupportedModelError: In the same cases as `SAM`.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import ASAM, Classifier, ImageData
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[ASAM(rho=0.5)], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> trainer.global_step
        2
    """

    adaptive = True

    def __init__(self, rho: float = 0.5) -> None:
        super().__init__(rho)


def _compute_gradients(module: Any, loss: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """Return dense gradients of `loss`, up to a common factor."""
    scaler = get_gradient_scaler(module.trainer)
    if scaler is not None:
        loss = scaler.scale(loss)  # prevents float16 underflow
    with torch.autocast(module.device.type, enabled=False):
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [gradient.to_dense() for gradient in gradients]
