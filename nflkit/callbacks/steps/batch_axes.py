"""Detection of the axes along which a batch can be mixed.

A step treats its examples alike, so reversing their order changes neither its loss nor the set of its
predictions. A `BatchMixer` with weight 0 computes the step for the reversed batch, and so reproduces both
only if it has the right axes and follows every use of the inputs and targets.

A *candidate* assigns an axis to each tensor of the batch. Each is tested by a *dry run*, which calls
`training_step` and reverts its side effects.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nflkit.callbacks.steps.dry_run import revert_side_effects, run_until_backward
from nflkit.exceptions import InputError, UnsupportedModelError
from nflkit.tracing.mixing import BatchAxes, BatchMixer, LinearBlend
from nflkit.tracing.tracer import Tracer
from nflkit.utils.module_state import disable_side_effects
from nflkit.utils.pytree import KeyPath, get_main_output, iterate_named_tensors, map_tensors
from nflkit.utils.random import fork_all_rngs

MAX_CANDIDATE_COUNT = 16
ROUNDING_ERROR = 1e-6  # a smaller relative error needs no comparison with other candidates
ERROR_RATIO = 10  # errors within this factor of each other count as equal


class _StepResult(NamedTuple):
    loss: Tensor
    sorted_outputs: Tensor  # of the last module that the step calls

    def compute_error(self, expected: "_StepResult") -> float:
        """Return the larger relative error of the two fields."""
        return max(map(_compute_relative_error, self, expected))


def assume_leading_axes(batch: Any) -> BatchAxes:
    return dict.fromkeys(_get_shapes(batch), 0)


def detect_batch_axes(module: Any, batch: Any, callback_name: str) -> BatchAxes | None:
    """Find the batch axes by dry runs of the module's `training_step`.

    Args:
        module: The LightningModule.
        batch: A batch as `training_step` receives it.
        callback_name: Name of the mixing callback, for the error message.

    Returns:
        The axis of each tensor, or None if the step gives no finite loss or only constant predictions.

    Raises:
        UnsupportedModelError: If the step's result is not reproduced for any candidate.
    """
    try:
        with disable_side_effects(module):  # dropout would hide a difference
            return _search_candidates(module, batch, callback_name)
    except InputError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        # The step may need outputs that exist only in train mode. Any other error is raised again there.
        return _search_candidates(module, batch, callback_name)


def _search_candidates(module: Any, batch: Any, callback_name: str) -> BatchAxes | None:
    """Return the most plausible candidate whose error is close to the smallest. See `detect_batch_axes`."""
    expected = _compute_step_result(module, batch, axes=None)
    if expected is None or not expected.loss.isfinite().all() or len(expected.sorted_outputs.unique()) < 2:
        return None
    errors: list[tuple[BatchAxes, float]] = []
    for axes in _list_candidates(batch):
        error = _measure_error(_compute_step_result(module, batch, axes), expected)
        errors.append((axes, error))
        if error <= ROUNDING_ERROR:
            break

    min_error = min(error for _, error in errors)
    # Random augmentation within the step treats the examples differently.
    noise_error = _measure_error(_compute_step_result(module, batch, axes=None, seed=1), expected)
    precision_error = math.sqrt(torch.finfo(expected.sorted_outputs.dtype).eps)
    if min_error > precision_error + ERROR_RATIO * noise_error:
        shapes = [tuple(shape) for shape in _get_shapes(batch).values()]
        raise UnsupportedModelError(
            f"{callback_name} found no axes that index the examples in a batch of shapes {shapes}: each "
            f"reversal changes the step's result by at least {min_error:.2%}. Give each input and target as "
            "a tensor of the batch with one entry per example, and do not convert it to NumPy or Python "
            "values in training_step."
        )
    tolerance = ERROR_RATIO * (min_error + noise_error) + ROUNDING_ERROR
    return next(axes for axes, error in errors if error <= tolerance)


def _get_shapes(batch: Any) -> dict[KeyPath, torch.Size]:
    return {key_path: tensor.shape for key_path, tensor in iterate_named_tensors(batch) if tensor.ndim}


def _list_candidates(batch: Any) -> list[BatchAxes]:
    """Return the choices of axes, starting with the most plausible."""
    shapes = _get_shapes(batch)
    leading_axes = assume_leading_axes(batch)
    equal_axes = islice(_iterate_equally_long_axes(shapes), MAX_CANDIDATE_COUNT)
    other_axes = [axes for axes in equal_axes if axes != leading_axes]
    if len({shape[0] for shape in shapes.values()}) == 1:
        return [leading_axes, *other_axes]
    return [*other_axes, leading_axes]  # their lengths may differ because crops were concatenated


def _iterate_equally_long_axes(shapes: dict[KeyPath, torch.Size]) -> Iterator[BatchAxes]:
    """Yield each choice of axes of one length, starting with the length that the most tensors have."""
    size_counts = Counter(size for shape in shapes.values() for size in set(shape) if size > 1)
    for batch_size, tensor_count in size_counts.most_common():
        if tensor_count < min(2, len(shapes)):  # an input and a target must both be reversed
            return
        choices = [_list_axes_of_size(shape, batch_size) for shape in shapes.values()]
        for axes in product(*choices):
            yield dict(zip(shapes, axes, strict=True))


def _list_axes_of_size(shape: torch.Size, size: int) -> list[int | None]:
    axes: list[int | None] = [axis for axis in range(len(shape)) if shape[axis] == size]
    return axes or [None]


def _compute_step_result(
    module: Any, batch: Any, axes: BatchAxes | None, seed: int = 0
) -> _StepResult | None:
    """Run the step, on the batch reversed along `axes` if they are given."""
    tracer = Tracer(module, map_tensors(Tensor.clone, batch))
    if axes is not None:
        tracer.rewriter = BatchMixer(tracer, LinearBlend(0.0), axes)
    with fork_all_rngs(seed, module.device), revert_side_effects(module):
        loss = run_until_backward(tracer)
    if loss is None:
        return None
    loss = tracer.rewriter.combine_values(loss).detach()
    outputs = [get_main_output(call.output) for call in tracer.calls if call.module is not None]
    last_output = next((output for output in reversed(outputs) if output is not None), None)
    if last_output is None:  # the step uses parameters without a module, so only its loss is compared
        return _StepResult(loss, torch.stack([loss, torch.zeros_like(loss)]))
    last_output = tracer.rewriter.combine_values(last_output).detach()
    return _StepResult(loss, last_output.flatten().sort().values)


def _measure_error(actual: _StepResult | None, expected: _StepResult) -> float:
    return math.inf if actual is None else actual.compute_error(expected)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return `‖actual − expected‖ / ‖expected‖` over the finite expected values, or infinity."""
    if actual.shape != expected.shape:
        return math.inf
    is_finite = expected.isfinite()  # masked logits are infinite
    difference = (actual - expected)[is_finite].float().norm()
    error = difference / expected[is_finite].float().norm().clamp(min=torch.finfo(torch.float32).tiny)
    return error.nan_to_num(nan=math.inf).item()
