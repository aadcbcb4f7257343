"""Linear layers computed with oneDNN. PyTorch's default library, MKL, does not use AVX-512 on AMD CPUs."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nflkit.utils.module_state import list_submodules, patch_attributes
from nflkit.utils.validation import import_extra


def _get_weight_matrices(network: nn.Module) -> dict[Any, Tensor]:
    """Return each CPU linear layer's weight as `(outputs, inputs)`. GPT-2's `Conv1D` stores the transpose."""
    conv1d_class = import_extra("transformers", "text").Conv1D
    matrices = {}
    for layer in list_submodules(network):
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            matrices[layer] = layer.weight
        elif type(layer) is conv1d_class and layer.weight.is_cpu:
            matrices[layer] = layer.weight.T
    return matrices


def make_weights_row_major(network: nn.Module) -> None:
    """Change the weights' memory layout so that oneDNN does not copy them on every call.

    Their values and shapes are unchanged.
    """
    for layer, matrix in _get_weight_matrices(network).items():
        if not matrix.is_contiguous():
            layer.weight.data = matrix.contiguous().T


def use_onednn_linear(network: nn.Module) -> AbstractContextManager:
    """Return a context in which the CPU linear layers of `network` use oneDNN, if it is available."""
    patches = []
    if torch.backends.mkldnn.is_available():
        for layer, matrix in _get_weight_matrices(network).items():
            forward = partial(_apply_onednn_linear, matrix, layer.bias)
            patches.append((layer, "forward", forward))
    return patch_attributes(patches)


def _apply_onednn_linear(matrix: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return F.linear(inputs.to_mkldnn(), matrix, bias).to_dense()
