"""A module that applies the input size and normalization of a network."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Interpolation = Literal["bilinear", "bicubic", "pillow"]  # Pillow's bicubic kernel is smoother than torch's


class Preprocessing(nn.Module):
    """Resizes `(n, channels, height, width)` images to `size`, unless it is None, and normalizes them.

    Greyscale images are broadcast to `len(mean)` channels. If `stored` is true, `mean` and `std` are part of
    the `state_dict`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        size: tuple[int, int] | None,
        mean: Sequence[float],
        std: Sequence[float],
        interpolation: Interpolation = "bilinear",
        stored: bool = False,
    ) -> None:
        super().__init__()
        self.size = size
        self.interpolation = interpolation
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=stored)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=stored)

    def forward(self, images: Tensor) -> Tensor:
        if self.size is not None and images.shape[2:] != self.size:
            if self.interpolation == "pillow":
                images = F.interpolate(images, self.size, mode="bicubic", antialias=True).clamp(0, 1)
            else:
                is_downsampling = images.shape[2:].numel() > self.size[0] * self.size[1]
                images = F.interpolate(images, self.size, mode=self.interpolation, antialias=is_downsampling)
        return (images.to(self.mean.dtype) - self.mean) / self.std
