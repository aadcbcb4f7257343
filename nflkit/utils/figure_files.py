"""The export of figures to PNG files and TensorBoard, in a directory that may also hold the user's files.

A manifest in the directory records the digest of each file that was published, that is, written by this
module. A file that is not listed or has another digest belongs to the user, and is never replaced or deleted.
"""

import hashlib
import logging
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from nflkit.exceptions import StorageError
from nflkit.utils.io import find_free_path, read_versioned, write_atomically, write_versioned
from nflkit.utils.plotting import create_image_summary

log = logging.getLogger(__name__)

FIGURES_DIRECTORY = "figures"
MANIFEST_FILE = ".manifest.json"  # the SHA-256 digest of each file that `publish_figures` wrote
MANIFEST_VERSION = 1
EVENT_FILE_SUFFIX = ".nflkit"


def publish_figures(images: Mapping[str, bytes], run_directory: Path) -> None:
    """Write each PNG to `run_directory/figures/NAME.png`, and log the published figures to TensorBoard.

    Only files that an earlier call wrote, and that are unchanged since, are replaced. If another file has a
    figure's name, the figure goes to `NAME-2.png`.
    """
    directory = run_directory / FIGURES_DIRECTORY
    directory.mkdir(parents=True, exist_ok=True)
    published_files = _list_published_files(directory)
    figure_files = {path for path in published_files if path.suffix == ".png"}
    for name, content in images.items():
        path = _select_figure_path(directory / name, figure_files)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        figure_files.add(path)
    for event_file in published_files - figure_files:
        event_file.unlink(missing_ok=True)
    event_files = _write_events(directory, sorted(figure_files))
    digests = {path.name: _compute_digest(path) for path in sorted(figure_files | event_files)}
    write_versioned(directory / MANIFEST_FILE, {"files": digests}, MANIFEST_VERSION)


def _compute_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _list_published_files(directory: Path) -> set[Path]:
    """Return the files that match the manifest. Without a readable manifest, every file is the user's."""
    manifest = directory / MANIFEST_FILE
    try:
        digests = read_versioned(manifest.read_bytes(), manifest, MANIFEST_VERSION).get("files", {})
    except (FileNotFoundError, StorageError):
        return set()
    listed_files = [path for path in directory.iterdir() if path.name in digests and path.is_file()]
    return {path for path in listed_files if _compute_digest(path) == digests[path.name]}


def _select_figure_path(stem: Path, replaceable_files: set[Path]) -> Path:
    """Return the first of `stem.png`, `stem-2.png`, ... that is absent or in `replaceable_files`."""

    def is_taken(candidate_stem: Path) -> bool:
        path = Path(f"{candidate_stem}.png")
        return os.path.lexists(path) and path not in replaceable_files

    free_stem = find_free_path(stem, is_taken)
    if free_stem != stem:
        log.warning("%s.png was not overwritten. The figure is in %s.png", stem, free_stem)
    return Path(f"{free_stem}.png")


def _write_events(directory: Path, figure_files: Iterable[Path]) -> set[Path]:
    """Log `figure_files` to TensorBoard, and return the event files that this created."""
    pattern = f"*{EVENT_FILE_SUFFIX}"
    existing_files = set(directory.glob(pattern))
    writer = EventFileWriter(str(directory), filename_suffix=EVENT_FILE_SUFFIX)
    for path in figure_files:
        summary = create_image_summary(path.stem, path.read_bytes())
        writer.add_event(Event(wall_time=time.time(), summary=summary))
    writer.close()
    return set(directory.glob(pattern)) - existing_files
