"""Loading a data set's classes, and its current labels, tags, boxes and masks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from siftlake.formats.annotations.schema import ClassInfo, ImageAnnotation, MaskAnnotation, Shape
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.media.files import read_original
from siftlake.media.mask import MaskValues, decode_mask

ImageFile = tuple[str, str]  # an image file's URI and content hash

# The fields of ClassInfo, in order.
CLASS_SCHEMA = {
    "task": pl.String,
    "label": pl.String,
    "value": pl.Int64,
    "colour": pl.Int64,
    "native": pl.String,
    "label_set": pl.String,
}


def load_classes(snapshot: Snapshot, label_set: str | None) -> list[ClassInfo]:
    """Return the classes of `label_set`, or of every label set if it is None, ordered by task and class id."""
    rows = snapshot.query_frame(
        """
        SELECT task, label, value, colour, native, label_set FROM _classes
        WHERE live AND label_set = coalesce(?, label_set) ORDER BY label_set, task, class_id""",
        label_set,
    )
    return [ClassInfo(*row) for row in rows.iter_rows()]


def declare_classes(run: Run, classes: list[ClassInfo], label_set: str) -> None:
    """Append, in order, the `classes` that the data set lacks. `label_set` is the default for those without one."""
    if not classes:
        return
    key = ["label_set", "task", "label"]
    rows = pl.DataFrame(list(map(msgspec.structs.astuple, classes)), CLASS_SCHEMA, orient="row")
    rows = rows.with_columns(pl.col("label_set").fill_null(label_set), dataset=pl.lit(run.record.dataset))
    rows = rows.unique(key, keep="first", maintain_order=True)
    query = "SELECT label_set, task, label FROM _class_lists WHERE _in_scope(dataset)"
    new_rows = rows.join(run.get_snapshot().query_frame(query), on=key, how="anti", maintain_order="left")
    run.write("class_lists", new_rows, in_order=True)


def load_class_map(snapshot: Snapshot, label_set: str) -> dict[str, str]:
    """Return the mapping from the stored names of renamed classes to their current names."""
    return dict(snapshot.query_frame("SELECT label, becomes FROM _renames WHERE label_set = ?", label_set).iter_rows())


def load_annotations(
    snapshot: Snapshot, ids: pl.Series, label_set: str, accepted: bool = False
) -> tuple[list[ImageAnnotation], dict[str, ImageFile]]:
    """Return an annotation for each of the distinct sample `ids`, in order, and each sample's image file by id.

    An annotation is named by its sample's path. Labels accepted from a model are included only if `accepted`.
    """
    requested = ids.to_frame("sample_id").with_row_index("position")
    samples = snapshot.query_frame(
        """
        SELECT id, path, width, height, split, meta, label, uri, content_hash
        FROM requested JOIN samples ON id = sample_id
        LEFT JOIN (FROM _class_labels WHERE label_set = ? AND (source <> 'model' OR ?)) USING (sample_id)
        ORDER BY position""",
        label_set,
        accepted,
        requested=requested,
    )
    annotations: dict[str, ImageAnnotation] = {}
    originals: dict[str, ImageFile] = {}
    for sample_id, path, width, height, split, meta, label, uri, content_hash in samples.iter_rows():
        annotations[sample_id] = ImageAnnotation(
            path, sample_id=sample_id, width=width, height=height, split=split, meta=meta, label=label
        )
        originals[sample_id] = uri, content_hash
    for sample_id, objects, mask_uri, legend, native in _iterate_spatial_annotations(snapshot, requested, label_set):
        annotation = annotations[sample_id]
        if mask_uri:
            labels_by_value = {entry["value"]: entry["label"] for entry in legend}
            annotation.mask = MaskAnnotation(partial(load_mask, mask_uri), labels_by_value)
        else:
            annotation.shapes = [shape for shape in msgspec.convert(objects, list[Shape]) if not shape.fault]
            annotation.native = native
    for sample_id, object_index, attributes in _load_tracked_attributes(snapshot, requested, label_set).iter_rows():
        (annotations[sample_id].shapes or [])[object_index].attributes = attributes
    for sample_id, tags, suspect_tags in _load_tags(snapshot, requested, label_set).iter_rows():
        annotations[sample_id].tags, annotations[sample_id].suspect_tags = tags, tuple(suspect_tags)
    return list(annotations.values()), originals


def load_mask(uri: str) -> MaskValues:
    """Return the pixel values, with shape (height, width), of the content-addressed mask file at `uri`."""
    return decode_mask(read_original(uri, Path(uri).stem)).values


def _load_tracked_attributes(snapshot: Snapshot, requested: pl.DataFrame, label_set: str) -> pl.DataFrame:
    """Return the attributes of each object whose track `propose` assigned, with its index among the valid objects."""
    if not snapshot.list_writes("object_tracks"):
        return pl.DataFrame()
    query = """
        SELECT sample_id, row_number() OVER (PARTITION BY sample_id ORDER BY object_index) - 1, attributes
        FROM _tracked_objects SEMI JOIN requested USING (sample_id) SEMI JOIN _object_tracks USING (sample_id)
        WHERE fault IS NULL AND label_set = ?"""
    return snapshot.query_frame(query, label_set, requested=requested)


def _load_tags(snapshot: Snapshot, requested: pl.DataFrame, label_set: str) -> pl.DataFrame:
    query = """
        SELECT sample_id, tags, suspect_tags FROM _tag_sets SEMI JOIN requested USING (sample_id) WHERE label_set = ?"""
    return snapshot.query_frame(query, label_set, requested=requested)


def _iterate_spatial_annotations(
    snapshot: Snapshot, requested: pl.DataFrame, label_set: str
) -> Iterator[tuple[Any, ...]]:
    query = """
        SELECT sample_id, objects, _in_lake(mask), legend, native FROM _renamed_annotations
        SEMI JOIN requested USING (sample_id) WHERE current AND usable AND task <> 'tag' AND label_set = ?"""
    for batch in snapshot.query_batches(query, label_set, requested=requested):
        yield from batch.iter_rows()
