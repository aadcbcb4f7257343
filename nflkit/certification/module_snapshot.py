"""Isolation of the certified copy of a module from the module that is being trained.

A certificate is evaluated on a deep copy that was made before training, so that it cannot depend on state
that the encoded weights omit. These functions make that copy, detect a copy that still calls the original,
and name the attributes that differ between two versions of a module.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nflkit import _compat
from nflkit.certification.evaluation import Predict, compute_logits, use_float32_inference
from nflkit.certification.prior import get_module_state
from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.sharpness import perturb_parameters
from nflkit.utils.module_state import patch_attributes, use_eval_mode
from nflkit.utils.validation import get_first_line

DEPENDS_ON_ORIGINAL_MESSAGE = (
    "A copy of the module still calls the original, as through a lambda that closes over self or a "
    "predict= that ignores its argument. Use methods or submodules."
)
LOGIT_TOLERANCE = 1e-3  # absolute and relative, for float32 kernels that sum in different orders
_STEP_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy in float32 and eval mode.

    Non-leaf tensor attributes, such as a stored loss, are detached, because `deepcopy` rejects them.
    """
    attributes = [value for submodule in module.modules() for value in vars(submodule).values()]
    attributes += [item for value in attributes if isinstance(value, list) for item in value]
    memo = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
    # These attributes are set by torch.compile and by callbacks, and are bound to the original.
    patches = [(module, name, None) for name in (_compat.COMPILER_CONTEXT_ATTRIBUTE, *_STEP_METHODS)]
    try:
        with patch_attributes(patches):
            copy = deepcopy(module, memo)
    except (RuntimeError, TypeError) as error:
        raise UnsupportedModelError(
            f"Certification needs a module that supports deepcopy, but {type(module).__name__} does not "
            f"({get_first_line(error)})."
        ) from error
    for name in _STEP_METHODS:
        del vars(copy)[name]
    return copy.float().eval()


def compute_batch_logits(module: nn.Module, predict: Predict, batch: tuple[Any, Tensor]) -> Tensor:
    """Return the logits on the CPU for one `(inputs, labels)` batch that is on the module's device."""
    inputs, labels = batch
    with use_eval_mode(module), use_float32_inference(module):
        return compute_logits(module, predict, deepcopy(inputs), len(labels)).cpu()


def are_logits_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.allclose(first, second, rtol=LOGIT_TOLERANCE, atol=LOGIT_TOLERANCE, equal_nan=True)


def depends_on_original(
    copy: nn.Module, original: nn.Module, predict: Predict, batch: tuple[Any, Tensor]
) -> bool:
    """Return whether the predictions of `copy` depend on `original`, for example through a closure.

    It sets the floating-point tensors of `original` to NaN temporarily, and compares the logits.
    """
    before = compute_batch_logits(copy, predict, batch)
    values = [tensor for tensor in get_module_state(original).values() if tensor.is_floating_point()]
    with perturb_parameters(values, [tensor.new_tensor(torch.nan) for tensor in values]):
        return not are_logits_close(before, compute_batch_logits(copy, predict, batch))


def snapshot_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return CPU copies of the parameters, the buffers, and the tensor and float array attributes."""
    attributes = {
        f"{prefix}.{name}".lstrip("."): torch.as_tensor(value)
        for prefix, submodule in module.named_modules()
        for name, value in vars(submodule).items()
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    }
    return {
        name: tensor.detach().cpu().clone()
        for name, tensor in (attributes | get_module_state(module)).items()
    }


def find_changed_tensors(snapshot: Mapping[str, Tensor], module: nn.Module) -> list[str]:
    """Return the names of the tensors that were changed or added since `snapshot`.

    Changes of dtype are ignored, as are new parameters and new tensors with only integer values, such as the
    initial buffers of a new layer.
    """
    parameters = {
        name for name, tensor in get_module_state(module).items() if isinstance(tensor, nn.Parameter)
    }
    changed_names = []
    for name, tensor in snapshot_tensors(module).items():
        if name in snapshot:
            is_changed = not torch.equal(snapshot[name].to(tensor.dtype), tensor)
        else:
            is_changed = name not in parameters and _has_fractional_values(tensor)
        if is_changed:
            changed_names.append(name)
    return changed_names


def _has_fractional_values(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool((tensor != tensor.round()).any())


def find_changed_attributes(before: nn.Module, after: nn.Module) -> list[str]:
    """Return the names of the tensors, public scalars and public containers that differ in `after`."""
    initial_values = _summarize_attributes(before)
    names = [
        name for name, value in _summarize_attributes(after).items() if initial_values.get(name) != value
    ]
    return sorted([*names, *find_changed_tensors(snapshot_tensors(before), after)])


def _summarize_attributes(module: nn.Module) -> dict[str, object]:
    """Map the name of each public scalar attribute to its value, and of each container to its length."""
    summary: dict[str, object] = {}
    for prefix, submodule in module.named_modules():
        for name, value in vars(submodule).items():
            if name.startswith("_"):  # the bookkeeping of torch and Lightning
                continue
            qualified_name = f"{prefix}.{name}".lstrip(".")
            if isinstance(value, int | float | str):
                summary[qualified_name] = value
            elif isinstance(value, list | dict | set):
                summary[qualified_name] = len(value)
    return summary
