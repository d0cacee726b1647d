"""`report`: write one self-contained HTML page about the current state of a data set."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import polars as pl

from siftlake import defaults
from siftlake.arrays import get_evenly_spaced_indices
from siftlake.commands.curation import ReportOptions
from siftlake.commands.definition import define_command
from siftlake.formats.annotations import geometry, mask_conversion
from siftlake.formats.annotations.schema import VOID, ImageAnnotation
from siftlake.lake.runs import RunRecord, filter_completed_runs, get_table_versions, read_runs
from siftlake.lake.schema import TAG_ISSUE_KIND
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake, LakeLike, make_safe_file_name
from siftlake.lake.writing import DatasetOutcome, begin_run
from siftlake.pipelines.curation.issue_store import OBJECT_ISSUE_KINDS
from siftlake.pipelines.datasets.annotation_loading import load_annotations
from siftlake.pipelines.datasets.dataset_scope import (
    HOLDOUT_SPLITS,
    POOL_TABLES,
    encode_categories,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.datasets.embedding_pool import load_pool
from siftlake.pipelines.datasets.html import load_thumbnail_uris, render_template
from siftlake.pipelines.datasets.tag_loading import attach_tags, parse_tags
from siftlake.pipelines.models.current_model import describe_current_models, load_held_out_predictions
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES, describe_too_few_samples
from siftlake.tasks import CLASSIFY
from siftlake.training.metrics.base import compute_wilson_interval
from siftlake.training.metrics.classification import compute_macro_f1

INPUT_TABLES = (*POOL_TABLES, "issues", "object_issues", "picks", "models", "outputs", "rejects")
# The maximum number of items that each section displays.
DISPLAY_LIMITS = {"previews": 12, "issues": 24, "groups": 18, "members": 6, "queue": 200, "classes": 40, "rejects": 20}
PREVIEW_SIDE = 320  # pixels; outlines are traced at about this resolution
MAX_MAP_POINTS = 1000
MAP_GRID = (14, 11)  # columns and rows of thumbnails

TemplateValues = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReportResult(DatasetOutcome):
    """The result of `report`."""

    path: str  # the path of the HTML file
    decisions: dict[str, str] = field(default_factory=dict)  # task -> which model is current, and why


@define_command(ReportOptions)
def report(lake: LakeLike, options: ReportOptions) -> ReportResult:
    """Write the data set's HTML report to the lake's `reports` directory, unless the existing one is up to date.

    It shows the class balance, model scores, an embedding map, the issues that `audit` found, and the next batch.
    """
    lake, dataset = open_dataset(lake, options.dataset)
    label_set = options.label_set
    title = dataset if label_set == defaults.LABEL_SET else f"{dataset} {label_set}"
    path = lake.root / "reports" / f"{make_safe_file_name(title)}.html"
    audit_run = _find_latest_audit(lake, dataset, label_set)
    settings = {"label_set": label_set, "audit": audit_run and audit_run.id}
    with begin_run(lake, "report", dataset, settings, INPUT_TABLES, options.progress) as run:
        decisions = describe_current_models(run.get_snapshot(), label_set)
        result = ReportResult(dataset=dataset, path=str(path), decisions=decisions)
        if run.find_reusable_outcome(ReportResult) and path.exists():
            return result
        options.progress("Writing the report", 0, 0)
        lake.store_file(path, _render_report(run.get_snapshot(), label_set, audit_run, decisions).encode())
        return run.finish(result, even_if_empty=True)


def _find_latest_audit(lake: Lake, dataset: str, label_set: str) -> RunRecord | None:
    audit_runs = filter_completed_runs(read_runs(lake), "audit", dataset)
    return next((run for run in reversed(audit_runs) if run.settings.get("label_set") == label_set), None)


def _render_report(snapshot: Snapshot, label_set: str, audit_run: RunRecord | None, decisions: dict[str, str]) -> str:
    samples = load_samples(snapshot, label_set)
    sample_details = samples.select("id", "path", "content_hash", "label", "split")
    queue = snapshot.query_frame(
        "SELECT sample_id AS id, reason FROM _pending_picks WHERE label_set = ? ORDER BY round, rank", label_set
    )
    class_counts = snapshot.query_frame(
        """
        SELECT label, count(DISTINCT sample_id) AS sample_count FROM _class_uses WHERE label_set = ?
        GROUP BY label ORDER BY sample_count DESC, label""",
        label_set,
    )
    values = {
        "dataset": snapshot.dataset,
        "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "sample_count": len(samples),
        "labelled_count": (samples["label"].is_not_null() | samples["annotated"] | samples["tagged"]).sum(),
        "split_counts": samples["split"].drop_nulls().value_counts(sort=True).rows(),
        "class_counts": class_counts.rows(),
        "previews": _build_annotation_previews(snapshot, samples, label_set),
        "decisions": decisions,
        "classifier": _score_classifier(snapshot, label_set) if CLASSIFY in decisions else None,
        "audit": audit_run and audit_run.outcome,
        "is_audit_stale": audit_run and _is_audit_stale(snapshot, audit_run),
        **_build_issue_sections(snapshot, sample_details, label_set),
        "queue_length": len(queue),
        "queue": queue.head(DISPLAY_LIMITS["queue"]).join(sample_details, on="id", maintain_order="left").to_dicts(),
        "embedding_map": _build_embedding_map(snapshot, samples),
        "rejects": snapshot.query_frame("SELECT uri, reason FROM rejects ORDER BY uri").rows(),
        "limits": DISPLAY_LIMITS,
        "min_scored_samples": MIN_SCORED_SAMPLES,
        "describe_too_few_samples": describe_too_few_samples,
    }
    thumbnails = load_thumbnail_uris(snapshot, set(_list_content_hashes(values)))
    return render_template("report.html", values | {"thumbnails": thumbnails})


def _is_audit_stale(snapshot: Snapshot, audit_run: RunRecord) -> bool:
    """Return whether the audit covered only some samples, or a table has changed since."""
    table_versions = get_table_versions(snapshot.runs, snapshot.dataset, POOL_TABLES)
    return bool(audit_run.settings["where"]) or not table_versions.items() <= audit_run.inputs.items()


def _build_issue_sections(snapshot: Snapshot, sample_details: pl.DataFrame, label_set: str) -> TemplateValues:
    issues = snapshot.query_frame(
        "SELECT * FROM _unresolved WHERE coalesce(label_set = ?, true) ORDER BY score DESC, sample_id", label_set
    )
    issues = issues.join(sample_details, left_on="sample_id", right_on="id", maintain_order="left")
    query = """
        SELECT sample_id, kind, score, suggestion, width AS image_width, height AS image_height, x1, y1, x2, y2,
               suggested_x1, suggested_y1, suggested_x2, suggested_y2
        FROM object_issues JOIN _present ON id = sample_id
        WHERE label_set = ? AND status NOT IN ('dismissed', 'answered', 'excluded')
        ORDER BY score DESC, issue_id LIMIT ?"""
    object_issues = snapshot.query_frame(query, label_set, DISPLAY_LIMITS["issues"])
    return {
        "count_issues": lambda *kinds: issues["kind"].is_in(kinds).sum(),
        "issues": {kind: rows.head(DISPLAY_LIMITS["issues"]).to_dicts() for (kind,), rows in issues.group_by("kind")},
        "object_issue_kinds": OBJECT_ISSUE_KINDS,
        "object_issues": object_issues.join(
            sample_details, left_on="sample_id", right_on="id", maintain_order="left"
        ).to_dicts(),
        "tag_changes": _list_tag_changes(snapshot, issues.filter(kind=TAG_ISSUE_KIND), label_set),
        "duplicate_groups": _group_related_samples(issues, sample_details, ("duplicate", "near_duplicate")),
        "conflict_groups": _group_related_samples(issues, sample_details, ("label_conflict",)),
        "leak_groups": _group_related_samples(issues, sample_details, ("leak",)),
    }


def _list_tag_changes(snapshot: Snapshot, issues: pl.DataFrame, label_set: str) -> dict[str, dict[str, list[str]]]:
    """Return, by sample id, the tags that each displayed one of `issues` suggests to `add` and to `remove`."""
    if issues.is_empty():
        return {}
    rows = attach_tags(snapshot, issues.head(DISPLAY_LIMITS["issues"]).select("suggestion", id="sample_id"), label_set)
    tags, suggested_tags = pl.col("tags").fill_null([]), pl.lit(parse_tags(rows["suggestion"]))
    changes = rows.select(
        "id", add=suggested_tags.list.set_difference(tags), remove=tags.list.set_difference(suggested_tags)
    )
    return changes.rows_by_key("id", named=True, unique=True)


def _group_related_samples(
    issues: pl.DataFrame, sample_details: pl.DataFrame, kinds: tuple[str, ...]
) -> list[list[TemplateValues]]:
    """Return the connected components of the sample pairs in issues of `kinds`, most similar first."""
    from scipy.cluster.hierarchy import DisjointSet  # defers SciPy

    pairs = issues.filter(pl.col("kind").is_in(kinds)).select("other_id", "sample_id").rows()
    components = DisjointSet(sample_id for pair in pairs for sample_id in pair)
    for pair in pairs:
        components.merge(*pair)
    return [
        sample_details.filter(pl.col("id").is_in(list(sample_ids))).to_dicts()
        for sample_ids in components.subsets()[: DISPLAY_LIMITS["groups"]]
    ]


def _score_classifier(snapshot: Snapshot, label_set: str) -> TemplateValues:
    """Score the current classifier's stored predictions against the current labels, splits and groups."""
    held_out = load_held_out_predictions(snapshot, label_set)
    unexposed = held_out.filter(~pl.col("exposed"))
    scores = {}
    for split in HOLDOUT_SPLITS:
        rows = unexposed.filter(split=split).drop_nulls("predicted")
        if rows.is_empty():
            continue
        targets, predictions = encode_categories(pl.concat([rows["label"], rows["predicted"]])).reshape(2, -1)
        accuracy = float((targets == predictions).mean())
        scores[split] = {
            "sample_count": len(rows),
            "accuracy": accuracy,
            "interval": compute_wilson_interval(accuracy, rows["group_id"].n_unique()),
            "macro_f1": compute_macro_f1(targets, predictions),
            "majority_baseline": rows["is_commonest"].mean(),
        }
    return {
        "scores": scores,
        "exposed_count": len(held_out) - len(unexposed),
        "unpredicted_count": unexposed["predicted"].null_count(),
    }


def _build_annotation_previews(snapshot: Snapshot, samples: pl.DataFrame, label_set: str) -> list[TemplateValues]:
    """Return a few samples with their boxes or mask, so that users can see that these align with the images."""
    annotated_ids = samples.filter("annotated")["id"]
    if annotated_ids.is_empty():
        return []
    preview_ids = annotated_ids[get_evenly_spaced_indices(len(annotated_ids), DISPLAY_LIMITS["previews"])]
    annotations, originals = load_annotations(snapshot, preview_ids, label_set)
    return [
        {
            "path": annotation.name,
            "content_hash": originals[str(annotation.sample_id)][1],
            "annotation": annotation,
            "svg_paths": list(_trace_svg_paths(annotation)),
        }
        for annotation in annotations
    ]


def _trace_svg_paths(annotation: ImageAnnotation) -> Iterator[tuple[str, str]]:
    """Yield the class and SVG path data of each mask region and each shape's outline."""
    mask_shapes = mask_conversion.extract_mask_shapes(annotation.mask, VOID) if annotation.mask else []
    for shape in mask_shapes + (annotation.shapes or []):
        if shape.outline:
            outline = geometry.parse_outline(shape.outline)
            pixels = geometry.rasterise_outline(outline, annotation.width, annotation.height)
            stride = math.ceil(max(pixels.shape) / PREVIEW_SIDE)
            contours = geometry.trace_contours(pixels[::stride, ::stride], holes=True)
            subpaths = (" ".join(f"{stride * coordinate:g}" for coordinate in contour) for contour in contours)
            yield shape.label, "".join(f"M{subpath}z" for subpath in subpaths)


def _build_embedding_map(snapshot: Snapshot, samples: pl.DataFrame) -> TemplateValues | None:
    """Return t-SNE points and a grid of representative images, or None if too few samples have an embedding."""
    from siftlake.curation.projection_2d import MIN_POINTS, find_grid_representatives, project_tsne

    pool = load_pool(snapshot, samples.sort("id")[get_evenly_spaced_indices(len(samples), MAX_MAP_POINTS)])
    if pool is None or len(pool.samples) < MIN_POINTS:
        return None
    coordinates = project_tsne(pool.vectors, defaults.SEED)
    tile_indices, cells = find_grid_representatives(coordinates, *MAP_GRID)
    points = pool.samples.select("path", "label", x=coordinates[:, 0], y=coordinates[:, 1])
    tiles = pool.samples[tile_indices].select("path", "label", "content_hash", column=cells[:, 0], row=cells[:, 1])
    return {
        "encoder": pool.encoder,
        "points": points.sort("label", nulls_last=False).rows(),  # labelled points are drawn on top
        "tiles": tiles.to_dicts(),
        "grid": MAP_GRID,
    }


def _list_content_hashes(value: object) -> Iterator[str]:
    """Yield the content hash of each sample that is nested anywhere in the template's values."""
    if isinstance(value, dict) and "content_hash" in value and "path" in value:
        yield value["content_hash"]
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _list_content_hashes(child)
