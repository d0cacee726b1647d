"""Converts a table with box columns or run-length masks into annotations."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import polars as pl

from siftlake.arrays import Mask
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.fractions import DESCRIPTION as FRACTIONS_DESCRIPTION
from siftlake.formats.annotations.mask_conversion import plan_rasterisation
from siftlake.formats.annotations.schema import (
    FOREGROUND,
    UNKNOWN_CLASS,
    AnnotationProblem,
    ClassInfo,
    ImageAnnotation,
    MaskAnnotation,
    ParsedAnnotations,
    Shape,
    encode_json,
)
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.paths.listing import SPLITS
from siftlake.formats.tables.box_columns import BoxColumns, convert_to_corners, find_box_columns
from siftlake.formats.tables.label_cells import read_labels, reject_delimited_labels
from siftlake.formats.tables.label_columns import ColumnRoles, assign_column_roles, encode_metadata
from siftlake.formats.tables.label_table import DIGEST_BATCH_ROW_COUNT
from siftlake.formats.tables.nested_objects import DEFAULT_BOX_CLASS
from siftlake.formats.tables.prediction_scores import is_score_name
from siftlake.formats.tables.reader import find_column
from siftlake.formats.tables.run_length_column import (
    EMPTY_CELLS,
    detect_pixel_order,
    find_first_pixel_number,
    find_run_length_column,
    paint_runs,
)
from siftlake.formats.tables.sample_table import SampleTable
from siftlake.formats.tables.time_columns import TIME_HEADERS
from siftlake.tasks import SEGMENT

BOX_FORMAT, MASK_FORMAT = "box table", "run-length table"
SIZE_HEADERS = (("imagewidth", "imgwidth", "width"), ("imageheight", "imgheight", "height"))
OBJECT_HEADERS = ("difficult", "truncated", "occluded", "pose", "iscrowd", "area", "id", "trackid", "classid")
# Each object and each image becomes a Python object, so these are lower than the limits of other tables.
MAX_OBJECT_COUNT = 1_000_000
MAX_IMAGE_COUNT = 250_000
BLANK_COORDINATES = ("", "[]", "nan", "NaN", "NA")


@dataclass(frozen=True)
class GeometryTable:
    """A table in which each row is a box or a run-length mask."""

    table: SampleTable
    box_columns: BoxColumns | None
    mask_index: int | None
    size_indices: list[int]  # of the image's declared width and height; none if the table lacks either
    roles: ColumnRoles
    labels: pl.Series

    @classmethod
    def from_table(cls, table: SampleTable, label_column: str | None, video_ids: Collection[str] = ()) -> Self | None:
        """Return None if `table` has no geometry. A table with both boxes and masks is read as masks."""
        mask_index = find_run_length_column(table)
        box_columns = find_box_columns(table)
        indices = [*(box_columns.indices if box_columns else ()), *([] if mask_index is None else [mask_index])]
        if not indices:
            return None
        if len(table.rows) > MAX_OBJECT_COUNT or table.rows["name"].n_unique() > MAX_IMAGE_COUNT:
            raise SiftlakeError(
                f"{table.name} has more than {MAX_OBJECT_COUNT:,} boxes or masks, or more than {MAX_IMAGE_COUNT:,} "
                "images. Split it into several files."
            )
        free_headers = ["" if index in indices else name for index, name in enumerate(table.normalised_header)]
        size_indices = [index for names in SIZE_HEADERS if (index := find_column(free_headers, names)) is not None]
        size_indices = size_indices if len(size_indices) == 2 else []
        has_videos = table.rows["sample_id"].is_in(list(video_ids)).any()
        roles = assign_column_roles(table, label_column, has_videos=has_videos, geometry_indices=indices + size_indices)
        labels = read_labels(table, roles.label_indices)
        if len(roles.label_indices) == 1:
            reject_delimited_labels(table, roles.label_indices[0], labels)
        if not roles.label_indices:
            labels = labels.fill_null(DEFAULT_BOX_CLASS if mask_index is None else FOREGROUND)
        labels = labels.replace({label: normalise_class_name(label) for label in labels.drop_nulls().unique()})
        return cls(table, box_columns, mask_index, size_indices, roles, labels)

    def read_annotations(self, image_sizes: pl.DataFrame, mask_classes: Sequence[ClassInfo]) -> ParsedAnnotations:
        """Return an item for each sample and annotator.

        `image_sizes` has the `sample_id`, `width` and `height` of every image. New masks use the pixel values of the
        label set's `mask_classes`.
        """
        table = self.table
        parsed = ParsedAnnotations(BOX_FORMAT if self.mask_index is None else MASK_FORMAT)
        parsed.digest.update(repr((table.header, self.roles.label_indices)).encode())
        for batch in table.cells.iter_slices(DIGEST_BATCH_ROW_COUNT):
            parsed.digest.update(batch.write_csv().encode())
        rows = self._build_rows(image_sizes)
        unmatched_rows = rows.drop_nulls("reason").select("name", "reason").unique(maintain_order=True)
        parsed.problems = [AnnotationProblem(table.name, name, reason) for name, reason in unmatched_rows.iter_rows()]
        if self.mask_index is not None:
            self._read_masks(rows, self.mask_index, mask_classes, parsed)
        elif self.box_columns:
            self._read_boxes(rows, self.box_columns, parsed)
        return parsed

    def _build_rows(self, image_sizes: pl.DataFrame) -> pl.DataFrame:
        """Return the table's `rows` with all that is known about their images and objects, except the geometry."""
        table = self.table
        names = table.normalised_header

        def parse_integers(index: int | None) -> pl.Series | pl.Expr:
            if index is None:
                return pl.lit(None, pl.Int32)
            cells = table.get_column(index).str.replace(r"^(\d{1,3})[.,\s'](\d{3})\b", "${1}${2}")  # thousands
            return cells.str.replace(r"[.,]0*$", "").cast(pl.Int32, strict=False)

        frame_indices = (
            index for index in self.roles.time_indices if TIME_HEADERS[names[index]] == ("instant", "frames")
        )
        width_index, height_index = self.size_indices or (None, None)
        split_index = find_column(names, ["split"])
        splits = pl.lit("") if split_index is None else pl.lit(table.get_column(split_index)).str.to_lowercase()
        image_names, object_names = self._divide_metadata()
        rows = table.rows.join(image_sizes, on="sample_id", how="left", maintain_order="left").with_columns(
            label=self.labels,
            annotator=self.roles.read_annotators(table),
            frame=parse_integers(next(frame_indices, None)),
            declared_width=parse_integers(width_index),
            declared_height=parse_integers(height_index),
            split=splits.replace_strict(SPLITS, default=None, return_dtype=pl.String),
            meta=encode_metadata(table, image_names).replace("{}", None),
            attributes=encode_metadata(table, object_names).replace("{}", None),
        )
        is_video = pl.col("sample_id").is_not_null() & pl.col("width").is_null()
        is_usable_frame = pl.col("frame").is_not_null() & (self.mask_index is None)
        video_reason = pl.when(is_video & ~is_usable_frame).then(pl.lit("a video needs boxes with a `frame` number"))
        return rows.with_columns(reason=pl.coalesce("reason", video_reason), frame=pl.when(is_video).then("frame"))

    def _divide_metadata(self) -> tuple[dict[int, str], dict[int, str]]:
        """Return the other columns that describe the image, which are constant within it, and those of the object."""
        table = self.table
        image_count = table.rows["name"].n_unique()
        image_names, object_names = {}, {}
        for index, header in self.roles.metadata_names.items():
            name = table.normalised_header[index]
            is_constant = table.rows.select("name", cell=table.get_column(index)).n_unique() == image_count
            if is_constant and name not in OBJECT_HEADERS and not is_score_name(name):
                image_names[index] = header
            else:
                object_names[index] = "score" if is_score_name(name) and name != "confidence" else header
        return image_names, object_names

    def _iterate_items(
        self, rows: pl.DataFrame, columns: list[str], parsed: ParsedAnnotations
    ) -> Iterator[tuple[ImageAnnotation, list[Any]]]:
        """Yield the item of each matched row, with the row's values in `columns`. New items are added to `parsed`."""
        items: dict[object, ImageAnnotation] = {}
        item_columns = ["sample_id", "frame", "annotator", "name", "declared_width", "declared_height", "split", "meta"]
        for row in rows.filter(pl.col("reason").is_null()).select(*item_columns, *columns).iter_rows():
            sample_id, frame, annotator, name, width, height, split, meta, *values = row
            if (item := items.get(row[:3])) is None:
                item = items[row[:3]] = ImageAnnotation(name, self.table.name, frame=frame, annotator=annotator)
                item.name, item.sample_id = (name, sample_id) if frame is None else (sample_id, None)
                item.width, item.height, item.split, item.meta = width or 0, height or 0, split, meta
                parsed.items.append(item)
            yield item, values

    def _read_boxes(self, rows: pl.DataFrame, columns: BoxColumns, parsed: ParsedAnnotations) -> None:
        numbers = columns.parse_numbers(self.table)
        image_sizes = rows.select("width", "height").to_numpy().astype(float)
        corners, is_relative = convert_to_corners(self.table, columns, numbers, image_sizes)
        if is_relative:
            parsed.interpreted_counts[FRACTIONS_DESCRIPTION] = rows["sample_id"].drop_nulls().n_unique()
        self._check_boxes_are_in_images(rows, corners[:, :2] >= image_sizes)
        is_blank = self.table.cells.select(pl.all_horizontal(pl.nth(columns.indices).is_in(BLANK_COORDINATES)))
        rows = rows.with_columns(
            *(pl.Series(name, values) for name, values in zip(("x1", "y1", "x2", "y2"), corners.T, strict=True)),
            is_blank=is_blank.to_series(),
            polygon=pl.Series(numbers) if numbers.shape[1] > 4 else None,
        )
        labels = {label: label for label in self.labels.drop_nulls().unique()}  # so that the shapes share the strings
        value_columns = ["is_blank", "label", "polygon", "attributes", "x1", "y1", "x2", "y2"]
        for item, (is_blank_row, label, polygon, attributes, *box) in self._iterate_items(rows, value_columns, parsed):
            if item.shapes is None:
                item.shapes, item.is_relative = [], is_relative
            if not is_blank_row:
                shape = Shape(labels.get(label) or UNKNOWN_CLASS, *box)
                shape.attributes = attributes
                shape.outline = encode_json([polygon]) if polygon and all(map(math.isfinite, polygon)) else None
                shape.fault = None if label else "it has no class"
                item.shapes.append(shape)

    def _check_boxes_are_in_images(self, rows: pl.DataFrame, is_beyond_image: Mask) -> None:
        """The coordinates of a table of crops or tiles say where each image was cut from a larger one."""
        has_one_row_per_image = rows["name"].is_unique().all()
        if has_one_row_per_image and 2 * is_beyond_image.any(axis=1).sum() >= rows["sample_id"].count() > 1:
            raise SiftlakeError(
                f"Most boxes in {self.table.name} lie outside their images. If its coordinates say where each image "
                "was cropped from, rename those columns, as in `source_x`, to import the class labels."
            )

    def _read_masks(
        self, rows: pl.DataFrame, index: int, known_classes: Sequence[ClassInfo], parsed: ParsedAnnotations
    ) -> None:
        cells = self.table.get_column(index)
        sizes = [size if size[0] else None for size in rows.select("width", "height").iter_rows()]
        order = detect_pixel_order(self.table, index, sizes)
        first_pixel = find_first_pixel_number(cells)
        rows = rows.with_columns(pl.col("label").fill_null(FOREGROUND), cell=cells)
        used_labels = set(rows.filter(~cells.is_in(EMPTY_CELLS))["label"].unique())
        new_labels = sorted(used_labels - {entry.label for entry in known_classes})
        parsed.classes, config = plan_rasterisation(
            [*known_classes, *(ClassInfo(SEGMENT, name) for name in new_labels)]
        )
        legend = {value: label for label, value in config.values.items()}
        background = config.values[config.background_class]
        runs_by_item: dict[int, list[tuple[str, int]]] = {}
        for item, (label, cell, *size) in self._iterate_items(rows, ["label", "cell", "width", "height"], parsed):
            runs = runs_by_item.setdefault(id(item), [])
            if item.mask is None:
                mask_size = (item.width, item.height) if item.width and item.height else (size[0], size[1])
                load = partial(paint_runs, runs, mask_size, order, first_pixel, background)
                item.mask = MaskAnnotation(load, legend, config.colours)
            if cell not in EMPTY_CELLS:
                runs.append((cell, config.values[label]))
