"""Tracing of the calls that map a step's batch to its prediction, and of the losses that receive it.

An outermost call of a module with parameters is one trace entry, and its body is not traced. Between such
calls, each torch function that depends on parameters is one entry. All other calls are preprocessing.

A `TorchFunctionMode` intercepts torch functions but not modules, so each module's `forward` is replaced by a
proxy that dispatches to the mode too. The entries can later be *replayed*, that is, repeated on other inputs.
A *registered* loss is one in `LOSS_SPECS`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode, handle_torch_function

from nflkit import _compat
from nflkit.tracing.loss_registry import LOSS_SPECS
from nflkit.tracing.provenance import FACTORY_FUNCTION_NAMES, Provenance
from nflkit.tracing.recomputation import RecomputationGuard
from nflkit.tracing.records import (
    TracedCall,
    TracedLoss,
    attach_forward_hooks,
    get_function_name,
    is_in_place,
    reads_only_metadata,
)
from nflkit.tracing.rewriting import BatchRewriter
from nflkit.utils.module_state import patch_attributes
from nflkit.utils.pytree import list_tensors

__all__ = ["IGNORE_INDEX", "StopStep", "TracedCall", "TracedLoss", "Tracer"]

IGNORE_INDEX = -100  # the default of torch's classification losses


class StopStep(BaseException):
    """Aborts a step. It derives from `BaseException` so that `except Exception` does not catch it."""


class Tracer(TorchFunctionMode):
    """Records one step.

    Set `layers`, `rewriter`, `stop_at_loss` and the keys of `watched_calls` first. Running the step within
    `record_step` then fills `calls`, `losses`, `watched_calls` and `provenance`, and `clear` discards the
    calls.

    Args:
        root: Module that contains all trained parameters.
        batch: The step's batch.

    Attributes:
        layers: Submodules whose outputs are recorded for interpolation, such as embeddings.
        rewriter: Replaces the network's inputs and the loss's targets, as in mixup.
        stop_at_loss: Whether the first softmax loss raises `StopStep`.
        watched_calls: Maps a submodule to all its calls, at any depth. Add a key before the step.
        provenance: The origin of each tensor that the step has created.
        calls: The recorded module and function calls, in their order.
        losses: The recorded calls of registered losses.
        recomputation_guard: Disables side effects while activation checkpointing recomputes a penalty.
    """

    def __init__(self, root: nn.Module, batch: Any) -> None:
        super().__init__()
        self.root = root
        self.batch = batch
        self.layers: set[nn.Module] = set()
        self.rewriter = BatchRewriter()
        self.stop_at_loss = False
        self.watched_calls: dict[nn.Module, list[TracedCall]] = {}
        self.provenance = Provenance(batch)
        self.calls: list[TracedCall] = []
        self.losses: list[TracedLoss] = []
        self.recomputation_guard = RecomputationGuard(root)
        self._forward_proxies: list[_ForwardProxy] = []
        self._patches = ExitStack()
        self._is_suspended = False

    @property
    def batch_tensors(self) -> dict[int, Tensor]:
        """The tensors of the batch and those that preprocessing derived from them, by `id`."""
        return self.provenance.batch_tensors

    def select_per_example_tensors(self, inputs: Iterable[Tensor]) -> list[Tensor]:
        """Return the tensors among a network's `inputs` that have one row per example."""
        return self.provenance.select_per_example_tensors(inputs, self.root)

    def clear(self) -> None:
        """Discard the recorded calls and losses, as after a backward pass."""
        self.calls = []
        self.losses = []
        self.watched_calls = {module: [] for module in self.watched_calls}
        self.provenance.clear_traced_tensors()

    @contextmanager
    def record_step(self) -> Iterator[None]:
        """Record the calls and losses of the code that runs within the block."""
        modules: dict[nn.Module, None] = {}  # an ordered set
        _collect_stateful_modules(self.root, modules)
        self._forward_proxies = [_ForwardProxy(module) for module in modules]
        watch_hooks = attach_forward_hooks(self.watched_calls, self._record_watched_call, with_kwargs=True)
        with watch_hooks, self._rewrite_before_hooks(modules), self._patches, self:
            self._apply_patches()
            yield

    def run_untraced(self, function: Callable[[], Any]) -> Any:
        """Call `function` during the step without recording it.

        torch disables a mode while its `__torch_function__` runs, so this method dispatches to itself, and
        `__torch_function__` calls `function`.
        """
        return handle_torch_function(self.run_untraced, (), function)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """Dispatch a call to one of four cases.

        1. A module's `forward` is recorded as one entry.
        2. The argument of `run_untraced` is called without recording.
        3. A torch function that depends on no parameter is preprocessing.
        4. Any other torch function is recorded, as a loss if it is registered.
        """
        kwargs = kwargs or {}
        if isinstance(func, _ForwardProxy):
            with self._suspend_patches():
                return self._trace_module_call(func, args, kwargs)
        if func == self.run_untraced:
            with self._suspend_patches():
                return args[0]()
        inputs = list_tensors((args, kwargs))
        if not any(map(self.provenance.depends_on_parameters, inputs)):
            return self._run_preprocessing(func, args, kwargs, inputs)
        if func in LOSS_SPECS:
            return self._trace_loss(func, args, kwargs)
        return self._trace_function_call(func, args, kwargs)

    def _run_preprocessing(
        self, function: Callable, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        """Call a function that depends on no parameter, and record only the origin of its outputs."""
        output = self.rewriter.call_function(function, args, kwargs)
        if get_function_name(function) in FACTORY_FUNCTION_NAMES:
            self.provenance.mark_as_factory_output(list_tensors(output))
        else:
            self.provenance.propagate_origin(inputs, list_tensors(output))
        return output

    def _trace_module_call(self, forward: "_ForwardProxy", args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call a module's original `forward`, and record it as one entry."""
        module = forward.module
        function = forward.__wrapped__
        # Lightning sets this attribute for a module that was passed to `torch.compile`.
        compile_wrapper = _compat.get_compile_wrapper(self.root)
        if compile_wrapper and module is not self.root:
            function = compile_wrapper(function)
        call = TracedCall(function, args, kwargs, module=module)
        self.rewriter.run_call(call, self.layers)
        if isinstance(module, FSDPModule):  # its hooks all-gather the weights, so a replay must run them
            call.function = module
        self._record_call(call)
        return call.output

    def _trace_function_call(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call and record a torch function of parameters or traced tensors."""
        if reads_only_metadata(function):
            output = function(*args, **kwargs)
            self.provenance.mark_as_factory_output(list_tensors(output))
            return output
        if is_in_place(function) and args and isinstance(args[0], Tensor):
            self._record_initial_value(args[0])
        call = TracedCall(function, args, kwargs)
        self.rewriter.run_call(call, ())
        output = call.output
        if call.name == "__setitem__":  # it returns None
            call.output = args[0]
        self._record_call(call)
        return output

    def _record_initial_value(self, tensor: Tensor) -> None:
        """Make a replay modify a clone of `tensor`, unless the replay creates that tensor itself."""
        if not self.provenance.is_traced(tensor):
            initial_value = tensor.clone()
            self.provenance.propagate_origin([tensor], [initial_value])
            self._record_call(TracedCall(torch.clone, (initial_value,), {}, tensor))

    def _trace_loss(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """Compute and record a registered loss.

        Raises:
            StopStep: At a softmax loss, if `stop_at_loss` is set.
        """
        prediction, target = args[:2]
        if not self.provenance.is_traced(prediction):  # as in `mse_loss(target, prediction)`
            prediction, target = target, prediction
        loss = self.rewriter.call_loss(function, args, kwargs)
        if self.provenance.is_traced(prediction) and prediction.requires_grad:
            targets = self.rewriter.get_weighted_targets(target)
            self.losses.append(TracedLoss(function, prediction, targets, len(self.calls), kwargs, loss))
            if self.stop_at_loss and LOSS_SPECS[function].readout.outputs == "softmax":
                raise StopStep
        return loss

    def _record_call(self, call: TracedCall) -> None:
        outputs = list_tensors(call.output)
        if outputs:
            self.calls.append(call)
            self.provenance.mark_as_traced(outputs)

    def _record_watched_call(
        self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any
    ) -> None:
        self.watched_calls[module].append(TracedCall(module, args, kwargs, output))

    @contextmanager
    def _rewrite_before_hooks(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Let a module's own hooks, which run outside its `forward`, receive the rewritten inputs."""

        def rewrite_inputs(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
            if self._is_suspended:  # within another module's call
                return None
            return self.run_untraced(lambda: self.rewriter.rewrite_module_inputs(args, kwargs))

        with ExitStack() as stack:
            if self.rewriter.changes_inputs:
                for module in filter(_compat.has_hooks, modules):
                    handle = module.register_forward_pre_hook(rewrite_inputs, prepend=True, with_kwargs=True)
                    stack.enter_context(handle)
            yield

    def _apply_patches(self) -> None:
        """Install the `forward` proxies and disable compilation, until `_patches` is closed."""
        patches = ((proxy.module, proxy.attribute_name, proxy) for proxy in self._forward_proxies)
        self._patches.enter_context(patch_attributes(patches))
        # Dynamo must not trace the tracer. Module calls, which dominate the run time, are still compiled.
        self._patches.enter_context(torch.compiler.set_stance("force_eager"))

    @contextmanager
    def _suspend_patches(self) -> Iterator[None]:
        """Restore the original `forward` methods and compilation within the block."""
        self._patches.close()
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False
            self._apply_patches()


class _ForwardProxy:
    """Replaces a module's `forward`, so that the call is dispatched to the tracer like a torch function."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        is_compiled = _compat.is_compiled_in_place(module)
        self.attribute_name = _compat.COMPILED_CALL_ATTRIBUTE if is_compiled else "forward"
        self.__wrapped__ = getattr(module, self.attribute_name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return handle_torch_function(self, (), *args, **kwargs)


def _collect_stateful_modules(module: nn.Module, stateful_modules: dict[nn.Module, None]) -> bool:
    """Collect modules whose subtree has parameters or running statistics. Return whether `module` does."""
    child_results = [
        _collect_stateful_modules(child, stateful_modules)
        for child in _compat.get_child_modules(module).values()
        if child is not None
    ]
    has_parameters = bool(_compat.get_own_parameters(module))
    is_stateful = any(child_results) or has_parameters or isinstance(module, _compat.NormBase)
    if is_stateful:
        stateful_modules[module] = None
    return is_stateful
