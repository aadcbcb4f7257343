import struct
from pathlib import Path

import numpy as np
import pytest

from nflkit import InputError
from nflkit.data.image.sources import read_images
from tests.helpers.idx_files import write_idx, write_idx_directory


@pytest.mark.parametrize(
    "pattern",
    ["{}-{}-idx{}-ubyte", "{}-{}.idx{}-ubyte", "raw/{}-{}-idx{}-ubyte.gz", "emnist-{}-{}-idx{}-ubyte.gz"],
)
def test_idx_directory_is_read_with_each_naming_pattern(workspace, pattern):
    images, labels = write_idx_directory(workspace / "idx", pattern)
    test = read_images("idx").splits["test"]
    assert np.array_equal(test.images[:, 0], images[20:])
    assert np.array_equal(test.labels, labels[20:])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "train-images-idx3-ubyte is damaged"),
        (lambda path: path.write_bytes(b"<html>"), "is not an IDX file"),
        (lambda path: path.write_bytes(struct.pack(">4I", 0x803, *[2**20] * 3)), "the limit is"),
        (lambda path: write_idx(path, np.zeros((3, 6, 5))), "3 train images but 20 labels"),
        (Path.unlink, "lacks the IDX file of train images"),
    ],
)
def test_corrupt_idx_file_is_rejected(workspace, corrupt, message):
    write_idx_directory(workspace / "idx")
    corrupt(workspace / "idx" / "train-images-idx3-ubyte")
    with pytest.raises(InputError, match=message):
        read_images("idx")
