"""Traversal of the tensors in nested containers, and of a tensor's autograd graph.

A tree is a tensor, or a list, tuple, mapping or dataclass of trees, as batches and model outputs are. Any
other object is a leaf that is left unchanged. A key path is the sequence of indices, keys and field names
that leads from the root to one tensor.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from nflkit import _compat

KeyPath = tuple[Any, ...]
LABEL_KEYS = ("labels", "label", "target", "y")  # the usual keys of the labels in a batch


def _list_children(tree: Any) -> list[tuple[Any, Any]]:
    """Return the `(key, child)` pairs of a list, tuple, mapping or dataclass, and none for other objects."""
    if isinstance(tree, list | tuple):
        keys = getattr(tree, "_fields", range(len(tree)))
        return list(zip(keys, tree, strict=True))
    if isinstance(tree, Mapping):
        return list(tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return []


def _replace_children(tree: Any, children: dict[Any, Any]) -> Any:
    """Return a copy of the container `tree` with all its children replaced."""
    if isinstance(tree, list | tuple):
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*children.values()) if is_named_tuple else type(tree)(children.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return children
    result = copy.copy(tree)
    for key, child in children.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # the dataclass may be frozen
    return result


def iterate_named_tensors(tree: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    """Yield each tensor in `tree` with the keys, indices and field names that lead to it."""
    if isinstance(tree, Tensor):
        yield key_path, tree
        return
    for key, child in _list_children(tree):
        yield from iterate_named_tensors(child, (*key_path, key))


def list_tensors(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in iterate_named_tensors(tree)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply `function` to each tensor in `tree`. Only the containers in which a tensor changes are copied.

    Unlike Lightning's `apply_to_collection`, this also replaces the fields of frozen dataclasses.
    """
    if isinstance(tree, Tensor):
        return function(tree)
    children = _list_children(tree)
    mapped_children = {key: map_tensors(function, child) for key, child in children}
    if all(mapped_children[key] is child for key, child in children):
        return tree
    return _replace_children(tree, mapped_children)


def get_main_output(output: Any) -> Tensor | None:
    """Return the tensor named "logits" in a module's output, or else the first non-scalar float tensor."""
    first_candidate = None
    for key_path, tensor in iterate_named_tensors(output):
        if not tensor.is_floating_point() or tensor.ndim == 0:
            continue
        if key_path[-1:] == ("logits",):
            return tensor
        if first_candidate is None:
            first_candidate = tensor
    return first_candidate


def is_single_example(batch: Any) -> bool:
    """Return whether `batch` has non-scalar tensors, all with a first dimension of 1."""
    row_counts = {len(tensor) for tensor in list_tensors(batch) if tensor.ndim}
    return row_counts == {1}


def collect_autograd_nodes(tensor: Tensor) -> set[Node]:
    """Return the nodes of the autograd graph that a backward pass from `tensor` visits."""
    visited: set[Node] = set()
    stack = [tensor.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack.extend(parent for parent, _ in node.next_functions)
    return visited


def collect_leaf_tensors(tensor: Tensor) -> set[Tensor]:
    """Return the leaf tensors that receive a gradient from `tensor`."""
    leaves = map(_compat.get_leaf_tensor, collect_autograd_nodes(tensor))
    return {leaf for leaf in leaves if leaf is not None}
