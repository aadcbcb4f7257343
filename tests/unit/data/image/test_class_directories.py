import shutil

import pytest

from nflkit import InputError
from nflkit.data.image.sources import read_images


def test_train_is_a_valid_class_name(image_directory):
    (image_directory / "test/red").rename(image_directory / "test/train")
    assert read_images(image_directory / "test").classes == ["blue", "green", "train"]


def test_split_directories_are_not_read_as_classes(image_directory):
    (image_directory / "test/red").rename(image_directory / "test/train")
    (image_directory / "test/blue").rename(image_directory / "test/test")
    shutil.rmtree(image_directory / "test/green")
    assert read_images(image_directory / "test").classes == []


def test_class_missing_from_training_split_is_rejected(image_directory):
    (image_directory / "test/red").rename(image_directory / "test/Red")
    with pytest.raises(InputError, match=r"no class 'Red'\. Did you mean 'red'"):
        read_images(image_directory)
