"""The DataModule for images at a pretrained model's input size, with distribution-shifted test sets.

A shifted set, or shift, is a test set with the training classes but images from another distribution, such as
ImageNet-Sketch for ImageNet. The ordinary test split is the in-distribution set.
"""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from nflkit.data.image.datamodule import Augmentation, ImageData
from nflkit.data.image.datasets import ImageDataset, LabeledImages
from nflkit.data.image.decoding import ImageFormat, choose_format, read_image_size
from nflkit.data.image.sources import DEFAULT_ROOT, locate_images
from nflkit.exceptions import InputError, SettingError
from nflkit.utils.validation import require

_RESERVED_NAMES = ("train", "val", "test", "shifted")
_NAME_PATTERN = re.compile(r"\w[\w-]*")


class ShiftedImageData(ImageData):
    """`ImageData` with open_clip's resizing and additional distribution-shifted test sets.

    If there are shifted sets, `test_dataloader` returns a dict of loaders by name.

    Args:
        path: Dataset to train on, in any form that `ImageData` accepts.
        shifts: Additional test sets by name, each in any form that `path` accepts, or None to omit it. Their
            classes are matched by name, and may be a subset of the training classes.
        shift_size: Maximum number of images per shifted set, at least 1. None uses all of them.
        image_size: Side length of the output images in pixels, at least 1.
        resize: Resize mode. "shortest" scales the shorter side and crops the center. "squash" scales both
            sides without preserving the aspect ratio.
        batch_size: Number of images per batch on each device, at least 1.
        augment: Augmentations of the training images, any of "crop" (a shift by up to an eighth of the
            side), "flip" (horizontal) and "resized_crop" (ImageNet's random crop, with an 87.5% center crop
            in evaluation).
        max_size: Has no effect, because `image_size` determines the size. It must be at least 1.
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
        SettingError: If an argument is out of range, or a name in `shifts` is "train", "val", "test" or
            "shifted", or has characters other than letters, digits, "_" and "-".
        DataError: On first use of the data, if a shifted set has training images or an unknown class.

    Examples:
        >>> from nflkit import ShiftedImageData
        >>> ShiftedImageData("sample", image_size=32, resize="squash").input_shape
        (1, 32, 32)
    """

    def __init__(
        self,
        path: str | Path = "sample",
        shifts: dict[str, str | Path | None] | None = None,
        shift_size: int | None = None,
        image_size: int = 224,
        resize: Literal["shortest", "squash"] = "shortest",
        *,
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
        super().__init__(
            path,
            batch_size=batch_size,
            augment=augment,
            max_size=max_size,
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            test_path=test_path,
            train_size=train_size,
            train_part=train_part,
            memory_gb=memory_gb,
            num_workers=num_workers,
            root=root,
            download=download,
            folds=folds,
            fold=fold,
        )
        require(image_size > 0, "image_size", f"must be at least 1, got {image_size}.")
        require(shift_size is None or shift_size > 0, "shift_size", f"must be at least 1, got {shift_size}.")
        self.shifts = {name: path for name, path in (shifts or {}).items() if path is not None}
        for name in self.shifts:
            require(
                _NAME_PATTERN.fullmatch(name) is not None and name not in _RESERVED_NAMES,
                f"shifts.{name}",
                "the name must consist of letters, digits, _ and -, and not be one of "
                f"{', '.join(_RESERVED_NAMES)}, got {name!r}.",
            )
        self.shift_size = shift_size
        self.image_size = image_size
        self.resize = resize

    @cached_property
    def _shifted_examples(self) -> dict[str, LabeledImages]:
        return {name: self._read_shifted_set(name, path) for name, path in self.shifts.items()}

    def _read_shifted_set(self, name: str, path: str | Path) -> LabeledImages:
        try:
            locate_images(path)
        except InputError as error:
            raise SettingError(f"data.init_args.shifts.{name}", str(error)) from error
        return self._read_test_images(path)

    @cached_property
    def image_format(self) -> ImageFormat:
        if self.shifts or self.test_path:
            channels = 3  # the test images may be in colour even if the training images are not
        else:
            channels = choose_format(self._examples_by_split["counted"].images, max_size=1).channels
        return ImageFormat(channels, self.image_size, self.image_size, resize=self.resize)

    @property
    def summary(self) -> str:
        sizes = ", ".join(f"{name} {len(images):,}" for name, images in self._shifted_datasets.items())
        return f"{super().summary}; shifted: {sizes}" if sizes else super().summary

    @cached_property
    def _shifted_datasets(self) -> dict[str, ImageDataset]:
        """The shifted sets, streamed because each is read once. `class_mask` marks a set's classes."""
        datasets = {}
        for name, examples in self._shifted_examples.items():
            subset = examples
            if self.shift_size:
                subset, _ = examples.split(self.shift_size, stratified=True)
            datasets[name] = ImageDataset(subset, self.image_format)
            datasets[name].class_mask = torch.bincount(examples.labels, minlength=self.num_classes) > 0
            if isinstance(subset.images, list):
                for file in subset.images:
                    read_image_size(file)  # report an unreadable image before training, not after it
        return datasets

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(super().fingerprint.encode())
        for examples in self._shifted_examples.values():
            digest.update(examples.labels.numpy().tobytes())
        return digest.hexdigest()

    def prepare_data(self) -> None:
        super().prepare_data()
        needs_test_split = bool(self._shifted_datasets)
        require(
            not needs_test_split or "test" in self._examples_by_split,
            "data.init_args.test_fraction",
            f"must be above 0, because shifts require an in-distribution test set, got {self.test_fraction}.",
        )

    def test_dataloader(self) -> Any:
        if not self.shifts:
            return super().test_dataloader()
        datasets = {"test": self.datasets["test"]} | self._shifted_datasets
        return {name: self._create_evaluation_loader(dataset) for name, dataset in datasets.items()}
