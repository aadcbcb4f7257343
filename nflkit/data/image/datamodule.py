"""The DataModule for labeled images.

The data is prepared on first use, by three cached properties:

1. `_image_set` reads the dataset as it is stored. Image files are listed, but not decoded.
2. `_examples_by_split` divides it into "train", "val", "test" and "fold", the part that cross-validation
   holds out. "counted" is the training data before validation images are removed, on which a generalization
   bound counts the model's errors.
3. `datasets` decodes the images into memory if they fit in `memory_gb`, and otherwise streams them.

Batches stay uint8 until they are on the device, where `on_after_batch_transfer` augments and scales them.
"""

import hashlib
import logging
import math
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from lightning.pytorch.utilities import suggested_max_num_workers
from torch import Tensor
from torch.utils.data import DataLoader

from nflkit import _compat
from nflkit.data.base import BatchedDataModule, DeviceDataset
from nflkit.data.file_cache import read_cached
from nflkit.data.image.augmentation import convert_to_float, crop_randomly, flip_randomly
from nflkit.data.image.datasets import ImageDataset, ImageSet, LabeledImages
from nflkit.data.image.decoding import ImageFormat, choose_format
from nflkit.data.image.sources import DEFAULT_ROOT, locate_images, read_images
from nflkit.data.names import normalize_name
from nflkit.data.splits import Folds, check_training_size, hash_labels
from nflkit.exceptions import DataError, InputError, SettingError
from nflkit.protocols import DatasetInfo, SplitProvenance
from nflkit.utils.validation import require, require_choice, suggest_choice

log = logging.getLogger(__name__)

Augmentation = Literal["crop", "flip", "resized_crop"]
IMAGENET_CROP_FRACTION = 224 / 256
# Python 3.14's default, forkserver, runs a script without a `__main__` guard again in each worker.
WORKER_START_METHOD = "fork" if sys.platform == "linux" else None
MAX_DEVICE_MEMORY_FRACTION = 0.1  # for a split that stays on the GPU
MAX_DEFAULT_WORKERS = 16


class ImageData(BatchedDataModule):
    """DataModule for labeled images.

    The inputs are floats in [0, 1] of shape `(n, channels, height, width)`, and the labels have shape `(n,)`.

    Args:
        path: Name of a built-in dataset, directory of IDX files, or directory with one subdirectory per
            class.
        batch_size: Number of images per batch on each device, at least 1.
        augment: Augmentations of the training images, any of "crop" (a shift by up to an eighth of the
            side), "flip" (horizontal) and "resized_crop" (ImageNet's random crop, with an 87.5% center crop
            in evaluation).
        max_size: Maximum side length in pixels, at least 1. Larger images are scaled down and cropped to a
            square of at most this side length.
        val_fraction: Fraction of the training images to hold out for validation, in [0, 1). It is ignored if
            the dataset has a `val/` directory and other test images.
        test_fraction: Fraction of the images to test on if there is no test set, in [0, 1).
        test_path: Separate test images, in any form that `path` accepts.
        train_size: Maximum number of training images, at least 1, including those held out for validation.
            None uses all of them.
        train_part: Slice `(start, stop)` of the shuffled training images to use, as fractions with
            `0 <= start < stop <= 1`. It lets stages train on disjoint subsets.
        memory_gb: Memory limit in GiB for the decoded images, at least 0. A larger dataset is streamed.
        num_workers: Number of processes that decode streamed images, at least 0. None uses one per available
            CPU core, up to 16.
        root: Directory that stores the built-in datasets.
        download: Whether to download a built-in dataset that is not in `root`.
        folds: Number of folds of the training data, at least 2. One fold is excluded from training and
            validation for model selection. None disables folds.
        fold: Index of the excluded fold, from 0 to `folds - 1`.

    Raises:
        SettingError: If an argument is out of range, or `path` or `test_path` is neither an existing path nor
            a built-in dataset.
        DataError: On first use of the data, if its files are malformed or it has too few images or classes.

    Examples:
        >>> from nflkit import ImageData
        >>> data = ImageData("sample", batch_size=32, augment=["flip"])
        >>> data.input_shape, data.num_classes
        ((1, 28, 28), 10)
    """

    def __init__(
        self,
        path: str | Path = "sample",
        batch_size: int = 128,
        augment: Sequence[Augmentation] = (),
        max_size: int = 224,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        test_path: str | Path | None = None,
        train_size: int | None = None,
        train_part: tuple[float, float] = (0.0, 1.0),
        memory_gb: float = 2.0,
        num_workers: int | None = None,
        root: str | Path = DEFAULT_ROOT,
        download: bool = True,
        folds: int | None = None,
        fold: int = 0,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction)
        require(max_size > 0, "max_size", f"must be at least 1, got {max_size}.")
        require(train_size is None or train_size > 0, "train_size", f"must be at least 1, got {train_size}.")
        require(
            0 <= train_part[0] < train_part[1] <= 1,
            "train_part",
            f"must be [start, stop] with 0 <= start < stop <= 1, as in [0, 0.5], got {list(train_part)}.",
        )
        require(memory_gb >= 0, "memory_gb", f"must be at least 0, got {memory_gb}.")
        require(
            num_workers is None or num_workers >= 0,
            "num_workers",
            f"must be at least 0 or None, got {num_workers}.",
        )
        for name in augment:
            require_choice(name, get_args(Augmentation), "augment")
        for key, value in [("path", path), ("test_path", test_path or path)]:
            try:
                locate_images(value)
            except InputError as error:
                raise SettingError(key, str(error)) from error
        self.path = path
        self.test_path = test_path
        self.root = root
        self.download = download
        self.augment = tuple(augment)
        self.max_size = max_size
        self.train_size = train_size
        self.train_part = [float(fraction) for fraction in train_part]
        self.folds = Folds(folds, fold)
        self.memory_gb = memory_gb
        self.num_workers = num_workers

    @cached_property
    def _image_set(self) -> ImageSet:
        image_set = read_cached(read_images, self.path, self.root, self.download)
        if len(image_set.classes) < 2 or "train" not in image_set.splits:
            raise DataError(
                f"Expected training images of two classes or more in {self.path}, as CLASS/image.png or "
                f"train/CLASS/image.png. Classes found: {', '.join(image_set.classes) or 'none'}."
            )
        unlabelled = image_set.unlabelled
        if unlabelled:
            log.info(
                "Skipped %d image(s) outside the class directories, such as %s",
                len(unlabelled),
                unlabelled[0],
            )
        return image_set

    @cached_property
    def _examples_by_split(self) -> dict[str, LabeledImages]:
        """The examples of each split. A test or validation set that is not stored is split off "train"."""
        splits = dict(self._image_set.splits)
        train = splits["train"]
        if self.test_path:
            splits["test"] = self._read_test_images(self.test_path)
        if "test" not in splits and "val" in splits:
            splits["test"] = splits.pop("val")  # as in ImageNet, whose test labels are not public
        if "test" not in splits and self.test_fraction:
            test_count = math.ceil(self.test_fraction * len(train))
            splits["test"], train = train.split(test_count)
        train = self._select_training_subset(train)
        if self.folds.count:
            fold_indices, other_indices = self.folds.split(len(train))
            splits["fold"] = train.select(fold_indices)
            train = train.select(other_indices)
        splits["counted"] = train
        if "val" not in splits and self.val_fraction:
            val_count = max(1, round(self.val_fraction * len(train)))
            splits["val"], train = train.split(val_count, stratified=True)
        check_training_size(self.path, len(train))
        return splits | {"train": train}

    def _select_training_subset(self, train: LabeledImages) -> LabeledImages:
        """Apply `train_size`, and then `train_part`."""
        if self.train_size is not None:
            if self.train_size < len(train):
                log.info(
                    "train_size keeps %s of the %s training images.",
                    f"{self.train_size:,}",
                    f"{len(train):,}",
                )
            elif self.train_size > len(train):
                log.warning("train_size is %d, but there are only %d images.", self.train_size, len(train))
            train, _ = train.split(self.train_size)
        if self.train_part != [0, 1]:
            start, stop = (round(fraction * len(train)) for fraction in self.train_part)
            shuffled, _ = train.split(len(train))
            train = shuffled.select(torch.arange(start, stop))
        return train

    def _read_test_images(self, path: str | Path) -> LabeledImages:
        """Read the test images at `path`, with labels that index the training classes."""
        image_set = read_cached(read_images, path, self.root, self.download)
        splits = image_set.splits
        examples = splits.get("test") or splits.get("val") or splits.get("train")
        if not examples:
            raise DataError(f"Expected images in class directories in {path}, as CLASS/image.png, got none.")
        names = image_set.match_class_names(self.classes)
        if not names:
            unknown_name = _find_unknown_class(image_set.classes, self.classes)
            hint = suggest_choice(unknown_name, self.classes)
            raise DataError(f"{path} has the class {unknown_name!r}, which the training data lacks.{hint}")
        if examples.shares_images(self._image_set.splits["train"]):
            raise DataError(f"{path} has training images, but a test set must be disjoint from them.")
        training_labels = torch.tensor([self.classes.index(name) for name in names.values()])
        return LabeledImages(examples.images, training_labels[examples.labels])

    @property
    def classes(self) -> list[str]:
        return self._image_set.classes

    @cached_property
    def image_format(self) -> ImageFormat:
        crop = IMAGENET_CROP_FRACTION if "resized_crop" in self.augment else 1.0
        return choose_format(self._examples_by_split["counted"].images, self.max_size, crop)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.image_format.shape

    @property
    def summary(self) -> str:
        return self._format_summary(self._examples_by_split, "×".join(map(str, self.input_shape)))

    def get_dataset_info(self) -> DatasetInfo:
        return DatasetInfo(
            is_augmented=bool(self.augment),
            has_separate_test=bool(self.test_path),
            batch_size=self.batch_size,
            provenance=self._split_provenance,
            selection={
                "max_size": self.max_size,
                "augment": [name for name in self.augment if name == "resized_crop"],
                "test_fraction": 0.0 if self.test_path else self.test_fraction,
                "train_size": self.train_size,
                "train_part": self.train_part,
            },
            image_format=self.image_format,
        )

    def certification_loaders(self) -> tuple[DataLoader, DataLoader | None]:
        """Return loaders of all training images without augmentation, and of the test images if any.

        The first loader includes the held-out validation images, because the stratified split depends on the
        labels and a bound requires an i.i.d. sample.
        """
        certification_dataset = self.datasets["train"]
        examples = self._examples_by_split["counted"]
        if examples is not self._examples_by_split["train"] or certification_dataset.random_crop:
            certification_dataset = ImageDataset(examples, self.image_format)
            if any(dataset.in_memory for dataset in self.datasets.values()):
                certification_dataset.load_into_memory()
        return self._create_certification_loaders(certification_dataset)

    @cached_property
    def _split_provenance(self) -> SplitProvenance:
        """The settings that identify this split. They are saved with a model, to detect data leakage."""
        stored_splits = self._image_set.splits
        has_test_set = bool(self.test_path) or "val" in stored_splits or "test" in stored_splits
        has_validation_set = "val" in stored_splits and "test" in stored_splits
        start, stop = self.train_part
        return SplitProvenance(
            source=hash_labels(stored_splits["train"].labels),
            test_fraction=0.0 if has_test_set else self.test_fraction,
            train_size=self.train_size,
            train_part=(start, stop),
            fold=self.folds.to_tuple(),
            val_fraction=None if has_validation_set else float(self.val_fraction),
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes when images are added, removed or relabeled, or in-memory images change."""
        digest = hashlib.sha256("\n".join(self.classes).encode(errors="replace"))
        for _, dataset in sorted(self.datasets.items()):
            digest.update(dataset.labels.numpy().tobytes())
            if isinstance(dataset.images, Tensor):
                digest.update(dataset.images.contiguous().numpy().data)
            else:
                digest.update("\n".join(path.name for path in dataset.images).encode(errors="replace"))
        return digest.hexdigest()

    @cached_property
    def datasets(self) -> dict[str, ImageDataset]:
        datasets = {}
        for name, examples in self._examples_by_split.items():
            if name != "counted":
                random_crop = name == "train" and "resized_crop" in self.augment
                datasets[name] = ImageDataset(examples, self.image_format, random_crop)
        image_count = sum(len(dataset) for dataset in datasets.values())
        decoded_bytes = image_count * math.prod(self.input_shape)
        if decoded_bytes <= self.memory_gb * 2**30:
            for dataset in datasets.values():
                dataset.load_into_memory()
        return datasets

    def prepare_data(self) -> None:
        _ = self._image_set  # one process downloads while the others wait

    def _get_trainer_dataset(self, split: str) -> ImageDataset | DeviceDataset:
        """Return the dataset of `split`, copied to the GPU if it is small and no user code sees it first."""
        dataset = self.datasets[split]
        trainer = self.trainer
        if trainer is None or trainer.state.status != "running" or not dataset.in_memory:
            return dataset
        device = trainer.strategy.root_device
        if device.type != "cuda" or self._expects_host_batches(trainer.lightning_module, dataset):
            return dataset
        assert isinstance(dataset.images, Tensor)
        capacity = torch.cuda.get_device_properties(device).total_memory
        if dataset.images.nbytes > MAX_DEVICE_MEMORY_FRACTION * capacity:
            return dataset
        return DeviceDataset(dataset.images, dataset.labels, device)

    def _expects_host_batches(self, module: Any, dataset: ImageDataset) -> bool:
        """Whether user code sees the dataset or its batches before Lightning moves them to the device."""
        hooks: list[Any] = [
            self.on_before_batch_transfer,
            self.transfer_batch_to_device,
            module.on_before_batch_transfer,
            module.transfer_batch_to_device,
        ]
        has_custom_hook = not all(map(_compat.is_lightning_default, hooks))
        # A subclass that overrides a method has a different function object under that name.
        has_custom_loader = (
            type(self).train_dataloader is not ImageData.train_dataloader
            or type(self).val_dataloader is not ImageData.val_dataloader
        )
        return has_custom_hook or has_custom_loader or type(dataset) is not ImageDataset

    def _create_loader(self, dataset: ImageDataset | DeviceDataset, **options: Any) -> DataLoader:
        """Create a loader, with worker processes only if the images are decoded on demand."""
        worker_count = 0 if isinstance(dataset, DeviceDataset) or dataset.in_memory else self.num_workers
        if worker_count is None:
            device_count = self.trainer.num_devices if self.trainer else 1
            worker_count = min(MAX_DEFAULT_WORKERS, suggested_max_num_workers(device_count))
        if worker_count:
            options["multiprocessing_context"] = WORKER_START_METHOD
            options["persistent_workers"] = self.trainer is not None and self.trainer.state.fn == "fit"
        return super()._create_loader(dataset, num_workers=worker_count, **options)

    def on_after_batch_transfer(self, batch: Sequence[Tensor], dataloader_idx: int) -> tuple[Tensor, Tensor]:
        images, labels = batch
        if self.trainer and self.trainer.training:
            if "crop" in self.augment:
                images = crop_randomly(images)
            if "flip" in self.augment:
                images = flip_randomly(images)
        return convert_to_float(images), labels


def _find_unknown_class(names: list[str], known_names: list[str]) -> str:
    """Return the first of `names` that matches none of `known_names`, or else the first name."""
    normalized_names = {normalize_name(name) for name in known_names}
    for name in names:
        if normalize_name(name) not in normalized_names:
            return name
    return names[0]
