"""The built-in networks.

These are the two that Lotfi et al. (2022) and Goldblum et al. (2024) certify, and linear classifiers on fixed
features.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def create_convnet(channels: int, num_classes: int, width: int = 16) -> nn.Sequential:
    """Build nine 3×3 convolutions with BatchNorm, then global average pooling and a linear head.

    Max pooling follows the third and the sixth convolution.
    """
    layers: list[nn.Module] = []
    layer_widths = [width] * 2 + [2 * width] * 7
    for index, out_channels in enumerate(layer_widths):
        layers.append(nn.Conv2d(channels, out_channels, 3, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(out_channels))
        if index in (2, 5):
            # Max pooling and ReLU commute. Pooling first applies ReLU to a quarter of the elements.
            layers.append(nn.MaxPool2d(2))
        layers.append(nn.ReLU(inplace=True))
        channels = out_channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, num_classes))


def create_mlp(in_features: int, num_classes: int, width: int = 192, depth: int = 2) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for _ in range(depth):
        layers += [nn.Linear(in_features, width), nn.ReLU(inplace=True)]
        in_features = width
    return nn.Sequential(*layers, nn.Linear(in_features, num_classes))


def create_linear_classifier(
    features: nn.Module, input_shape: Sequence[int], num_classes: int
) -> nn.Sequential:
    example_features = features(torch.zeros(1, *input_shape))
    head = nn.Linear(example_features.shape[1], num_classes)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(OrderedDict({"features": features, "head": head}))


class RowToImage(nn.Module):
    """Reshapes each table row to a square single-channel image, padded with zeros."""

    def forward(self, rows: Tensor) -> Tensor:
        side = max(4, math.isqrt(rows.shape[1] - 1) + 1)  # the convnet downsamples by 2 twice
        return F.pad(rows, (0, side * side - rows.shape[1])).view(-1, 1, side, side)
