"""Replay of the traced calls from the inputs to the prediction, on other inputs.

A *trace* lists the module and function calls of one training step, with their actual arguments and outputs. A
tensor is identified by its `id`, which stays unique because the trace keeps the tensor alive. A replay
maintains a map from the `id` of a recorded tensor to its replacement:

1. The map starts with the new inputs.
2. Each call runs again, in order, with the map's replacements substituted into its arguments.
3. Its new outputs are added to the map under the ids of its recorded outputs.

The result is the replacement of the recorded prediction. Tokens cannot be interpolated, so forward hooks
replace the outputs of their embedding layers instead.
"""

import inspect
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.paths import Paths
from nflkit.tracing.advice import format_advice
from nflkit.tracing.path_batch import PathBatch
from nflkit.tracing.recomputation import is_in_checkpoint
from nflkit.tracing.tracer import TracedCall, Tracer
from nflkit.utils.pytree import iterate_named_tensors, list_tensors, map_tensors
from nflkit.utils.validation import get_first_line

LayerOutputFunction = Callable[[Tensor, Tensor], Tensor]
MaskReducer = Callable[[Tensor, Tensor], Tensor]

_RESHAPE_FUNCTIONS = {"view", "reshape"}
_EXPAND_FUNCTIONS = {"expand", "broadcast_to", "repeat"}
_NOISE_FUNCTIONS = {"randn", "randn_like", "normal_"}


def find_ancestor_calls(prediction: Tensor, calls: Sequence[TracedCall]) -> list[TracedCall]:
    """Return the entries of `calls` on which `prediction` depends, in their order."""
    required_ids = {id(prediction)}
    ancestors = []
    for call in reversed(calls):
        if any(id(output) in required_ids for output in list_tensors(call.output)):
            ancestors.append(call)
            required_ids.update(map(id, list_tensors((call.args, call.kwargs))))
    return ancestors[::-1]


def is_continuous(tensor: Tensor) -> bool:
    """Whether `tensor` holds floating-point values or 8-bit pixels, which can be interpolated."""
    return tensor.is_floating_point() or (tensor.dtype == torch.uint8 and tensor.ndim > 1)


class _NoiseFreeMode(TorchFunctionMode):
    """Replaces Gaussian noise by its mean, as for a VAE, and disables dropout that ignores eval mode."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.startswith("dropout"):
            return args[0]
        output = func(*args, **(kwargs or {}))
        return output.zero_() if name in _NOISE_FUNCTIONS else output


class Replay:
    """The traced calls that produce `prediction`, as a function of their inputs.

    Args:
        calls: The calls to replay.
        prediction: The recorded output of one of them.
        tracer: The tracer that recorded the step.
        layers: Submodules whose outputs are interpolated, such as embeddings.
        disable_noise: Whether Gaussian noise and functional dropout must be disabled during a replay.
            `check_row_independence` sets the attribute if it detects noise.
        has_explicit_network: Whether the user chose the calls with `network`, for error messages.

    Attributes:
        per_example_inputs: The inputs of `calls` that have one row for each example.
        recorded_batch_size: Number of those examples, or 0 if there is no such input.
        layer_outputs: The recorded `(layer, output)` pairs of `layers`, in their order.
        may_recompute_layers: Whether `run_calls` has replaced a layer's output in an activation checkpoint.
    """

    def __init__(
        self,
        calls: list[TracedCall],
        prediction: Tensor,
        tracer: Tracer,
        layers: Collection[nn.Module],
        disable_noise: bool,
        has_explicit_network: bool = False,
    ) -> None:
        self.calls = calls
        self.prediction = prediction
        self.layers = layers
        self.disable_noise = disable_noise
        self.has_explicit_network = has_explicit_network
        self.may_recompute_layers = False
        self.per_example_inputs = tracer.select_per_example_tensors(_list_external_inputs(calls))
        self.recorded_batch_size = len(self.per_example_inputs[0]) if self.per_example_inputs else 0
        self.layer_outputs: list[tuple[nn.Module, Tensor]] = []
        for call in calls:
            self.layer_outputs += [(layer, output) for layer, output in call.layer_outputs if layer in layers]
        self._mask_reducers = _find_mask_reducers(calls) if len(self.per_example_inputs) > 1 else {}

    @property
    def continuous_inputs(self) -> list[Tensor]:
        """The inputs that can be interpolated, in descending order of element count."""
        inputs = [tensor for tensor in self.per_example_inputs if id(tensor) not in self._mask_reducers]
        return sorted(filter(is_continuous, inputs), key=Tensor.numel, reverse=True)

    def create_error(self, problem: str) -> UnsupportedModelError:
        """Return an error that states `problem`, and then the remedy that applies to these calls."""
        advice = format_advice(self.calls, self.recorded_batch_size, self.has_explicit_network)
        return UnsupportedModelError(f"{problem} {advice}")

    def predict_along_paths(self, paths: Paths, second_batch: Mapping[int, Tensor] | None = None) -> Tensor:
        """Return the predictions at the points of `paths`, interpolating both inputs and embeddings.

        Args:
            paths: Row indices of the endpoints, and the positions of the points between them.
            second_batch: Maps the `id` of each per-example input and layer output to a tensor of the same
                shape. These are the rows from index `recorded_batch_size` on.
        """
        path_batch = PathBatch(
            paths,
            self.recorded_batch_size,
            has_layer_outputs=bool(self.layer_outputs),
            second_batch=second_batch,
        )
        replacements = {}
        for tensor in self.per_example_inputs:
            points = self._interpolate_input(paths, id(tensor), path_batch.get_endpoint_rows(tensor))
            replacements[id(tensor)] = path_batch.add_padding(points)
        predictions = self.run_calls(replacements, path_batch.row_count, path_batch.interpolate_layer_output)
        return path_batch.remove_padding(predictions)

    def _interpolate_input(self, paths: Paths, input_id: int, rows: Tensor) -> Tensor:
        """Return one row per point. Masks are merged, and discrete inputs take the nearer endpoint's row."""
        if input_id in self._mask_reducers:
            path_masks = self._mask_reducers[input_id](*paths.gather_endpoints(rows))
            return path_masks.repeat_interleave(paths.nodes.shape[1], 0)
        return paths.interpolate_rows(rows) if is_continuous(rows) else paths.gather_nearest_rows(rows)

    def run_calls(
        self,
        replacements: dict[int, Tensor],
        replay_batch_size: int,
        layer_output_fn: LayerOutputFunction | None = None,
    ) -> Tensor:
        """Replay the calls on other inputs.

        Args:
            replacements: Maps the `id` of a recorded tensor to the tensor to use instead.
            replay_batch_size: Number of examples in the replacements.
            layer_output_fn: Function of the recorded and the replayed output of one of `layers`, which
                returns the tensor to use instead. None keeps the replayed outputs.

        Returns:
            The replayed prediction.
        """
        replacements = dict(replacements)
        hook = self._create_layer_hook(layer_output_fn)
        interpolated_layers = () if layer_output_fn is None else self.layers
        for call in self.calls:
            args, kwargs = self._replace_arguments(call, replacements, replay_batch_size)
            layers = {layer for layer, _ in call.layer_outputs if layer in interpolated_layers}
            with (
                torch.set_grad_enabled(call.grad_enabled and torch.is_grad_enabled()),
                self._convert_replay_errors(call),
                _NoiseFreeMode() if self.disable_noise else nullcontext(),
            ):
                output = call.call_with_arguments(args, kwargs, layers, hook)
            if output is None:  # `__setitem__` modifies its first argument
                output = args[0]
            replacements |= _match_outputs(call.output, output)
        return replacements[id(self.prediction)]

    def _create_layer_hook(self, layer_output_fn: LayerOutputFunction | None) -> Callable:
        """Return a forward hook that pairs each output of a layer with the recorded one, in their order."""
        recorded_outputs: dict[nn.Module, deque[Tensor]] = defaultdict(deque)
        for layer, output in self.layer_outputs:
            recorded_outputs[layer].append(output)

        def replace_layer_output(layer: nn.Module, args: Any, output: Any) -> Any:
            assert layer_output_fn is not None
            self.may_recompute_layers |= is_in_checkpoint()
            replayed = list_tensors(output)[0]
            replacement = layer_output_fn(recorded_outputs[layer].popleft(), replayed)
            return _replace_tensors(output, {id(replayed): replacement})

        return replace_layer_output

    def _replace_arguments(
        self, call: TracedCall, replacements: dict[int, Tensor], replay_batch_size: int
    ) -> tuple[tuple, dict[str, Any]]:
        """Return the arguments of `call` with replaced tensors, the new batch size and no dropout."""
        args, kwargs = _replace_tensors((call.args, call.kwargs), replacements)
        if call.module is not None:
            return args, kwargs
        if "training" in kwargs:  # as in `F.dropout`
            kwargs = kwargs | {"training": False}
        return self._resize_shape_argument(call, args, replay_batch_size), kwargs

    def _resize_shape_argument(self, call: TracedCall, args: tuple, replay_batch_size: int) -> tuple:
        """Rescale the batch size in a recorded shape, since `x.view(len(x), -1)` records a constant."""
        is_reshape = call.name in _RESHAPE_FUNCTIONS and args[0].shape != call.args[0].shape
        is_expansion = call.name in _EXPAND_FUNCTIONS
        if not (is_reshape or is_expansion) or len(args) < 2:
            return args
        if call.name == "repeat" and args[0].shape != call.args[0].shape:  # it takes counts, not sizes
            return args
        shape = args[1] if isinstance(args[1], Sequence) else args[1:]
        leading_size, *trailing_sizes = shape
        if not isinstance(leading_size, int) or leading_size <= 0 or leading_size % self.recorded_batch_size:
            return args
        rows_per_example = leading_size // self.recorded_batch_size
        return args[0], (rows_per_example * replay_batch_size, *trailing_sizes)

    @contextmanager
    def _convert_replay_errors(self, call: TracedCall) -> Iterator[None]:
        """Report an error of the user's code in the block with its location and a remedy."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise self.create_error(
                f"Replaying {call.name} on other inputs raised {type(error).__name__} "
                f"({get_first_line(error)}) at {frame.filename}:{frame.lineno}."
            ) from error


def _list_external_inputs(calls: Sequence[TracedCall]) -> list[Tensor]:
    """Return the dense tensor arguments of `calls` that no earlier call produced."""
    inputs: dict[int, Tensor] = {}
    produced_ids: set[int] = set()
    for call in calls:
        for tensor in list_tensors((call.args, call.kwargs)):
            if id(tensor) not in produced_ids and tensor.layout == torch.strided:
                inputs[id(tensor)] = tensor
        produced_ids.update(map(id, list_tensors(call.output)))
    return list(inputs.values())


def _find_mask_reducers(calls: Sequence[TracedCall]) -> dict[int, MaskReducer]:
    """Map the `id` of each mask to the function that merges its rows at the two endpoints of a path.

    A position is valid along a path if it is valid at either endpoint. torch's padding masks mark the
    invalid positions, so they are merged with the minimum.
    """
    reducers: dict[int, MaskReducer] = {}
    for call in calls:
        for key, tensor in iterate_named_tensors(_get_named_arguments(call)):
            name = str(key[-1])
            if name.endswith(("mask", "masks")):
                is_inverted = "padding" in name and not tensor.is_floating_point()
                reducers[id(tensor)] = torch.minimum if is_inverted else torch.maximum
    return reducers


def _get_named_arguments(call: TracedCall) -> dict[str, Any]:
    """Return the keyword arguments of `call`, and a module's positional arguments by parameter name."""
    if call.module is None:
        return call.kwargs
    function = call.module.forward if call.function is call.module else call.function
    names = list(inspect.signature(function).parameters)
    names += [f"argument {index}" for index in range(len(names), len(call.args))]
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _replace_tensors(tree: Any, replacements: dict[int, Tensor]) -> Any:
    return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), tree)


def _match_outputs(recorded: Any, replayed: Any) -> dict[int, Tensor]:
    """Map the `id` of each recorded output to the corresponding replayed output.

    In eval mode a network may omit its auxiliary outputs and return only the first, as a single tensor.
    """
    if isinstance(replayed, Tensor):
        return {id(list_tensors(recorded)[0]): replayed}
    replayed_by_key = dict(iterate_named_tensors(replayed))
    matches = {}
    for key, tensor in iterate_named_tensors(recorded):
        if key in replayed_by_key:
            matches[id(tensor)] = replayed_by_key[key]
    return matches
