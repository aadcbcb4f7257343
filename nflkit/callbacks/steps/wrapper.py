"""The wrapper of `training_step`, the only point at which a loss can be modified before it is scaled.

During a fit, `WrappedStep` replaces the module's `training_step`, and runs each step in one of three modes:

- *Functional*: the module is a `FunctionalTask`, which declares its step as functions of tensors. These are
  called directly, or replayed as a CUDA graph once the step is *captured*.
- *Automatic*: the module's own `training_step` is *traced*, that is, its calls are recorded by a `Tracer`.
  The callbacks then transform the loss that it returns.
- *Manual*: likewise, but they transform each loss that it passes to `manual_backward`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nflkit.capture.loss import PenaltyInputs, StepLoss, compute_step_loss
from nflkit.capture.task import is_functional
from nflkit.tracing.tracer import Tracer
from nflkit.utils.module_state import patch_attributes

if TYPE_CHECKING:
    from nflkit.callbacks.steps.step_callback import StepCallback

LossTransform = Callable[[Tensor], Tensor]
LossFunction = Callable[[Any, PenaltyInputs | None], StepLoss]


def install_wrapper(module: Any) -> "WrappedStep":
    """Wrap the module's `training_step` unless it is wrapped already, and return the wrapper."""
    # `vars` holds only instance attributes. Attribute access would also find the method of the class.
    step = vars(module).get("training_step")
    if not isinstance(step, WrappedStep):
        vars(module)["training_step"] = WrappedStep(module, instance_override=step)
    return get_wrapped_step(module)


def remove_wrapper(module: Any) -> None:
    """Restore the `training_step` that the module had before `install_wrapper`."""
    step = vars(module).get("training_step")
    if not isinstance(step, WrappedStep):
        return
    del vars(module)["training_step"]
    if step.instance_override is not None:
        vars(module)["training_step"] = step.instance_override


def get_loss(step_output: Any) -> Tensor | None:
    """Return the loss in the return value of `training_step`, or None if the step was skipped."""
    return step_output.get("loss") if isinstance(step_output, Mapping) else step_output


def get_wrapped_step(module: Any) -> "WrappedStep":
    """Return the wrapper that an active `StepCallback` has installed on `module`."""
    return vars(module)["training_step"]


def get_original_training_step(module: Any) -> Callable:
    """Return the module's `training_step` without the wrapper."""
    step = module.training_step
    return step.original if isinstance(step, WrappedStep) else step


class WrappedStep:
    """Replaces a module's `training_step` during a fit. All step callbacks of the module share one instance.

    Attributes:
        instance_override: The `training_step` instance attribute that the module had before, if any.
        callbacks: The active step callbacks, each of which appends itself in `setup`.
        accepts_custom_code: Whether the functional mode may run modules of unknown packages. `StepCompiler`
            sets it.
        captured_loss_function: Replaces `compute_step_loss`. `StepCompiler` sets it once it captures the
            step.
    """

    def __init__(self, module: Any, instance_override: Callable | None) -> None:
        self.module = module
        self.instance_override = instance_override
        self.callbacks: list[StepCallback] = []
        self.accepts_custom_code = False
        self.captured_loss_function: LossFunction | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module trains as if it had never been wrapped.
        return vars(self) | {"callbacks": [], "captured_loss_function": None}

    @property
    def original(self) -> Callable:
        # `module.training_step` is this wrapper, so bind the class's method explicitly.
        return self.instance_override or type(self.module).training_step.__get__(self.module)

    @property
    def __wrapped__(self) -> Callable:
        return inspect.unwrap(self.original)  # Lightning unwraps only once to look for `batch_idx`

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        def run_inner_step(step_batch: Any) -> Any:
            return self._run_step(step_batch, args, kwargs)

        run_step: Callable[[Any], Any] = run_inner_step
        for callback in self.callbacks:
            run_step = self._wrap_with_callback(run_step, callback)
        return run_step(batch)

    def _wrap_with_callback(
        self, run_step: Callable[[Any], Any], callback: "StepCallback"
    ) -> Callable[[Any], Any]:
        """Return a function of the batch that calls `run_step` through `callback.wrap_step`."""

        def run_wrapped_step(batch: Any) -> Any:
            return callback.wrap_step(self.module, run_step, batch)

        return run_wrapped_step

    @property
    def requires_tracing(self) -> bool:
        """Whether the module or a callback rules out the functional mode."""
        return self.get_tracing_reason() is not None

    def get_tracing_reason(self) -> str | None:
        """Return the reason why the module's own `training_step` must run under the tracer, or None."""
        if self.instance_override is not None or not is_functional(self.module):
            return f"{type(self.module).__name__} has a training_step of its own"
        for callback in self.callbacks:
            if not callback.has_functional_form:
                return f"{type(callback).__name__} has to trace each step"
        if len(self._list_penalty_callbacks()) > 1:
            return "there are several penalties"
        return None

    def _list_penalty_callbacks(self) -> list["StepCallback"]:
        return [callback for callback in self.callbacks if callback.has_penalty]

    def _run_step(self, batch: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run the step once, in the mode that the module and the callbacks allow."""
        if not self.requires_tracing:
            return self._run_functional_step(batch)
        recorder = _StepRecorder(self.module, batch, self.callbacks)

        def run_training_step() -> Any:
            return self.original(batch, *args, **kwargs)

        if self.module.automatic_optimization:
            return self._run_automatic_step(run_training_step, recorder)
        return self._run_manual_step(run_training_step, recorder)

    def _run_functional_step(self, batch: Any) -> Tensor:
        """Compute the loss and the penalty with the tensor functions of a `FunctionalTask`, untraced."""
        regularizer = next(iter(self._list_penalty_callbacks()), None)
        penalty_inputs = None if regularizer is None else regularizer.sample_penalty(self.module, batch)
        compute_loss = self.captured_loss_function or partial(compute_step_loss, self.module)
        loss, metrics, predictions, penalty = compute_loss(batch, penalty_inputs)
        self.module.log_training_metrics(metrics, batch)
        if regularizer is not None and regularizer.needs_predictions:
            regularizer.record_predictions(self.module, batch, predictions)
        if regularizer is not None and penalty is not None:
            regularizer.log_penalty(self.module, penalty)
        return loss

    def _run_automatic_step(self, training_step: Callable[[], Any], recorder: "_StepRecorder") -> Any:
        """Trace `training_step`, and transform the loss that it returns."""
        with recorder.record_step():
            output = training_step()
        loss = get_loss(output)
        if loss is None:
            return output
        loss = recorder.combine_mixed_losses(loss)
        loss = recorder.transform_loss(loss)
        return loss if isinstance(output, Tensor) else {**output, "loss": loss}

    def _run_manual_step(self, training_step: Callable[[], Any], recorder: "_StepRecorder") -> Any:
        """Trace `training_step`, and transform each loss that it passes to `manual_backward`."""
        original_backward = self.module.manual_backward

        def run_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            recorder.manual_backward(original_backward, loss, *args, **kwargs)

        with patch_attributes([(self.module, "manual_backward", run_backward)]), recorder.record_step():
            return training_step()


class _StepRecorder:
    """The tracer of one step, and the transforms that the callbacks apply to its loss.

    Attributes:
        tracer: Records the calls within `record_step`. `manual_backward` clears it.
        loss_transforms: The functions that `before_step` returned. `manual_backward` collects new ones.
    """

    def __init__(self, module: Any, batch: Any, callbacks: list["StepCallback"]) -> None:
        self.module = module
        self.callbacks = callbacks
        self.tracer = Tracer(module, batch)
        self.loss_transforms = self._collect_loss_transforms()

    def _collect_loss_transforms(self) -> list[LossTransform]:
        transforms = [callback.before_step(self.module, self.tracer) for callback in self.callbacks]
        return [transform for transform in transforms if transform is not None]

    @contextmanager
    def record_step(self) -> Iterator[None]:
        """Trace the block, unless no callback transforms this step's loss."""
        with self.tracer.record_step() if self.loss_transforms else nullcontext():
            yield

    def combine_mixed_losses(self, loss: Tensor) -> Tensor:
        """Return the weighted mean of the losses on Mixup's two targets, or `loss` for an unmixed batch."""
        return self.tracer.rewriter.combine_values(loss)

    def transform_loss(self, loss: Tensor) -> Tensor:
        for transform in self.loss_transforms:
            loss = transform(loss)
        return loss

    def manual_backward(self, backward: Callable, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Call `backward`, first transforming `loss` if a module was called since the last backward pass."""
        if not self.loss_transforms:
            return backward(loss, *args, **kwargs)

        def run_transformed_backward() -> None:
            self._backward_with_transforms(backward, loss, args, kwargs)

        return self.tracer.run_untraced(run_transformed_backward)

    def _backward_with_transforms(
        self, backward: Callable, loss: Tensor, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        total_loss = self.combine_mixed_losses(loss)
        if any(call.module is not None for call in self.tracer.calls):
            total_loss = self.transform_loss(total_loss)
        backward(total_loss, *args, **kwargs)
        # The backward pass has freed the autograd graph of the recorded calls, and each transform has cached
        # its prediction. A later loss of this step, as in SAM's second pass, therefore needs a new trace.
        self.tracer.clear()
        self.loss_transforms = self._collect_loss_transforms()
