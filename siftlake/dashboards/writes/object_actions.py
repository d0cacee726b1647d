"""The requests that change single boxes and mask regions. Their results list object ids or issue ids."""

import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.object_review import load_object_issues
from siftlake.dashboards.services.object_table import load_object_table
from siftlake.dashboards.writes.conflicts import EXCLUSION, find_conflicts
from siftlake.dashboards.writes.schema import WriteRequest, WriteResult, format_count
from siftlake.errors import SiftlakeError
from siftlake.pipelines.curation.object_resolution import resolve_object_issues
from siftlake.pipelines.labels.object_edits import relabel_objects, resolve_current_class

CORRECTION_SUMMARIES = {
    "wrong_class": "Relabelled a {label} box in {path} as {suggested_label}.",
    "missing_box": "Added a {suggested_label} box to {path}.",
    "misplaced_box": "Moved a {suggested_label} box in {path}.",
    "spurious_box": "Removed a {label} box from {path}.",
    "duplicate_box": "Removed a duplicate {label} box from {path}.",
    "wrong_mask": "Relabelled a {label} region in {path} as {suggested_label}.",
}


def edit_objects(view: DatasetView, request: WriteRequest) -> WriteResult:
    """Give `request.objects` the class `request.label`, or remove them if the action is `remove_objects`."""
    version = _get_version(request)
    if not request.objects:
        raise SiftlakeError(f"The action {request.action} needs the id of at least one object.")
    label = None if request.action == "remove_objects" else _resolve_label(view, request.label or "")
    requested = pl.DataFrame({"id": request.objects}).unique(maintain_order=True)
    rows = requested.join(load_object_table(view), on="id", how="left", maintain_order="left")
    unknown = rows.filter(pl.col("sample_id").is_null())
    rows = rows.drop_nulls("sample_id")
    unchanged, rows = rows.filter(pl.col("label").eq_missing(label)), rows.filter(pl.col("label").ne_missing(label))
    aspects = (*rows["task"].unique(), EXCLUSION)
    conflicts = find_conflicts(view, rows["sample_id"].unique().to_list(), version, request.annotator, aspects)
    is_conflict = pl.col("sample_id").is_in(conflicts["sample_id"].implode())
    result = WriteResult(
        changed=rows.filter(~is_conflict)["id"].to_list(),
        unchanged=[*unchanged["id"], *unknown["id"]],
        conflicts=rows.filter(is_conflict)["id"].to_list(),
    )
    annotators = ", ".join(conflicts["annotator"].fill_null("an import").unique().sort())
    for count, reason in (
        (len(unchanged), f"already labelled {label}"),
        (len(unknown), "only predicted, or no longer in the annotations"),
        (len(result.conflicts), f"the image was changed by {annotators} in the meantime"),
    ):
        if count:
            result.message += f" {format_count(count, 'object was', 'objects were')} not changed: {reason}."
    if result.changed:
        outcome = relabel_objects(object_ids=result.changed, label=label, annotator=request.annotator, **view.scope)
        subject = f"{format_count(len(result.changed), 'object')} in {format_count(len(outcome.sample_ids), 'image')}"
        result.run = outcome.run
        result.summary = f"Removed {subject}." if label is None else f"Labelled {subject} {label}."
    return result


def resolve_object_issue(view: DatasetView, request: WriteRequest) -> WriteResult:
    """Accept or dismiss the one issue in `request.issues`, provided that it is open and is as it was shown.

    Accepting stores its suggestion, with `request.label` as the class if that is given.
    """
    version = _get_version(request)
    if len(request.issues) != 1:
        raise SiftlakeError(f"Issues of objects are resolved one at a time, not {len(request.issues)} at once.")
    rows = load_object_issues(view).filter(id=request.issues[0], kind=request.kind)
    if rows.is_empty():
        return WriteResult(conflicts=request.issues, message="This issue is no longer open: someone has resolved it.")
    issue = rows.row(0, named=True)
    if any(run.id == issue["run"] for run in view.reader.refresh()[version:]):
        message = "A later audit has changed this issue, so nothing was stored. Check it again."
        return WriteResult(conflicts=request.issues, message=message)
    if request.label is not None:
        if issue["suggested_label"] is None:
            raise SiftlakeError("This issue suggests removing a box, so it takes no class.")
        issue["suggested_label"] = _resolve_label(view, request.label)
    outcome = resolve_object_issues(
        issue_ids=request.issues, action=request.action, annotator=request.annotator, label=request.label, **view.scope
    )
    path = view.load_rows([issue["sample_id"]])["path"].item()
    if request.action == "accept":
        summary = CORRECTION_SUMMARIES[request.kind].format(**issue, path=path)
    else:
        summary = f"Dismissed a {request.kind.replace('_', ' ')} issue of {path}."
    return WriteResult(run=outcome.run, summary=summary, changed=request.issues)


def _get_version(request: WriteRequest) -> int:
    if request.version is None:
        raise SiftlakeError(f"The action {request.action} needs the version at which its objects were shown.")
    return request.version


def _resolve_label(view: DatasetView, label: str) -> str:
    return view.read_snapshot(lambda snapshot: resolve_current_class(snapshot, label, view.label_set))
