"""Writes docs/api.md from the commands' docstrings, options classes and result classes."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_args, get_origin

from siftlake.commands.registry import COMMANDS, CommandSpec

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# Python API reference

Each command is a function in the `siftlake` package. It takes the lake's path first, and the command's options as
keywords. It returns a frozen dataclass, prints nothing, and raises `siftlake.SiftlakeError` for bad input. Every
function also accepts `progress`, a callback that receives `(step, done, total)`. See
[Commands](commands.md#from-python) for an example.

`scripts/write_api_reference.py` generates this page from the source.
"""


def format_row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def find_field_comment(result_class: type, name: str) -> str:
    """Return the comment that follows the declaration of the field `name`, in `result_class` or a base class."""
    for base in filter(dataclasses.is_dataclass, result_class.__mro__):
        if match := re.search(rf"^    {name}: .*?  # (.*)$", inspect.getsource(base), re.MULTILINE):
            return match[1]
    return ""


def describe_command(spec: CommandSpec) -> Iterator[str]:
    """Yield the Markdown lines of one command's section."""
    function, options = spec.load_function(), spec.options_class.list_options()
    positional_names = [item.name for item, _ in options if not item.kw_only]
    yield f"\n## {spec.name}\n"
    yield f"`siftlake.{spec.name}({', '.join(['lake', *positional_names, '**options'])})`\n"
    yield f"{inspect.getdoc(function)}"
    if options:
        yield "\n| parameter | default | description |\n|---|---|---|"
    for item, option in options:
        default = "required" if item.default is dataclasses.MISSING else f"`{item.default!r}`"
        values = f" Form: `{option.metavar}`." if set(option.metavar or "") & set("|,=") else ""
        yield format_row(f"`{item.name}`", default, option.help + values)
    return_type = inspect.signature(function).return_annotation
    for result_class in filter(
        dataclasses.is_dataclass, [get_origin(return_type) or return_type, *get_args(return_type)]
    ):
        yield f"\n| `{result_class.__name__}` field | description |\n|---|---|"
        for item in dataclasses.fields(result_class):
            if not item.name.startswith("_"):
                yield format_row(f"`{item.name}`", find_field_comment(result_class, item.name))


def render_reference() -> str:
    """Return the text of the whole page."""
    lines = [line for name in sorted(COMMANDS) for line in describe_command(COMMANDS[name])]
    return INTRODUCTION + "\n".join(lines) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference())
