"""Reading the objects of an image's boxes or mask as pixels, and adding pasted objects to them."""

from typing import Protocol

import cv2
import numpy as np
from msgspec.structs import replace

from siftlake.arrays import Floats, Mask
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.regions import MIN_REGION_PIXELS
from siftlake.formats.annotations.schema import ImageAnnotation, MaskAnnotation, Shape
from siftlake.media.mask import find_distinct_values

MAX_ENCLOSED_FRACTION = 0.5  # of another object's box; a box that encloses more would paste it without a label


class AnnotationEditor(Protocol):
    """An editable copy of one image's annotation. All arrays have the image's shape (h, w)."""

    has_outlines: bool  # whether objects have exact shapes rather than only boxes

    def sample_object_mask(self, label: str, rng: np.random.Generator) -> Mask | None:
        """Return the pixels of a random object of class `label`, or None if none can be pasted into another image."""

    def compute_occlusion_costs(self, label: str) -> Floats:
        """Return costs that sum to 1 over each object that a new object of class `label` must not cover."""

    def add_object(self, label: str, pixels: Mask, has_outline: bool) -> None:
        """Add an object on top of the existing ones."""

    def get_annotation(self) -> ImageAnnotation: ...


def create_editor(annotation: ImageAnnotation, prefers_mask: bool) -> AnnotationEditor:
    """Return an editor for the mask of `annotation` if it has one and `prefers_mask`, and otherwise for its shapes."""
    if prefers_mask and annotation.mask:
        return MaskEditor(annotation.mask)
    return ShapeEditor(annotation.shapes or [], annotation.width, annotation.height)


class ShapeEditor:
    def __init__(self, shapes: list[Shape], width: int, height: int) -> None:
        self._shapes = list(shapes)
        self._size = width, height
        self.has_outlines = all(shape.outline for shape in shapes)

    def sample_object_mask(self, label: str, rng: np.random.Generator) -> Mask | None:
        candidates = [shape for shape in self._shapes if shape.label == label and not shape.iscrowd]
        for index in rng.permutation(len(candidates)):
            shape = candidates[index]
            overlaps = (_compute_overlap(other, shape) for other in self._shapes if other is not shape)
            is_isolated = self.has_outlines or max(overlaps, default=0) <= MAX_ENCLOSED_FRACTION
            if is_isolated and (pixels := self._rasterise_shape(shape)).any():
                return pixels
        return None

    def compute_occlusion_costs(self, label: str) -> Floats:
        costs = np.zeros(self._size[::-1], np.float32)
        for shape in self._shapes:
            box_costs = costs[_get_box_window(shape)]
            box_costs += 1 / max(1, box_costs.size)
        return costs

    def add_object(self, label: str, pixels: Mask, has_outline: bool) -> None:
        new_shape = _create_shape(label, pixels, has_outline)
        for index, shape in enumerate(self._shapes):
            if shape.outline and _compute_overlap(shape, new_shape):
                outline = geometry.parse_outline(shape.outline)
                visible_pixels = geometry.rasterise_outline(outline, *self._size) & ~pixels
                self._shapes[index] = replace(shape, outline=geometry.encode_rle(visible_pixels), native=None)
        self._shapes.append(new_shape)

    def get_annotation(self) -> ImageAnnotation:
        return ImageAnnotation("", shapes=self._shapes)

    def _rasterise_shape(self, shape: Shape) -> Mask:
        if self.has_outlines:
            return geometry.rasterise_outline(geometry.parse_outline(str(shape.outline)), *self._size)
        pixels = np.zeros(self._size[::-1], bool)
        pixels[_get_box_window(shape)] = True
        return pixels


class MaskEditor:
    """An object is a connected region of one class."""

    has_outlines = True

    def __init__(self, mask: MaskAnnotation) -> None:
        self._values = mask.load().astype(np.uint16)
        self._legend = dict(mask.legend)

    def sample_object_mask(self, label: str, rng: np.random.Generator) -> Mask | None:
        _, regions, statistics, _ = cv2.connectedComponentsWithStats(self._get_class_pixels(label).astype(np.uint8))
        areas = statistics[1:, cv2.CC_STAT_AREA]
        weights = np.sqrt(areas) * (areas >= MIN_REGION_PIXELS)  # small regions are mostly occluded fragments
        return np.equal(regions, 1 + rng.choice(len(areas), p=weights / weights.sum())) if weights.any() else None

    def compute_occlusion_costs(self, label: str) -> Floats:
        pixels = self._get_class_pixels(label)
        return np.asarray(pixels / max(1, int(pixels.sum())), np.float32)

    def add_object(self, label: str, pixels: Mask, has_outline: bool) -> None:
        value = next(iter(self._get_class_values(label)), max(self._legend) + 1)
        self._legend[value] = label
        self._values[pixels] = value

    def get_annotation(self) -> ImageAnnotation:
        legend = {value: self._legend[value] for value in find_distinct_values(self._values)}
        return ImageAnnotation("", mask=MaskAnnotation(lambda: self._values, legend))

    def _get_class_values(self, label: str) -> list[int]:
        return [value for value, name in self._legend.items() if name == label]

    def _get_class_pixels(self, label: str) -> Mask:
        return np.isin(self._values, self._get_class_values(label))


def _create_shape(label: str, pixels: Mask, has_outline: bool) -> Shape:
    x, y, width, height = map(float, cv2.boundingRect(pixels.astype(np.uint8)))
    return Shape(label, x, y, x + width, y + height, geometry.encode_rle(pixels) if has_outline else None)


def _get_box_window(shape: Shape) -> tuple[slice, slice]:
    return np.s_[round(shape.y1) : round(shape.y2), round(shape.x1) : round(shape.x2)]


def _compute_overlap(shape: Shape, other: Shape) -> float:
    """Return the fraction of the box of `shape` that lies in the box of `other`."""
    width = max(0, min(shape.x2, other.x2) - max(shape.x1, other.x1))
    height = max(0, min(shape.y2, other.y2) - max(shape.y1, other.y1))
    return width * height / ((shape.x2 - shape.x1) * (shape.y2 - shape.y1))
