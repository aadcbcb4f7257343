"""Batched augmentation on the batch's device, with independent random parameters per image."""

import torch
from torch import Tensor
from torch.nn import functional as F


def crop_randomly(images: Tensor) -> Tensor:
    """Shift `(n, channels, height, width)` images by up to 1/8 of the shorter side, with zero padding."""
    batch_size, _, height, width = images.shape
    padding = min(height, width) // 8
    padded = F.pad(images, (padding,) * 4)
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)  # (n, channels, tops, lefts, height, width)
    top, left = torch.randint(2 * padding + 1, (2, batch_size), device=images.device)
    return windows[torch.arange(batch_size, device=images.device), :, top, left]


def flip_randomly(images: Tensor) -> Tensor:
    flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(flipped, images.flip(3), images)


def convert_to_float(images: Tensor) -> Tensor:
    """Convert uint8 pixels to floats in [0, 1]."""
    return images / 255
