"""Data and inference helpers for the CLIP tests."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from nflkit import ShiftedImageData

CLASS_NAMES = ["blue", "green", "red"]


def write_sketches():
    """Write two of the three classes, with different letter case, in sizes that need scaling and cropping."""
    generator = np.random.default_rng(1)
    for name in ("Blue", "RED"):
        Path("sketches", name).mkdir(parents=True)
        for index, size in enumerate([(40, 25), (9, 31), (16, 16), (300, 200)]):
            Image.fromarray(generator.integers(0, 255, (*size, 3), np.uint8)).save(
                f"sketches/{name}/{index}.jpg"
            )
    return Path("sketches")


def create_data(**options):
    return ShiftedImageData("colours", **{"image_size": 16, "batch_size": 9} | options)


def compute_logits(model, dataset):
    with torch.no_grad():
        return model.eval()(dataset.__getitems__(list(range(len(dataset))))[0] / 255)
