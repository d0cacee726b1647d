"""A command's time budget, and the persistence of decisions that depend on the clock."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from siftlake.cache_files import write_atomically


class TimeBudget:
    """A limit of `minutes` that starts at construction. None means no limit."""

    def __init__(self, minutes: float | None) -> None:
        self.seconds = math.inf if minutes is None else 60 * minutes
        self._start_time = time.monotonic()

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def get_remaining_seconds(self, reserved_seconds: float, min_fraction: float) -> float:
        """Return the unspent seconds minus `reserved_seconds`, and at least `min_fraction` of the total budget."""
        min_seconds = min_fraction * self.seconds if min_fraction else 0  # 0 * inf would be NaN
        return max(self.seconds - self.get_elapsed_seconds() - reserved_seconds, min_seconds)

    def iterate_within[T](self, fraction: float, items: Iterable[T], min_count: int) -> Iterator[T]:
        """Yield `items` until the iteration has used `fraction` of the total budget, but at least `min_count`."""
        deadline = self.get_elapsed_seconds() + fraction * self.seconds
        for count, item in enumerate(items, 1):
            yield item
            if count >= min_count and self.get_elapsed_seconds() > deadline:
                return


def load_or_compute_json(path: Path, default: Any) -> Any:
    """Return the JSON value in `path`. If there is none, store and return `default`, or its result if it is callable.

    A resumed run thereby repeats the time-dependent decisions of its first attempt.
    """
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = default() if callable(default) else default
    with write_atomically(path) as file:
        file.write(json.dumps(value).encode())
    return value
