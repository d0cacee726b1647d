"""Formats each command's result as a few lines of text that end with the suggested next command."""

from collections.abc import Mapping
from typing import Any

from siftlake import defaults
from siftlake.cli.formatting import Lines, SummaryContext
from siftlake.cli.summaries import (
    active,
    curation,
    deletion,
    embeddings,
    evaluation,
    exports,
    imports,
    jobs,
    maintenance,
    models,
    pretraining,
    studies,
    synthetic,
    versions,
    workflow,
)

FORMATTERS: dict[str, jobs.Formatter] = {
    "run": workflow.format_run,
    "demo": workflow.format_demo,
    "ui": maintenance.format_ui,
    "ingest": imports.format_ingest,
    "label": imports.format_label,
    "classes": imports.format_classes,
    "embed": embeddings.format_embed,
    "search": embeddings.format_search,
    "audit": curation.format_audit,
    "clean": curation.format_clean,
    "split": curation.format_split,
    "validate": curation.format_validate,
    "report": workflow.format_report,
    "propose": active.format_propose,
    "select": active.format_select,
    "skip": active.format_skip,
    "outlook": active.format_outlook,
    "accept": active.format_accept,
    "simulate": active.format_simulate,
    "pretrain": pretraining.format_pretrain,
    "fill": synthetic.format_fill,
    "train": models.format_train,
    "import_predictions": models.format_import_predictions,
    "evaluate": evaluation.format_evaluate,
    "predict": models.format_predict,
    "study": studies.format_study,
    "export": exports.format_export,
    "job": lambda result, context: jobs.format_job(result, context, FORMATTERS),
    "history": maintenance.format_history,
    "subset": versions.format_subset,
    "diff": versions.format_diff,
    "undo": maintenance.format_undo,
    "delete": deletion.format_delete,
    "check": maintenance.format_check,
    "compact": maintenance.format_compact,
}
NEXT_COMMANDS = {
    "ingest": "embed",
    "embed": "audit",
    "audit": "report",
    "label": "train",
    "train": "select",
    "propose": "select",
}


def format_summary(command: str, result: Any, arguments: Mapping[str, Any]) -> str:
    """Return the summary of the `result` of `command`.

    `arguments` are those of the call. Suggested commands repeat its `lake`, unless that is None, and its `label_set`.
    """
    label_set = arguments.get("label_set", defaults.LABEL_SET)
    context = SummaryContext(arguments["lake"], getattr(result, "dataset", None), label_set)
    return "\n".join([*FORMATTERS[command](result, context), *_format_footer(command, result, context)])


def _format_footer(command: str, result: Any, context: SummaryContext) -> Lines:
    yield from getattr(result, "split_notes", ())
    if getattr(result, "run", None):
        yield f"Run: {result.run}"
    imported_only_annotations = command == "label" and result.annotations and not result.labels.classes
    has_named_next_steps = command == "propose" and result.proposals
    if command == "train" and result.unembedded:
        yield f"Next: {context.format_command('embed')}"
    elif command in NEXT_COMMANDS and not (imported_only_annotations or has_named_next_steps):
        yield f"Next: {context.format_command(NEXT_COMMANDS[command])}"
