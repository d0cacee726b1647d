"""The summary of `job`: each step's status, followed by the summary of its command."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from siftlake.cli.formatting import Lines, SummaryContext

if TYPE_CHECKING:
    from siftlake.pipelines.jobs.job import JobResult
    from siftlake.pipelines.jobs.step_execution import StepResult

Formatter = Callable[[Any, SummaryContext], Lines]
STATUS_MESSAGES = {
    "done": "The job succeeded.",
    "failed": "The job failed.",
    "busy": "This job is already running, so no step was run.",
    "stopped": "The schedule was stopped.",
}


def format_job(result: JobResult, context: SummaryContext, formatters: Mapping[str, Formatter]) -> Lines:
    """`formatters` maps each command's name to the function that formats its result."""
    for number, step in enumerate(result.steps, 1):
        duration = f" in {step.seconds:.1f} s" if step.seconds else ""
        yield f"{number}. {step.verb}: {step.status}{duration}"
        for text in _format_step(step, result.lake, formatters):
            yield from (f"    {line}" for line in text.splitlines() if line)
    yield STATUS_MESSAGES[result.status]


def _format_step(step: StepResult, lake: str, formatters: Mapping[str, Formatter]) -> Lines:
    if step.result is None:
        yield step.message or ""
        return
    context = SummaryContext(lake, getattr(step.result, "dataset", None), step.label_set)
    yield from formatters[step.verb](step.result, context)
    yield from getattr(step.result, "split_notes", ())
    if step.runs:
        yield f"Runs: {', '.join(step.runs)}"
