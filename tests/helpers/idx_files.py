"""Writers of small data sets in the IDX format."""

import gzip
import struct

import numpy as np


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_idx_directory(directory, pattern="{}-{}-idx{}-ubyte"):
    images = np.random.default_rng(0).integers(256, size=(30, 6, 5))
    labels = np.arange(30) % 10
    for split, rows in [("train", slice(20)), ("t10k", slice(20, 30))]:
        write_idx(directory / pattern.format(split, "images", 3), images[rows])
        write_idx(directory / pattern.format(split, "labels", 1), labels[rows])
    return images, labels
