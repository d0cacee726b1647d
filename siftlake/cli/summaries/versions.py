"""Summaries of `subset` and `diff`."""

from __future__ import annotations

import sys
import textwrap
from typing import TYPE_CHECKING

from siftlake import defaults
from siftlake.cli.formatting import MAX_LISTED_ITEMS, Lines, SummaryContext, format_list, format_table, pluralise

if TYPE_CHECKING:
    from siftlake.pipelines.maintenance.diff import DiffResult
    from siftlake.pipelines.maintenance.subset import SubsetInfo, SubsetResult

MAX_CONDITION_LENGTH = 100


def format_subset(result: SubsetResult, context: SummaryContext) -> Lines:
    if result.action == "list":
        yield from _format_subset_list(result.subsets, context)
        return
    (info,) = result.subsets
    description = f"{_get_kind(info)} subset {info.name!r}"
    if result.action == "remove":
        yield f"Removed the {description}. Its samples are unaffected."
    elif result.run is None:
        yield f"The {description} is already saved with this definition, and has {_format_size(info)}."
    else:
        yield f"Saved the {description}, which has {_format_size(info)}{'' if info.frozen else ' now'}."
        if previous := result.replaced:
            yield f"  It replaces a {_get_kind(previous)} subset of {_format_size(previous)}."
    if result.run and (result.replaced or result.action == "remove"):
        yield f"To restore the earlier subset: {context.format_command('undo', result.run)}"


def _format_subset_list(subsets: list[SubsetInfo], context: SummaryContext) -> Lines:
    if not subsets:
        yield f"There are no subsets. To save one: {context.format_command('subset', 'save', 'NAME', '--where', 'SQL')}"
        return
    max_length = MAX_CONDITION_LENGTH if len(subsets) > 1 else sys.maxsize
    rows = [
        (
            info.name,
            info.dataset,
            _get_kind(info),
            "error" if info.sample_count is None else f"{info.sample_count:,}",
            textwrap.shorten(info.condition or "", max_length, placeholder=" ..."),
        )
        for info in subsets
    ]
    yield format_table(["name", "dataset", "kind", "samples", "condition"], rows)
    yield from (info.error for info in subsets if info.error)


def _get_kind(info: SubsetInfo) -> str:
    return "frozen" if info.frozen else "live"


def _format_size(info: SubsetInfo) -> str:
    return "unknown size" if info.sample_count is None else pluralise(info.sample_count, "sample")


def format_diff(result: DiffResult, context: SummaryContext) -> Lines:
    interval = f"from {result.before} to {result.after}"
    if not result.change_count:
        yield f"No sample, label, box, mask, split or metadata changed {interval}."
    else:
        yield f"{pluralise(result.change_count, 'change')} to {pluralise(result.sample_count, 'sample')} {interval}:"
        rows = [
            (kind, *(f"{count:,}" for count in counts.values()))
            for kind, counts in result.counts.items()
            if any(counts.values())
        ]
        yield format_table(["kind", "added", "removed", "changed"], rows)
        yield from _format_changes(result)
    if result.output_file:
        yield f"Wrote every change to {result.output_file}."


def _format_changes(result: DiffResult) -> Lines:
    if result.transitions:
        yield "\nChanged labels and splits:"
        yield from format_list(
            f"{entry.count:,} {_format_kind(entry.kind, entry.label_set)}: {entry.before} -> {entry.after}"
            for entry in result.transitions
        )
    listed_changes = result.changes[:MAX_LISTED_ITEMS]
    rows = [
        (_format_kind(entry.kind, entry.label_set), entry.path, entry.before or "-", entry.after or "-")
        for entry in listed_changes
    ]
    if rows:
        yield "\n" + format_table(["kind", "sample", "before", "after"], rows)
    if result.change_count > len(rows) and not result.output_file:
        yield f"{result.change_count - len(rows):,} changes are not shown; --out changes.csv writes all of them."


def _format_kind(kind: str, label_set: str | None) -> str:
    return kind if label_set in (None, defaults.LABEL_SET) else f"{kind} ({label_set})"
