"""Writing of boxes and masks: each is transformed to its image's upright pixels, and appended if it is new."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from msgspec.structs import astuple

from siftlake.errors import InvalidImageError
from siftlake.formats.annotations.coordinates import SizeMismatchError, transform_shapes
from siftlake.formats.annotations.mask_conversion import rasterise_shapes
from siftlake.formats.annotations.schema import AnnotationProblem, ClassInfo, ImageAnnotation, MaskAnnotation
from siftlake.lake.nested_frames import build_nested_frame
from siftlake.lake.schema import TABLES
from siftlake.lake.writing import TRUNCATED_IN_RECORD, Run
from siftlake.media.limits import PIXEL_BUDGET
from siftlake.media.mask import encode_mask, find_distinct_values
from siftlake.parallel import map_in_threads
from siftlake.pipelines.labels.deduplication import IS_REPEAT_SQL, OriginAliases, flag_new_annotations
from siftlake.pipelines.labels.image_transforms import ImageTransforms
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.progress import Progress
from siftlake.tasks import DETECT, SEGMENT

OBJECTS_PER_BATCH = 200_000
OBJECTS_PER_ROW = 10  # what a row itself counts for in a batch
# The parts of an annotation's fingerprint, as expressions on each valid `shape`. Polygons are compared as numbers.
LABELLED_BOX_SQL = """(
    coalesce(names[shape.label], shape.label),
    round(shape.x1, 2), round(shape.y1, 2), round(shape.x2, 2), round(shape.y2, 2))"""
DETAILS_SQL = (
    "coalesce(try_cast(shape.outline AS FLOAT[][])::VARCHAR, shape.outline)",
    "shape.attributes",
    "nullif(shape.iscrowd, false)",
)
ROW_COLUMNS = TABLES["annotations"] | {"clipped": pl.Int64, "turned": pl.Boolean}

type Row = dict[str, Any]


@dataclass(kw_only=True)
class GeometryCounts:
    """The outcome of storing boxes and masks."""

    images: int = 0  # images that received new boxes, or were confirmed empty
    boxes: int = 0  # valid boxes that were stored
    empty: int = 0  # images that were confirmed to have no object
    masks: int = 0  # masks that were stored
    unchanged: int = 0  # annotations that were imported before
    outranked: int = 0  # annotations that a review or a later annotation overrides
    clipped: int = 0  # boxes that extended beyond their image
    flagged: int = 0  # invalid boxes; see the `bad_box` issues
    turned: int = 0  # annotations made on the unrotated pixels of an image with an EXIF orientation
    problems: list[AnnotationProblem] = field(default_factory=list, metadata=TRUNCATED_IN_RECORD)  # skipped items


@dataclass
class AnnotationWriter:
    """Appends annotations to `run`, and adds the outcome to `counts`."""

    run: Run
    provenance: LabelProvenance
    counts: GeometryCounts
    skip_repeats: bool = True  # the items come from a file, which may repeat stored annotations
    aliases: OriginAliases = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._snapshot = self.run.get_snapshot()
        self._used_classes: set[tuple[str | None, str, str]] = set()  # label set, task, label

    def get_used_classes(self) -> list[ClassInfo]:
        """Return the classes of the valid boxes and masks so far, sorted by label."""
        used_classes = sorted(self._used_classes, key=lambda entry: entry[2])
        return [ClassInfo(task, label, label_set=label_set) for label_set, task, label in used_classes]

    def write_annotations(self, items: list[ImageAnnotation], progress: Progress) -> None:
        """Store `items`, each of which has a `sample_id` and either `shapes` or a `mask`."""
        if not items:
            return
        self._transforms = ImageTransforms(self._snapshot)
        self._transforms.correct_declared_sizes(items)
        may_repeat_stored = self.skip_repeats and self._snapshot.query_value("SELECT count(*) FROM _annotated")
        may_conflict = len({(item.sample_id, item.label_set, item.mask is None) for item in items}) < len(items)
        fingerprint_batches = []
        processed_count = 0
        for batch in self._iterate_batches(items):
            rows = self.provenance.add_to_rows(build_nested_frame(batch, ROW_COLUMNS))
            if may_repeat_stored or may_conflict:
                rows, fingerprints = self._drop_repeats(rows)
                fingerprint_batches.append(fingerprints.filter("usable"))
            self.run.write("annotations", rows, in_order=True)
            self._update_counts(rows, len(batch))
            processed_count += len(batch)
            progress("Storing annotations", processed_count, len(items))
        if fingerprint_batches:
            self.counts.outranked = self._count_outranked(pl.concat(fingerprint_batches))

    def _drop_repeats(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the new rows, and the fingerprints of all `rows`."""
        incoming_query = f"{_build_fingerprint_query('batch')} ORDER BY position"
        incoming = self._snapshot.query_frame(incoming_query, batch=rows.with_row_index("position"))
        stored_query = _build_fingerprint_query("(FROM _annotations SEMI JOIN incoming USING (sample_id))")
        is_new = flag_new_annotations(self._snapshot, stored_query, incoming, may_be_export=True, aliases=self.aliases)
        return rows.filter(is_new), incoming

    def _count_outranked(self, incoming: pl.DataFrame) -> int:
        current_rows = "(FROM _every_annotation SEMI JOIN incoming USING (sample_id) WHERE current)"
        stored_query = _build_fingerprint_query(current_rows)
        query = f"SELECT count(*) FROM incoming ANTI JOIN ({stored_query}) stored ON {IS_REPEAT_SQL}"
        return int(self.run.get_snapshot().query_frame(query, incoming=incoming).item())

    def _iterate_batches(self, items: list[ImageAnnotation]) -> Iterator[list[Row]]:
        has_masks = any(item.mask or item.rasterisation for item in items)
        rows = map_in_threads(self._build_row, items, chunk_size=8) if has_masks else map(self._build_row, items)
        batch = []
        object_count = 0
        for item, row in zip(items, rows, strict=True):
            if isinstance(row, AnnotationProblem):
                self.counts.problems.append(row)
                continue
            self._used_classes.update((item.label_set, row["task"], label) for label in row.pop("classes"))
            batch.append(row)
            object_count += OBJECTS_PER_ROW + len(item.shapes or ())
            if object_count >= OBJECTS_PER_BATCH:
                yield batch
                batch = []
                object_count = 0
        if batch:
            yield batch

    def _build_row(self, item: ImageAnnotation) -> Row | AnnotationProblem:
        row = {name: getattr(item, name) for name in ("sample_id", "label_set", "annotator", "source", "native")}
        try:
            columns = self._store_mask(item, item.mask) if item.mask else self._convert_shapes(item)
        except (SizeMismatchError, InvalidImageError) as error:
            return AnnotationProblem(item.file, item.name, str(error))
        return row | columns | {"origin": item.file}

    def _convert_shapes(self, item: ImageAnnotation) -> Row:
        """Transform `item.shapes` in place. Return their columns, or those of a mask if they are to be rasterised."""
        transform = self._transforms.create_transform(item, (item.width, item.height), item.is_relative)
        shapes = item.shapes or []
        clipped_count = transform_shapes(item, transform)
        if item.rasterisation:
            if fault := next((shape.fault for shape in shapes if shape.fault), None):
                raise SizeMismatchError(f"a region of its mask cannot be used: {fault}")
            item.width, item.height = transform.width, transform.height
            return self._store_mask(item, rasterise_shapes(shapes, (item.width, item.height), item.rasterisation))
        labels = {shape.label for shape in shapes if not shape.fault}
        return {
            "task": DETECT,
            "usable": bool(labels or not shapes),
            "objects": list(map(astuple, shapes)),
            "classes": labels,
            "clipped": clipped_count,
            "turned": transform.orientation != 1,
        }

    def _store_mask(self, item: ImageAnnotation, mask: MaskAnnotation) -> Row:
        """Store the upright mask file in the lake, and return its columns."""
        PIXEL_BUDGET.reserve(math.prod(self._transforms.get_size(item)))
        values = mask.load()
        transform = self._transforms.create_transform(item, (values.shape[1], values.shape[0]))
        legend = [(value, mask.legend[value]) for value in find_distinct_values(values)]
        return {
            "task": SEGMENT,
            "usable": True,
            "mask": self.run.lake.store_mask(encode_mask(transform.transform_pixels(values), mask.colours)),
            "legend": legend,
            "classes": {label for _, label in legend},
            "clipped": 0,
            "turned": transform.orientation != 1,
        }

    def _update_counts(self, written_rows: pl.DataFrame, batch_size: int) -> None:
        objects = pl.col("objects")
        invalid_count = objects.list.eval(pl.element().struct.field("fault").is_not_null()).list.sum().sum()
        totals = written_rows.select(
            images=(objects.is_not_null() & pl.col("usable")).sum(),
            boxes=objects.list.len().sum() - invalid_count,
            empty=(objects.list.len() == 0).sum(),
            masks=pl.col("mask").count(),
            unchanged=batch_size - pl.len(),
            clipped=pl.col("clipped").sum(),
            flagged=invalid_count,
            turned=pl.col("turned").sum(),
        )
        for name, count in totals.row(0, named=True).items():
            setattr(self.counts, name, getattr(self.counts, name) + count)


def _build_fingerprint_query(table: str) -> str:
    """Return a query for the rows of `table` with a `fingerprint` instead of their `objects`."""

    def map_valid_shapes(expression: str) -> str:
        return f"list_transform(valid_shapes, lambda shape: {expression})"

    legend = "list_transform(legend, lambda entry: (entry.value, coalesce(names[entry.label], entry.label)))"
    detail_lists = [*map(map_valid_shapes, DETAILS_SQL), "list_transform(objects, lambda shape: shape.fault)"]
    detail_hashes = ", ".join(f"if(list_count({values}) > 0, hash({values}), 0)" for values in detail_lists)
    return f"""
        SELECT annotation_rows.* EXCLUDE (objects, valid_shapes),
               [hash(mask, {legend}, {map_valid_shapes(LABELLED_BOX_SQL)}), {detail_hashes}] AS fingerprint
        FROM (
            SELECT *, list_filter(objects, lambda shape: shape.fault IS NULL) AS valid_shapes FROM {table}
        ) annotation_rows LEFT JOIN _name_maps USING (label_set)"""
