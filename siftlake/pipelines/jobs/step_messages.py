"""Builds the short message that a job records for each step."""

from collections.abc import Iterator
from typing import Any

from siftlake.pipelines.score_formatting import format_headline_metric

MAX_LISTED_FAULTS = 10


def build_step_message(result: Any) -> str | None:
    """Return the main findings in any command's `result`: the current model, failed checks, scores and report path."""
    return "\n".join(filter(None, _list_findings(result))) or None


def _list_findings(result: Any) -> Iterator[str | None]:
    if train_result := getattr(result, "train", None):  # the result of `run` contains that of `train`
        yield from _list_findings(train_result)
    yield getattr(result, "decision", None)
    yield getattr(result, "reason", None)
    for check in getattr(result, "checks", ()):
        if check.status != "passed":
            yield f"{check.name}: {check.status}, {check.detail}"
    for fault in getattr(result, "faults", ())[:MAX_LISTED_FAULTS]:
        yield f"{fault.what}: {fault.problem}"
    scores = {result.split: result.score} if hasattr(result, "score") else getattr(result, "scores", {})
    for split, score in scores.items():
        yield f"{result.model}, {split}: {format_headline_metric(score)}"
    yield from getattr(result, "notes", ())
    yield from getattr(getattr(result, "objects", None), "notes", ())
    for label_set_result in getattr(result, "also", {}).values():
        yield getattr(label_set_result, "decision", None)
    yield from getattr(result, "split_notes", ())
    if getattr(result, "empty_source", False):
        yield "The source has no images or videos, so no sample was added or pruned."
    if report_path := getattr(result, "report", getattr(result, "path", None)):
        yield f"Report: {report_path}"
