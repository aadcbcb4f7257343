"""The residual network of IMPALA (Espeholt et al. 2018), as a features extractor of stable-baselines3."""

from collections.abc import Sequence

import torch
from gymnasium.spaces import Box
from stable_baselines3.common.preprocessing import is_image_space_channels_first
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        hidden = self.first(maps.relu()).relu_()
        return self.second(hidden).add_(maps)


class Impala(BaseFeaturesExtractor):
    """Maps images in [0, 1] to features of shape `(n, features_dim)`.

    Args:
        space: The observation space, which determines whether images are channels-first or channels-last.
        widths: Number of channels in each stage. A stage halves the resolution and has two residual blocks.
        features_dim: Number of output features.
    """

    def __init__(self, space: Box, widths: Sequence[int] = (16, 32, 32), features_dim: int = 256) -> None:
        super().__init__(space, features_dim)
        self.channels_first = is_image_space_channels_first(space)
        channels = space.shape[0 if self.channels_first else -1]
        layers: list[nn.Module] = []
        for width in widths:
            layers += [
                nn.Conv2d(channels, width, kernel_size=3, padding=1),
                nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
                _ResidualBlock(width),
                _ResidualBlock(width),
            ]
            channels = width
        self.convolutions = nn.Sequential(*layers)
        example_maps = self._compute_feature_maps(torch.zeros(1, *space.shape))
        self.linear = nn.Linear(example_maps.shape[1], features_dim)

    def _compute_feature_maps(self, images: Tensor) -> Tensor:
        if not self.channels_first:
            images = images.permute(0, 3, 1, 2)
        return self.convolutions(images).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        maps = self._compute_feature_maps(images).relu()
        return self.linear(maps).relu()

    def reset_parameters(self) -> None:
        """Restore PyTorch's default initialization.

        Through the residual blocks, the policy's orthogonal initialization makes the features about 100 times
        larger, which destabilizes the first updates.
        """
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.reset_parameters()
