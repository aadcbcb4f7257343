"""Garbage collector tuning that shortens the CLI's startup time."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc_during_imports() -> Iterator[None]:
    """Disable garbage collection for the block, then freeze all objects, unless torch is already imported.

    Importing torch and Lightning creates about a million long-lived objects, which the collector would scan
    repeatedly.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_nanobind)


def _unfreeze_for_nanobind() -> None:
    """Unfreeze all objects if a nanobind extension, such as recent triton, would report them as leaks.

    Unfreezing adds two seconds to the exit, so it is skipped otherwise.
    """
    if any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        gc.unfreeze()
