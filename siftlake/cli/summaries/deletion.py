"""The summary of `delete`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from siftlake.cli.formatting import Lines, SummaryContext, format_count, format_list, pluralise
from siftlake.errors import format_names

if TYPE_CHECKING:
    from siftlake.pipelines.deletion.delete import AffectedModel, DeleteResult


def format_delete(result: DeleteResult, context: SummaryContext) -> Lines:
    if result.resumed:
        yield "Finished an interrupted deletion."
    samples = pluralise(result.samples, "sample")
    subject = (
        f"the data set {result.dataset!r}, with {samples}"
        if result.whole_dataset
        else f"{samples} of {result.dataset!r}"
    )
    yield f"Permanently deleted {subject}." if result.deleted else f"This would permanently delete {subject}."
    yield from format_list(result.paths)
    yield from format_count(result.hidden, "Of these, pruned, overwritten or undone samples")
    yield from format_count(result.generated, "Of these, generated images")
    yield from format_count(result.videos, "Videos that lose all their frames")
    yield from format_count(result.video_copies, "Videos that keep their other frames but lose their stored copy")
    yield from format_count(result.files, "Stored originals, frames, masks and weights")
    if result.rows:
        yield "  Rows: " + ", ".join(f"{row_count:,} {table}" for table, row_count in result.rows.items())
    yield "  Also their rows in sheets, every mention in the run history, and all reports and caches."
    if result.classes:
        advice = "" if result.deleted else " If the names are not personal, pass --keep-classes."
        yield f"  Classes that only these samples have get pseudonyms: {format_names(result.classes)}.{advice}"
    for dataset, count in result.duplicates.items():
        yield f"Kept: {pluralise(count, 'other sample')} of {dataset!r} with the same image as one of these."
    if result.models:
        yield "Fitted on these samples:"
        yield from format_list(map(_describe_model, result.models))
    if any(not model.deleted for model in result.models):
        yield "  Weights that are kept may have memorised the images. Train again for a model without them."
    yield from (f"Warning: {warning}" for warning in result.warnings)
    if result.deleted:
        yield "Your original files and your exports are untouched. `ingest` skips the deleted files from now on."
    else:
        yield "Nothing was deleted. Add --yes to delete; `undo` cannot restore it."


def _describe_model(model: AffectedModel) -> str:
    fate = "deleted with the data set" if model.deleted else "kept"
    return f"{model.id} ({model.kind}, {pluralise(model.images, 'image')}, {fate})"
