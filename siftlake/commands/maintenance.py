"""Options of the commands that query, maintain and serve a whole lake."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from siftlake import defaults
from siftlake.commands.base import CommandOptions, Option, PathArgument
from siftlake.commands.shared import CheckpointOptions, DatasetFilterOption, DatasetOption, WhereOption


@dataclass(frozen=True)
class SqlOptions(DatasetFilterOption):
    """The options of `sql`."""

    query: Annotated[str, Option("One SELECT; try 'SHOW TABLES'.", "QUERY")]
    _: KW_ONLY
    as_of: Annotated[str | None, Option("Query the lake as it was just after this run.", "RUN")] = None
    limit: Annotated[int | None, Option("Maximum number of rows.", "N")] = None
    seconds: Annotated[float | None, Option("Timeout of the query, in seconds.", "S")] = None


@dataclass(frozen=True)
class JobOptions(CommandOptions):
    """The options of `job`."""

    action: Annotated[str, Option("Once, or whenever its cron expression is due.", "run|schedule")]
    file: Annotated[PathArgument, Option("A TOML file of steps.", "FILE")]


@dataclass(frozen=True, kw_only=True)
class UiOptions(CheckpointOptions):
    """The options of `ui`."""

    port: Annotated[int, Option("0 selects any free port.", bounds=(0, 65535))] = defaults.PORT
    host: Annotated[str, Option("Any address but loopback needs SIFTLAKE_PASSWORD.", "ADDRESS")] = defaults.HOST


@dataclass(frozen=True, kw_only=True)
class HistoryOptions(DatasetFilterOption):
    """The options of `history`."""


@dataclass(frozen=True)
class UndoOptions(CommandOptions):
    """The options of `undo`."""

    run: Annotated[str, Option("A run's id, from `siftlake history`.", "RUN")]


@dataclass(frozen=True, kw_only=True)
class DeleteOptions(WhereOption, DatasetOption):
    """The options of `delete`."""

    yes: Annotated[bool, Option("Delete. Without it, only show what would be deleted.")] = False
    keep_classes: Annotated[bool, Option("Keep the names of classes that only these samples have.")] = False


@dataclass(frozen=True, kw_only=True)
class CheckOptions(DatasetFilterOption):
    """The options of `check`."""


@dataclass(frozen=True, kw_only=True)
class CompactOptions(CommandOptions):
    """The options of `compact`."""
