"""The Typer application, with one command for each entry of the registry."""

import io
import os
import sys
from collections.abc import Callable, Container
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

from siftlake import __version__, defaults
from siftlake.cli.dispatch import dispatch_command, exit_on_error
from siftlake.cli.parameters import build_parameters
from siftlake.commands.registry import COMMANDS, CommandSpec


def _declare_option(name: str, value_type: Any, default: object, **settings: Any) -> Parameter:
    annotation = Annotated[value_type, typer.Option(f"--{name}", **settings)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


CONTEXT = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)
JSON = _declare_option("json", bool, False, help="Print the result as one JSON object.")
LAKE = _declare_option(
    "lake",
    str,
    defaults.LAKE,
    envvar="SIFTLAKE_LAKE",
    metavar="PATH",
    help="The lake's directory, or s3://bucket/prefix.",
)
# Command-line-only options, for the commands that differ from the default of [LAKE, JSON].
CLI_OPTIONS = {
    "job": [_declare_option("lake", str, None, metavar="PATH", help="The lake, instead of the job file's."), JSON],
    "sql": [
        _declare_option("format", str, "table", metavar="table|csv|json|parquet", help="Output format."),
        LAKE,
        JSON,
    ],
}


def handle_global_options(
    context: typer.Context,
    lake: Annotated[str | None, typer.Option(metavar="PATH", help="The lake; every command accepts this too.")] = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """From a directory of unlabelled images to a clean, well-labelled data set, with the fewest labels."""
    context.obj = lake
    if version:
        print(__version__)
        raise typer.Exit


def create_app(command_names: Container[str] | None = None) -> typer.Typer:
    """Return an application that lists every command, and has the options of those in `command_names`, or of all."""
    app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(handle_global_options)
    for spec in COMMANDS.values():
        if spec.in_cli:
            has_options = command_names is None or spec.cli_name in command_names
            callback = _create_callback(spec) if has_options else lambda: None
            app.command(spec.cli_name, help=spec.summary)(callback)
    return app


def _create_callback(spec: CommandSpec) -> Callable[..., None]:
    def invoke_command(context: typer.Context, **_: Any) -> None:
        dispatch_command(context)

    parameters = [CONTEXT, *build_parameters(spec.options_class), *CLI_OPTIONS.get(spec.name, [LAKE, JSON])]
    vars(invoke_command)["__signature__"] = Signature(parameters)
    invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return invoke_command


def __getattr__(name: str) -> typer.Typer:
    """Create `app`, the complete application, on use. Declaring every option would take a third of the start-up."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return create_app()


def main() -> None:
    """Run the command in `sys.argv`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_error(as_json="--json" in sys.argv):
        is_completing = "_SIFTLAKE_COMPLETE" in os.environ  # the shell passes the words in other variables
        create_app(None if is_completing else sys.argv)(prog_name="siftlake")
