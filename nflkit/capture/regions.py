"""Applying `torch.compile` to the parts of a network that repay it soonest.

A *region* is a submodule that is compiled on its own. Repeated blocks are preferred, since they share one
compiled graph. Without them, the regions are the outermost networks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from nflkit import _compat
from nflkit.utils.module_state import patch_attributes

MIN_REPEAT_COUNT = 3
MIN_REPEATED_FRACTION = 0.8  # of the parameters
RECOMPILE_LIMIT = 256  # All regions of all fits in a process share the code object of `_call_forward`.


def count_parameters(modules: Sequence[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def find_repeated_blocks(root: nn.Module) -> list[nn.Module]:
    """Return the identically shaped blocks of `root`, or none if they hold a minority of its parameters.

    Such blocks, as in a transformer, share one compiled graph, and so compile in a fraction of the time.
    """
    blocks = _collect_repeated_blocks(root)
    return blocks if count_parameters(blocks) >= MIN_REPEATED_FRACTION * count_parameters([root]) else []


def _collect_repeated_blocks(parent: nn.Module) -> list[nn.Module]:
    """Return the outermost non-leaf modules that have enough siblings of the same class and shapes."""
    children_by_layout = defaultdict(list)
    for child in parent.children():
        shapes = tuple(parameter.shape for parameter in child.parameters())
        children_by_layout[type(child), shapes].append(child)
    blocks = []
    for (_, shapes), children in children_by_layout.items():
        has_submodules = bool(list(children[0].children()))
        if shapes and has_submodules and len(children) >= MIN_REPEAT_COUNT:
            blocks += children
        else:
            blocks += [block for child in children for block in _collect_repeated_blocks(child)]
    return blocks


def find_outermost_networks(root: nn.Module) -> list[nn.Module]:
    """Return the outermost submodules of `root` that have parameters and a `forward` of their own."""
    networks = []
    for child in root.children():
        if type(child).forward is nn.Module.forward:
            networks += find_outermost_networks(child)
        elif count_parameters([child]):
            networks.append(child)
    return networks


def _call_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the class's `forward`, since the instance attribute is the compiled function itself."""
    return type(module).forward(module, *args, **kwargs)


class CompiledRegions:
    """Compiled forward methods for `regions`, which are in effect only within `activate`.

    Validation, monitors and copies of the network therefore stay eager, and cause no recompilation.

    Args:
        regions: The modules to compile, each on its own and for static shapes.
    """

    def __init__(self, regions: Sequence[nn.Module]) -> None:
        compiled_forward = torch.compile(_call_forward, dynamic=False)
        self._forwards = [(region, "forward", partial(compiled_forward, region)) for region in regions]

    @contextmanager
    def activate(self) -> Iterator[None]:
        with (
            patch_attributes(self._forwards),
            _compat.patch_dynamo_config({"recompile_limit": RECOMPILE_LIMIT}),
        ):
            yield
