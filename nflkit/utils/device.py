"""Transfer of tensors between the host and a device."""

import torch
from torch import Tensor


def pin_memory(tensor: Tensor) -> Tensor:
    """Pin a dense CPU tensor, because a copy to CUDA is asynchronous only from pinned memory."""
    is_pinnable = tensor.is_cpu and tensor.layout == torch.strided
    return tensor.contiguous().pin_memory() if is_pinnable else tensor
