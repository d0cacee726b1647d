"""Prompting of one image of a lake: outlines from clicks, examples from its objects, and the search for more."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.regions import find_regions
from siftlake.formats.annotations.schema import VOID_NAMES, ImageAnnotation, MaskAnnotation, Shape
from siftlake.pipelines.datasets.image_encodings import EncodingSource, PixelLoader
from siftlake.prompting.examples import Example, LabelledObject, describe_objects, rank_candidates
from siftlake.prompting.regions import CROP_CONTEXT, choose_region
from siftlake.prompting.schema import Candidate, Prompt, Region
from siftlake.prompting.search import Match, find_similar_objects
from siftlake.ssl.object_pooling import Box, Footprint, crop_footprint

FOOTPRINT_SIDE = 32
MAX_MASK_SIDE = 256  # a mask is subsampled to it before its regions are found
MAX_BOX_SCALE = 1.5
MAX_DUPLICATE_IOU = 0.95
# The ellipse in a box, which stands for an object without an outline.
ELLIPSE = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, FOOTPRINT_SIDE)] * 2)) <= 1


class ImagePrompter:
    """Creating it encodes the whole image, unless that encoding is cached."""

    def __init__(self, source: EncodingSource, content_hash: str, load_pixels: PixelLoader) -> None:
        self._source = source
        self._content_hash = content_hash
        self._load_pixels = cache(load_pixels)
        self.encoding = source.get_encoding(content_hash, self._load_pixels)

    def outline_object(
        self, prompt: Prompt, examples: Sequence[Example], previous: Candidate | None = None, view: Box | None = None
    ) -> list[Candidate]:
        """Return the distinct masks that `prompt` may mean, best first.

        `previous` is the mask that the last click corrects. `view` is the part of the image that the user sees: if it
        is small, the object may be too small to be found without a crop.
        """
        coarse = self._rank(self._decode(prompt, self.encoding.region, previous), prompt, examples)
        known_mask = previous or next(iter(coarse), None)
        box = prompt.box or (known_mask.footprint.box if known_mask else self.encoding.region)
        region = choose_region(self.encoding.image_size, _get_focus(box, prompt, view))
        if region == self.encoding.region:
            return _drop_duplicates(coarse)
        # The crop replaces the masks that it contains. Its own masks are incomplete if they reach one of its edges.
        fine = [mask for mask in self._decode(prompt, region, previous) if _is_within(mask, region)]
        larger = [mask for mask in coarse if not _is_within(mask, region)]
        return _drop_duplicates(self._rank([*fine, *larger], prompt, examples) or coarse)

    def describe_examples(self, objects: Sequence[LabelledObject], *, outlines_boxes: bool = True) -> list[Example]:
        """Return an example for each of `objects`. With `outlines_boxes`, SAM 2 finds the object in each plain box."""
        footprints = [footprint for _, footprint in objects]
        box_scales = [1.0] * len(objects)
        indices = [index for index, (_, pixels) in enumerate(footprints) if outlines_boxes and pixels is ELLIPSE]
        results = self._source.segmenter.decode(self.encoding, [Prompt(box=footprints[index].box) for index in indices])
        for index, (mask, *_) in zip(indices, results, strict=True):
            if mask.cells.any():
                scale = math.sqrt(_get_area(footprints[index].box) / _get_area(mask.footprint.box))
                if scale <= MAX_BOX_SCALE:  # or else the mask is only a part of the object
                    footprints[index], box_scales[index] = mask.footprint, max(scale, 1)
        labels = [label for label, _ in objects]
        return list(map(Example, labels, describe_objects(self.encoding, footprints), box_scales))

    def find_similar(self, examples: Sequence[Example], known_objects: Sequence[LabelledObject] = ()) -> list[Match]:
        footprints = [footprint for _, footprint in known_objects]
        return find_similar_objects(self._source.segmenter, self.encoding, examples, footprints)

    def _decode(self, prompt: Prompt, region: Region, previous: Candidate | None) -> list[Candidate]:
        crop = None if region == self.encoding.region else region
        encoding = self._source.get_encoding(self._content_hash, self._load_pixels, crop)
        if previous and previous.region == region:
            prompt = replace(prompt, previous_logits=previous.logits)
        return self._source.segmenter.decode(encoding, [prompt])[0]

    def _rank(self, candidates: list[Candidate], prompt: Prompt, examples: Sequence[Example]) -> list[Candidate]:
        """A box leaves little to choose, so SAM 2's own order is kept for it."""
        if prompt.box and not prompt.points:
            return [candidate for candidate in candidates if candidate.cells.any()]
        return rank_candidates(candidates, self.encoding, examples, prompt.points)


def list_objects(annotation: ImageAnnotation, background_class: str | None = None) -> list[LabelledObject]:
    """Return the regions of the mask of `annotation` if it has one, and otherwise its shapes, except for crowds."""
    if annotation.mask:
        return _list_regions(annotation.mask, background_class)
    shapes = (shape for shape in annotation.shapes or () if shape.x1 < shape.x2 and shape.y1 < shape.y2)
    return [LabelledObject(shape.label, _get_footprint(shape)) for shape in shapes if not shape.iscrowd]


def _get_footprint(shape: Shape) -> Footprint:
    box = shape.x1, shape.y1, shape.x2, shape.y2
    outline = geometry.parse_outline(shape.outline or "[]")
    if isinstance(outline, geometry.Rle):
        return crop_footprint(box, geometry.rasterise_outline(outline, *outline.size[::-1]))
    scale = FOOTPRINT_SIDE / np.subtract(box[2:], box[:2])
    polygons = [((np.reshape(polygon, (-1, 2)) - box[:2]) * scale).ravel().tolist() for polygon in outline]
    pixels = geometry.rasterise_outline(polygons, FOOTPRINT_SIDE, FOOTPRINT_SIDE)
    return Footprint(box, pixels if pixels.any() else ELLIPSE)


def _list_regions(mask: MaskAnnotation, background_class: str | None) -> list[LabelledObject]:
    values = mask.load()
    stride = math.ceil(max(values.shape) / MAX_MASK_SIDE)
    objects = []
    for value, x1, y1, x2, y2, outline in find_regions(values[::stride, ::stride]):
        label = mask.legend[value]
        if label != background_class and label.lower() not in VOID_NAMES:
            pixels = _get_footprint(Shape(label, x1, y1, x2, y2, outline)).pixels
            objects.append(
                LabelledObject(label, Footprint((x1 * stride, y1 * stride, x2 * stride, y2 * stride), pixels))
            )
    return objects


def _get_focus(box: Box, prompt: Prompt, view: Box | None) -> Box:
    """Return the box that a crop must contain: `box`, which is an estimate of the object's, and the clicks.

    After a single click that estimate may be the object's surroundings, so it is limited to a part of `view`.
    """
    corners, clicks = np.reshape(box, (2, 2)), [click[:2] for click in prompt.points]
    if view and not prompt.box and len(clicks) == 1:
        reach = np.subtract(view[2:], view[:2]) / (2 * CROP_CONTEXT)
        corners = corners.clip(clicks[0] - reach, clicks[0] + reach)
    points = np.array([*corners, *clicks])
    x1, y1, x2, y2 = *points.min(axis=0), *points.max(axis=0)
    return x1, y1, x2, y2


def _get_area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _is_within(candidate: Candidate, region: Region) -> bool:
    """Return whether `candidate` has cells, and keeps clear of the edges of `region` that are inside the image."""
    if not candidate.cells.any():
        return False
    box, is_image_edge = np.array(candidate.footprint.box), np.equal(region, (0, 0, *candidate.image_size))
    return bool(np.all(is_image_edge | np.concatenate([box[:2] > region[:2], box[2:] < region[2:]])))


def _drop_duplicates(candidates: list[Candidate]) -> list[Candidate]:
    def is_duplicate(first: Candidate, second: Candidate) -> bool:
        return first.region == second.region and bool(
            np.count_nonzero(first.cells & second.cells)
            > MAX_DUPLICATE_IOU * np.count_nonzero(first.cells | second.cells)
        )

    return [
        mask
        for index, mask in enumerate(candidates)
        if not any(is_duplicate(mask, other) for other in candidates[:index])
    ]
