"""Reading of images from a built-in dataset's name, or from a directory of IDX or image files.

`read_images` selects the reader. An existing path takes precedence over a built-in name. Each function in
`DATASET_READERS` takes the download directory and whether downloads are allowed, and returns the class names
and the splits as an `ImageSet`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from torchvision import datasets

from nflkit.data.image.class_directories import read_class_directories
from nflkit.data.image.datasets import ImageSet, LabeledImages
from nflkit.data.image.idx import find_idx_files, read_idx_directory
from nflkit.exceptions import DataError, DataUnavailableError
from nflkit.utils.validation import get_first_line, suggest_choice

DEFAULT_ROOT = "~/.cache/nflkit"


def _read_sample(root: Path, download: bool) -> ImageSet:
    """Read the subset of Fashion-MNIST that is bundled with the package."""
    splits = read_idx_directory(Path(__file__).with_name("fashion_sample")).splits
    return ImageSet(list(datasets.FashionMNIST.classes), splits)


def _read_mnist_family(dataset_class: type, root: Path, download: bool) -> ImageSet:
    splits = {}
    for name in ("train", "test"):
        dataset = dataset_class(root, train=name == "train", download=download)
        splits[name] = LabeledImages(dataset.data[:, None], dataset.targets)
    # MNIST's class names have the form "0 - zero". The digit alone matches IDX files and directories.
    classes = [class_name.partition(" - ")[0] for class_name in dataset.classes]
    return ImageSet(classes, splits)


def _read_cifar(dataset_class: type, root: Path, download: bool) -> ImageSet:
    splits = {}
    for name in ("train", "test"):
        dataset = dataset_class(root, train=name == "train", download=download)
        images = torch.from_numpy(dataset.data).permute(0, 3, 1, 2)  # (n, 3, 32, 32)
        splits[name] = LabeledImages(images, torch.tensor(dataset.targets))
    return ImageSet(dataset.classes, splits)


def _read_svhn(root: Path, download: bool) -> ImageSet:
    splits = {}
    for name in ("train", "test"):
        dataset = datasets.SVHN(root, split=name, download=download)
        splits[name] = LabeledImages(torch.from_numpy(dataset.data), torch.from_numpy(dataset.labels))
    return ImageSet(list("0123456789"), splits)


def _read_imagenet(root: Path, download: bool) -> ImageSet:
    if not (root / "imagenet").is_dir():
        raise DataUnavailableError(
            f"ImageNet cannot be downloaded. Put its train/ and val/ directories in {root / 'imagenet'}, "
            "or pass their parent directory as the data path."
        )
    return read_class_directories(root / "imagenet")


DATASET_READERS: dict[str, Callable[[Path, bool], ImageSet]] = {
    "sample": _read_sample,
    "mnist": partial(_read_mnist_family, datasets.MNIST),
    "fashion-mnist": partial(_read_mnist_family, datasets.FashionMNIST),
    "cifar10": partial(_read_cifar, datasets.CIFAR10),
    "cifar100": partial(_read_cifar, datasets.CIFAR100),
    "svhn": _read_svhn,
    "imagenet": _read_imagenet,
}


def locate_images(path: str | Path) -> Path | str:
    """Return the file or directory at `path` if it exists, and otherwise the built-in dataset's name."""
    location = Path(path).expanduser()
    if str(path) and location.exists():
        return location
    requested_name = str(path).lower().replace("-", "").replace("_", "")
    for name in DATASET_READERS:
        if name.replace("-", "") == requested_name:
            return name
    siblings = [str(sibling) for sibling in location.parent.glob("*/")]
    raise DataError(
        f"{str(path)!r} is neither a directory nor a known dataset ({', '.join(DATASET_READERS)})."
        + suggest_choice(location, [*DATASET_READERS, *siblings], show_choices=False)
    )


def _lock_download_directory(root: Path) -> AbstractContextManager:
    """Lock `root`, because the ranks of a job and the workers of a sweep request a dataset concurrently."""
    with suppress(OSError):  # a read-only directory receives no downloads, so it needs no lock
        root.mkdir(parents=True, exist_ok=True)
        return FileLock(root / ".lock").acquire()
    return nullcontext()


def _read_builtin_dataset(name: str, root: Path, download: bool) -> ImageSet:
    """Read or download the dataset `name`, and report a failure as `DataUnavailableError`."""
    may_download = download and name != "sample"
    try:
        lock = _lock_download_directory(root) if may_download else nullcontext()
        with lock:
            return DATASET_READERS[name](root, download)
    except (OSError, RuntimeError) as error:
        reason = f"could not be downloaded ({get_first_line(error)})" if download else "is not downloaded yet"
        raise DataUnavailableError(
            f"{name} {reason}. Pass a directory with a copy as the data path."
        ) from error


def read_images(path: str | Path, root: str | Path = DEFAULT_ROOT, download: bool = True) -> ImageSet:
    """Read a dataset. Image files are listed, but not decoded.

    Args:
        path: Name of a built-in dataset, directory of IDX or image files, or one image file.
        root: Directory that stores the built-in datasets.
        download: Whether to download a built-in dataset that is not in `root`.

    Raises:
        DataError: If `path` is unknown or its files are malformed.
        DataUnavailableError: If a built-in dataset is missing and cannot be downloaded.
    """
    location = locate_images(path)
    if isinstance(location, str):
        return _read_builtin_dataset(location, Path(root).expanduser(), download)
    if location.is_file():
        return ImageSet(classes=[], splits={}, unlabelled=[location])
    if find_idx_files(location):
        return read_idx_directory(location)
    return read_class_directories(location)
