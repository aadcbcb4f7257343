"""Preservation of the weights that a forward pre-hook derives, as `torch.nn.utils.prune` does."""

from contextlib import AbstractContextManager

from torch import Tensor, nn

from nflkit import _compat
from nflkit.utils.module_state import list_submodules, patch_attributes


def preserve_derived_weights(root: nn.Module) -> AbstractContextManager[None]:
    """On exit, restore the plain tensor attributes of each submodule that has hooks.

    `ModelPruning` ranks the weights that the last forward pass derived, so an auxiliary pass would change
    which of them it prunes.
    """
    patches = []
    for module in filter(_compat.has_hooks, list_submodules(root)):
        patches += [
            (module, name, value) for name, value in vars(module).items() if isinstance(value, Tensor)
        ]
    return patch_attributes(patches)
