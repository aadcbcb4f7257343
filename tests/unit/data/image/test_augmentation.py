import torch
from torchvision.transforms import functional as transforms_functional

from nflkit.data.image.augmentation import crop_randomly, flip_randomly


def test_batched_crop_and_flip_produce_all_torchvision_outcomes():
    torch.manual_seed(0)
    image = torch.randint(256, (3, 8, 10), dtype=torch.uint8)
    crops = [
        transforms_functional.crop(transforms_functional.pad(image, 1), top, left, 8, 10)
        for top in range(3)
        for left in range(3)
    ]
    expected = torch.stack(crops + [transforms_functional.hflip(crop) for crop in crops])
    augmented = flip_randomly(crop_randomly(image.expand(400, -1, -1, -1)))
    assert torch.equal(augmented.unique(dim=0), expected.unique(dim=0))
