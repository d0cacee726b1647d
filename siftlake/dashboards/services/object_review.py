"""Review of the issues of single boxes and mask regions."""

from contextlib import suppress
from typing import Any

import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView, SamplePreview
from siftlake.dashboards.services.object_table import load_object_previews, load_object_table
from siftlake.errors import SiftlakeError
from siftlake.lake.schema import BOX_COLUMNS
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.object_index import create_object_neighbour_finder

RELATED_OBJECT_COUNT = 5
OBJECT_ISSUES_QUERY = """
    SELECT issue_id AS id, * EXCLUDE (issue_id, label_set) FROM object_issues
    WHERE label_set = ? AND status NOT IN ('dismissed', 'answered', 'excluded') ORDER BY score DESC, issue_id"""


def load_object_issues(view: DatasetView) -> pl.DataFrame:
    """Return the unresolved rows of the view `object_issues`, highest score first. `id` is the issue's id."""
    return view.query_frame(OBJECT_ISSUES_QUERY)


def build_object_items(view: DatasetView, issues: pl.DataFrame, mask_side: int) -> list[dict[str, Any]]:
    """Return a review item, as `build_review_items` describes it, for each of the rows `issues`.

    `annotated` is the object's shape now, and `suggested` its shape after accepting. Either is None if there is no such
    object. `related` has the nearest objects of one whose class is in doubt.
    """
    previews = view.load_previews(issues["sample_id"].unique().sort().to_list(), mask_side)
    previews_by_id = {preview["id"]: preview for preview in previews}
    related = _load_similar_objects(view, issues.filter(kind="wrong_class")["object_id"].to_list())
    return [
        {name: issue[name] for name in ("id", "kind", "task", "score", "status", "model")}
        | {
            "resolution": "correct",
            "issues": [issue["id"]],
            "candidates": [previews_by_id[issue["sample_id"]]],
            "annotated": _extract_shape(issue, ""),
            "suggested": _extract_shape(issue, "suggested_"),
            "related": related.get(issue["object_id"], []),
        }
        for issue in issues.iter_rows(named=True)
        if issue["sample_id"] in previews_by_id
    ]


def _extract_shape(issue: dict[str, Any], prefix: str) -> dict[str, Any] | None:
    """Return the shape in the columns with `prefix`. The shapes of a mask's issue are both its wrong pixels."""
    if issue["region"]:
        return {name: issue[name] for name in BOX_COLUMNS} | {
            "label": issue[f"{prefix}label"],
            "outline": issue["region"],
        }
    if issue[f"{prefix}x1"] is None:
        return None
    return {name: issue[prefix + name] for name in ("label", *BOX_COLUMNS)}


def _load_similar_objects(view: DatasetView, object_ids: list[str]) -> dict[str, list[SamplePreview]]:
    """Return the previews of the nearest objects in the view's label set, for each of `object_ids` with a vector."""
    if not object_ids:
        return {}
    table = load_object_table(view)

    def search_index(snapshot: Snapshot) -> dict[str, list[str]]:
        neighbour_ids = {}
        with suppress(SiftlakeError):
            find_neighbours = create_object_neighbour_finder(snapshot, table["id"])
            for object_id in object_ids:
                with suppress(SiftlakeError):
                    neighbour_ids[object_id] = find_neighbours(object_id, RELATED_OBJECT_COUNT)["object_id"].to_list()
        return neighbour_ids

    neighbour_ids = view.reader.read_snapshot(view.dataset, search_index, "vector search")
    previews = load_object_previews(view, table, [other_id for ids in neighbour_ids.values() for other_id in ids])
    previews_by_id = {preview["id"]: preview for preview in previews}
    return {object_id: [previews_by_id[other_id] for other_id in ids] for object_id, ids in neighbour_ids.items()}
