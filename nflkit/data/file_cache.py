"""A cache of decoded files that the trials of a sweep share, whatever their splits and batch sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_active_caches: ContextVar[tuple[dict, dict] | None] = ContextVar("stores", default=None)


@contextmanager
def use_file_cache(cache: dict) -> Iterator[None]:
    """Make `read_cached` use `cache` within the context.

    `cache` maps `(read, *options)` to the results by path. On exit, the keys that the context did not use are
    evicted, unless it used none.
    """
    used_entries: dict = {}
    token = _active_caches.set((cache, used_entries))
    try:
        yield
    finally:
        _active_caches.reset(token)
        if used_entries:
            cache.clear()
            cache.update(used_entries)


def read_cached[Result](read: Callable[..., Result], path: Any, *options: Any) -> Result:
    """Return `read(path, *options)`.

    Within `use_file_cache`, the result is computed once and shared, so the caller must not mutate it.
    """
    if (caches := _active_caches.get()) is None:
        return read(path, *options)
    previous_entries, used_entries = caches
    reader_key = (read, *options)
    results_by_path = used_entries.setdefault(reader_key, previous_entries.get(reader_key, {}))
    if path not in results_by_path:
        results_by_path[path] = read(path, *options)
    return results_by_path[path]
