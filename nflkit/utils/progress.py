"""Progress reporting: a long job iterates through a `ProgressTracker`, such as rich's `track`."""

from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.markup import escape
from rich.progress import track

ProgressTracker = Callable[[Sequence, str], Iterable]


def show_progress(items: Sequence, description: str) -> Iterable:
    return track(items, escape(description), console=Console(stderr=True), transient=True)


def iterate_without_progress(items: Sequence, description: str) -> Iterable:
    return items
