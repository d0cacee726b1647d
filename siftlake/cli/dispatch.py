"""Calls a command, prints its result, and converts errors to a message and an exit code."""

import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict
from typing import Any

from typer import Context, Exit

from siftlake import defaults
from siftlake.cli.formatting import escape_control_characters
from siftlake.cli.interrupts import allow_graceful_stop, handle_interrupts, raise_if_interrupted
from siftlake.cli.progress import show_progress
from siftlake.commands.registry import COMMANDS
from siftlake.errors import SiftlakeError

CHECK_FAILED_EXIT_CODE = 1
ERROR_EXIT_CODE = 2


def dispatch_command(context: Context) -> None:
    """Run the command that `context` has parsed, and print its result."""
    name = str(context.info_name).replace("-", "_")
    arguments = dict(context.params)
    as_json = arguments.pop("json")
    has_lake_option = getattr(context.get_parameter_source("lake"), "name", None) == "COMMANDLINE"
    if context.obj and not has_lake_option:  # `siftlake --lake PATH COMMAND`
        arguments["lake"] = context.obj

    if name == "sql":
        from siftlake.cli.sql_output import get_printer  # defers Polars

        print_rows = get_printer(arguments.pop("format"), as_json)
        print_rows(_load_command(name)(**arguments))
        return

    result = _call_with_progress(name, arguments)
    print(format_json(result) if as_json else _format_text(name, result, arguments))
    if not getattr(result, "ok", True):
        raise Exit(CHECK_FAILED_EXIT_CODE)


def _load_command(name: str) -> Any:
    """Import the command, and resume the garbage collection that the entry point has paused."""
    command = COMMANDS[name].load_function()
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return command


def _call_with_progress(name: str, arguments: dict[str, Any]) -> Any:
    def report_progress(step: str, done: int, total: int) -> None:
        raise_if_interrupted()
        display_progress(step, done, total)

    command = _load_command(name)
    raise_if_interrupted()
    is_server = name == "ui" or arguments.get("action") == "schedule"
    with (
        allow_graceful_stop() if is_server else nullcontext(),
        show_progress(as_log=is_server) as display_progress,
        redirect_stdout(sys.stderr),  # Ray prints its warnings to standard output
    ):
        return command(**arguments, progress=report_progress)


def _format_text(name: str, result: Any, arguments: dict[str, Any]) -> str:
    from siftlake.cli.summaries import format_summary  # keeps `--help` fast

    if arguments["lake"] == defaults.LAKE and "SIFTLAKE_LAKE" not in os.environ:
        arguments = arguments | {"lake": None}  # suggested commands need no --lake
    return escape_control_characters(format_summary(name, result, arguments))


def format_json(result: Any) -> str:
    """Return a command's result as one JSON object."""
    return json.dumps(asdict(result), default=str)


@contextmanager
def exit_on_error(as_json: bool) -> Iterator[None]:
    """Print a SiftlakeError or OSError as one message and exit with code 2. Ctrl-C exits with code 130."""
    try:
        with handle_interrupts():
            yield
    except (SiftlakeError, OSError) as error:
        print(escape_control_characters(f"siftlake: {error}"), file=sys.stderr)
        if as_json:
            print(json.dumps({"error": str(error)}))
        sys.exit(ERROR_EXIT_CODE)
