"""Formats the parts of summaries: counts, lists, tables and suggested commands."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from siftlake import defaults
from siftlake.commands.registry import COMMANDS

MAX_LISTED_ITEMS = 20
MAX_CELL_WIDTH = 120  # applies to lists and bytes
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")

Lines = Iterator[str]


@dataclass(frozen=True)
class SummaryContext:
    """The lake, data set and label set that the summarised command worked on."""

    lake: str | None
    dataset: str | None
    label_set: str

    def format_command(self, name: str, *arguments: str) -> str:
        """Return a shell command line that runs the command `name` on the same lake, data set and label set."""
        option_names = {field.name for field, _ in COMMANDS[name].options_class.list_options()}
        words = ["siftlake", COMMANDS[name].cli_name, *arguments]
        if self.dataset and "dataset" in option_names:
            words += ["--dataset", self.dataset]
        if self.label_set and self.label_set != defaults.LABEL_SET and "label_set" in option_names:
            words += ["--label-set", self.label_set]
        if self.lake:
            words += ["--lake", str(self.lake)]
        return " ".join(map(_quote_argument, words))


def _quote_argument(argument: str) -> str:
    # A simple SQL condition is more readable in double quotes than with shlex's escaped single quotes.
    return f'"{argument}"' if re.fullmatch(r"[\w ]+='[\w-]+'", argument) else shlex.quote(argument)


def pluralise(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` followed by `noun`, or by its plural, which by default appends an s."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def format_count(count: int, description: str, advice: str = "") -> Lines:
    """Yield the indented line "description: count. advice", or nothing if `count` is 0."""
    if count:
        yield f"  {description}: {count:,}" + (f". {advice}" if advice else "")


def format_list(items: Iterable[str]) -> Lines:
    """Yield the first MAX_LISTED_ITEMS of `items` as indented lines, then the number of remaining items."""
    items = list(items)
    yield from (f"    {item}" for item in items[:MAX_LISTED_ITEMS])
    if len(items) > MAX_LISTED_ITEMS:
        yield f"    and {len(items) - MAX_LISTED_ITEMS:,} more; --json lists all"


def format_reasons(reasons: Mapping[str, str], description: str = "Skipped files") -> Lines:
    """Yield the number of entries in `reasons`, then each file name with its reason."""
    yield from format_count(len(reasons), description)
    yield from format_list(f"{name}: {reason}" for name, reason in reasons.items())


def escape_control_characters(text: str) -> str:
    """Escape every control character but newline, so that a file or class name cannot control the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a plain-text table with left-aligned columns."""
    cells = [[_format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _format_cell(value: object) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return f"{value:.6g}"
    text = escape_control_characters(str(value)).replace("\n", "\\n")
    if isinstance(value, list | bytes) and len(text) > MAX_CELL_WIDTH:
        return text[:MAX_CELL_WIDTH] + "..."
    return text
