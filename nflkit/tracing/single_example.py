"""Paths for training with a batch size of one, as under gradient accumulation.

A *path* interpolates between two examples, and a penalty evaluates the network along it. A `Step` is a
recorded training step whose network can be run on other inputs.

With one example per batch, the path ends at the example of the previous step, which is kept without its
autograd graph. That example is cropped or repeated to the shape of the current one.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.paths import Paths
from nflkit.tracing.step import Step
from nflkit.tracing.supervision import MixedTargets
from nflkit.tracing.tracer import IGNORE_INDEX
from nflkit.utils.pytree import is_single_example


@dataclass(frozen=True)
class StoredExample:
    """Detached copies of the tensors of a step with one example, each with a batch axis.

    Attributes:
        tensors: The network's per-example inputs, followed by the outputs of the interpolated layers.
        outputs: The prediction.
        targets: The `(weight, target)` pairs.
        target_weights: The weight of each target, or None if all are 1.
    """

    tensors: list[Tensor]
    outputs: Tensor
    targets: MixedTargets
    target_weights: Tensor | None

    @classmethod
    def from_step(cls, step: Step) -> "StoredExample":
        def copy_tensor(tensor: Tensor) -> Tensor:
            return _add_batch_axis(step, tensor).detach().clone()

        weights = step.target_weights
        return cls(
            tensors=[tensor.detach().clone() for tensor in _list_example_tensors(step)],
            outputs=_add_batch_axis(step, step.outputs).detach(),
            targets=[(weight, copy_tensor(target)) for weight, target in step.targets],
            target_weights=None if weights is None else copy_tensor(weights),
        )

    def list_ranks(self) -> list[int]:
        """Return the `ndim` of each tensor. Two examples can be paired if these are equal."""
        targets = [target for _, target in self.targets]
        return [tensor.ndim for tensor in (*self.tensors, self.outputs, *targets)]


class ExamplePairer:
    """Pairs each step of a run with the previous one, if the first batch of the run has one example.

    The first `pair_step` call decides whether pairing is enabled. Each later call with a new seed makes the
    stored example the previous one, and stores the step's example.
    """

    def __init__(self) -> None:
        self._is_enabled: bool | None = None  # None before the first batch
        self._seed: int | None = None
        self._current: StoredExample | None = None
        self._previous: StoredExample | None = None

    def pair_step(self, step: Step) -> Step | None:
        """Return a step with at least two examples.

        Args:
            step: The traced step.

        Returns:
            `step` itself if it has two or more examples, and otherwise a `PairedStep`. None for a remainder
            of one example in a run with larger batches.
        """
        # Check the batch first: `squeeze` can remove the batch axis from a single example's prediction.
        is_single = is_single_example(step.batch) or step.size < 2
        if self._is_enabled is None:
            self._is_enabled = is_single
        if not self._is_enabled:
            return None if is_single else step
        if step.size > 1:
            return step
        # A step that is evaluated again, as by SAM or in a closure, has the same seed and the same partner.
        if step.seed is None or step.seed != self._seed:
            self._previous = self._current
        self._seed = step.seed
        self._current = StoredExample.from_step(step)
        previous = self._previous
        if previous is None or previous.list_ranks() != self._current.list_ranks():
            previous = self._current
        return PairedStep(step, self._current, previous)


class PairedStep(Step):
    """A step of one example, with a stored example as its second row.

    Where the stored example is shorter, its inputs are repeated and its targets have weight 0.

    Args:
        step: The traced step.
        current: The example of `step`.
        previous: The example at the other end of the paths.
    """

    def __init__(self, step: Step, current: StoredExample, previous: StoredExample) -> None:
        # `Step.__init__` would configure a tracer for a step that has yet to run. Copy the attributes of
        # `step` instead, including its cached properties, except for the one that this class overrides.
        vars(self).update(vars(step))
        vars(self).pop("target_weights", None)
        self._step = step
        self._current = current
        self._previous = previous

    @property
    def size(self) -> int:
        return 2

    @property
    def outputs(self) -> Tensor:
        outputs = _add_batch_axis(self._step, self._step.outputs)
        return torch.cat([outputs, _repeat_to_shape(self._previous.outputs, outputs.shape)])

    @property
    def is_regression(self) -> bool:
        return self._step.is_regression

    @property
    def targets(self) -> MixedTargets:
        targets = []
        for (weight, current), (_, previous) in zip(
            self._current.targets, self._previous.targets, strict=True
        ):
            if current.is_floating_point():
                resized = _repeat_to_shape(previous, current.shape)
            else:
                resized = _pad_to_shape(previous.long(), current.shape, IGNORE_INDEX)
            targets.append((weight, torch.cat([current, resized])))
        return targets

    @cached_property
    def target_weights(self) -> Tensor | None:
        if not self._current.targets:
            return None
        current = self._get_weights(self._current)
        previous = self._get_weights(self._previous)
        has_weights = self._current.target_weights is not None or self._previous.target_weights is not None
        if not has_weights and current.shape == previous.shape:
            return None
        return torch.cat([current, _pad_to_shape(previous, current.shape, 0)])

    def _get_weights(self, example: StoredExample) -> Tensor:
        """Return the target weights of `example`, or ones without the class axis if it has none."""
        if example.target_weights is not None:
            return example.target_weights
        target = example.targets[0][1]
        if self.readout.outputs == "softmax" and target.is_floating_point():
            target = target.select(self.readout.class_axis, 0)
        return torch.ones_like(target, dtype=torch.float32)

    def along(self, paths: Paths) -> Tensor:
        second_batch = {}
        for current, previous in zip(_list_example_tensors(self._step), self._previous.tensors, strict=True):
            second_batch[id(current)] = _repeat_to_shape(previous, current.shape)
        predictions = self.replay.predict_along_paths(paths, second_batch)
        point_count = paths.nodes.numel()
        outputs = self._current.outputs
        if predictions.numel() != point_count * outputs.numel():
            raise UnsupportedModelError(
                f"The prediction must have one row per example, got shape {tuple(predictions.shape)} for "
                f"{point_count} examples and {tuple(self._step.outputs.shape)} for one. Keep the batch axis "
                "of the network's output instead of indexing it with 0."
            )
        return predictions.reshape(-1, *outputs.shape[1:])


def pair_examples(step: Step) -> Step | None:
    """Apply the `ExamplePairer` of the step's run to `step`."""
    if step.history.example_pairer is None:
        step.history.example_pairer = ExamplePairer()
    return step.history.example_pairer.pair_step(step)


def _list_example_tensors(step: Step) -> list[Tensor]:
    """Return the tensors that a path interpolates, in the order of `StoredExample.tensors`."""
    return step.replay.per_example_inputs + [output for _, output in step.replay.layer_outputs]


def _add_batch_axis(step: Step, tensor: Tensor) -> Tensor:
    """Restore the batch axis of a prediction, target or weight, if `squeeze` has removed it."""
    is_unbatched = step.outputs.ndim == 1 and step.readout.outputs == "softmax"
    return tensor.unsqueeze(0) if is_unbatched or tensor.ndim == 0 else tensor


def _repeat_to_shape(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Crop each axis of `tensor` that is longer than in `shape`, and repeat each that is shorter."""
    for axis, length in enumerate(shape):
        if tensor.shape[axis] != length:
            indices = torch.arange(length, device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, indices)
    return tensor


def _pad_to_shape(tensor: Tensor, shape: torch.Size, value: int) -> Tensor:
    """Crop each axis of `tensor` that is longer than in `shape`, and pad each that is shorter."""
    overlap = tuple(slice(min(lengths)) for lengths in zip(tensor.shape, shape, strict=True))
    padded = tensor.new_full(shape, value)
    padded[overlap] = tensor[overlap]
    return padded
