"""Summaries of the commands that import images and labels."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING

from siftlake.cli.formatting import (
    Lines,
    SummaryContext,
    format_count,
    format_list,
    format_reasons,
    format_table,
    pluralise,
)
from siftlake.errors import format_names

if TYPE_CHECKING:
    from siftlake.formats.tables.class_spelling import SpellingReport
    from siftlake.pipelines.ingestion.ingest import IngestResult
    from siftlake.pipelines.ingestion.videos import VideoCounts
    from siftlake.pipelines.labels.annotation_import import AnnotationCounts
    from siftlake.pipelines.labels.classes import ClassesResult
    from siftlake.pipelines.labels.label import LabelResult
    from siftlake.pipelines.labels.label_writer import LabelCounts

OVERRIDDEN_ADVICE = "Import them with `label --review` to give them precedence."
SUGGESTIONS_ADVICE = "If a person has checked them, import them with `label --accept-suggestions`."
AMBIGUOUS_NAME_REASON = re.compile(r"matches \d+ samples")
UNSAMPLED_ADVICE = "To use them, ingest at a higher --fps and import them again."


def format_ingest(result: IngestResult, context: SummaryContext) -> Lines:
    resumed = " (resumed from an interrupted run)" if result.resumed else ""
    yield f"Ingested {pluralise(result.added, 'new image')} into {result.dataset!r}{resumed}."
    if result.preparation:
        yield f"  Preprocessing: {result.preparation}. Later ingests and `predict` apply it too."
    for choice, count in result.bands.items():
        yield from format_count(count, f"TIFF files read as {choice}")
    if result.bands and "--bands" not in (result.preparation or ""):
        yield "  For other bands, pass --bands R,G,B and a new --dataset."
    yield from format_count(result.archives, "Archives and shards read")
    yield from format_count(result.extracted_archives, "Archives skipped because their files are in the directory too")
    if result.videos:
        yield from _format_video_counts(result.videos)
    yield from _format_file_counts(result, context)
    if result.empty_source:
        yield "  The source has no usable image or video, so nothing was added or pruned."
    if result.splits:
        yield "Splits: " + ", ".join(f"{count:,} {split}" for split, count in result.splits.items()) + "."
    if result.annotations:
        yield from _format_annotation_counts(result.annotations, context)
    if result.labels:
        yield from _format_label_counts(result.labels)
    yield from _format_label_commands(result.label_commands, context)


def _format_label_commands(commands: list[list[str]], context: SummaryContext) -> Lines:
    if commands:
        yield "No labels were imported."
    for command in commands:
        if "--column" in command:
            condition = "that column holds the classes"
        else:
            condition = "the subdirectories are classes" if command[0] == "ingest" else "that table labels these images"
        yield f"  If {condition}: {context.format_command(*command)}"


def _format_video_counts(counts: VideoCounts) -> Lines:
    yield from format_count(counts.frames, f"Frames sampled from {pluralise(counts.videos, 'video')}")
    yield from format_count(counts.idle, "Idle frames skipped")
    yield from format_count(counts.assumed_rate, "Raw streams with no frame rate, timed at 25 frames per second")
    yield from format_reasons(counts.damaged, "Damaged videos, whose readable frames were kept")


def _format_file_counts(result: IngestResult, context: SummaryContext) -> Lines:
    yield from format_count(result.already_there, "Files already in the lake")
    yield from format_count(result.moved, "Of those, moved files (labels kept)")
    yield from format_count(result.resaved, "Of those, files re-saved with the same pixels (labels kept)")
    yield from format_count(result.matched_by_thumbnail, "Re-saved files matched by thumbnail (no stored pixel hash)")
    yield from format_count(result.overwritten, "Files with changed pixels, added as new unlabelled samples")
    yield from format_count(
        result.rescaled, "Earlier images rescaled to the new intensity range", "Run `embed` and `train` again."
    )
    yield from format_count(
        result.missing,
        "Files no longer in the source",
        "Their samples were removed." if result.pruned else "Add --prune to remove their samples.",
    )
    yield from format_count(
        result.rejected, "Rejected files", f"To see why: {context.format_command('sql', 'FROM rejects')}"
    )
    yield from format_count(
        result.deleted,
        "Files skipped because `delete` removed them",
        "Remove them from the source, or pass --restore-deleted to add them again.",
    )
    yield from format_count(result.pages_left_out, "Extra pages or frames ignored in multi-page and animated files")
    yield from format_count(result.other_files, "Files ignored because they are not images or videos")


def format_label(result: LabelResult, context: SummaryContext) -> Lines:
    if result.annotations:
        yield from _format_annotation_counts(result.annotations, context)
    if result.labels.classes or result.labels.without_tags or not result.annotations:
        yield from _format_label_counts(result.labels)


def _format_label_counts(counts: LabelCounts) -> Lines:
    column = f" from column {counts.column!r}" if counts.column else ""
    classes = f" Classes: {format_names(counts.classes)}." if counts.classes else ""
    if counts.one_hot_columns:
        column = f" from {len(counts.one_hot_columns):,} columns of 0 and 1"
    if column or counts.classes or not counts.metadata_columns:
        yield f"Added {pluralise(counts.added, 'label')}{column}.{classes}"
    else:
        yield f"The table has no label column. Stored {format_names(counts.metadata_columns)} as metadata."
    yield from format_count(counts.tagged, "Samples that received tags")
    yield from format_count(counts.without_tags, "Samples confirmed to have no tags")
    if counts.separator:
        yield f"  Cells were split into tags at {counts.separator!r}. --separator or --task classify overrides that."
    yield from _format_spellings(counts.spellings)
    yield from format_count(
        counts.suggestions, "Rows not imported because a confidence score marks them as predictions", SUGGESTIONS_ADVICE
    )
    yield from format_count(counts.unchanged, "Labels already imported")
    yield from format_count(counts.outranked, "Labels overridden by other labels", OVERRIDDEN_ADVICE)
    blank_advice = "If a blank cell means no tags, pass --blank-is-empty." if counts.tagged else ""
    yield from format_count(counts.blank, "Samples left unlabelled", blank_advice)
    yield from format_count(counts.unsampled, "Rows for video frames that were not sampled", UNSAMPLED_ADVICE)
    yield from format_count(counts.skipped, "Skipped rows")
    yield from format_list(f"row {problem.row}, {problem.name!r}: {problem.reason}" for problem in counts.problems)
    if any(AMBIGUOUS_NAME_REASON.fullmatch(problem.reason) for problem in counts.problems):
        yield "  To tell apart images with one name, include their directory in the name, or add a `split` column."
    if any("another label in another row" in problem.reason for problem in counts.problems):
        yield "  If each row is one of an image's tags, pass --task tag."


def _format_spellings(report: SpellingReport) -> Lines:
    yield from format_count(len(report.merged), "Spellings merged into another class")
    yield from format_list(
        f"{merge.spelling!r} into {merge.label!r} ({pluralise(merge.label_count, 'label')})" for merge in report.merged
    )
    if report.distinct:
        yield "  Distinct classes that differ only in case or notation (`siftlake classes --rename` merges them):"
        yield from format_list(map(format_names, report.distinct))


def _format_annotation_counts(counts: AnnotationCounts, context: SummaryContext) -> Lines:
    yield _describe_added_annotations(counts)
    casefolded_counts = Counter(name.casefold() for name in counts.classes)
    if similar_names := [name for name in counts.classes if casefolded_counts[name.casefold()] > 1]:
        yield f"  {format_names(similar_names)} differ only in case. `siftlake classes --rename` can merge them."
    yield from format_count(counts.empty, "Images confirmed to contain no object")
    yield from format_count(counts.unlabelled, "Listed images without an annotation, which stay unlabelled")
    yield from format_count(
        counts.suggestions, "Model predictions and unedited suggestions not imported", SUGGESTIONS_ADVICE
    )
    yield from format_count(counts.unchanged, "Annotations already imported")
    yield from format_count(counts.outranked, "Annotations overridden by other labels", OVERRIDDEN_ADVICE)
    yield from format_count(counts.unsampled, "Annotations for video frames that were not sampled", UNSAMPLED_ADVICE)
    yield from format_count(
        counts.disputed, "Frames excluded because their annotators disagree", "--keep-disputed keeps them."
    )
    yield from format_count(counts.near_change, "Frames excluded within --margin of a label change")
    yield from format_count(counts.turned, "Annotations rotated to match their image's EXIF orientation")
    yield from format_count(counts.clipped, "Boxes clipped to their image")
    yield from format_count(
        counts.flagged,
        "Invalid boxes, flagged as bad_box",
        f"To list them: {context.format_command('sql', 'FROM issues')}",
    )
    for description, count in counts.interpreted.items():
        yield from format_count(count, description)
    yield from (f"  Omitted {count:,} {description}." for description, count in counts.left_out.items())
    yield from format_count(len(counts.problems), "Skipped annotations")
    yield from format_list(_describe_annotation_problems(counts))


def _describe_added_annotations(counts: AnnotationCounts) -> str:
    additions = []
    if counts.images:
        additions.append(f"{pluralise(counts.boxes, 'box', 'boxes')} on {pluralise(counts.images, 'image')}")
    if counts.masks:
        additions.append(pluralise(counts.masks, "mask"))
    sentences = [f"Found annotations ({', '.join(counts.formats) or 'none usable'})."]
    if additions:
        sentences.append(f"Added {' and '.join(additions)}.")
    if counts.classes:
        sentences.append(f"Classes: {format_names(counts.classes)}.")
    return " ".join(sentences)


def _describe_annotation_problems(counts: AnnotationCounts) -> Lines:
    for problem in counts.problems:
        location = problem.file if problem.name in problem.file else f"{problem.file}, {problem.name!r}"
        yield f"{location}: {problem.reason}"


def format_classes(result: ClassesResult, context: SummaryContext) -> Lines:
    rows = [(entry.task, entry.class_id, entry.label, entry.samples, ", ".join(entry.also)) for entry in result.classes]
    header = ["task", "class_id", "label", "samples", "mapped from"]
    yield format_table(header, rows) if rows else "There are no classes yet."
    if result.unknown:
        yield f"No class is named {format_names(result.unknown)} yet. The mapping will apply to future labels."
