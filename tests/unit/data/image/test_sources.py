from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
from torchvision import datasets

from nflkit import InputError
from nflkit.data.image import sources
from nflkit.data.image.sources import read_images
from tests.helpers.idx_files import write_idx_directory


def test_bundled_sample_is_smaller_than_4_mb():
    files = Path(sources.__file__).with_name("fashion_sample").iterdir()
    assert sum(file.stat().st_size for file in files) < 4e6


@pytest.mark.parametrize(
    ("name", "directory", "first_class"),
    [("MNIST", "MNIST", "0"), ("fashion_mnist", "FashionMNIST", "T-shirt/top")],
)
def test_mnist_variants_are_read_through_torchvision(workspace, name, directory, first_class):
    images, _ = write_idx_directory(workspace / directory / "raw")
    image_set = read_images(name.lower(), root=workspace, download=False)
    assert image_set.classes[0] == first_class
    assert np.array_equal(image_set.splits["train"].images[:, 0], images[:20])


def test_svhn_is_read_through_torchvision(workspace, monkeypatch):
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda self: True)
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3, 2), dtype="u1")
    for split in ("train", "test"):
        scipy.io.savemat(f"{split}_32x32.mat", {"X": pixels, "y": np.array([[10], [3]])})
    test = read_images("svhn", root=workspace, download=False).splits["test"]
    assert test.labels.tolist() == [0, 3]
    assert np.array_equal(test.images[1].permute(1, 2, 0), pixels[..., 1])


def test_cifar_is_converted_to_channels_first(workspace):
    dataset = SimpleNamespace(
        data=np.arange(24, dtype="u1").reshape(2, 2, 2, 3), targets=[1, 0], classes=["a", "b"]
    )
    train = sources._read_cifar(lambda *args, **kwargs: dataset, workspace, False).splits["train"]
    assert train.images[0, 1].tolist() == [[1, 4], [7, 10]]


@pytest.mark.parametrize(
    ("name", "message"), [("cifar10", "not downloaded"), ("imagenet", "train/ and val/")]
)
def test_missing_named_dataset_error_gives_remedy(workspace, name, message):
    with pytest.raises(InputError, match=message):
        read_images(name, root=workspace, download=False)
