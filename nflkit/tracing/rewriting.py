"""The interface through which a method such as mixup changes the calls of a traced step."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from nflkit.tracing.records import TracedCall


class BatchRewriter:
    """Runs the calls that the tracer intercepts. This base class runs them unchanged."""

    changes_inputs = False

    def rewrite_module_inputs(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Return the arguments that a module receives instead. A second application changes nothing."""
        return args, kwargs

    def call_function(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Return the result of a preprocessing function."""
        return function(*args, **kwargs)

    def run_call(self, call: TracedCall, layers: Collection[nn.Module]) -> None:
        """Run a call that depends on parameters, and store the arguments used and the output in `call`."""
        call.run_and_record(layers)

    def call_loss(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """Return the result of a registered loss."""
        return function(*args, **kwargs)

    def get_weighted_targets(self, target: Tensor) -> list[tuple[float, Tensor]]:
        """Return the `(weight, target)` pairs for which a loss of `target` is computed."""
        return [(1.0, target)]

    def combine_values(self, value: Tensor) -> Tensor:
        """Return the weighted mean over the targets of a `value` that the step computed, such as its loss."""
        return value
