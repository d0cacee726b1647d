"""Options of the active-learning commands."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from siftlake import defaults
from siftlake.commands.base import Option, PathArgument
from siftlake.commands.shared import (
    BatchSize,
    CheckpointOptions,
    DatasetOption,
    DeviceOption,
    DryRunOption,
    LabelSetOption,
    SeedOption,
    SelectionOptions,
    StrategyName,
)
from siftlake.tasks import TASK_SPECS

PROPOSAL_SOURCES = ("classes", "boxes", "frames")


@dataclass(frozen=True)
class SelectOptions(SeedOption, SelectionOptions):
    """The options of `select`."""

    n: BatchSize = defaults.SELECTION_BATCH_SIZE
    _: KW_ONLY
    strategy: StrategyName = defaults.STRATEGY
    find: Annotated[
        Sequence[str] | None, Option("Search for more samples of this class; can be repeated.", "CLASS")
    ] = None
    suspects: Annotated[int, Option("Use up to N of the picks for labels that `audit` flagged.", "N")] = 0
    annotator: Annotated[str | None, Option("Reserve the picks for this person.", "NAME")] = None
    top_up: Annotated[bool, Option("Pick only as many as bring the queue to -n.")] = False
    task: Annotated[
        str | None,
        Option("Pick samples without this task's annotation; by default, without any.", "|".join(TASK_SPECS)),
    ] = None
    model: Annotated[
        str | None, Option("Pick for this model's task and by its uncertainty; by default the current ones.", "ID")
    ] = None


@dataclass(frozen=True)
class ProposeOptions(SelectionOptions, CheckpointOptions):
    """The options of `propose`."""

    names: Annotated[
        str | list[str] | None, Option("For --from classes; by default those of the label set.", "NAME,NAME,...")
    ] = None
    _: KW_ONLY
    source: Annotated[str, Option("What to propose from.", "|".join(PROPOSAL_SOURCES), flags=("--from",))] = "classes"
    prompt: Annotated[str, Option("The description of a class, with {label} for its name.", "TEXT")] = defaults.PROMPT
    text_model: Annotated[PathArgument, Option("A SigLIP model's hub name or directory.", "NAME")] = defaults.TEXT_MODEL


@dataclass(frozen=True)
class SkipOptions(SelectionOptions):
    """The options of `skip`."""

    samples: Annotated[Sequence[str] | None, Option("Ids or paths; or pass --where.", "SAMPLE")] = None
    _: KW_ONLY
    unusable: Annotated[bool, Option("Also exclude them from all training and evaluation.")] = False
    restore: Annotated[bool, Option("Revert an earlier skip.")] = False
    annotator: Annotated[str | None, Option("Who made the decision.", "NAME")] = None


@dataclass(frozen=True)
class OutlookOptions(SeedOption, LabelSetOption, DatasetOption):
    """The options of `outlook`."""

    n: BatchSize = defaults.SELECTION_BATCH_SIZE


@dataclass(frozen=True, kw_only=True)
class AcceptOptions(SelectionOptions, DryRunOption):
    """The options of `accept`."""

    source: Annotated[
        str,
        Option(
            "The classifier's predictions, or the proposals of `propose`.",
            "|".join(PROPOSAL_SOURCES),
            flags=("--from",),
        ),
    ] = "classes"
    error: Annotated[float, Option("Maximum error rate of accepted class labels.", "FRACTION")] = (
        defaults.ACCEPTED_ERROR
    )
    task: Annotated[str | None, Option("Only the proposed objects, or only the masks.", "detect|segment")] = None
    reject: Annotated[bool, Option("Reject the proposals instead.")] = False
    annotator: Annotated[str | None, Option("Who decided on the proposals.", "NAME")] = None


@dataclass(frozen=True)
class SimulateOptions(SeedOption, SelectionOptions, DeviceOption):
    """The options of `simulate`."""

    n: Annotated[
        int | None, Option("Labels after the last round; by default 20 per class, or 32 images.", flags=("-n",))
    ] = None
    _: KW_ONLY
    strategy: Annotated[
        Sequence[str] | None, Option("Strategies of `select` to compare with random; by default herding.", "A,B|all")
    ] = None
    seeds: Annotated[int | None, Option("Repetitions; by default 5, or 3 for boxes and masks.", "N")] = None
