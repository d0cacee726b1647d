"""Summaries of `export`, for samples and for models."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

from siftlake.cli.formatting import Lines, SummaryContext, format_reasons, pluralise

if TYPE_CHECKING:
    from siftlake.pipelines.exports.export import ExportResult
    from siftlake.pipelines.exports.model import ModelExportResult


def format_export(result: Any, context: SummaryContext) -> Lines:
    if hasattr(result, "model"):
        yield from _format_model_export(result)
    else:
        yield from _format_sample_export(result)
        yield from _format_tool_instructions(result, context)


def _format_model_export(result: ModelExportResult) -> Lines:
    yield f"Exported {result.model} as {result.format} to {result.folder}: {', '.join(result.files)}."
    if result.difference is not None:
        yield f"  Maximum difference from PyTorch's outputs on images of this data set: {result.difference:.0e}"
    if "predict.py" in result.files:
        yield "  To run it, install onnxruntime, numpy and pillow, then in that directory: python predict.py IMAGE"


def _format_sample_export(result: ExportResult) -> Lines:
    from siftlake.pipelines.datasets.usability import EXCLUSION_DESCRIPTIONS  # defers Polars

    counts = [
        (result.labels, "label", "labels"),
        (result.boxes, "box", "boxes"),
        (result.masks, "mask", "masks"),
        (result.suggestions, "suggestion", "suggestions"),
    ]
    contents = ", ".join(pluralise(count, noun, plural) for count, noun, plural in counts if count)
    samples = pluralise(result.samples, "sample") + (f" with {contents}" if contents else "")
    yield f"Exported {samples} as {result.format} to {result.folder}."
    if result.excluded:
        excluded_samples = pluralise(sum(result.excluded.values()), "sample")
        yield f"Excluded {excluded_samples} that `train` also excludes; --include-excluded exports them:"
        yield from (
            f"  {count:,} {EXCLUSION_DESCRIPTIONS[reason]}" for reason, count in result.excluded.items() if count
        )
    if result.withheld_labels:
        withheld_labels = pluralise(result.withheld_labels, "label")
        yield f"Omitted {withheld_labels} that `clean` withholds; --include-excluded exports them."
    if result.lost:
        yield "Lost or changed in the conversion:"
        yield from (f"  {count:,} {description}" for description, count in result.lost.items() if count)
    elif not (result.excluded or result.withheld_labels or result.skipped):
        yield "Nothing was lost in the conversion."
    yield from format_reasons(result.skipped, "Samples skipped because their original file is unreadable")
    yield from result.notes


def _format_tool_instructions(result: ExportResult, context: SummaryContext) -> Lines:
    if result.format == "label-studio":
        root = shlex.quote(result.folder)
        yield f"1. Start Label Studio: LOCAL_FILES_SERVING_ENABLED=true LOCAL_FILES_DOCUMENT_ROOT={root} label-studio"
        yield "2. Create a project from config.xml, and add images/ as local storage without syncing it."
        yield "3. Import tasks.json into the project."
        yield f"4. After labelling, export as JSON and import it: {context.format_command('label', 'export.json')}"
    elif result.format == "cvat":
        yield "1. Create a CVAT task from labels.json (Raw tab) and the images, and upload annotations.xml as CVAT 1.1."
        if result.suggestions:
            yield "   A suggestion becomes a label when you tick its `accepted` attribute or change its class."
        import_command = context.format_command("label", "export.zip")
        yield f"2. After labelling, export as CVAT for images 1.1 and import it: {import_command}"
