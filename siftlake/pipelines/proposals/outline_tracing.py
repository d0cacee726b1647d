"""Conversion between an object's outline and its patch: the pixels of its box, true where the object is."""

import numpy as np

from siftlake.arrays import Floats, Mask
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import Shape, encode_json
from siftlake.prompting.outlines import simplify_mask

COORDINATE_DECIMALS = 2


def get_box(shape: Shape) -> tuple[float, float, float, float]:
    return shape.x1, shape.y1, shape.x2, shape.y2


def crop_patch(mask: Mask, shape: Shape) -> Mask:
    """Return the pixels of the image-sized `mask` that are in the box of `shape`; at least one."""
    x1, y1, x2, y2 = map(round, get_box(shape))
    x1, y1 = min(x1, mask.shape[1] - 1), min(y1, mask.shape[0] - 1)
    return mask[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)].copy()


def trace_outline(patch: Mask, box: Floats, visible_box: Floats) -> str:
    """Return the polygons of `patch`, stretched over `box` and kept within `visible_box`, as JSON.

    An empty patch gets the rectangle of `visible_box`.
    """
    scale = (box[2:] - box[:2]) / patch.shape[::-1]
    vertices = [np.reshape(polygon, (-1, 2)) * scale + box[:2] for polygon in simplify_mask(patch)]
    polygons = [points.clip(visible_box[:2], visible_box[2:]).ravel() for points in vertices]
    polygons = polygons or [np.array(geometry.create_rectangle(*visible_box.tolist()))]
    return str(encode_json([polygon.round(COORDINATE_DECIMALS).tolist() for polygon in polygons]))
