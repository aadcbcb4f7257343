"""Mixing of a traced step's batch with the same batch in reverse order.

The *partner* of a tensor is the value that it would have for the reversed batch. Each call that receives a
tensor with a partner is repeated on the partners. Where a tensor enters the network, it is blended with its
partner, so the prediction has none. The loss reads the targets, so its partner is the other targets' loss.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nflkit.exceptions import UnsupportedModelError
from nflkit.tracing.recomputation import is_in_checkpoint
from nflkit.tracing.records import TracedCall, is_in_place, reads_only_metadata
from nflkit.tracing.rewriting import BatchRewriter
from nflkit.tracing.tracer import Tracer
from nflkit.utils.module_state import disable_logging, freeze_running_statistics
from nflkit.utils.pytree import KeyPath, iterate_named_tensors, list_tensors, map_tensors

BatchAxes = Mapping[KeyPath, int | None]  # for each tensor of a batch; None if all examples share the tensor

_CONCATENATION_NAMES = {"cat", "concat", "concatenate", "hstack", "stack"}


class Blend(Protocol):
    """How the inputs of two examples are combined. `weight` is the fraction that comes from the first."""

    weight: float

    def blend_inputs(self, first: Tensor, second: Tensor) -> Tensor | None:
        """Return the combined input, or None if such tensors cannot be combined."""

    def check_target(self, source_shape: torch.Size) -> None:
        """Raise if a batch tensor of `source_shape` cannot be used unblended, as a target is."""


class LinearBlend:
    """The convex combination of mixup."""

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def blend_inputs(self, first: Tensor, second: Tensor) -> Tensor | None:
        return second.lerp(first, self.weight) if first.is_floating_point() else None

    def check_target(self, source_shape: torch.Size) -> None:
        """Accept any target."""


class _Pair(NamedTuple):
    tensor: Tensor  # kept alive, so that its `id` is not reused
    partner: Tensor
    source_shape: torch.Size  # of the batch tensor with the most axes from which `tensor` derives


class BatchMixer(BatchRewriter):
    """Blends the network's inputs, and computes the rest of the step for both examples' targets.

    The tracer delegates each intercepted call of the step to one of these methods:

    - `call_function` for preprocessing, which depends on no parameter and only propagates partners.
    - `run_call` for modules and for functions of parameters, where inputs are blended.
    - `call_loss` for a registered loss, which thereby gets a partner.

    After the step, `combine_values` returns the weighted mean of the loss and its partner.

    Args:
        tracer: Tracer that will record the step.
        blend: How two inputs are combined.
        batch_axes: The axis that indexes the examples, for each tensor of the tracer's batch.

    Attributes:
        blended_inputs: The blended value of each input, by the `id` of the original. An entry is added when
            the input first enters the network, and removed if the original is modified in place.
        has_combined_loss: Whether a value that requires grad has been passed to `combine_values`.
    """

    changes_inputs = True

    def __init__(self, tracer: Tracer, blend: Blend, batch_axes: BatchAxes) -> None:
        self.blend = blend
        self.blended_inputs: dict[int, Tensor] = {}
        self.has_combined_loss = False
        self._root = tracer.root
        self._provenance = tracer.provenance
        self._pairs: dict[int, _Pair] = {}
        self._activation_ids: set[int] = set()  # of the tensors that depend on a blended input
        self._devices = {tensor.device for tensor in list_tensors(tracer.batch) if not tensor.is_cpu}
        for key_path, tensor in iterate_named_tensors(tracer.batch):
            axis = batch_axes.get(key_path)
            if axis is not None:
                self._pairs[id(tensor)] = _Pair(tensor, tensor.flip(axis), tensor.shape)

    def has_partner(self, tensor: Tensor) -> bool:
        return id(tensor) in self._pairs

    def get_weighted_targets(self, target: Tensor) -> list[tuple[float, Tensor]]:
        if not self.has_partner(target):
            return super().get_weighted_targets(target)
        return [(self.blend.weight, target), (1 - self.blend.weight, self._get_partner(target))]

    def combine_values(self, value: Tensor) -> Tensor:
        if not self.has_partner(value):
            return value
        self.has_combined_loss |= value.requires_grad
        return self.blend.weight * value + (1 - self.blend.weight) * self._get_partner(value)

    def call_function(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        call = TracedCall(function, args, kwargs)
        self._run_with_partners(call, ())
        return call.output

    def call_loss(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        self._check_targets(args, kwargs)
        return self.call_function(function, args, kwargs)

    def rewrite_module_inputs(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        inputs = [pair.tensor for pair in self._list_pairs(args, kwargs)]
        return self._blend_arguments(inputs, args, kwargs)

    def run_call(self, call: TracedCall, layers: Collection[nn.Module]) -> None:
        call.args, call.kwargs = self._blend_arguments(self._select_inputs(call), call.args, call.kwargs)
        self._run_with_partners(call, layers)
        outputs = list_tensors(call.output)
        if any(output.requires_grad for output in outputs):
            self._check_targets(call.args, call.kwargs)
        if any(map(self._is_activation, list_tensors((call.args, call.kwargs)))):
            self._activation_ids.update(map(id, outputs))

    def _is_activation(self, tensor: Tensor) -> bool:
        return id(tensor) in self._activation_ids

    def _get_partner(self, tensor: Tensor) -> Tensor:
        return self._pairs[id(tensor)].partner if self.has_partner(tensor) else tensor

    def _select_inputs(self, call: TracedCall) -> list[Tensor]:
        """Return the arguments that enter the network at `call`, as opposed to being compared with it."""
        arguments = list_tensors((call.args, call.kwargs))
        paired_arguments = list(filter(self.has_partner, arguments))
        if call.module is not None:
            return paired_arguments
        if is_in_place(call.function) and call.args and self.has_partner(call.args[0]):
            return []
        if any(map(self._provenance.is_traced, paired_arguments)):  # the call is part of the loss
            return []
        is_first_layer = not any(map(self._is_activation, arguments))
        if is_first_layer or call.name in _CONCATENATION_NAMES:
            return paired_arguments
        # An input that is used again forms a skip connection.
        return [tensor for tensor in paired_arguments if id(tensor) in self.blended_inputs]

    def _blend_arguments(
        self, inputs: list[Tensor], args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        """Return `args` and `kwargs` with each of `inputs` replaced by its blend."""
        if not inputs:
            return args, kwargs
        replacements = {id(tensor): self._blend_input(tensor) for tensor in inputs}
        return map_tensors(lambda tensor: replacements.get(id(tensor), tensor), (args, kwargs))

    def _blend_input(self, tensor: Tensor) -> Tensor:
        """Return the cached blend of `tensor` with its partner, or `tensor` if it cannot be blended."""
        _check_outside_checkpoint()
        if id(tensor) not in self.blended_inputs:
            blended = self.blend.blend_inputs(tensor, self._get_partner(tensor))
            if blended is None:
                return tensor
            self.blended_inputs[id(tensor)] = blended
            self._activation_ids.add(id(blended))
            self._provenance.mark_as_batch_data([blended])
        return self.blended_inputs[id(tensor)]

    def _list_pairs(self, args: tuple, kwargs: dict[str, Any]) -> list[_Pair]:
        return [
            self._pairs[id(tensor)] for tensor in list_tensors((args, kwargs)) if self.has_partner(tensor)
        ]

    def _check_targets(self, args: tuple, kwargs: dict[str, Any]) -> None:
        for pair in self._list_pairs(args, kwargs):
            self.blend.check_target(pair.source_shape)

    def _run_with_partners(self, call: TracedCall, layers: Collection[nn.Module]) -> None:
        """Run `call`, and give its outputs partners if an argument has one."""
        pairs = self._list_pairs(call.args, call.kwargs)
        if not pairs or reads_only_metadata(call.function):
            call.run_and_record(layers)
            return
        source_shape = max((pair.source_shape for pair in pairs), key=len)
        modifies_argument = is_in_place(call.function) and isinstance(call.args[0], Tensor)
        if modifies_argument:
            self._prepare_modification(call.args[0], source_shape)
        # Both calls draw the same random numbers, and only the second one advances the generators.
        with self._fork_rngs():
            call.run_and_record(layers)
        outputs = list_tensors(call.output)
        if not outputs and not modifies_argument:
            return
        _check_outside_checkpoint()
        partners = list_tensors(self._call_on_partners(call))
        for output, partner in zip(outputs, partners, strict=False):
            if partner is not output:
                self._pairs[id(output)] = _Pair(output, partner, source_shape)

    def _prepare_modification(self, tensor: Tensor, source_shape: torch.Size) -> None:
        """Give `tensor` a partner that an in-place function can modify separately."""
        self.blended_inputs.pop(id(tensor), None)
        if not self.has_partner(tensor):
            self._pairs[id(tensor)] = _Pair(tensor, tensor.clone(), source_shape)

    def _call_on_partners(self, call: TracedCall) -> Any:
        """Repeat `call` for the reversed batch, without logging or updating running statistics again."""
        args, kwargs = map_tensors(self._get_partner, (call.args, call.kwargs))
        if call.module is None:
            return call.function(*args, **kwargs)
        with freeze_running_statistics(call.module), disable_logging(self._root):
            return call.function(*args, **kwargs)

    def _fork_rngs(self) -> AbstractContextManager:
        device_type = next((device.type for device in self._devices), "cuda")
        return torch.random.fork_rng(list(self._devices), device_type=device_type)


def _check_outside_checkpoint() -> None:
    if is_in_checkpoint():
        raise UnsupportedModelError(
            "Activation checkpointing or an autograd Function in training_step receives a tensor of the "
            "batch, so its backward pass would use unmixed values. Move that call into a module's forward."
        )
