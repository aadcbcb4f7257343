"""Decoding of images of any mode and size to uint8 tensors of a fixed shape.

An image is rotated by its EXIF orientation, converted to 8-bit grayscale or RGB, and then resized. The
"quick" resize mode is bilinear, and uses Pillow's draft mode, which decodes a JPEG at 1/2, 1/4 or 1/8 of its
size. The modes "shortest" and "squash" apply open_clip's bicubic transforms to the full image.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Annotated

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import CenterCrop, Compose, InterpolationMode, RandomResizedCrop, Resize

from nflkit.exceptions import DataError
from nflkit.utils.io import Key
from nflkit.utils.validation import get_first_line

SIZE_SAMPLE_COUNT = 256
# Ranges of a random crop's fraction of the area, and of its aspect ratio.
CROP_AREAS = (0.08, 1.0)
OPEN_CLIP_CROP_AREAS = (0.9, 1.0)
CROP_RATIOS = (3 / 4, 4 / 3)
# JPEG decodes several times faster at a reduced scale; twice the target loses no detail.
DRAFT_OVERSAMPLING = 2
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF values that swap width and height


@dataclass(frozen=True)
class ImageFormat:
    """The output format of decoded images. `crop` is the fraction of each side that a center crop keeps.

    `resize` is "quick", or an open_clip resize mode, which is reproduced exactly.
    """

    channels: Annotated[int, Key("channels")]
    height: Annotated[int, Key("height")]
    width: Annotated[int, Key("width")]
    crop: Annotated[float, Key("crop")] = 1.0
    resize: Annotated[str, Key("resize")] = "quick"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path`, and convert any error from opening or decoding it in the block to a `DataError`."""
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = (
            "unknown format" if isinstance(error, Image.UnidentifiedImageError) else get_first_line(error)
        )
        raise DataError(f"{path} is not a readable image ({reason}). Replace or remove it.") from error


def read_image_size(path: Path) -> tuple[int, int]:
    with _open_image(path) as image:
        return image.height, image.width


def _is_grayscale(path: Path) -> bool:
    with _open_image(path) as image:
        return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def choose_format(images: Tensor | Sequence[Path], max_size: int, crop: float = 1.0) -> ImageFormat:
    """Return the images' shape if it is uniform and within `max_size`, and otherwise a square.

    The side length of the square is the median shorter side of a sample of the images, at most `max_size`.
    """
    if isinstance(images, Tensor):
        channels = images.shape[1]
        sizes = [(images.shape[2], images.shape[3])]
    else:
        channels = 1 if all(map(_is_grayscale, images)) else 3
        stride = max(1, len(images) // SIZE_SAMPLE_COUNT)
        sizes = [read_image_size(path) for path in images[::stride]]
    if len(set(sizes)) == 1 and max(sizes[0]) <= max_size:
        return ImageFormat(channels, *sizes[0], crop)
    side = min(max_size, median_low(min(size) for size in sizes))
    return ImageFormat(channels, side, side, crop)


def decode_image(source: Path | Tensor, image_format: ImageFormat, random_crop: bool = False) -> Tensor:
    """Convert an image file or a pixel tensor to uint8 of shape `(channels, height, width)`."""
    if isinstance(source, Tensor):
        pixels = source.permute(1, 2, 0).squeeze(2).numpy()  # (height, width, 3) or (height, width)
        return _convert_to_format(Image.fromarray(pixels), image_format, random_crop)
    with _open_image(source) as image:
        return _convert_to_format(image, image_format, random_crop)


def _convert_to_format(image: Image.Image, image_format: ImageFormat, random_crop: bool) -> Tensor:
    """Orient, convert and resize `image` to uint8 of shape `(channels, height, width)`."""
    if image_format.resize == "quick":
        if random_crop:
            return _crop_randomly(image, image_format)
        draft_side = DRAFT_OVERSAMPLING * max(image_format.shape)
        image.draft(None, (draft_side, draft_side))
    ImageOps.exif_transpose(image, in_place=True)
    image = _convert_mode(image, image_format.channels)
    size = image_format.width, image_format.height
    if image_format.resize != "quick":
        image = _create_open_clip_transform(image_format, random_crop)(image)
    elif image.size != size or image_format.crop < 1:
        border_fraction = (1 - image_format.crop) / 2
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR, bleed=border_fraction)
    return _to_batch(image)[0]


def _crop_randomly(image: Image.Image, image_format: ImageFormat) -> Tensor:
    """Apply torchvision's `RandomResizedCrop`. The crop is sampled first, to limit a JPEG's draft scale."""
    is_jpeg = isinstance(image, JpegImageFile)
    if not is_jpeg:
        ImageOps.exif_transpose(image, in_place=True)
    width, height = image.size
    if is_jpeg and image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS:
        width, height = height, width
    top, left, crop_height, crop_width = RandomResizedCrop.get_params(
        torch.empty(0, height, width), CROP_AREAS, CROP_RATIOS
    )
    if is_jpeg:
        # Use the whole image's reduction, unless the crop would then have fewer pixels than the target.
        reduction = min(image.size) // (DRAFT_OVERSAMPLING * max(image_format.shape))
        reduction = min(reduction, crop_width // image_format.width, crop_height // image_format.height)
        if reduction > 1:
            image.draft(None, (image.width // reduction, image.height // reduction))
        ImageOps.exif_transpose(image, in_place=True)
    image = _convert_mode(image, image_format.channels)
    # The crop was sampled at full size, and `image` may now be smaller.
    box = (
        left * image.width // width,
        top * image.height // height,
        math.ceil((left + crop_width) * image.width / width),
        math.ceil((top + crop_height) * image.height / height),
    )
    # torch's vectorized uint8 kernel has Pillow's filter, and is about three times as fast.
    pixels = _to_batch(image.crop(box))
    size = (image_format.height, image_format.width)
    resized = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    return resized[0]


def _convert_mode(image: Image.Image, channels: int) -> Image.Image:
    """Convert `image` to 8-bit grayscale or RGB, compositing transparent pixels onto white."""
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # `convert` would clip 16-bit pixels, not scale them
        pixels: np.ndarray = np.asarray(image).clip(0, 65535)
        pixels = pixels >> 8
        pixels = pixels.astype(np.uint8)
        image = Image.fromarray(pixels)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _to_batch(image: Image.Image) -> Tensor:
    """Convert `image` to a batch of size 1 in the channels-last memory format."""
    pixels = torch.from_numpy(np.array(image))
    return pixels.view(1, image.height, image.width, -1).permute(0, 3, 1, 2)


def _create_open_clip_transform(
    image_format: ImageFormat, random_crop: bool
) -> Callable[[Image.Image], Image.Image]:
    """Return open_clip's training transform if `random_crop` is true, or else its evaluation transform."""
    size = (image_format.height, image_format.width)
    bicubic = InterpolationMode.BICUBIC
    if random_crop:
        return RandomResizedCrop(size, scale=OPEN_CLIP_CROP_AREAS, interpolation=bicubic)
    resize_size = image_format.height if image_format.resize == "shortest" else size
    return Compose([Resize(resize_size, bicubic), CenterCrop(size)])
