"""Conversion between masks and objects, for a format or a data set that supports only one of the two."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import (
    BACKGROUND,
    VOID_NAMES,
    ClassInfo,
    MaskAnnotation,
    RasterisationConfig,
    Shape,
)
from siftlake.media.mask import MAX_MASK_VALUE, MaskValues, find_distinct_values
from siftlake.tasks import SEGMENT

VOID_VALUE = 255  # the conventional pixel value of void
BACKGROUND_NAME_PATTERN = re.compile(r"(?i)_*(back[ _-]?grounds?|bg|bkg|bkgd)_*")
# The names that also mean background for the pixel value 0. `0` is its name in masks without a class table.
ZERO_VALUE_NAME_PATTERN = re.compile(r"(?i)0|none|nothing|empty|others?|negative|(no|non|not)[ _-].+")


def assign_pixel_values(classes: Sequence[ClassInfo]) -> dict[str, int]:
    """Return a distinct pixel value for each class, by label.

    A class keeps its own value unless an earlier class has it. The other classes get the lowest unused values.
    """
    labels_by_value = {info.value: info.label for info in reversed(classes) if info.value is not None}
    own_values = {label: value for value, label in labels_by_value.items()}
    unused_values = (
        value for value in range(MAX_MASK_VALUE + 1) if value not in labels_by_value and value != VOID_VALUE
    )
    return {info.label: own_values[info.label] if info.label in own_values else next(unused_values) for info in classes}


def is_background(info: ClassInfo) -> bool:
    """Return whether a mask class is the absence of objects."""
    is_zero_background = info.value == 0 and ZERO_VALUE_NAME_PATTERN.fullmatch(info.label)
    return bool(is_zero_background or BACKGROUND_NAME_PATTERN.fullmatch(info.label))


def plan_rasterisation(classes: Sequence[ClassInfo]) -> tuple[list[ClassInfo], RasterisationConfig]:
    """Return `classes` as mask classes with pixel values, and the config for `rasterise_shapes`.

    Uncovered pixels get the background class, or a void class if there is only that. If there is neither, a
    background class is added.
    """
    background_candidates = [info.label for info in classes if is_background(info)]
    background_candidates += [info.label for info in classes if info.label.lower() in VOID_NAMES]
    if not background_candidates:
        background_candidates = [BACKGROUND]
        classes = [ClassInfo(SEGMENT, BACKGROUND), *classes]
    pixel_values = assign_pixel_values(classes)
    colours = {pixel_values[info.label]: info.colour for info in classes if info.colour is not None}
    mask_classes = [ClassInfo(SEGMENT, info.label, pixel_values[info.label], info.colour) for info in classes]
    return mask_classes, RasterisationConfig(pixel_values, colours, background_candidates[0])


def rasterise_shapes(shapes: Sequence[Shape], size: tuple[int, int], config: RasterisationConfig) -> MaskAnnotation:
    """Return a mask of `size` (width, height). Every shape must have an outline; later shapes cover earlier ones."""

    def rasterise() -> MaskValues:
        mask = np.full(size[::-1], config.values[config.background_class], np.uint16)
        for shape in shapes:
            pixels = geometry.rasterise_outline(geometry.parse_outline(str(shape.outline)), *size)
            mask[pixels] = config.values[shape.label]
        return mask

    return MaskAnnotation(rasterise, {value: label for label, value in config.values.items()}, config.colours)


def extract_mask_shapes(mask: MaskAnnotation, omitted_classes: Collection[str]) -> list[Shape]:
    """Return one RLE shape for all the pixels of each class in `mask`, except `omitted_classes`."""
    pixels = mask.load()
    distinct_values = find_distinct_values(pixels)
    shapes = []
    for label in dict.fromkeys(mask.legend[value] for value in distinct_values):
        if label not in omitted_classes:
            class_values = [value for value in distinct_values if mask.legend[value] == label]
            outline = geometry.encode_rle(np.isin(pixels, class_values))
            shapes.append(Shape(label, *geometry.compute_bounds(geometry.parse_outline(outline)), outline))
    return shapes
