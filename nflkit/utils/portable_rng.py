"""Random numbers that are identical on every device and in every release: SHAKE-128 of a label.

Stored messages depend on these functions, so they are part of the message format.
"""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor


def _draw_bytes(label: str, byte_count: int) -> bytes:
    return hashlib.shake_128(f"nflkit/1/{label}".encode()).digest(byte_count)


def draw_signs(label: str, *shape: int) -> Tensor:
    """Draw a float32 tensor of `shape` whose elements are independent and uniform on {-1, 1}."""
    element_count = math.prod(shape)
    content = _draw_bytes(label, math.ceil(element_count / 8))
    bits = np.unpackbits(np.frombuffer(content, np.uint8), count=element_count)
    return torch.from_numpy(bits).view(shape).float().mul_(2).sub_(1)


def draw_integers(label: str, sample_count: int, high: int) -> Tensor:
    """Draw independent uniform integers in `[0, high)`, with a modulo bias of at most `high / 2**64`."""
    words = np.frombuffer(_draw_bytes(label, 8 * sample_count), "<u8")
    integers = words % np.uint64(high)
    return torch.from_numpy(integers.astype(np.int64))


def draw_permutation(label: str, length: int) -> Tensor:
    """Draw a uniformly random permutation of `range(length)`."""
    return draw_integers(label, length, high=2**63).argsort(stable=True)
