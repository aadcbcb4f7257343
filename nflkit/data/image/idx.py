"""The reader for directories of IDX files, the format of the MNIST family.

An IDX file has a 4-byte magic number (two zeros, a type code and the number of dimensions), one big-endian
uint32 per dimension for the shape, and then the values in row-major order. Each split has one file of images
and one of labels.
"""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from nflkit.data.image.datasets import ImageSet, LabeledImages
from nflkit.exceptions import DataError
from nflkit.utils.validation import get_first_line

MAX_BYTES = 8 * 2**30
UINT8_TYPE_CODE = 8
_FILENAME_PATTERN = re.compile(
    r"(?!\.).*?(?P<split>train|t10k|test)[-_.](?P<content>images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)


def find_idx_files(directory: Path) -> dict[tuple[str, str], Path]:
    """Return the IDX files in `directory` or in torchvision's `raw/` under it, by `(split, content)`."""
    files: dict[tuple[str, str], Path] = {}
    for path in sorted([*directory.glob("*"), *directory.glob("raw/*")]):
        match = _FILENAME_PATTERN.fullmatch(path.name)
        if match is None or not path.is_file():
            continue
        split = "train" if match["split"].lower() == "train" else "test"
        content = match["content"].lower()
        existing_path = files.setdefault((split, content), path)
        if path.name not in (existing_path.name, f"{existing_path.name}.gz"):
            raise DataError(
                f"{directory} holds both {existing_path.name} and {path.name}. Move one elsewhere."
            )
    return files


def read_idx(path: Path, dimension_count: int) -> Tensor:
    """Read an IDX file, optionally gzipped, as a uint8 tensor with `dimension_count` dimensions."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic_number = file.read(4)
            expected_magic_number = bytes([0, 0, UINT8_TYPE_CODE, dimension_count])
            if magic_number != expected_magic_number:
                raise DataError(
                    f"{path} is not an IDX file of bytes in {dimension_count} dimension(s): expected the "
                    f"magic number 0x{expected_magic_number.hex()}, got 0x{magic_number.hex()}."
                )
            shape = struct.unpack(f">{dimension_count}I", file.read(4 * dimension_count))
            byte_count = math.prod(shape)
            if not 0 < byte_count <= MAX_BYTES:
                raise DataError(f"{path} declares {byte_count:,} bytes; the limit is 1 to {MAX_BYTES:,}.")
            content = bytearray(file.read(byte_count + 1))  # one more byte detects trailing data
    except (OSError, EOFError, struct.error, zlib.error) as error:
        raise DataError(f"{path} cannot be read ({get_first_line(error)}).") from error
    if len(content) != byte_count:
        actual_size = "more" if len(content) > byte_count else f"{len(content):,}"
        raise DataError(f"{path} is damaged: its header declares {byte_count:,} bytes, got {actual_size}.")
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)


def read_idx_directory(directory: Path) -> ImageSet:
    """Read the splits in `directory`. The classes are the label values that occur, in ascending order."""
    files = find_idx_files(directory)
    tensors_by_split = {}
    for split in sorted({split for split, _ in files}):
        for content in ("images", "labels"):
            if (split, content) not in files:
                raise DataError(f"{directory} lacks the IDX file of {split} {content}.")
        images = read_idx(files[split, "images"], dimension_count=3)
        labels = read_idx(files[split, "labels"], dimension_count=1)
        if len(images) != len(labels):
            raise DataError(f"{directory} has {len(images):,} {split} images but {len(labels):,} labels.")
        tensors_by_split[split] = images[:, None], labels  # (n, 1, height, width) and (n,)
    label_values = torch.cat([labels for _, labels in tensors_by_split.values()]).unique()
    splits = {
        split: LabeledImages(images, torch.bucketize(labels, label_values))
        for split, (images, labels) in tensors_by_split.items()
    }
    return ImageSet([str(value) for value in label_values.tolist()], splits)
