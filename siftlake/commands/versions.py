"""Options of the commands that name selections and compare versions of a lake."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from siftlake.commands.base import Option, PathArgument
from siftlake.commands.shared import DatasetFilterOption, DatasetOption, WhereOption


@dataclass(frozen=True)
class SubsetOptions(WhereOption, DatasetOption):
    """The options of `subset`."""

    action: Annotated[str, Option("What to do; by default list.", "save|list|remove")] = "list"
    name: Annotated[str | None, Option("The subset's name.", "NAME")] = None
    _: KW_ONLY
    frozen: Annotated[bool, Option("Store the samples that match now, instead of the condition.")] = False
    samples: Annotated[
        Sequence[str] | None,
        Option("Freeze this id or path, instead of using --where; can be repeated.", "SAMPLE", flags=("--sample",)),
    ] = None


@dataclass(frozen=True)
class DiffOptions(WhereOption, DatasetFilterOption):
    """The options of `diff`."""

    before: Annotated[str, Option("Compare the lake as it was just after this run.", "BEFORE")]
    after: Annotated[str | None, Option("With the lake just after this run; by default now.", "AFTER")] = None
    _: KW_ONLY
    limit: Annotated[int, Option("Maximum number of changes to list. The counts include all of them.", "N")] = 1000
    out: Annotated[PathArgument | None, Option("Write every change to this new .csv or .parquet file.", "FILE")] = None
