"""The reader for directories of image files with one subdirectory per class.

The layout is `CLASS/image` or `SPLIT/CLASS/image`, where a split is a training, validation or test set.
`parts` is the tuple of directory names between the dataset's root and an image. Subdirectories below a class
belong to that class.
"""

import logging
import os
import re
import unicodedata
from pathlib import Path
from typing import NoReturn

import torch

from nflkit.data.image.datasets import ImageSet, LabeledImages
from nflkit.exceptions import DataError
from nflkit.utils.validation import suggest_choice

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = {f".{suffix}" for suffix in "avif bmp gif jfif jpeg jpg pgm png ppm tif tiff webp".split()}  # noqa: SIM905
_SPLIT_NAME_PATTERN = re.compile(
    r"(?:\w+[_ -])?(train|val|test)(?:ing|id|idation)?(?:[_ -]?(?:set|data|images))?", re.I
)


def _is_hidden_file(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_images(directory: Path) -> list[tuple[tuple[str, ...], Path]]:
    """Return `(subdirectory names, path)` for each image under `directory`, in a deterministic order."""

    def raise_error(error: OSError) -> NoReturn:  # by default, `os.walk` ignores unreadable directories
        raise error

    images = []
    skipped_files = []
    visited_directories = set()
    for parent_name, subdirectories, files in os.walk(directory, onerror=raise_error, followlinks=True):
        subdirectories[:] = sorted(
            subdirectory for subdirectory in subdirectories if not _is_hidden_file(subdirectory)
        )
        parent = Path(parent_name)
        resolved_path = parent.resolve()
        if resolved_path in visited_directories:  # a symlink that would duplicate images
            subdirectories.clear()
            continue
        visited_directories.add(resolved_path)
        # macOS stores accented names in decomposed Unicode form.
        parts = tuple(unicodedata.normalize("NFC", part) for part in parent.relative_to(directory).parts)
        for file_name in sorted(files):
            if _is_hidden_file(file_name):
                continue
            path = parent / file_name
            if path.suffix.lower() in IMAGE_SUFFIXES:
                images.append((parts, path))
            elif parts:
                skipped_files.append(path)
    if not images:
        raise DataError(f"{directory} holds no IDX files and no images ({' '.join(sorted(IMAGE_SUFFIXES))}).")
    if skipped_files:
        log.info("Skipped %d file(s) that are not images, such as %s", len(skipped_files), skipped_files[0])
    return images


def _parse_split_name(parts: tuple[str, ...]) -> str | None:
    """Return the split that `parts[0]` names. `Training`, `seg_train` and `train_set` all give "train"."""
    if not parts:
        return None
    match = _SPLIT_NAME_PATTERN.fullmatch(parts[0])
    return match[1].lower() if match else None


def _list_class_names(entries_by_split: dict[str, list[tuple[str, Path]]]) -> list[str]:
    """Return the sorted class names of the training split, or of all splits if there is none."""
    if "train" in entries_by_split:
        return sorted({name for name, _ in entries_by_split["train"]})
    names: set[str] = set()
    for entries in entries_by_split.values():
        names.update(name for name, _ in entries)
    return sorted(names)


def _has_split_directories(images: list[tuple[tuple[str, ...], Path]]) -> bool:
    """Return whether the top directories in the result of `find_images` are splits instead of classes."""
    # "train" is a class, not a split, if it contains the images directly and has sibling classes.
    top_directories = {parts[:1] for parts, _ in images if parts}
    has_classes_in_split = any(len(parts) > 1 and _parse_split_name(parts) for parts, _ in images)
    has_only_split_names = all(_parse_split_name(parts) for parts in top_directories)
    return has_classes_in_split or has_only_split_names


def read_class_directories(directory: Path) -> ImageSet:
    """Read the layout `CLASS/...` or `SPLIT/CLASS/...`. Images outside class directories are unlabeled."""
    images = find_images(directory)
    has_splits = _has_split_directories(images)
    entries_by_split: dict[str, list[tuple[str, Path]]] = {}
    unlabelled = []
    for parts, path in images:
        split: str | None = "train"
        if has_splits:
            split = _parse_split_name(parts)
            is_nested_twice = len(parts) > 2 and parts[0] == parts[1]  # archives unpack as train/train/CLASS
            parts = parts[2:] if is_nested_twice else parts[1:]
        if split and parts:
            class_name = parts[0]
            entries_by_split.setdefault(split, []).append((class_name, path))
        else:
            unlabelled.append(path)

    classes = _list_class_names(entries_by_split)
    labels_by_name = {name: label for label, name in enumerate(classes)}
    splits = {}
    for split, entries in entries_by_split.items():
        for name, path in entries:
            if name not in labels_by_name:
                hint = suggest_choice(name, classes)
                raise DataError(f"{path.parent}: the training set has no class {name!r}.{hint}")
        paths = [path for _, path in entries]
        labels = torch.tensor([labels_by_name[name] for name, _ in entries])
        splits[split] = LabeledImages(paths, labels)
    return ImageSet(classes, splits, unlabelled, has_splits)
