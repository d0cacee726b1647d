"""Translates a command's options class into the parameters that Typer expects."""

from collections.abc import Sequence
from dataclasses import MISSING, Field
from inspect import Parameter
from typing import Annotated, Any, get_origin

import typer

from siftlake.commands.base import CommandOptions, Option, list_value_types


def build_parameters(options_class: type[CommandOptions]) -> list[Parameter]:
    """Return one keyword parameter per option, annotated for Typer."""
    return [_build_parameter(option_field, option) for option_field, option in options_class.list_options()]


def _build_parameter(option_field: Field[Any], option: Option) -> Parameter:
    value_type = _get_cli_type(list_value_types(option_field))
    flag = option_field.name.replace("_", "-")
    if option.flags:
        flags = option.flags
    elif value_type is bool and option_field.default is None:
        flags = (f"--{flag}/--no-{flag}",)
    else:
        flags = (f"--{flag}",)
    if option_field.kw_only or option.flags:
        minimum, maximum = option.bounds or (None, None)
        declaration = typer.Option(*flags, metavar=option.metavar, help=option.help, min=minimum, max=maximum)
    else:
        declaration = typer.Argument(metavar=option.metavar, help=option.help)
    return Parameter(
        option_field.name,
        Parameter.KEYWORD_ONLY,
        default=Parameter.empty if option_field.default is MISSING else option_field.default,
        annotation=Annotated[value_type, declaration],
    )


def _get_cli_type(value_types: Sequence[Any]) -> Any:
    """Return the command-line type of an option. A sequence of strings or paths becomes a repeatable option."""
    if any(get_origin(value_type) is Sequence and value_type != Sequence[float] for value_type in value_types):
        return list[str]
    return next((value_type for value_type in value_types if value_type in (bool, int, float)), str)
