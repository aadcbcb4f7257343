from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as transforms_functional

from nflkit import InputError
from nflkit.data.image.decoding import ImageFormat, decode_image


@pytest.mark.parametrize(
    ("mode", "color", "suffix", "expected"),
    [
        ("L", 90, "png", (90, 90, 90)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("I;16", 90 * 257, "png", (90, 90, 90)),
        ("RGB", (10, 120, 240), "webp", (10, 120, 240)),
        ("RGBA", (10, 120, 240, 255), "png", (10, 120, 240)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("P", (10, 120, 240), "gif", (10, 120, 240)),
        ("CMYK", (255, 0, 255, 0), "jpg", (0, 255, 0)),
    ],
)
def test_each_image_mode_decodes_to_displayed_color(mode, color, suffix, expected):
    Image.new(mode, (30, 17), color).save(path := Path(f"image.{suffix}"))
    pixels = decode_image(path, ImageFormat(3, 8, 8))
    assert (pixels.int() - torch.tensor(expected).view(3, 1, 1)).abs().max() <= 3


def test_floating_point_image_is_rejected():
    Image.new("F", (4, 4), 0.5).save("depth.tif")
    with pytest.raises(InputError, match=r"depth\.tif.*32-bit"):
        decode_image(Path("depth.tif"), ImageFormat(1, 4, 4))


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 3  # rotated by 180 degrees
    Image.fromarray(np.array([[0, 50], [100, 150]], dtype="u1")).save("photo.png", exif=exif)
    assert decode_image(Path("photo.png"), ImageFormat(1, 2, 2)).tolist() == [[[150, 100], [50, 0]]]


def write_texture(path, size, cell_size, orientation=1, mode="RGB"):
    width, height = size
    cells = np.random.default_rng(0).integers(256, size=(height // cell_size, width // cell_size, 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(cells.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    image.convert(mode).save(path, exif=exif)
    return Path(path)


def compute_crop_differences(path, image_format, seed):
    """Absolute differences from torchvision's crop of the image at full resolution."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("L" if image_format.channels == 1 else "RGB")
    torch.manual_seed(seed)
    expected = transforms_functional.pil_to_tensor(RandomResizedCrop(image_format.shape[1:])(upright))
    torch.manual_seed(seed)
    actual = decode_image(path, image_format, random_crop=True)
    assert actual.shape == image_format.shape
    assert actual.dtype == torch.uint8
    return (actual.float() - expected).abs()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.jpg", "L"), ("a.png", "RGB"), ("a.tif", "RGB")]
)
def test_random_crop_matches_torchvision_up_to_rounding(name, mode, orientation, channels):
    path = write_texture(name, (200, 150), 3, orientation, mode)
    for seed in range(5):
        assert compute_crop_differences(path, ImageFormat(channels, 64, 80), seed).max() <= 2


@pytest.mark.parametrize("orientation", [1, 6])
def test_large_jpeg_is_decoded_at_reduced_scale_without_upsampling(orientation, monkeypatch):
    path = write_texture("large.jpg", (1400, 1100), 60, orientation)
    interpolate = torch.nn.functional.interpolate
    crop_sizes = []

    def record_size(pixels, *args, **kwargs):
        crop_sizes.append(min(pixels.shape[2:]))
        return interpolate(pixels, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "interpolate", record_size)
    for seed in range(20):
        # Rounding the box at the reduced scale shifts it by up to one output pixel.
        assert compute_crop_differences(path, ImageFormat(3, 64, 64), seed).mean() < 8
    assert 64 <= min(crop_sizes) <= max(crop_sizes) <= 1100 / 4


def test_center_crop_preserves_pixels_hashed_by_certificates():
    path = write_texture("large.jpg", (700, 500), 4, orientation=6)
    with Image.open(path) as image:
        image.draft(None, (128, 128))
        upright = ImageOps.exif_transpose(image)
    expected = ImageOps.fit(upright, (64, 64), Image.Resampling.BILINEAR, bleed=1 / 16)
    assert torch.equal(
        decode_image(path, ImageFormat(3, 64, 64, 0.875)), transforms_functional.pil_to_tensor(expected)
    )
