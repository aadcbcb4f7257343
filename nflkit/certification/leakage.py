"""Checks, run before training, for the detectable conditions that would invalidate a certificate.

The certified classifier must be a deterministic function of one example, the prior (the module before
training) and the message (the encoded trained weights). The prior must not depend on the counted examples, on
which the errors are evaluated. A leak violates one of these conditions. Each `_find_*` function yields a
sentence for each problem, and most run on the probe, a random sample of the examples.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from nflkit import _compat
from nflkit.certification.bound_config import BoundConfig
from nflkit.certification.evaluation import Predict, compute_logits, get_device, use_float32_inference
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.losses import BoundedLoss
from nflkit.certification.preprocessing_leakage import find_data_dependent_preprocessing
from nflkit.certification.prior import PriorState, get_module_state
from nflkit.certification.prior_leakage import (
    find_trained_batch_norm,
    find_trained_classifier,
    find_trained_model,
)
from nflkit.utils import portable_rng
from nflkit.utils.random import fork_all_rngs

PROBE_SIZE = 512
# Results that differ between these two seeds are random.
FIRST_SEED = 1
SECOND_SEED = 2
# Tolerances on logits, because float32 kernels can sum in another order for another batch size.
LOGIT_RTOL = 1e-3
LOGIT_ATOL = 1e-4
MIN_SPLIT_BATCH_SIZE = 4  # so that half of the batch has at least two examples
_VIEW_NODE_PREFIXES = ("Squeeze", "View", "Select", "Reshape")
RANDOM_DATA_MESSAGE = (
    "The data differs between two passes, as under a random transform. Pass the same "
    "examples without augmentation as data=."
)


def find_leaks(
    module: nn.Module,
    predict: Predict,
    prior: PriorState,
    config: BoundConfig,
    *,
    data: EvaluationSet,
    prior_data: EvaluationSet | None,
    loss: BoundedLoss | None = None,
) -> list[str]:
    """Return each problem and its remedy. `module` is a copy in eval mode, and may be modified."""
    probe = data.select(portable_rng.draw_permutation("probe", len(data))[:PROBE_SIZE])
    device = get_device(module)
    problems = list(_find_duplicates(data.dataset))
    has_class_labels = loss is None or config.balanced
    iterate_batches = (
        EvaluationSet.iterate_batches if has_class_labels else EvaluationSet.iterate_target_batches
    )
    with use_float32_inference(module):
        with fork_all_rngs(FIRST_SEED, device):
            batches = list(iterate_batches(probe, device))
        with fork_all_rngs(SECOND_SEED, device):
            repeated_batches = list(iterate_batches(probe, device))
        if not all(map(_are_batches_equal, batches, repeated_batches)):
            problems.append(RANDOM_DATA_MESSAGE)
        inputs, labels = batches[0]
        problems += _find_batch_dependence(module, predict, inputs, labels)
        problems += _find_mutated_buffers(module, predict, inputs, labels)
        problems += _find_ignored_module(module, predict, inputs, labels)
        if loss is None:
            problems += _find_probability_output(module, predict, inputs, labels)
        problems += find_data_dependent_preprocessing(prior, config, iterate_batches(data, device))
        if config.prior == "untrained":
            problems += find_trained_batch_norm(prior)
            prior.restore_module(module)
            if loss is None:
                problems += find_trained_classifier(module, predict, batches)
            else:
                problems += find_trained_model(module, predict, probe, loss)
    if prior_data is not None:
        problems += _find_overlap(data, prior_data)
    return problems


def flatten_batch(batch: Any) -> Tensor:
    """Concatenate all tensors in `batch` into one finite float64 vector on the CPU."""
    tensors: list[Tensor] = []
    apply_to_collection(batch, Tensor, tensors.append)
    return torch.cat([tensor.flatten().cpu().double().nan_to_num() for tensor in tensors])


def _are_batches_equal(first: Any, second: Any) -> bool:
    return torch.equal(flatten_batch(first), flatten_batch(second))


def _find_overlap(data: EvaluationSet, prior_data: EvaluationSet) -> Iterator[str]:
    """Detect counted examples that the prior was trained on."""
    overlap_count = len(_hash_examples(prior_data) & _hash_examples(data))
    if overlap_count:
        yield f"{overlap_count:,} counted example(s) are also in prior_data. Count only the others."


def _hash_examples(data: EvaluationSet) -> set[int]:
    single_examples = replace(data, batch_size=1).iterate_target_batches(torch.device("cpu"))
    return {hash(flatten_batch(example).numpy().tobytes()) for example in single_examples}


def _list_sources(dataset: Any) -> list[tuple[int, int]]:
    """Return, for each example, the `id` of the innermost dataset and the index in it."""
    if isinstance(dataset, Subset):
        inner_sources = _list_sources(dataset.dataset)
        return [inner_sources[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [source for child in dataset.datasets for source in _list_sources(child)]
    return [(id(dataset), index) for index in range(len(dataset))]


def _find_duplicates(dataset: Any) -> Iterator[str]:
    """Detect a nesting of `Subset` and `ConcatDataset` that refers to one example twice."""
    if not isinstance(dataset, Subset | ConcatDataset):
        return
    sources = _list_sources(dataset)
    if len(set(sources)) < len(sources):
        yield "The data set repeats examples, as oversampling does. Pass each of them once as data=."


def _find_batch_dependence(module: nn.Module, predict: Predict, inputs: Any, labels: Tensor) -> Iterator[str]:
    """Detect predictions that change with the seed, or when the second half of the batch is removed."""
    is_sliceable = len(flatten_batch([inputs, labels])) > len(labels)  # false for strings, for example

    def compute_prefix_logits(example_count: int, seed: int) -> Tensor:
        prefix = apply_to_collection(inputs, Tensor, lambda tensor: tensor[:example_count].clone())
        with fork_all_rngs(seed, labels.device):
            return compute_logits(module, predict, prefix, example_count if is_sliceable else len(labels))

    full_batch_logits = compute_prefix_logits(len(labels), FIRST_SEED)

    def is_prefix_different(example_count: int, seed: int) -> bool:
        logits = compute_prefix_logits(example_count, seed)
        expected = full_batch_logits[: len(logits)]
        return not torch.allclose(expected, logits, rtol=LOGIT_RTOL, atol=LOGIT_ATOL, equal_nan=True)

    if is_prefix_different(len(labels), SECOND_SEED):
        yield "The module's predictions are random even in eval mode. Pass a deterministic predict=."
        return
    depends_on_batch = any(getattr(layer, "running_mean", 0) is None for layer in _list_batch_norms(module))
    if not depends_on_batch and len(labels) >= MIN_SPLIT_BATCH_SIZE:
        depends_on_batch = is_prefix_different(len(labels) // 2, FIRST_SEED)
    if depends_on_batch:
        yield (
            "A prediction depends on the other examples in its batch, as with BatchNorm that keeps no "
            "running statistics. Let it keep them, or use GroupNorm or LayerNorm."
        )


def _list_batch_norms(module: nn.Module) -> list[nn.Module]:
    return [submodule for submodule in module.modules() if isinstance(submodule, _compat.BatchNormBase)]


def _find_mutated_buffers(module: nn.Module, predict: Predict, inputs: Any, labels: Tensor) -> Iterator[str]:
    """Detect tensors that a forward pass in train mode changes, apart from BatchNorm's."""
    module_copy = deepcopy(module).train()
    for layer in _list_batch_norms(module_copy):  # either frozen, or calibrated on the calibration set
        layer.eval()
    with fork_all_rngs(0, labels.device):
        compute_logits(module_copy, predict, inputs, len(labels))
    before = get_module_state(module)
    after = get_module_state(module_copy)
    changed = [name for name in after if name not in before or not torch.equal(before[name], after[name])]
    if changed:
        yield (
            f"Training changes {', '.join(changed[:5])} outside the optimizer, and the message does not "
            "encode that state. Make it a constant or a parameter."
        )


def _find_ignored_module(module: nn.Module, predict: Predict, inputs: Any, labels: Tensor) -> Iterator[str]:
    """Detect predictions that stay finite when all parameters are NaN."""
    module_copy = deepcopy(module)
    for parameter in module_copy.parameters():
        parameter.fill_(math.nan)
    if compute_logits(module_copy, predict, inputs, len(labels)).isfinite().all():
        yield "The predictions do not depend on the module that predict= is given. Call only that one."


def _find_probability_output(
    module: nn.Module, predict: Predict, inputs: Any, labels: Tensor
) -> Iterator[str]:
    """Detect a single output per example whose autograd graph ends in a sigmoid."""
    with torch.enable_grad():
        output = predict(deepcopy(module).requires_grad_(), inputs)
    node = output.grad_fn if isinstance(output, Tensor) and output.numel() == len(labels) else None
    while node is not None and node.name().startswith(_VIEW_NODE_PREFIXES):
        node, _ = node.next_functions[0]
    if node is not None and node.name().startswith("Sigmoid"):
        yield "The module gives one probability, which would be read as a logit. Convert it in predict=."
