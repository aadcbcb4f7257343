"""Labeled images, stored as pixel tensors or as file paths.

An `ImageSet` is a dataset as it is stored, with one `LabeledImages` per split. An `ImageDataset` wraps a
`LabeledImages` for a DataLoader, and converts its images to one `ImageFormat`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nflkit.data.base import BatchedDataset
from nflkit.data.file_cache import read_cached
from nflkit.data.image.decoding import ImageFormat, decode_image
from nflkit.data.names import normalize_name


@dataclass(frozen=True)
class LabeledImages:
    """`images` is uint8 `(n, channels, height, width)` or a list of n paths. `labels` is int64 `(n,)`."""

    images: Tensor | list[Path]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, indices: Tensor) -> "LabeledImages":
        if isinstance(self.images, Tensor):
            return LabeledImages(self.images[indices], self.labels[indices])
        return LabeledImages([self.images[index] for index in indices.tolist()], self.labels[indices])

    def split(self, sample_count: int, stratified: bool = False) -> tuple["LabeledImages", "LabeledImages"]:
        """Return `sample_count` random examples and the remainder.

        `stratified` preserves the class proportions in both. The split is independent of the run's seed, so
        every stage and every run holds out the same examples.
        """
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        if stratified:
            # Sorting by quantile interleaves the classes, so every prefix has their proportions.
            quantiles = _compute_class_quantiles(self.labels[order])
            order = order[quantiles.argsort(stable=True)]
        return self.select(order[:sample_count]), self.select(order[sample_count:])

    def shares_images(self, other: "LabeledImages") -> bool:
        """Return whether the two have a file in common, or are identical pixel tensors."""
        if isinstance(self.images, Tensor) and isinstance(other.images, Tensor):
            return torch.equal(self.images, other.images)
        if isinstance(self.images, Tensor) or isinstance(other.images, Tensor):
            return False
        other_files = {path.resolve() for path in other.images}
        return any(path.resolve() in other_files for path in self.images)


def _compute_class_quantiles(labels: Tensor) -> Tensor:
    """Return each example's relative position, in (0, 1), among the examples of its class."""
    quantiles = torch.empty(len(labels), dtype=torch.float64)
    for label in labels.unique():
        in_class = labels == label
        class_size = int(in_class.sum())
        quantiles[in_class] = (torch.arange(class_size, dtype=torch.float64) + 0.5) / class_size
    return quantiles


@dataclass(frozen=True)
class ImageSet:
    """A dataset as stored on disk. The keys of `splits` are a subset of "train", "val" and "test"."""

    classes: list[str]
    splits: dict[str, LabeledImages]
    unlabelled: list[Path] = field(default_factory=list)
    has_splits: bool = True

    def select_prediction_images(self) -> LabeledImages:
        """Return the images outside the training split if there are any, and otherwise all images.

        Unlabeled images have the label -1.
        """
        unlabelled = LabeledImages(self.unlabelled, torch.full((len(self.unlabelled),), -1))
        if self.has_splits:
            return self.splits.get("test") or unlabelled or self.splits.get("val") or self.splits["train"]
        labelled = self.splits["train"]
        return LabeledImages(
            [*labelled.images, *unlabelled.images], torch.cat([labelled.labels, unlabelled.labels])
        )

    def match_class_names(self, classes: list[str]) -> dict[int, str]:
        """Map each label to its name in a model's `classes`. Return `{}` if a class has no match.

        Differences in case, spaces and underscores are ignored. If this dataset's class names are the indices
        of `classes`, as in IDX files and ImageNetV2, they are matched by index.
        """
        for normalize in (str, normalize_name):  # exact matches take precedence
            names_by_key = {normalize(name): name for name in classes}
            keys = [normalize(name) for name in self.classes]
            is_unambiguous = len(names_by_key) == len(classes)
            if is_unambiguous and all(key in names_by_key for key in keys):
                return {label: names_by_key[key] for label, key in enumerate(keys)}
        index_names = {str(index) for index in range(len(classes))}
        if set(self.classes) == index_names:
            return {label: classes[int(name)] for label, name in enumerate(self.classes)}
        return {}


class ImageDataset(BatchedDataset):
    """Fetches batches of `(uint8 images, labels)`. Images that are not in memory are decoded on demand.

    Attributes:
        images: Pixels or file paths. `load_into_memory` replaces them with the decoded uint8 tensor.
        in_memory: Whether `images` already has the output format. `load_into_memory` sets it.
        random_crop: Whether each access takes a new random crop.
        class_mask: The `(classes,)` mask of the classes that occur, for a test set that may have only some.
    """

    class_mask: Tensor | None = None

    def __init__(self, examples: LabeledImages, image_format: ImageFormat, random_crop: bool = False) -> None:
        self.images = examples.images
        self.labels = examples.labels
        self.format = image_format
        self.random_crop = random_crop
        self.in_memory = (
            isinstance(self.images, Tensor)
            and self.images.shape[1:] == image_format.shape
            and image_format.crop == 1
            and not random_crop
        )

    def load_into_memory(self) -> None:
        """Decode all images once, unless each access must crop them anew."""
        if self.in_memory or self.random_crop:
            return
        is_file_backed = not isinstance(self.images, Tensor)
        read = partial(read_cached, decode_image) if is_file_backed else decode_image
        self.images = self._decode_images(range(len(self)), read)
        self.in_memory = True

    def _decode_images(self, indices: Sequence[int], read: Callable[..., Tensor] = decode_image) -> Tensor:
        pixels = torch.empty((len(indices), *self.format.shape), dtype=torch.uint8)
        for batch_index, index in enumerate(indices):
            pixels[batch_index] = read(self.images[index], self.format, self.random_crop)
        return pixels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        if self.in_memory and isinstance(self.images, Tensor):
            return self.images[indices], self.labels[indices]
        return self._decode_images(indices), self.labels[indices]
