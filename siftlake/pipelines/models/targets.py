"""The lake's labels, tags, boxes and masks as the target arrays that `siftlake.training.tasks` describes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.mask_conversion import rasterise_shapes
from siftlake.formats.annotations.schema import BACKGROUND, VOID_NAMES, ImageAnnotation, RasterisationConfig
from siftlake.lake.snapshot import Snapshot
from siftlake.media.mask import remap_values
from siftlake.pipelines.datasets.annotation_loading import load_annotations
from siftlake.tasks import CLASSIFY, DETECT, INSTANCE, SEGMENT, TAG, TASK_SPECS
from siftlake.training.instances import InstanceTarget, RunLengthMask
from siftlake.training.runtime import Array, Size

ClassIndices = dict[str, int]  # the pixels of a class that is not listed are void, and its boxes are dropped


def _build_class_target(annotation: ImageAnnotation, class_indices: ClassIndices, size: Size | None) -> int:
    return class_indices[str(annotation.label)]


def _build_tag_target(annotation: ImageAnnotation, class_indices: ClassIndices, size: Size | None) -> Array:
    target = np.zeros(len(class_indices), np.int8)
    for tags, value in ((annotation.tags or (), 1), (annotation.suspect_tags, -1)):
        target[[class_indices[tag] for tag in tags if tag in class_indices]] = value
    return target


def _build_box_target(annotation: ImageAnnotation, class_indices: ClassIndices, size: Size | None) -> Array:
    rows = [
        [box.x1, box.y1, box.x2, box.y2, class_indices[box.label], box.iscrowd]
        for box in annotation.shapes or ()
        if box.label in class_indices
    ]
    height, width = size or (annotation.height, annotation.width)
    scales = [width / annotation.width, height / annotation.height] * 2 + [1, 1]
    return np.asarray(np.reshape(rows, (-1, 6)) * scales, np.float32)


def _build_instance_target(
    annotation: ImageAnnotation, class_indices: ClassIndices, size: Size | None
) -> InstanceTarget:
    image_size = annotation.height, annotation.width
    masks = [_parse_mask(box.outline, image_size) for box in annotation.shapes or () if box.label in class_indices]
    return InstanceTarget(_build_box_target(annotation, class_indices, size), size or image_size, masks)


def _parse_mask(outline: str | None, image_size: Size) -> RunLengthMask | None:
    """Return None unless `outline` covers a pixel."""
    rle = geometry.convert_to_rle(geometry.parse_outline(outline or "[]"), *image_size[::-1])
    run_lengths = rle.parse_runs().astype(np.int32)
    return RunLengthMask(rle.size, run_lengths) if run_lengths[1::2].any() else None


def _build_mask_target(annotation: ImageAnnotation, class_indices: ClassIndices, size: Size | None) -> Array:
    import cv2

    shapes = annotation.shapes or []
    labels = dict.fromkeys([BACKGROUND, *(shape.label for shape in shapes)])
    rasterisation = RasterisationConfig({label: value for value, label in enumerate(labels)}, {}, BACKGROUND)
    source_mask = annotation.mask or rasterise_shapes(
        [shape for shape in shapes if shape.outline], (annotation.width, annotation.height), rasterisation
    )
    try:
        values = source_mask.load()
    except InvalidImageError as error:
        raise SiftlakeError(f"The mask of {annotation.name} is {error}. Run `siftlake check`.") from error
    # Remapped values are unsigned, so they are offset by 1 to leave room for void (-1).
    offset_indices = {value: class_indices.get(label, -1) + 1 for value, label in source_mask.legend.items()}
    mask = remap_values(values, offset_indices).astype(np.int16) - 1
    return cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT) if size else mask


TARGET_BUILDERS: dict[str, Callable[[ImageAnnotation, ClassIndices, Size | None], Any]] = {
    CLASSIFY: _build_class_target,
    TAG: _build_tag_target,
    DETECT: _build_box_target,
    SEGMENT: _build_mask_target,
    INSTANCE: _build_instance_target,
}


def attach_target_classes(snapshot: Snapshot, samples: pl.DataFrame, task: str, label_set: str) -> pl.DataFrame:
    """Return the rows of `samples` (from `load_samples`) that have ground truth for `task` in `label_set`.

    The new column `classes` lists the classes that occur in each.
    """
    if TASK_SPECS[task].has_class_label:
        return samples.drop_nulls("label").with_columns(classes=pl.concat_list("label"))
    query = """
        SELECT sample_id AS id, coalesce(list(DISTINCT label) FILTER (label IS NOT NULL), []) AS classes
        FROM (FROM _annotated WHERE usable AND task = $1 AND label_set = $2)
        LEFT JOIN _class_uses USING (sample_id, label_set, task) GROUP BY sample_id"""
    sample_classes = snapshot.query_frame(query, TASK_SPECS[task].annotation_task, label_set)
    if sample_classes.is_empty() and TASK_SPECS[task].has_mask:
        sample_classes = _load_outline_classes(snapshot, label_set)
    return samples.join(sample_classes, on="id", maintain_order="left")


def _load_outline_classes(snapshot: Snapshot, label_set: str) -> pl.DataFrame:
    """Return `id` and `classes` of the images whose objects all have an outline, which can be rasterised as masks."""
    query = """
        SELECT sample_id AS id, list_distinct(list(label) || [$2]) AS classes
        FROM (FROM _annotated WHERE usable AND task = $3 AND label_set = $1)
        LEFT JOIN _objects USING (sample_id, label_set) GROUP BY sample_id HAVING count(label) = count(outline)
        QUALIFY max(count(outline)) OVER () > 0"""
    return snapshot.query_frame(query, label_set, BACKGROUND, DETECT)


def list_class_occurrences(samples: pl.DataFrame, task: str, background: bool) -> pl.Series:
    """Return each class name once for every row of `samples` whose `classes` contain it.

    A mask's void is omitted, or with `background` counted as the background class.
    """
    names = samples["classes"].explode(empty_as_null=False).drop_nulls()
    is_void = names.str.to_lowercase().is_in(VOID_NAMES) & TASK_SPECS[task].has_mask
    background_count = int(is_void.sum()) if background else 0
    return pl.concat([names.filter(~is_void), pl.Series([BACKGROUND] * background_count, dtype=pl.String)])


@dataclass(frozen=True)
class Targets:
    """The ground truth of a frame of samples, row for row. Masks are decoded on demand."""

    task: str
    annotations: list[ImageAnnotation]
    class_indices: ClassIndices

    @classmethod
    def load(
        cls, snapshot: Snapshot, samples: pl.DataFrame, task: str, label_set: str, classes: list[str], background: bool
    ) -> "Targets":
        """Load the targets of `samples`, which come from `attach_target_classes`, as indices into `classes`.

        With `background`, void pixels get the index of the background class.
        """
        class_indices = {label: index for index, label in enumerate(classes)}
        if TASK_SPECS[task].has_class_label:
            return cls(task, [ImageAnnotation("", label=label) for label in samples["label"]], class_indices)
        if background and BACKGROUND in class_indices:
            names = samples["classes"].explode(empty_as_null=False).drop_nulls().unique()
            class_indices |= {name: class_indices[BACKGROUND] for name in names if name.lower() in VOID_NAMES}
        return cls(task, load_annotations(snapshot, samples["id"], label_set)[0], class_indices)

    def get_target(self, row: int, size: Size | None = None) -> Any:
        """Return the target of `row`, scaled to an image of `size` (height, width); by default to the image's own."""
        return TARGET_BUILDERS[self.task](self.annotations[row], self.class_indices, size)
