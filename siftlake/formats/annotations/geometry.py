"""Object outlines in COCO's notation (polygons or run-length encoding), and their conversion to and from pixels."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import cycle

import cv2
import msgspec
import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as coco_mask

from siftlake.arrays import Ints, Mask
from siftlake.media.limits import MAX_PIXELS, TOO_LARGE_REASON
from siftlake.media.mask import MaskValues, find_runs

Polygons = list[list[float]]  # each polygon is [x, y, x, y, ...]
MIN_POLYGON_COORDINATES = 6
ELLIPSE_VERTEX_COUNT = 64
COORDINATE_DECIMALS = 4  # for coordinates that are transformed
# Each number is written in 5-bit digits offset by 48, and 32 is added to all its digits except the last.
COMPRESSED_COUNTS_PATTERN = re.compile(r"(?:[P-o]{0,6}[0-O])+")


class Rle(msgspec.Struct):
    """COCO's run-length encoding: alternating runs of background and foreground, in column-major order."""

    size: tuple[int, int]  # height, width
    counts: str | list[int]  # compressed or uncompressed

    def parse_runs(self) -> Ints:
        """Return the run lengths, or raise ValueError unless they cover `size` exactly.

        pycocotools does not check this, and would read past the end of its buffer.
        """
        runs = _decompress_counts(self.counts) if isinstance(self.counts, str) else np.array(self.counts, np.int64)
        if not 0 <= runs.min(initial=0) <= runs.max(initial=0) <= MAX_PIXELS or runs.sum() != math.prod(self.size):
            raise ValueError("its RLE does not add up to its size")
        return runs


Outline = Polygons | Rle
_OUTLINE_DECODER = msgspec.json.Decoder(Outline)


def parse_outline(text: str) -> Outline:
    """Parse the JSON of a COCO `segmentation`."""
    outline: Outline = _OUTLINE_DECODER.decode(text)
    return outline


def compute_bounds(outline: Outline) -> tuple[float, float, float, float]:
    """Return the bounding box as (x1, y1, x2, y2), which is all zeros for an empty outline."""
    if not isinstance(outline, Rle):
        xs = [x for polygon in outline for x in polygon[0::2]] or [0.0]
        ys = [y for polygon in outline for y in polygon[1::2]] or [0.0]
        return min(xs), min(ys), max(xs), max(ys)
    uncompressed = {"size": list(outline.size), "counts": outline.parse_runs().tolist()}
    x, y, width, height = coco_mask.toBbox(coco_mask.frPyObjects(uncompressed, *outline.size)).tolist()
    return x, y, x + width, y + height


def compute_area(outline: Outline) -> float:
    """Return the enclosed area in pixels."""
    if isinstance(outline, Rle):
        return int(outline.parse_runs()[1::2].sum())
    contours = (np.array(polygon, np.float32).reshape(-1, 2) for polygon in filter_valid_polygons(outline))
    return sum(float(cv2.contourArea(contour)) for contour in contours)


def filter_valid_polygons(polygons: Polygons) -> Polygons:
    """Return the polygons that have at least three vertices."""
    return [polygon for polygon in polygons if len(polygon) >= MIN_POLYGON_COORDINATES]


def convert_to_rle(outline: Outline, width: int, height: int) -> Rle:
    """Return the RLE of the pixels that COCO's evaluation uses for `outline`."""
    if isinstance(outline, Rle):
        return outline
    polygons = filter_valid_polygons(outline)
    if not polygons:
        return Rle((height, width), [height * width])
    return Rle((height, width), coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))["counts"].decode())


def rasterise_outline(outline: Outline, width: int, height: int) -> Mask:
    """Return a boolean array (height, width) with the same pixels that COCO's evaluation uses."""
    rle = convert_to_rle(outline, width, height)
    return decode_runs(rle.parse_runs()).reshape(rle.size[::-1]).T


def encode_rle(pixels: Mask) -> str:
    """Return the JSON of the compressed RLE of `pixels` (height, width)."""
    encoded = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    return msgspec.json.encode(Rle(pixels.shape[:2], encoded["counts"].decode())).decode()


def encode_patch(patch: Mask, left: int, top: int, image_size: tuple[int, int]) -> str:
    """Return the JSON of the RLE of an image of `image_size` (width, height) that has `patch` at (`left`, `top`)."""
    pixels = create_empty_mask(*image_size)
    visible_patch = patch[max(-top, 0) :, max(-left, 0) :]
    target = pixels[max(top, 0) :, max(left, 0) :][: visible_patch.shape[0], : visible_patch.shape[1]]
    target[:] = visible_patch[: target.shape[0], : target.shape[1]]
    return encode_rle(pixels)


def encode_regions(values: MaskValues) -> dict[int, str]:
    """Return the JSON of the RLE of each distinct value of `values` (height, width), in one pass over the pixels."""
    height, width = values.shape
    run_values, run_lengths = find_runs(values.T)
    run_ends = run_lengths.cumsum()
    order = np.argsort(run_values, kind="stable")
    distinct_values, first_indices = np.unique(run_values[order], return_index=True)
    outlines = {}
    for value, runs in zip(distinct_values.tolist(), np.split(order, first_indices[1:]), strict=True):
        boundaries = np.column_stack([run_ends[runs] - run_lengths[runs], run_ends[runs]]).ravel()
        counts = np.trim_zeros(np.diff(boundaries, prepend=0, append=values.size), "b")
        encoded = coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
        outlines[value] = msgspec.json.encode(Rle((height, width), encoded["counts"].decode())).decode()
    return outlines


def decode_runs(runs: Ints) -> Mask:
    """Return the flat boolean array of alternating run lengths, of which the first is background."""
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def encode_runs(pixels: Mask) -> list[int]:
    """Return the run lengths of `pixels` in row-major order, starting with a run of background."""
    boundaries = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
    return [int(length) for length in np.diff(boundaries, prepend=0, append=pixels.size)]


def create_empty_mask(width: int, height: int) -> Mask:
    """Return an all-False array (height, width), or raise ValueError if it would exceed MAX_PIXELS."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"it declares an image of {TOO_LARGE_REASON}")
    return np.zeros((height, width), bool)


def trace_contours(pixels: Mask, *, holes: bool = False) -> Polygons:
    """Return the outer contour of each connected component of `pixels`, and with `holes` the inner contours too."""
    upsampled = pixels.repeat(2, axis=0).repeat(2, axis=1).view(np.uint8)  # so that contours run between pixels
    contours, _ = cv2.findContours(upsampled, cv2.RETR_LIST if holes else cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [((contour.ravel() + 1) // 2).astype(float).tolist() for contour in contours]


def create_rectangle(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    """Return the polygon of a box."""
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def create_ellipse(centre_x: float, centre_y: float, radius_x: float, radius_y: float) -> list[float]:
    """Return a polygon that approximates an axis-aligned ellipse."""
    angles = (2 * math.pi * index / ELLIPSE_VERTEX_COUNT for index in range(ELLIPSE_VERTEX_COUNT))
    return flatten_points(
        (centre_x + radius_x * math.cos(angle), centre_y + radius_y * math.sin(angle)) for angle in angles
    )


def rotate_points(coordinates: Sequence[float], degrees: float, centre: ArrayLike) -> list[float]:
    """Rotate the flat list of `coordinates` about `centre` (x, y), clockwise on screen."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = np.reshape(coordinates, (-1, 2)) - centre
    rotated: list[float] = (offsets @ [[cos, sin], [-sin, cos]] + centre).ravel().tolist()
    return rotated


def scale_points(coordinates: Sequence[float], x_factor: float, y_factor: float) -> list[float]:
    """Scale each axis of the flat list of `coordinates`."""
    return [value * factor for value, factor in zip(coordinates, cycle((x_factor, y_factor)))]


def iterate_points(coordinates: Sequence[float]) -> Iterable[tuple[float, float]]:
    """Return the (x, y) pairs of a flat list of coordinates."""
    return zip(coordinates[::2], coordinates[1::2], strict=True)


def flatten_points(points: Iterable[Sequence[float]]) -> list[float]:
    return [coordinate for point in points for coordinate in point]


def _decompress_counts(text: str) -> Ints:
    if not COMPRESSED_COUNTS_PATTERN.fullmatch(text):
        raise ValueError("its RLE is not in COCO's text form")
    digits = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    last_digit_indices = np.flatnonzero(digits < 32)
    first_digit_indices = np.concatenate([[0], last_digit_indices[:-1] + 1])
    digits[last_digit_indices] -= 32 * (digits[last_digit_indices] >= 16)  # the last digit carries the sign
    digit_counts = last_digit_indices - first_digit_indices + 1
    digit_positions = np.arange(len(digits)) - np.repeat(first_digit_indices, digit_counts)
    digit_values = np.where(digits >= 32, digits - 32, digits) << 5 * digit_positions
    runs: Ints = np.add.reduceat(digit_values, first_digit_indices)
    # From the fourth on, each number is the difference from the run two positions earlier.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
