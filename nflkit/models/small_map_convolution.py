"""Convolutions computed as matrix products where that is equivalent and much faster on a CPU.

On 32-pixel images, an ImageNet architecture spends most of its time on 2×2 or 1×1 feature maps, where most
taps of a 3×3 kernel only multiply padding.

A tap is one position of a kernel. With one input position, or a 1×1 kernel, the convolution is a linear layer
with the centre tap. With up to `MAX_POSITIONS`, it is one dense matrix from all input positions to all output
positions, whose blocks are the taps that connect them.
"""

from functools import cache
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_POSITIONS = 4


class SmallMapConv2d(nn.Conv2d):
    """A stride-1, size-preserving `Conv2d`, with the same parameters and the same outputs."""

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu" or input.ndim != 4:
            return super().forward(input)
        height, width = input.shape[2:]
        pixels = input.permute(0, 2, 3, 1)  # (n, height, width, channels)
        if self.kernel_size[0] == 1 or height * width == 1:
            output = self._apply_centre_tap(pixels)
        elif height * width <= MAX_POSITIONS:
            output = self._apply_dense_matrix(pixels)
        else:
            return super().forward(input)
        return output.permute(0, 3, 1, 2)

    def _apply_centre_tap(self, pixels: Tensor) -> Tensor:
        """Convolve `(n, height, width, channels)` pixels for which only the kernel's centre matters."""
        radius = self.kernel_size[0] // 2
        centre_weight = self.weight[:, :, radius, radius] if radius else self.weight.flatten(1)
        return F.linear(pixels, centre_weight, self.bias)

    def _apply_dense_matrix(self, pixels: Tensor) -> Tensor:
        """Convolve `(n, height, width, channels)` pixels by one product that connects all positions."""
        batch_size, height, width, _ = pixels.shape
        taps = self.weight.permute(0, 2, 3, 1).flatten(1, 2)  # (out channels, taps, in channels)
        tap_table = taps.new_tensor(_build_tap_table(height, width, self.kernel_size[0]))
        blocks = tap_table @ taps  # (out positions, out channels, in positions, in channels)
        dense_weight = blocks.flatten(0, 1).flatten(1)  # (out positions * channels, in positions * channels)
        output = F.linear(pixels.flatten(1), dense_weight).view(batch_size, height, width, self.out_channels)
        if self.bias is not None:
            output = output + self.bias.to(output.dtype)
        return output


@cache
def _build_tap_table(height: int, width: int, kernel_size: int) -> list:
    """Return a one-hot `(output position, 1, input position, tap)` table of connecting taps, if any."""
    positions = list(product(range(height), range(width)))
    radius = kernel_size // 2
    tap_offsets = list(product(range(-radius, radius + 1), repeat=2))
    table = []
    for output_row, output_column in positions:
        taps_by_input = []
        for input_row, input_column in positions:
            offset = (input_row - output_row, input_column - output_column)
            taps_by_input.append([float(offset == tap_offset) for tap_offset in tap_offsets])
        table.append([taps_by_input])
    return table


def speed_up_convolutions(network: nn.Module) -> nn.Module:
    """Convert `network` to channels-last and `SmallMapConv2d` in place, keeping its state dict keys."""
    for module in network.modules():
        if type(module) is nn.Conv2d and _preserves_size(module):
            module.__class__ = SmallMapConv2d  # keeps the parameters and hooks, and changes only `forward`
    return network.to(memory_format=torch.channels_last)


def _preserves_size(conv: nn.Conv2d) -> bool:
    kernel_size = conv.kernel_size[0]
    radius = kernel_size // 2
    return (
        kernel_size % 2 == 1
        and conv.kernel_size == (kernel_size, kernel_size)
        and conv.padding == (radius, radius)
        and conv.stride == conv.dilation == (1, 1)
        and conv.groups == 1
        and conv.padding_mode == "zeros"
    )
