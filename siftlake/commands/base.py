"""Option metadata, and the base class of every command's options."""

from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from os import PathLike
from types import UnionType
from typing import Any, Union, get_args, get_origin

from siftlake.errors import SiftlakeError
from siftlake.progress import Progress, ignore_progress

PathArgument = str | PathLike[str]
PathArguments = Sequence[PathArgument] | PathArgument


@dataclass(frozen=True)
class Option:
    """The `Annotated` metadata of an option field."""

    help: str
    metavar: str | None = None
    flags: tuple[str, ...] = ()  # command-line spellings, where they are not the field's name with dashes
    bounds: tuple[int, int] | None = None  # inclusive


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    """The arguments of one command."""

    progress: Progress = field(default=ignore_progress, repr=False, compare=False)

    @classmethod
    def list_options(cls) -> list[tuple[Field[Any], Option]]:
        """Return each field that users set, with its metadata: the command's own fields, then the shared ones."""
        shared_names = {option_field.name for base in cls.__bases__ for option_field in fields(base)}
        ordered_fields = sorted(fields(cls), key=lambda option_field: option_field.name in shared_names)
        return [
            (option_field, option)
            for option_field in ordered_fields
            for option in get_args(option_field.type)
            if isinstance(option, Option)
        ]

    def get_arguments(self, target: "type[CommandOptions]") -> dict[str, Any]:
        """Return the values of the fields that `target` also has, as keyword arguments for its command."""
        target_names = {option_field.name for option_field in fields(target)}
        return {name: value for name, value in vars(self).items() if name in target_names}

    def check_bounds(self) -> None:
        """Raise SiftlakeError if a value lies outside its option's `bounds`."""
        for option_field, option in self.list_options():
            if option.bounds:
                minimum, maximum = option.bounds
                value = getattr(self, option_field.name)
                if not minimum <= value <= maximum:
                    raise SiftlakeError(f"{option_field.name} must be from {minimum} to {maximum}, not {value}.")


def list_value_types(option_field: Field[Any]) -> tuple[Any, ...]:
    """Return the types that an option accepts: the members of its union, or its only type."""
    hint = get_args(option_field.type)[0]  # inside `Annotated`
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
