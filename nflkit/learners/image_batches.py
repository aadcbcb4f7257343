"""Streaming of a subset of an image dataset."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nflkit.data.image.augmentation import convert_to_float
from nflkit.data.image.datamodule import WORKER_START_METHOD
from nflkit.data.image.datasets import ImageDataset
from nflkit.utils.progress import ProgressTracker

BATCH_SIZE = 32
MIN_IMAGES_PER_WORKER = 1_000
MAX_WORKERS = 16


def iterate_image_batches(
    dataset: ImageDataset, indices: np.ndarray, device: torch.device, track: ProgressTracker, description: str
) -> Iterator[Tensor]:
    """Yield the images at `indices` on `device`, as floats in [0, 1]. Files are decoded in parallel."""
    worker_count = 0
    if not dataset.in_memory:
        worker_count = min(MAX_WORKERS, torch.get_num_threads(), len(indices) // MIN_IMAGES_PER_WORKER)
    loader = dataset.create_loader(
        BATCH_SIZE,
        sampler=indices.tolist(),
        num_workers=worker_count,
        multiprocessing_context=WORKER_START_METHOD if worker_count else None,
    )
    for _, (images, _) in zip(track(range(len(loader)), description), loader, strict=True):
        yield convert_to_float(images.to(device))
