"""The remedy that an error offers when a network cannot be replayed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nflkit.tracing.tracer import TracedCall
from nflkit.utils.pytree import list_tensors

NETWORK_ARGUMENT_HINT = (
    "Pass network= with a submodule's name, or with a function such as "
    "`lambda module, batch: module.net(batch[0])` that returns one row per example."
)
_INFERRED_NETWORK_ADVICE = (
    "Paths between examples are defined only if each example's prediction is a deterministic function of its "
    f"own row of the input. If a part of the step computes such a function: {NETWORK_ARGUMENT_HINT}"
)
_EXPLICIT_NETWORK_ADVICE = (
    "Paths between examples are undefined for the given network: it must map axis 0 of its inputs to one "
    "row per example, deterministically and independently of the other examples."
)
_GRAPH_ADVICE = (
    "Paths between examples are undefined for a graph network, since a node's prediction depends on its "
    "neighbors and two graphs have no corresponding nodes. Train it without this penalty."
)
_OPAQUE_BATCH_ADVICE = (
    "The network receives its inputs in a {type_name}, whose tensors cannot be replaced. Collate the batch "
    "as a tuple, dict or dataclass, or set network= to the name of a submodule that receives tensors."
)


def format_advice(calls: Sequence[TracedCall], batch_size: int, has_explicit_network: bool) -> str:
    """Return the remedy for a failed replay, or the reason why there is none.

    Args:
        calls: The calls that produce the prediction.
        batch_size: Number of rows of their inputs, or 0 if no input tensor was found.
        has_explicit_network: Whether the user has already passed `network`.
    """
    arguments = [argument for call in calls for argument in (*call.args, *call.kwargs.values())]
    has_adjacency = any(_is_adjacency(tensor, batch_size) for tensor in list_tensors(arguments))
    if has_adjacency or any(map(_is_graph_object, arguments)):
        return _GRAPH_ADVICE
    if not batch_size and arguments:
        return _OPAQUE_BATCH_ADVICE.format(type_name=type(arguments[0]).__name__)
    return _EXPLICIT_NETWORK_ADVICE if has_explicit_network else _INFERRED_NETWORK_ADVICE


def _is_adjacency(tensor: Tensor, batch_size: int) -> bool:
    """Whether `tensor` is a sparse square matrix, or the `(2, edges)` node indices of a graph's edges."""
    if tensor.ndim != 2:
        return False
    if tensor.layout != torch.strided:
        return tensor.shape[0] == tensor.shape[1]
    return tensor.dtype == torch.long and len(tensor) == 2 and batch_size != 2


def _is_graph_object(argument: Any) -> bool:
    """Whether `argument` has the attributes of torch_geometric's `Data` or `HeteroData`."""
    return hasattr(argument, "edge_index") or hasattr(argument, "edge_types")
