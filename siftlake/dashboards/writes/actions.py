"""The effect of each kind of request. Each action stores only what changes, and describes it afterwards."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import polars as pl

import siftlake
from siftlake.dashboards.services.dataset_view import DatasetView, build_id_filter
from siftlake.dashboards.services.issue_review import SYNTHETIC_KIND, get_resolution, load_open_issues
from siftlake.dashboards.writes.conflicts import CHANGE_SOURCES, EXCLUSION, find_conflicts
from siftlake.dashboards.writes.object_actions import edit_objects, resolve_object_issue
from siftlake.dashboards.writes.schema import WriteRequest, WriteResult, format_count
from siftlake.dashboards.writes.subsets import remove_subset, save_subset
from siftlake.dashboards.writes.tag_edits import TAG_EDITS, plan_tag_edit
from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.writing import RunOutcome, begin_run
from siftlake.pipelines.curation.issue_store import OBJECT_ISSUE_KINDS
from siftlake.pipelines.labels.annotate import ORIGIN
from siftlake.pipelines.labels.class_styles import set_class_style
from siftlake.pipelines.labels.object_edits import resolve_current_class
from siftlake.pipelines.labels.precedence import predict_label_effects
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.tasks import CLASSIFY, DETECT, SEGMENT, TAG

UNKNOWN_SAMPLES_QUERY = "SELECT sample_id FROM requested ANTI JOIN _present ON id = sample_id"
PATH_QUERY = "SELECT path FROM _present WHERE id = ?"
IS_ANNOTATED_QUERY = "SELECT count(*) > 0 FROM _annotations WHERE sample_id = ? AND label_set = ? AND task = ?"
SKIPPED_QUERY = "SELECT sample_id, unusable FROM skips WHERE coalesce(label_set = ?, true)"
# action -> its past tense, and the state of a sample that it leaves unchanged
SKIP_DESCRIPTIONS = {
    "skip": ("Skipped", "already skipped"),
    "unusable": ("Excluded", "already excluded"),
    "restore": ("Restored", "neither excluded nor skipped"),
}


def _annotate_samples(view: DatasetView, request: WriteRequest) -> WriteResult:
    if [request.label, request.tags, request.boxes, request.mask].count(None) != 3:
        raise SiftlakeError("An annotate request needs exactly one of label, tags, boxes and mask.")
    if request.tags is not None:
        return _store_tags(view, request)
    return _store_geometry(view, request) if request.label is None else _store_label(view, request, request.label)


def _store_label(view: DatasetView, request: WriteRequest, label: str) -> WriteResult:
    samples = _validate_samples(view, request)
    provenance = LabelProvenance(ORIGIN, view.label_set, request.annotator, request.review)
    name = view.read_snapshot(lambda snapshot: resolve_current_class(snapshot, label, view.label_set))
    rows = samples.with_columns(label=pl.lit(name))
    rows = view.read_snapshot(lambda snapshot: predict_label_effects(snapshot, rows, provenance))
    result = _partition_samples(view, request, rows, (CLASSIFY, EXCLUSION), f"already labelled {name}")
    if result.changed:
        options: dict[str, Any] = {"review": request.review, "hand_picked": request.hand_picked, **view.scope}
        labels = dict.fromkeys(result.changed, name)
        result.run = siftlake.annotate(annotator=request.annotator, labels=labels, **options).run
        result.summary = f"Labelled {_describe_samples(view, result.changed)} {name}."
    return result


def _store_tags(view: DatasetView, request: WriteRequest) -> WriteResult:
    samples = _validate_samples(view, request)
    rows = view.read_snapshot(lambda snapshot: plan_tag_edit(snapshot, view.label_set, samples, request))
    unchanged_state = "the tags were already so"
    if request.action in TAG_EDITS:
        unchanged_state += ", or have not been set yet"
    result = _partition_samples(view, request, rows, (TAG, EXCLUSION), unchanged_state)
    if result.changed:
        rows = rows.filter(pl.col("sample_id").is_in(result.changed))
        result.run = siftlake.annotate(
            annotator=request.annotator,
            tags=dict(rows.select("sample_id", "tags").iter_rows()),
            review=request.review or rows["is_review"].any(),  # an earlier review would outrank anything else
            hand_picked=request.hand_picked,
            **view.scope,
        ).run
        result.summary = f"Saved the tags of {_describe_samples(view, result.changed)}."
    return result


def _store_geometry(view: DatasetView, request: WriteRequest) -> WriteResult:
    """Store boxes or a mask. A correction is stored as a review, so that no earlier review outranks it."""
    samples = _validate_samples(view, request)
    if len(samples) != 1:
        raise SiftlakeError(f"Boxes and masks are stored for one sample at a time, not for {len(samples)}.")
    sample_id = samples.item()
    task = SEGMENT if request.mask else DETECT
    result = _partition_samples(view, request, samples.with_columns(effect=pl.lit("changed")), (task, EXCLUSION))
    if not result.changed:
        return result
    options: dict[str, Any] = {"hand_picked": request.hand_picked, "proposal": request.proposal, **view.scope}
    if request.mask:
        options["masks"] = {sample_id: (request.mask.decode(), request.mask.classes)}
        description = "the mask"
    else:
        options["boxes"] = {sample_id: request.boxes}
        description = format_count(len(request.boxes or ()), "box", "boxes")
    is_correction = view.read_snapshot(
        lambda snapshot: snapshot.query_value(IS_ANNOTATED_QUERY, sample_id, view.label_set, task)
    )
    result.run = siftlake.annotate(annotator=request.annotator, review=is_correction, **options).run
    result.summary = f"Saved {description} of {_describe_samples(view, result.changed)}."
    return result


def _skip_samples(view: DatasetView, request: WriteRequest) -> WriteResult:
    past_tense, unchanged_state = SKIP_DESCRIPTIONS[request.action]
    is_restore, is_unusable = request.action == "restore", request.action != "skip"
    skips = view.query_frame(SKIPPED_QUERY)
    skipped_ids = (skips.filter("unusable") if request.action == "unusable" else skips)["sample_id"]
    is_changed = pl.col("sample_id").is_in(skipped_ids.implode()) == is_restore
    effect = pl.when(is_changed).then(pl.lit("changed")).otherwise(pl.lit("unchanged"))
    rows = _validate_samples(view, request).with_columns(effect=effect)
    result = _partition_samples(view, request, rows, (EXCLUSION,) if is_restore else CHANGE_SOURCES, unchanged_state)
    if result.changed:
        result.run = siftlake.skip(
            samples=result.changed, unusable=is_unusable, restore=is_restore, annotator=request.annotator, **view.scope
        ).run
        result.summary = f"{past_tense} {_describe_samples(view, result.changed)}."
    return result


def _queue_samples(view: DatasetView, request: WriteRequest) -> WriteResult:
    sample_ids = _validate_samples(view, request)["sample_id"]
    splits = view.load_rows(sample_ids.to_list())["split"]
    count = request.count or len(sample_ids)
    result = WriteResult()
    if (splits.fill_null("train") == "train").any():
        where = f"coalesce(split, 'train') = 'train' AND {build_id_filter(sample_ids.to_list())}"
        selection = siftlake.select(n=count, where=where, annotator=request.annotator, **view.scope)
        result = WriteResult(run=selection.run, changed=[pick.sample_id for pick in selection.picks])
    result.unchanged = sample_ids.filter(~sample_ids.is_in(result.changed)).to_list()
    if result.changed:
        result.summary = f"Queued {format_count(len(result.changed))}."
    if len(result.changed) < min(count, len(sample_ids)):
        result.message = "Only unlabelled training samples are queued, and none that is skipped or already in a queue."
    return result


def _resolve_issues(view: DatasetView, request: WriteRequest) -> WriteResult:
    """Accept or dismiss the issues of `request.kind` on `request.issues`, provided that all of them are still open.

    Accepting assigns `request.label` or `request.tags` to `request.samples` as a review, or else excludes them.
    """
    if request.kind in OBJECT_ISSUE_KINDS:
        return resolve_object_issue(view, request)
    sample_ids = _validate_samples(view, request)["sample_id"].to_list()
    open_issues = load_open_issues(view).filter(pl.col("id").is_in(request.issues), kind=request.kind)
    if not request.issues or len(open_issues) < len(set(request.issues)):
        message = "This issue is no longer open: someone has resolved it, or has changed or excluded another copy."
        return WriteResult(conflicts=sample_ids, message=message)
    if request.action == "dismiss":
        return _dismiss_issues(view, request)
    if request.tags is not None:
        return _store_tags(view, msgspec.structs.replace(request, review=True))
    if request.label is not None:
        return _store_label(view, msgspec.structs.replace(request, review=True), request.label)
    if get_resolution(request.kind, None) != "exclude":
        raise SiftlakeError("This issue has no suggestion to accept. Open the sample, and correct it there.")
    return _skip_samples(view, msgspec.structs.replace(request, action="unusable"))


def _dismiss_issues(view: DatasetView, request: WriteRequest) -> WriteResult:
    if request.kind == SYNTHETIC_KIND:
        rows = pl.DataFrame({"sample_id": request.issues, "kind": request.kind, "action": "dismiss"})
        with begin_run(view.reader.lake, "annotate", view.dataset, {"annotator": request.annotator}, ()) as run:
            run.write("verdicts", rows)
            run_id = run.finish(RunOutcome()).run
    else:
        run_id = siftlake.clean(dismiss=request.kind, where=build_id_filter(request.issues), **view.scope).run
    if run_id is None:
        return WriteResult(unchanged=request.issues)
    summary = f"Dismissed the {request.kind.replace('_', ' ')} issue of {_describe_samples(view, request.issues)}."
    return WriteResult(run=run_id, summary=summary, changed=request.issues)


def _set_class_style(view: DatasetView, request: WriteRequest) -> WriteResult:
    name, is_new = request.label or "", request.action == "add_class"
    outcome = set_class_style(
        task=request.task, name=name, key=request.key, colour=request.colour, add=is_new, **view.scope
    )
    changed_property = "colour" if request.key is None else "key"
    summary = f"Added the class {name}." if is_new else f"Changed the {changed_property} of {name}."
    return WriteResult(run=outcome.run, summary=summary if outcome.run else "")


def _rename_class(view: DatasetView, request: WriteRequest) -> WriteResult:
    class_count = len(view.list_classes())
    outcome = siftlake.classes(rename={request.label or "": request.new_name}, **view.scope)
    is_merge = len({entry.label for entry in outcome.classes}) < class_count
    summary = f"Merged {request.label} into" if is_merge else f"Renamed {request.label} to"
    return WriteResult(run=outcome.run, summary=f"{summary} {request.new_name}." if outcome.run else "")


def _validate_samples(view: DatasetView, request: WriteRequest) -> pl.DataFrame:
    """Return the distinct `sample_id` of `request.samples`. Raise SiftlakeError if there is none, or an unknown one."""
    requested = pl.DataFrame({"sample_id": request.samples}, {"sample_id": pl.String}).unique(maintain_order=True)
    if requested.is_empty():
        raise SiftlakeError(f"The action {request.action} needs the id of at least one sample.")
    unknown = view.read_snapshot(lambda snapshot: snapshot.query_frame(UNKNOWN_SAMPLES_QUERY, requested=requested))
    if len(unknown):
        raise SiftlakeError(f"{view.dataset!r} has no sample with the id {format_names(unknown['sample_id'], 3)}.")
    return requested


def _partition_samples(
    view: DatasetView, request: WriteRequest, rows: pl.DataFrame, aspects: Iterable[str], unchanged_state: str = ""
) -> WriteResult:
    """Return a result that lists each `sample_id` of `rows` under its `effect`, or as a conflict in `aspects`.

    Its `message` explains the samples that are not in `changed`.
    """
    if request.version is None:
        raise SiftlakeError(f"The action {request.action} needs the version at which its samples were shown.")
    candidate_ids = rows.filter(pl.col("effect") != "unchanged")["sample_id"].to_list()
    conflicts = find_conflicts(view, candidate_ids, request.version, request.annotator, aspects)
    is_conflict = pl.col("sample_id").is_in(conflicts["sample_id"].implode())
    rows = rows.with_columns(effect=pl.when(is_conflict).then(pl.lit("conflicts")).otherwise("effect"))
    annotators = ", ".join(conflicts["annotator"].fill_null("an import").unique().sort())
    reasons = {
        "unchanged": unchanged_state,
        "conflicts": f"changed by {annotators} in the meantime",
        "outranked": "a review or a majority of annotators gives another label",
    }
    result = WriteResult(changed=rows.filter(effect="changed")["sample_id"].to_list())
    for effect, reason in reasons.items():
        if sample_ids := rows.filter(effect=effect)["sample_id"].to_list():
            setattr(result, effect, sample_ids)
            subject = _describe_samples(view, sample_ids)
            result.message += f" {subject} {'was' if len(sample_ids) == 1 else 'were'} not changed: {reason}."
    return result


def _describe_samples(view: DatasetView, sample_ids: Sequence[str]) -> str:
    """Return the path of a single sample, or the number of samples."""
    if len(sample_ids) != 1:
        return format_count(len(sample_ids))
    return str(view.read_snapshot(lambda snapshot: snapshot.query_value(PATH_QUERY, sample_ids[0])))


ACTIONS: dict[str, Callable[[DatasetView, WriteRequest], WriteResult]] = {
    "annotate": _annotate_samples,
    **dict.fromkeys(TAG_EDITS, _store_tags),
    **dict.fromkeys(SKIP_DESCRIPTIONS, _skip_samples),
    "queue": _queue_samples,
    "accept": _resolve_issues,
    "dismiss": _resolve_issues,
    "relabel_objects": edit_objects,
    "remove_objects": edit_objects,
    "save_subset": save_subset,
    "remove_subset": remove_subset,
    "add_class": _set_class_style,
    "edit_class": _set_class_style,
    "rename_class": _rename_class,
}
