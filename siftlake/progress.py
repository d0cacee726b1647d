"""Progress callbacks. Commands report progress through these, and never print."""

from collections.abc import Iterable, Iterator
from typing import Protocol


class Progress(Protocol):
    def __call__(self, step: str, done: int, total: int) -> None:
        """Report that `done` of the `total` items of `step` are finished. `total` is 0 if it is unknown."""


def ignore_progress(step: str, done: int, total: int) -> None:
    """The default callback, which does nothing."""


def track_progress[T](
    items: Iterable[T], step: str, total: int, progress: Progress, initial_count: int = 0
) -> Iterator[T]:
    """Yield `items`, and call `progress` after each is consumed. `initial_count` items were finished earlier."""
    for done, item in enumerate(items, initial_count + 1):
        yield item
        progress(step, done, total)
