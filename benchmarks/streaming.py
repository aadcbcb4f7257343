"""Images per second that `ImageData` streams with `resized_crop`, beside torchvision's `ImageFolder`."""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, PILToTensor, RandomResizedCrop

import nflkit
from benchmarks.common import print_table

HEADER = ["Loader", "Workers", "Images/s", "Speed-up"]
IMAGE_SIZES = [(500, 375), (375, 500), (500, 333)]  # common in ImageNet
OCTAVE_WEIGHTS = {64: 0.5, 16: 0.25, 4: 0.15, 1: 0.1}  # by cell size in pixels


def write_images(directory: Path, image_count: int) -> None:
    """JPEGs of about 70 kB in two classes, with detail at several scales as in photographs."""
    generator = np.random.default_rng(0)
    for index in range(image_count):
        width, height = IMAGE_SIZES[index % len(IMAGE_SIZES)]
        pixels = np.zeros((height, width, 3), np.float32)
        for cell_size, weight in OCTAVE_WEIGHTS.items():
            cells = generator.integers(256, size=(height // cell_size, width // cell_size, 3), dtype=np.uint8)
            octave = Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC)
            pixels += weight * np.asarray(octave, np.float32)
        path = directory / f"class{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path, quality=92)


def measure_throughput(loader: DataLoader, seconds: float) -> float:
    """Images per second with `loader`'s settings in one long epoch, after the workers have started."""
    dataset = loader.dataset
    endless_loader = DataLoader(
        dataset,
        loader.batch_size,
        sampler=RandomSampler(dataset, replacement=True, num_samples=10**9),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
    )
    batches = iter(endless_loader)
    # Workers deliver in turn, so whole cycles are timed. The warm-up drains what was prefetched.
    cycle_length = max(1, loader.num_workers)
    for _ in range(cycle_length * (1 + (loader.prefetch_factor or 0))):
        next(batches)
    image_count = 0
    start_time = time.perf_counter()
    while not image_count or time.perf_counter() - start_time < seconds:
        image_count += sum(len(next(batches)[1]) for _ in range(cycle_length))
    return image_count / (time.perf_counter() - start_time)


def measure_rows(
    image_count: int = 128, batch_size: int = 64, worker_count: int | None = None, seconds: float = 5.0
) -> list[list[str]]:
    """Both loaders give uint8 batches at 224 pixels. By default there is a worker for each core, up to 16."""
    if worker_count is None:
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        worker_count = min(16, core_count or 1)
    with TemporaryDirectory() as directory:
        write_images(Path(directory), image_count)
        data = nflkit.ImageData(
            directory, batch_size, ["resized_crop"], val_fraction=0, test_fraction=0, num_workers=worker_count
        )
        baseline = DataLoader(
            ImageFolder(directory, Compose([RandomResizedCrop(224), PILToTensor()])),
            batch_size,
            num_workers=worker_count,
            pin_memory=torch.cuda.is_available(),
        )
        loaders = {"torchvision `ImageFolder`": baseline, "`nflkit.ImageData`": data.train_dataloader()}
        rates = [measure_throughput(loader, seconds) for loader in loaders.values()]
    return [
        [name, str(worker_count), f"{rate:,.0f}", f"{rate / rates[0]:.2f}×"]
        for name, rate in zip(loaders, rates, strict=True)
    ]


def main(
    image_count: int = 128, batch_size: int = 64, worker_count: int | None = None, seconds: float = 5.0
) -> None:
    print_table(HEADER, measure_rows(image_count, batch_size, worker_count, seconds))


if __name__ == "__main__":
    main()
