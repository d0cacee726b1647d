"""Siftlake's exception classes, and functions that build their messages."""

from collections.abc import Iterable, Mapping


class SiftlakeError(Exception):
    """Invalid input or usage. The message names the cause and the remedy."""


class InvalidImageError(SiftlakeError):
    """One file cannot be used as an image, a mask or a video. The message is the reason."""


class EmptySourceError(SiftlakeError):
    """A source directory exists but has no images or videos, and no data set has been ingested from it."""


class BudgetTooShortError(SiftlakeError):
    """`minutes` does not allow a network to learn anything on this machine."""


class NotEnoughLabelsError(SiftlakeError):
    """There are too few labels to fit a model."""


class LockTimeoutError(SiftlakeError):
    """A lock was not acquired within its timeout, because another process or thread holds it."""


def format_names(names: Iterable[object], max_count: int = 12) -> str:
    """Return the first `max_count` of `names`, quoted and comma-separated, followed by a count of the rest."""
    quoted_names = [repr(name) for name in names]
    omitted_count = len(quoted_names) - max_count
    return ", ".join(quoted_names[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def get_choice[T](parameter: str, name: str, choices: Mapping[str, T]) -> T:
    """Return `choices[name]`, or raise a SiftlakeError that lists the valid values of `parameter`."""
    if name not in choices:
        raise SiftlakeError(f"Unknown {parameter} {name!r}. Choose one of {format_names(choices)}.")
    return choices[name]


def check_minimum(parameter: str, value: int, minimum: int) -> None:
    """Raise SiftlakeError if the `value` of `parameter` is less than `minimum`."""
    if value < minimum:
        raise SiftlakeError(f"{parameter} must be at least {minimum}, not {value}.")


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`'s message without a final full stop, or its class name if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
