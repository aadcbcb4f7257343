"""The entries of a trace: calls of modules and torch functions, and calls of registered losses.

A *trace* is the record of one training step. Its entries keep their arguments and outputs, so that the calls
can be repeated on other inputs. `layers` are the submodules, such as embeddings, whose outputs a repetition
may replace. They can be nested anywhere in a called module, and are reached by forward hooks.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nflkit.tracing.recomputation import is_in_autograd_function, is_in_checkpoint
from nflkit.utils.pytree import list_tensors

_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


@dataclass
class TracedCall:
    """One call of a module or of a torch function.

    Attributes:
        function: The torch function, or the module's `forward`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        output: Its result, which `run_and_record` sets.
        module: The called module, or None for a torch function.
        layer_outputs: The `(layer, output)` pairs that `run_and_record` collected, in their order.
        grad_enabled: Whether gradients were enabled when the entry was created.
        in_autograd_function: Whether it was created in the `forward` of an autograd Function.
        may_recompute_layers: Whether `run_and_record` saw a layer run inside an activation checkpoint.
    """

    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    output: Any = None
    module: nn.Module | None = None
    layer_outputs: list[tuple[nn.Module, Tensor]] = field(default_factory=list)
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    in_autograd_function: bool = field(default_factory=is_in_autograd_function)
    may_recompute_layers: bool = False

    @property
    def name(self) -> str:
        return get_function_name(self.function) if self.module is None else type(self.module).__name__

    def call_with_arguments(
        self, args: tuple, kwargs: dict[str, Any], layers: Collection[nn.Module], hook: Callable
    ) -> Any:
        """Call `function`, replacing the output of each of `layers` by `hook(layer, args, output)`."""
        with attach_forward_hooks((layer for layer in layers if layer is not self.module), hook):
            output = self.function(*args, **kwargs)
        # `function` is the module's `forward`, so the module's own hooks have not run.
        return hook(self.module, args, output) if self.module in layers else output

    def run_and_record(self, layers: Collection[nn.Module]) -> "TracedCall":
        """Run the call, store its output and those of `layers`, and return `self`."""

        def record_layer_output(layer: nn.Module, args: Any, output: Any) -> Any:
            # Clone the output, since a later operation may modify it in place.
            self.layer_outputs.append((layer, list_tensors(output)[0].clone()))
            self.may_recompute_layers |= is_in_checkpoint()
            return output

        self.output = self.call_with_arguments(self.args, self.kwargs, layers, record_layer_output)
        return self


@dataclass(frozen=True)
class TracedLoss:
    """One call of a loss function in `LOSS_SPECS`.

    Attributes:
        function: The loss function.
        prediction: The argument that depends on parameters.
        targets: `(weight, target)` pairs. There are two under mixup, and otherwise one with weight 1.
        call_index: Number of `TracedCall` entries that precede the loss.
        options: The keyword arguments of the call, such as `weight`.
        output: Its result.
    """

    function: Callable
    prediction: Tensor
    targets: list[tuple[float, Tensor]]
    call_index: int
    options: dict[str, Any]
    output: Tensor


@contextmanager
def attach_forward_hooks(
    layers: Iterable[nn.Module], hook: Callable, with_kwargs: bool = False
) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook, with_kwargs=with_kwargs))
        yield


def get_function_name(function: Callable) -> str:
    return getattr(function, "__name__", "")


def is_in_place(function: Callable) -> bool:
    """Whether the torch function modifies its first argument."""
    name = get_function_name(function)
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def reads_only_metadata(function: Callable) -> bool:
    """Whether the torch function ignores the values of its arguments, as `zeros_like` does."""
    name = get_function_name(function)
    return name.endswith("_like") or name.startswith("new_")
