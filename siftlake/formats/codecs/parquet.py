"""Reads Siftlake's own Parquet export, the only format with every annotator's labels in every label set."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct

from siftlake.errors import InvalidImageError
from siftlake.formats.annotations.documents import Document
from siftlake.formats.annotations.schema import ClassInfo, ImageAnnotation, MaskAnnotation, Shape, decode_json
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.paths.listing import SPLITS
from siftlake.media.files import read_and_hash_file
from siftlake.media.mask import MaskValues, decode_mask, find_distinct_values
from siftlake.tasks import ANNOTATION_TASK_SPECS

SAMPLES_FILE = "samples.parquet"
LABELS_FILE = "labels.parquet"
CLASSES_FILE = "classes.parquet"
# Parquet is compressed, so a file's size does not bound the memory for its rows.
MAX_RECORD_COUNT = 2_000_000  # rows and objects in one table
MAX_DECODED_BYTES = 512 * 2**20  # of one table
ROWS_PER_BATCH = 1024


class SampleRow(Struct):
    file: str
    sample_id: str
    width: int
    height: int
    split: str | None = None
    meta: str | None = None


class LegendEntry(Struct):
    value: int
    label: str


class LabelRow(Struct):
    """A class label, a list of tags or of objects, or a mask. Later rows are newer."""

    sample_id: str
    label_set: str
    source: Literal["import", "person", "review", "model"]
    annotator: str | None = None
    label: str | None = None
    tags: list[str] | None = None
    objects: list[Shape] | None = None
    mask: str | None = None  # the mask file, relative to the export
    legend: list[LegendEntry] | None = None
    native: str | None = None


def is_parquet_export(path: Path) -> bool:
    """Return whether `path` is the sample table of an export, and not a label table of the same name."""
    return path.name == SAMPLES_FILE and path.with_name(LABELS_FILE).exists()


def read_annotations(document: Document) -> None:
    """Append the samples, labels and classes of the export whose sample table is `document` to `document.parsed`."""
    parsed = document.parsed
    samples = {sample.sample_id: sample for sample in _iterate_rows(document, SAMPLES_FILE, SampleRow)}
    for sample in samples.values():
        meta = sample.meta if msgspec.convert(decode_json(sample.meta), dict) else None
        split = SPLITS.get(str(sample.split))
        parsed.items.append(
            ImageAnnotation(sample.file, document.name, sample_id=sample.sample_id, split=split, meta=meta)
        )
    for row in _iterate_rows(document, LABELS_FILE, LabelRow):
        parsed.items.append(_build_item(document, samples[row.sample_id], row))
    classes = list(_iterate_rows(document, CLASSES_FILE, ClassInfo))
    parsed.label_choices |= {info.label for info in classes}
    parsed.classes += [
        info
        for info in classes
        if info.task in ANNOTATION_TASK_SPECS and info.label == normalise_class_name(info.label)
    ]


def _iterate_rows[T](document: Document, file_name: str, row_type: type[T]) -> Iterator[T]:
    """Yield the rows of the table `file_name` beside `document`, which is decoded in batches."""
    sibling = Document(document.root, str(PurePosixPath(document.name).with_name(file_name)), document.parsed)
    record_count = byte_count = 0
    try:
        for batch in pq.ParquetFile(pa.BufferReader(sibling.read_bytes())).iter_batches(ROWS_PER_BATCH):
            has_objects = "objects" in batch.schema.names
            record_count += len(batch) + (len(pc.list_flatten(batch["objects"])) if has_objects else 0)
            byte_count += batch.nbytes
            if record_count > MAX_RECORD_COUNT or byte_count > MAX_DECODED_BYTES:
                raise ValueError(
                    f"{file_name} exceeds the limit of {MAX_RECORD_COUNT:,} rows and objects or "
                    f"{MAX_DECODED_BYTES >> 20} MiB when decoded; export it in parts with --where"
                )
            yield from (msgspec.convert(row, row_type) for row in pl.DataFrame(batch).iter_rows(named=True))
    except (pa.ArrowException, pl.exceptions.PolarsError) as error:
        raise ValueError(f"{file_name}: {error}") from error


def _build_item(document: Document, sample: SampleRow, row: LabelRow) -> ImageAnnotation:
    for shape in row.objects or ():
        shape.label = normalise_class_name(shape.label)
    shape_fields = (text for shape in row.objects or () for text in (shape.attributes, shape.native))
    for json_text in (row.native, *shape_fields):
        msgspec.convert(decode_json(json_text), dict)  # raises unless it is a JSON object
    return ImageAnnotation(
        sample.file,
        document.name,
        sample_id=sample.sample_id,
        width=sample.width,
        height=sample.height,
        annotator=row.annotator,
        label_set=row.label_set,
        source=row.source,
        label=row.label and normalise_class_name(row.label),
        tags=row.tags and list(map(normalise_class_name, row.tags)),
        shapes=row.objects,
        mask=_build_mask(document, row.mask, row.legend or []) if row.mask else None,
        native=row.native,
    )


def _build_mask(document: Document, mask_file: str, legend_entries: list[LegendEntry]) -> MaskAnnotation:
    export_directory = document.path.parent
    mask_path = (export_directory / mask_file).resolve()
    if not mask_path.is_relative_to(export_directory.resolve()):
        raise ValueError(f"the mask {mask_file!r} lies outside the export's directory")
    document.parsed.consumed_uris.add(str(export_directory / mask_file))
    legend = {entry.value: normalise_class_name(entry.label) for entry in legend_entries}
    return MaskAnnotation(partial(_load_mask, mask_path, legend), legend)


def _load_mask(path: Path, legend: dict[int, str]) -> MaskValues:
    content, _ = read_and_hash_file(str(path))
    values = decode_mask(content).values
    if not legend.keys() >= set(find_distinct_values(values)):
        raise InvalidImageError("the mask has values that its legend lacks")
    return values
