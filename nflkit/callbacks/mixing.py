"""The base class of `Mixup` and `CutMix`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nflkit.callbacks.steps.batch_axes import assume_leading_axes, detect_batch_axes
from nflkit.callbacks.steps.step_callback import StepCallback
from nflkit.callbacks.steps.wrapper import LossTransform
from nflkit.exceptions import UnsupportedModelError
from nflkit.tracing.mixing import BatchAxes, BatchMixer, Blend
from nflkit.tracing.step import TracingOverrides
from nflkit.tracing.tracer import Tracer
from nflkit.utils.module_state import patch_attributes
from nflkit.utils.pytree import is_single_example, list_tensors
from nflkit.utils.validation import require


class MixingCallback(StepCallback):
    """Blends each batch with the same batch in reverse order, and weights the losses for both targets.

    The module's `training_step` is not modified. A tracer intercepts its calls, and each step runs as
    follows:

    1. `wrap_step` patches `module.log`, so that logged tensors are weighted like the loss.
    2. `before_step` calls the subclass's `create_blend`, and gives the tracer a `BatchMixer`.
    3. The mixer blends the network's inputs, and computes the loss for both orders of the targets.
    4. `_check_mixing` receives the weighted loss, and raises if nothing was mixed.

    Args:
        alpha: Parameter of the Beta(alpha, alpha) distribution that is sampled once per batch.
    """

    input_requirement: ClassVar[str]  # completes the sentence "CALLBACK requires ..."

    def __init__(self, alpha: float = 1.0) -> None:
        require(0 < alpha < math.inf, "alpha", f"must be finite and greater than 0, got {alpha}.")
        self.alpha = float(alpha)
        self._axes_by_structure: dict[tuple, BatchAxes] = {}
        self._mixer: BatchMixer | None = None  # only during a step

    def create_blend(self, fraction: float) -> Blend:
        """Return this batch's blend for a Beta-distributed `fraction`. torch's generators are seeded."""
        raise NotImplementedError

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.reject_callbacks(trainer, (MixingCallback,), "a batch is mixed only once")
        self._axes_by_structure = {}
        super().setup(trainer, pl_module, stage)

    def wrap_step(self, module: Any, run: Callable[[Any], Any], batch: Any) -> Any:
        try:
            with patch_attributes([(module, "log", partial(self._log_combined_value, module.log))]):
                return run(batch)
        finally:
            self._mixer = None

    def _log_combined_value(self, log: Callable, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        if self._mixer is not None and isinstance(value, Tensor):
            value = self._mixer.combine_values(value)
        return log(name, value, *args, **kwargs)

    def before_step(self, module: Any, tracer: Tracer) -> LossTransform:
        # Under manual optimization, this method runs again after each backward pass.
        if not isinstance(tracer.rewriter, BatchMixer):
            self._check_batch_size(module.trainer, tracer.batch)
            with self.fork_batch_rng(module):
                alpha = torch.tensor(self.alpha, dtype=torch.float32)  # the default dtype may be bfloat16
                fraction = torch.distributions.Beta(alpha, alpha).sample().item()
                blend = self.create_blend(fraction)
            tracer.layers.update(TracingOverrides().get_interpolated_layers(module))
            tracer.rewriter = BatchMixer(tracer, blend, self._get_batch_axes(module, tracer.batch))
        self._mixer = tracer.rewriter
        return partial(self._check_mixing, tracer, tracer.rewriter)

    def _check_batch_size(self, trainer: Any, batch: Any) -> None:
        """Reject a loader of single examples. The last batch of an epoch may be a remainder of one."""
        if is_single_example(batch) and not (self.has_modified_step or trainer.is_last_batch):
            raise UnsupportedModelError(
                f"{type(self).__name__} blends the examples of one batch, so it requires a batch_size of 2 "
                "or more, got 1. Raise batch_size, or use EDRegularizer, which pairs consecutive batches."
            )

    def _get_batch_axes(self, module: Any, batch: Any) -> BatchAxes:
        """Return the axes, which are detected once for each structure of a batch."""
        leading_axes = assume_leading_axes(batch)
        structure = tuple(leading_axes)
        if structure in self._axes_by_structure:
            return self._axes_by_structure[structure]
        # A dry run would initialize lazy layers, and would consume a `dataloader_iter`.
        has_lazy_layers = any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))
        if has_lazy_layers or not leading_axes or is_single_example(batch):
            return leading_axes
        axes = detect_batch_axes(module, batch, type(self).__name__)
        if axes is None:
            return leading_axes
        self._axes_by_structure[structure] = axes
        return axes

    def _check_mixing(self, tracer: Tracer, mixer: BatchMixer, loss: Tensor) -> Tensor:
        """Return `loss` unchanged, after checking that both an input and the targets were mixed."""
        name = type(self).__name__
        # A floating-point tensor that accompanies tokens is usually a mask, and smaller than the embeddings.
        embedding_sizes = [output.numel() for call in tracer.calls for _, output in call.layer_outputs]
        input_sizes = [blended.numel() for blended in mixer.blended_inputs.values()]
        if max(input_sizes, default=0) <= max(embedding_sizes, default=0):
            shapes = [tuple(tensor.shape) for tensor in list_tensors(tracer.batch)]
            raise UnsupportedModelError(
                f"{name} requires {self.input_requirement}, but found none for a batch of shapes {shapes}. "
                "Tokens cannot be mixed."
            )
        if not mixer.has_combined_loss:
            raise UnsupportedModelError(
                f"{name} found no loss to mix: the step's loss reads no target. Compute it from a tensor of "
                "the batch other than the network's input."
            )
        self.has_modified_step = True
        return loss
