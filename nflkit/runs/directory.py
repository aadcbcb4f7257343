"""The run directory: its selection, its locks and the identity of the run that it holds.

A run's identity is stored in its directory. Running the same recipe on the same data gives the same identity
and resumes there. Any other identity is a conflict, so that the results of two runs are never mixed.

The process that trains holds `LOCK_FILE` throughout. The jobs of a job array share one sweep directory, so
they hold only `SUMMARY_LOCK_FILE`, while they write the shared files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nflkit.exceptions import StorageError
from nflkit.utils.io import find_free_path, write_versioned
from nflkit.utils.results import RUN_FILE, RUN_VERSION, read_run_identity

LOCK_FILE = ".lock"
SUMMARY_LOCK_FILE = ".turn"
SAMPLED_DATA_KEY = ".data"  # a sweep records only the fingerprints of its first valid trial's data


class DirectoryInUseError(StorageError):
    """Another process holds the lock on the run directory."""


def flatten_config(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Convert nested dictionaries to one dictionary with dotted keys, which start with `prefix`."""
    if not isinstance(tree, dict):
        return {prefix: tree}
    settings: dict[str, Any] = {}
    for key, value in tree.items():
        settings |= flatten_config(value, f"{prefix}.{key}" if prefix else key)
    return settings


@dataclass(frozen=True)
class RunDirectory:
    """The `path` of a run, and its `identity`: each stage's configuration and data fingerprint."""

    path: Path
    identity: dict[str, Any]

    @classmethod
    def select_directory(
        cls, output_directory: str | Path | None, name: str, identity: dict[str, Any]
    ) -> "RunDirectory":
        """Select a directory that is unused or holds a run with the same `identity`.

        This is `output_directory`, and a conflict there raises `StorageError`. If that is `None`, it is one
        of `runs/NAME[-N]`, preferably one that already holds this run.
        """
        if output_directory is not None:
            return cls(Path(output_directory).expanduser(), identity)._require_no_conflict()
        for run_file in sorted(Path("runs").glob(f"*/{RUN_FILE}")):
            existing = cls(run_file.parent, identity)
            if existing.path.name.startswith(name) and not existing._find_conflict():
                return existing
        free_path = find_free_path(Path("runs", name), lambda path: cls(path, identity)._find_conflict())
        return cls(free_path, identity)

    def _find_conflict(self) -> str | None:
        """Describe why this run cannot use the directory, or return None if it can."""
        if not (self.path / RUN_FILE).is_file():
            ignored_files = (LOCK_FILE, SUMMARY_LOCK_FILE, f".{RUN_FILE}.partial")
            is_occupied = self.path.is_file() or any(
                entry.name not in ignored_files for entry in self.path.glob("*")
            )
            if not (self.path / RUN_FILE).is_file():  # another array job may have just created it
                return "is not an empty directory" if is_occupied else None
        try:
            stored = flatten_config(read_run_identity(self.path))
            current = flatten_config(self.identity)
        except StorageError as error:
            return f"holds a run that cannot be read ({error})"
        for key in current | stored:
            if key.startswith(f"{SAMPLED_DATA_KEY}.") and not (key in current and key in stored):
                continue
            stored_value = stored.get(key, "unset")
            current_value = current.get(key, "unset")
            if repr(stored_value) != repr(current_value):  # in Lightning, 1 is one batch and 1.0 is all
                if key.endswith(".fingerprint"):
                    return "holds a run on data that has changed since"
                return f"holds a different run ({key} is {stored_value} there, {current_value} here)"
        return None

    def _require_no_conflict(self) -> "RunDirectory":
        if conflict := self._find_conflict():
            raise StorageError(
                f"{self.path} {conflict}. It was not modified. Choose another output directory."
            )
        return self

    @contextmanager
    def lock_run(self) -> Iterator[None]:
        """Lock the directory and record the identity. Raise `DirectoryInUseError` if it is already locked."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise DirectoryInUseError(f"{self.path} is in use by a run that is still going.") from None
        with lock:
            self.write_identity()
            yield

    @contextmanager
    def lock_summary(self) -> Iterator[None]:
        """Lock the files that the jobs of a job array share, blocking until the lock is available."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / SUMMARY_LOCK_FILE):
            yield

    def write_identity(self) -> None:
        """Store `identity` unless it is already stored. A conflict raises `StorageError`."""
        file = self._require_no_conflict().path / RUN_FILE
        if not file.is_file():
            write_versioned(file, {"stages": self.identity}, RUN_VERSION)
