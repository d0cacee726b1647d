"""Determines whether shapes were drawn on the stored or on the upright pixels of an image with an EXIF rotation.

The size that a file declares is only weak evidence: some tools read it from the stored pixels and draw upright.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import ImageAnnotation

OVERSHOOT_TOLERANCE = 0.02  # of the image size
MIN_OVERSHOOT_PIXELS = 2

type Size = tuple[int, int]  # width, height


def correct_declared_sizes(
    items: Sequence[ImageAnnotation],
    get_upright_size: Callable[[ImageAnnotation], Size],
    is_transposed: Callable[[ImageAnnotation], bool],
) -> None:
    """Set the upright size on each of `items` that declares the stored size, but was drawn on the upright image.

    Shapes that fit only one of the two frames decide for their image, and by majority for the rest of their file.
    `is_transposed` returns whether an item's EXIF orientation swaps width and height.
    """
    candidates = []
    votes_by_file = Counter[str]()
    for item in items:
        width, height = get_upright_size(item)
        has_stored_size = width != height and (item.width, item.height) == (height, width)
        if item.shapes and not item.is_relative and has_stored_size and is_transposed(item):
            vote = _fits_inside(item, (width, height)) - _fits_inside(item, (height, width))
            votes_by_file[_get_source(item)] += vote
            candidates.append((item, vote))
    for item, vote in candidates:
        if (vote or votes_by_file[_get_source(item)] or item.is_upright) > 0:
            item.width, item.height = item.height, item.width


def _get_source(item: ImageAnnotation) -> str:
    return item.file.rpartition("/")[0] if item.is_sidecar else item.file


def _fits_inside(item: ImageAnnotation, size: Size) -> bool:
    max_x, max_y = (side + max(MIN_OVERSHOOT_PIXELS, OVERSHOOT_TOLERANCE * side) for side in size)
    for shape in item.shapes or ():
        x2, y2 = shape.x2, shape.y2
        if shape.outline:
            with suppress(msgspec.MsgspecError):  # a malformed outline is flagged later
                outline = geometry.parse_outline(shape.outline)
                y2, x2 = outline.size if isinstance(outline, geometry.Rle) else geometry.compute_bounds(outline)[:1:-1]
        if not shape.fault and (x2 > max_x or y2 > max_y):
            return False
    return True
