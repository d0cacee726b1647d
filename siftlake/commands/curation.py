"""Options of the commands that check, clean and split a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from siftlake import defaults
from siftlake.commands.base import Option, PathArguments
from siftlake.commands.shared import DatasetOption, DryRunOption, LabelSetOption, SeedOption, SelectionOptions


@dataclass(frozen=True, kw_only=True)
class ObjectCheckOptions(SeedOption, SelectionOptions):
    model: Annotated[
        str | None, Option("Compare the annotations with this model's predictions; by default the current one.", "ID")
    ] = None
    exhaustive: Annotated[bool, Option("Also flag missing boxes of classes that annotators routinely omit.")] = False


@dataclass(frozen=True, kw_only=True)
class AuditOptions(ObjectCheckOptions):
    """The options of `audit`."""


@dataclass(frozen=True, kw_only=True)
class CleanOptions(ObjectCheckOptions, DryRunOption):
    """The options of `clean`."""

    policy: Annotated[str, Option("What to do with a suspect training label.", "withhold|relabel|review")] = (
        defaults.POLICY
    )
    dismiss: Annotated[str | None, Option("Instead of cleaning, dismiss the open issues of this kind.", "KIND")] = None


@dataclass(frozen=True, kw_only=True)
class SplitOptions(SeedOption, LabelSetOption, DatasetOption):
    """The options of `split`."""

    by: Annotated[
        str | None,
        Option(
            "Keep samples with the same value in one split; by default the subject, lot and recording columns. "
            "none turns grouping off, and auto restores the default.",
            "COLUMN",
        ),
    ] = None
    val: Annotated[
        float | None, Option("Fraction for val; by default the previous one, initially 0.1.", "FRACTION")
    ] = None
    test: Annotated[
        float | None, Option("Fraction for test; by default the previous one, initially 0.1.", "FRACTION")
    ] = None
    hold_out: Annotated[
        str | None, Option("Make exactly these samples the test split; none turns that off.", "COLUMN=VALUE")
    ] = None
    redraw: Annotated[bool, Option("Ignore the splits that your files declare.")] = False


@dataclass(frozen=True, kw_only=True)
class ValidateOptions(ObjectCheckOptions):
    """The options of `validate`."""

    suite: Annotated[PathArguments | None, Option("A Great Expectations suite; can be repeated.", "FILE")] = None
    classes: Annotated[
        Sequence[str] | None, Option("The allowed classes; by default those of the last passed validation.", "A,B")
    ] = None
    min_per_class: Annotated[int, Option("Minimum number of training samples per class.")] = defaults.MIN_PER_CLASS
    max_noise: Annotated[float, Option("Maximum estimated fraction of wrong labels or objects.")] = defaults.MAX_NOISE


@dataclass(frozen=True, kw_only=True)
class ReportOptions(LabelSetOption, DatasetOption):
    """The options of `report`."""
