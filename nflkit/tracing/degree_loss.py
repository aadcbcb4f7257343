"""The Effective Degree penalty of one batch, as a function.

Effective Degree (Zhang et al. 2026) measures how far a network is from a low-degree polynomial. The network
is evaluated at several positions (*nodes*) on a *path* between two examples, and a polynomial with
coefficients `c_k` is fitted to its outputs. The degree is `Σ k·|c_k|`. An *anchored* path takes the two
examples' targets as the values at its endpoints.

A continuous input is interpolated directly. Tokens cannot be, so the network's call is recorded once and
repeated with interpolated embeddings.
"""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import torch
from torch import Tensor, nn

from nflkit.functional.degree_penalty import DegreePenalty, PathTargets
from nflkit.functional.paths import MIN_IMAGE_SIDE, PathShape, is_image_batch
from nflkit.functional.polynomial_fit import Basis
from nflkit.functional.readout import Outputs, Readout
from nflkit.tracing.checks import check_checkpointing
from nflkit.tracing.replay import is_continuous
from nflkit.tracing.step import Step, TracingOverrides
from nflkit.tracing.tracer import Tracer
from nflkit.utils.module_state import disable_logging, disable_side_effects
from nflkit.utils.pytree import is_single_example, list_tensors
from nflkit.utils.validation import require, require_choice


def ed_loss(
    network: Callable[..., Any],
    inputs: Tensor | Mapping[str, Tensor],
    targets: Tensor | None = None,
    outputs: Outputs = "softmax",
    *,
    path: PathShape = "linear",
    num_paths: int | float = DegreePenalty.num_paths,
    num_nodes: int = DegreePenalty.num_nodes,
    max_degree: int | None = None,
    normalized: bool = False,
    basis: Basis = "chebyshev",
    random_nodes: bool = True,
    components: int | None = None,
    layer: str | None = None,
    class_axis: int | None = None,
) -> Tensor:
    """Compute the Effective Degree penalty of one batch, without a schedule or regression scaling.

    Add it to the loss as `loss + weight * ed_loss(network, inputs, targets)`. Token inputs are interpolated
    at every `nn.Embedding` of `network`, which costs one more forward pass. On a floating-point tensor, this
    function compiles with `fullgraph=True`.

    Args:
        network: Module or function that maps a batch of inputs to outputs. For a module, dropout and updates
            of running statistics are disabled during the call. Tokens, a mapping and `layer` need a module.
        inputs: Batch of shape `(n, ...)`, or a mapping of such tensors that `network` takes as keyword
            arguments, such as `input_ids` and `attention_mask`.
        targets: Class indices, or values with the shape of the outputs, to which the path endpoints are
            anchored. None leaves the endpoints unanchored.
        outputs: Activation to apply to the network's outputs: "softmax", "sigmoid", or none for
            "probabilities" and "identity".
        path: "linear" blends two examples, and "box" grows a rectangle of one image inside the other.
        num_paths: Number of paths per batch (int) or fraction of the batch size (float), greater than 0.
        num_nodes: Number of nodes per path, at least 3. It includes anchored endpoints, which need no forward
            pass.
        max_degree: Degree of the fitted polynomial, from 1 to `num_nodes - 1`. Defaults to `min(num_nodes -
            1, 40)`.
        normalized: Whether to divide each path's `Σ k·|c_k|` by `Σ |c_k|`.
        basis: Polynomial basis of the fit, "chebyshev" or "legendre".
        random_nodes: Whether to sample new nodes for each path instead of using the Chebyshev nodes.
        components: Number of principal components of each path's outputs to keep, at least 1. None keeps the
            outputs unprojected.
        layer: Name of the submodule whose output is interpolated instead of the embeddings or the input.
        class_axis: Axis of the softmax. Defaults to 1, except that three-dimensional outputs for tokens, a
            mapping or `layer` are read as `(n, positions, classes)`.

    Returns:
        The scalar penalty. It is 0 for fewer than 2 examples, which define no path.

    Raises:
        SettingError: If an argument is out of range, or `network` must be a module and is not.
        UnsupportedModelError: If the network cannot be replayed on interpolated embeddings.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from nflkit import ed_loss
        >>> network = nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(5 * 4, 3))
        >>> tokens = torch.randint(20, (8, 5))
        >>> labels = torch.randint(3, (8,))
        >>> loss = nn.functional.cross_entropy(network(tokens), labels)
        >>> (loss + 0.8 * ed_loss(network, tokens, labels)).backward()
        >>> network[0].weight.grad.shape
        torch.Size([20, 4])
    """
    require_choice(outputs, get_args(Outputs), "outputs")
    degree_penalty = DegreePenalty(
        num_paths=num_paths,
        num_nodes=num_nodes,
        max_degree=max_degree,
        normalized=normalized,
        basis=basis,
        random_nodes=random_nodes,
        components=components,
        path=path,
    )
    path_targets = PathTargets([] if targets is None else [(1.0, targets)])
    require(
        path == "linear" or any(is_image_batch(tensor) for tensor in list_tensors(inputs)),
        "path",
        f'"box" requires (examples, channels, height, width) inputs with sides of at least {MIN_IMAGE_SIDE}, '
        f"got {[tuple(tensor.shape) for tensor in list_tensors(inputs)]}.",
    )
    if isinstance(inputs, Tensor) and layer is None and not _is_token_input(network, inputs):
        readout = Readout(outputs, 1 if class_axis is None else class_axis)
        return degree_penalty.compute_network_degree(network, inputs, readout, path_targets)

    require(
        isinstance(network, nn.Module),
        "network",
        f"must be an nn.Module if layer is set or inputs is a mapping, got {type(network).__name__}.",
    )
    assert isinstance(network, nn.Module)
    tensors = list_tensors(inputs)
    require(bool(tensors), "inputs", f"must contain a tensor, got {type(inputs).__name__} without any.")
    if is_single_example(inputs) or not tensors[0].numel():
        return torch.zeros((), device=tensors[0].device)
    step = Step(Tracer(network, inputs), TracingOverrides(_call_network, layer, outputs))
    with disable_side_effects(network), disable_logging(network):
        readout = step.readout if class_axis is None else Readout(outputs, class_axis)
        penalty = degree_penalty(step.along, step.size, readout, path_targets)
    if any(call.may_recompute_layers for call in step.replay.calls):
        check_checkpointing(penalty, step.replay, world_size=1)
    return penalty


def _is_token_input(network: Callable, inputs: Tensor) -> bool:
    """Whether `inputs` is discrete and `network` has embeddings to interpolate instead."""
    if is_continuous(inputs) or not isinstance(network, nn.Module):
        return False
    return bool(TracingOverrides().get_interpolated_layers(network))


def _call_network(network: nn.Module, inputs: Any) -> Any:
    return network(**inputs) if isinstance(inputs, Mapping) else network(inputs)
