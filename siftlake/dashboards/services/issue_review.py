"""Review of open issues: the decisions to offer, and the samples to show with each."""

from typing import Any

import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView, SamplePreview
from siftlake.dashboards.services.labelling_queue import load_predicted_boxes
from siftlake.dashboards.services.object_review import build_object_items, load_object_issues
from siftlake.dashboards.services.similarity import find_similar_samples
from siftlake.lake.schema import TAG_ISSUE_KIND
from siftlake.lake.views.tags import parse_tags, rename_tags
from siftlake.pipelines.curation.issue_store import ISSUE_KINDS, LABEL_ISSUE_KINDS, OBJECT_ISSUE_KINDS

RELATED_SAMPLE_COUNT = 4
SYNTHETIC_KIND = "synthetic"  # a fill that training uses is reviewed like an issue of this kind
REVIEW_KINDS = (*OBJECT_ISSUE_KINDS, *ISSUE_KINDS, "bad_box", SYNTHETIC_KIND)
MAX_ISSUES_PER_ITEM = 5
MAX_ITEM_COUNT = 240
CANVAS_MASK_SIDE = 1024
ISSUES_QUERY = f"""
    SELECT DISTINCT ON (issue.sample_id, kind) issue.sample_id AS id, kind, score, suggestion, other_id,
           if(kind IN {LABEL_ISSUE_KINDS}, classes.label, NULL) AS new_label,
           {rename_tags(parse_tags(f"if(kind = '{TAG_ISSUE_KIND}', suggestion, NULL)"))} AS new_tags
    FROM _unresolved issue LEFT JOIN (SELECT names FROM _name_maps WHERE label_set = $1) ON true
    LEFT JOIN (SELECT label FROM _classes WHERE task = 'classify' AND label_set = $1) classes
    ON classes.label = coalesce(names[suggestion], suggestion)
    WHERE coalesce(issue.label_set = $1, true) AND issue_id IS NULL ORDER BY score DESC, issue.sample_id"""
UNREVIEWED_FILLS_QUERY = f"""
    SELECT id, '{SYNTHETIC_KIND}' AS kind, sources FROM fills JOIN samples ON id = sample_id
    ANTI JOIN (FROM _verdicts WHERE kind = '{SYNTHETIC_KIND}') USING (sample_id)
    WHERE label_set = ? AND split = 'train' ORDER BY path"""


def load_open_issues(view: DatasetView) -> pl.DataFrame:
    """Return the samples' open issues, highest score first. `new_label` is the class that accepting assigns, if any."""
    issues = view.query_frame(ISSUES_QUERY)
    return pl.concat([issues, view.query_frame(UNREVIEWED_FILLS_QUERY)], how="diagonal_relaxed")


def load_review_page(view: DatasetView, kind: str, count: int) -> dict[str, Any]:
    """Return the open issue `counts` by kind, and the first `count` review `items` of `kind`.

    If `kind` is empty, the first kind with an open issue is used.
    """
    issues, object_issues = load_open_issues(view), load_object_issues(view)
    counts = dict(pl.concat([issues["kind"], object_issues["kind"]]).value_counts().iter_rows())
    counts = {name: counts[name] for name in REVIEW_KINDS if name in counts}
    kind = kind or next(iter(counts), "")
    count = min(count, MAX_ITEM_COUNT)
    if kind in OBJECT_ISSUE_KINDS:
        items = build_object_items(view, object_issues.filter(kind=kind).head(count), CANVAS_MASK_SIDE)
    else:
        items = build_review_items(view, issues.filter(kind=kind), count)
    return {"kind": kind, "counts": counts, "items": items, "version": view.version}


def build_review_items(view: DatasetView, issues: pl.DataFrame, count: int) -> list[dict[str, Any]]:
    """Return up to `count` items for `issues`, which are of one kind. An item is one decision.

    It has the columns of its first issue, its `resolution`, the ids of the samples whose `issues` it resolves, the
    previews of the `candidates` that it can change, and those of `related` samples: sources or nearest neighbours.
    `predicted_boxes` are those of a detector that disagrees.
    """
    items = _group_issues(issues, count)
    related_ids = {item["id"]: item["sources"] for item in items if item["sources"]}
    if unpaired_ids := [item["id"] for item in items if not (item["other_id"] or item["sources"])]:
        is_label_issue = items[0]["kind"] in LABEL_ISSUE_KINDS
        label_column = "tags" if items[0]["kind"] == TAG_ISSUE_KIND else "label"
        neighbour_ids = view.load_table().drop_nulls(label_column)["id"] if is_label_issue else None
        related_ids |= find_similar_samples(view, unpaired_ids, RELATED_SAMPLE_COUNT, neighbour_ids)
    previews = view.load_previews([sample_id for sample_ids in related_ids.values() for sample_id in sample_ids])
    previews += view.load_previews([sample_id for item in items for sample_id in item["candidates"]], CANVAS_MASK_SIDE)
    previews_by_id = {preview["id"]: preview for preview in previews}
    disagreements = issues.filter(pl.col("id").is_in(list(previews_by_id)), kind="model_disagrees")
    predicted_boxes = load_predicted_boxes(view, disagreements) if len(disagreements) else {}

    def get_previews(sample_ids: list[str]) -> list[SamplePreview]:
        return [previews_by_id[sample_id] for sample_id in sample_ids if sample_id in previews_by_id]

    return [
        item
        | {
            "resolution": get_resolution(item["kind"], item["new_label"]),
            "candidates": get_previews(item["candidates"]),
            "predicted_boxes": predicted_boxes.get(item["id"], []),
            "related": get_previews(related_ids.get(item["id"], [])),
        }
        for item in items
    ]


def get_resolution(kind: str, new_label: str | None) -> str:
    """Return how an issue is accepted: `unify` the labels of copies, `relabel`, `retag`, `edit` or `exclude`."""
    if kind == TAG_ISSUE_KIND:
        return "retag"
    if kind == "label_conflict":
        return "unify"
    if new_label:
        return "relabel"
    return "edit" if kind in (*LABEL_ISSUE_KINDS, "bad_box") else "exclude"


def _group_issues(issues: pl.DataFrame, count: int) -> list[dict[str, Any]]:
    """Return the first `count` groups of `issues` that one decision resolves, with `issues` and `candidates` as ids.

    A label conflict is stored once for each copy, and each duplicate refers to the copy that the audit would keep.
    """
    items: list[dict[str, Any]] = []
    while len(issues) and len(items) < count:
        first = issues.row(0, named=True)
        pair = [first["id"], first["other_id"]]
        if first["kind"] == "label_conflict":
            is_member = pl.col("id").is_in(pair) | pl.col("other_id").is_in(pair)
        elif first["kind"] in ("duplicate", "near_duplicate"):
            is_member = pl.col("other_id") == first["other_id"]
        else:
            is_member = pl.col("id") == first["id"]
        members = issues.filter(is_member).head(MAX_ISSUES_PER_ITEM)
        issue_ids = members["id"].to_list()
        candidate_ids = list(dict.fromkeys([*issue_ids, *members["other_id"].drop_nulls()]))
        items.append(first | {"issues": issue_ids, "candidates": candidate_ids})
        issues = issues.filter(~pl.col("id").is_in(issue_ids))
    return items
