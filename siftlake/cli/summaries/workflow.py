"""Summaries of `run`, `demo` and `report`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from siftlake.cli.formatting import Lines, SummaryContext
from siftlake.cli.summaries.active import format_labelling_instructions, format_queue_status
from siftlake.cli.summaries.curation import format_audit
from siftlake.cli.summaries.embeddings import format_embed
from siftlake.cli.summaries.imports import format_ingest
from siftlake.cli.summaries.models import format_train

if TYPE_CHECKING:
    from siftlake.pipelines.report import ReportResult
    from siftlake.pipelines.run import RunResult


def format_run(result: RunResult, context: SummaryContext) -> Lines:
    yield from format_ingest(result.ingest, context)
    yield from format_embed(result.embed, context)
    step_results = filter(None, (result.ingest, result.audit, result.select, result.train))
    yield from dict.fromkeys(note for step_result in step_results for note in step_result.split_notes)
    yield from format_audit(result.audit, context)
    if result.train:
        yield from format_train(result.train, context)
    elif result.audit.annotated:
        yield f"No model was trained. To learn the boxes or masks: {context.format_command('train')}"
    else:
        yield "No model was trained: the train split needs labels of at least two classes."
    yield from format_queue_status(result.select)
    yield f"\nReport: {result.report}"
    if result.select.sheet:
        yield from format_labelling_instructions(result.select.sheet, result.select.task, context)
        yield "Then repeat this command to retrain the model and select the next batch."


def format_demo(result: RunResult, context: SummaryContext) -> Lines:
    from siftlake.pipelines.demo import ATTRIBUTION  # defers the pipelines' libraries

    yield from format_run(result, context)
    yield f"\nTo explore and label in a browser: {context.format_command('ui')}"
    yield "To use your own images: siftlake run DIRECTORY"
    yield ATTRIBUTION


def format_report(result: ReportResult, context: SummaryContext) -> Lines:
    yield from result.decisions.values()
    yield f"Report: {result.path}"
