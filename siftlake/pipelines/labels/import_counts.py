"""Addition of the counts of several imports."""

from collections import Counter
from typing import Any


def add_counts[T](first: T | None, second: T | None) -> T | None:
    """Return the outcome of two imports together. `T` is LabelCounts or AnnotationCounts."""
    if first is None or second is None:
        return first or second
    sums = {name: _add_values(value, getattr(second, name)) for name, value in vars(first).items()}
    return type(first)(**sums)


def _add_values(first: Any, second: Any) -> Any:
    if isinstance(first, list):
        return first + second if first and not isinstance(first[0], str) else list(dict.fromkeys(first + second))
    if isinstance(first, dict):
        return dict(Counter(first) + Counter(second))
    return first or second if first is None or isinstance(first, str) else first + second
