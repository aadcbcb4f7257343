"""A convnet for small images that reaches a low error in a few CPU epochs."""

from torch import nn

from nflkit.models.sizes import check_size

MAX_WIDTH = 256
POOLED_SIDE = 3


def create_fast_convnet(channels: int, num_classes: int, width: int = 32) -> nn.Sequential:
    """Build five 3×3 convolutions, of which only the first runs at full resolution, and a linear head.

    The head sees a 3×3 map, because position is informative in centred images.
    """
    check_size("width", width, 1, MAX_WIDTH)
    return nn.Sequential(
        *_create_block(channels, width, is_pooled=True),
        *_create_block(width, 2 * width),
        *_create_block(2 * width, 2 * width, is_pooled=True),
        *_create_block(2 * width, 4 * width),
        *_create_block(4 * width, 4 * width),
        nn.AdaptiveMaxPool2d(POOLED_SIDE),
        nn.Flatten(),
        nn.Linear(4 * width * POOLED_SIDE**2, num_classes),
    )


def _create_block(in_channels: int, out_channels: int, is_pooled: bool = False) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)]
    if is_pooled:
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return [*layers, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
