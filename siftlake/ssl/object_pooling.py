"""Object embeddings from feature maps: pooling the cells that an object covers, and cropping small objects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from siftlake.arrays import Floats, Mask, Pixels, normalise_vectors
from siftlake.ssl.feature_maps import has_feature_maps
from siftlake.ssl.precision import Engine

type Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in the image's pixels

# The crop's weight in an object's vector is MAX_CROP_WEIGHT up to the first of these sizes, in cells, and 0 from the
# second. The transition is gradual so that two objects of almost equal size have comparable vectors.
CROP_SIZE_RANGE = (1.0, 2.0)
MAX_CROP_WEIGHT = 0.75  # the rest is the image's feature map, which adds the object's context
CROP_CONTEXT = 5 / 3  # a crop's side, relative to its object's
MAX_CROP_ASPECT_RATIO = 2
MIN_CROP_SIDE = 16  # in the image's pixels


class Footprint(NamedTuple):
    """The part of an image that an object covers."""

    box: Box
    pixels: Mask | None = None  # the pixels of its outline, which span `box`; None means the whole box


def crop_footprint(box: Box, pixels: Mask) -> Footprint:
    """Return the footprint of the image-sized `pixels` within `box`, or that of the whole box if it has none."""
    x1, y1, x2, y2 = math.floor(box[0]), math.floor(box[1]), math.ceil(box[2]), math.ceil(box[3])
    inside = pixels[y1:y2, x1:x2]
    return (
        Footprint((x1, y1, x1 + inside.shape[1], y1 + len(inside)), inside.copy()) if inside.any() else Footprint(box)
    )


def pool_features(feature_map: Floats, window: Box, footprints: Sequence[Footprint]) -> Floats:
    """Return a unit vector for each of `footprints`: the mean of the cells, weighted by how much of each it covers.

    `feature_map` is (rows, columns, channels), and covers `window` of the image.
    """
    row_count, column_count, channel_count = feature_map.shape
    x_edges = np.linspace(window[0], window[2], column_count + 1)
    y_edges = np.linspace(window[1], window[3], row_count + 1)
    weights = np.empty((len(footprints), row_count, column_count), np.float32)
    for index, ((x1, y1, x2, y2), pixels) in enumerate(footprints):
        inside = np.ones((1, 1), bool) if pixels is None else pixels
        row_overlaps = _compute_overlaps(y1, y2, len(inside), y_edges)
        weights[index] = row_overlaps @ inside @ _compute_overlaps(x1, x2, inside.shape[1], x_edges).T
    weights /= np.maximum(weights.max(axis=(1, 2), keepdims=True), 1e-20)
    return normalise_vectors(np.square(weights).reshape(len(footprints), -1) @ feature_map.reshape(-1, channel_count))


def compute_crop_weights(boxes: ArrayLike, image_size: tuple[int, int], grid_shape: Sequence[int]) -> Floats:
    """Return the weight of its own crop in the vector of each of `boxes` (n, 4); 0 if no crop is needed.

    `image_size` is (width, height), and `grid_shape` the (rows, columns) of the image's feature map.
    """
    corners = np.reshape(boxes, (-1, 2, 2))
    sides_in_cells = (corners[:, 1] - corners[:, 0]) * grid_shape[::-1] / image_size
    return np.asarray(
        np.interp(np.sqrt(sides_in_cells.prod(axis=1)), CROP_SIZE_RANGE, (MAX_CROP_WEIGHT, 0)), np.float32
    )


def get_crop_window(box: Box, image_size: tuple[int, int], context: float = CROP_CONTEXT) -> Box:
    """Return the window around `box` that is `context` times as large, moved inside an image of (width, height)."""
    corners = np.reshape(box, (2, 2))
    sides = context * (corners[1] - corners[0])
    sides = np.minimum(np.maximum(sides, max(sides.max() / MAX_CROP_ASPECT_RATIO, MIN_CROP_SIDE)), image_size)
    x1, y1 = np.clip(corners.mean(axis=0) - sides / 2, 0, image_size - sides)
    return x1, y1, min(x1 + sides[0], image_size[0]), min(y1 + sides[1], image_size[1])


def resize_windows(rgb: Pixels, image_size: tuple[int, int], windows: Sequence[Box], size: int) -> list[Pixels]:
    """Return each of `windows` as (size, size, 3) pixels. `rgb` may be a reduced copy of the image of `image_size`."""
    image = Image.fromarray(rgb)
    limits = np.tile(image.size, 2)
    scaled_windows = np.minimum(np.array(windows) * limits / np.tile(image_size, 2), limits)
    return [np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, tuple(box))) for box in scaled_windows]


def embed_query_crop(engine: Engine, rgb: Pixels, relative_size: tuple[float, float]) -> Floats:
    """Return the vector of the object that fills `rgb`, to compare with objects of `relative_size`.

    That is their width and height as fractions of their images', which decides how their vectors were computed.
    """
    size = rgb.shape[1], rgb.shape[0]
    images = resize_windows(rgb, size, [(0, 0, *size)], engine.spec.size)
    if not has_feature_maps(engine):
        return next(engine.embed(images, "fp32"))
    _, feature_map = next(engine.compute_feature_maps(images, "fp32"))
    vector = normalise_vectors(feature_map.mean(axis=(0, 1)))
    (weight,) = compute_crop_weights((0, 0, *relative_size), (1, 1), feature_map.shape[:2])
    if weight:
        margin = max(*size, MIN_CROP_SIDE) // 2  # the edge pixels are repeated, as a stored object's crop has context
        padded = np.pad(rgb, ((margin, margin), (margin, margin), (0, 0)), "edge")
        padded_size, box = (padded.shape[1], len(padded)), (margin, margin, margin + size[0], margin + size[1])
        window = get_crop_window(box, padded_size)
        crops = resize_windows(padded, padded_size, [window], engine.get_crop_size())
        _, crop_map = next(engine.compute_feature_maps(crops, "fp32", are_crops=True))
        vector = weight * pool_features(crop_map, window, [Footprint(box)])[0] + (1 - weight) * vector
    return normalise_vectors(vector)


def _compute_overlaps(start: float, stop: float, part_count: int, cell_edges: ArrayLike) -> Floats:
    """Return the (cells, part_count) lengths by which each cell overlaps each equal part of `start` to `stop`."""
    part_edges = start + np.arange(part_count + 1) * ((stop - start) / part_count)
    edges = np.asarray(cell_edges)[:, None]
    clipped = np.minimum(np.maximum(part_edges, edges[:-1]), edges[1:])
    return np.asarray(clipped[:, 1:] - clipped[:, :-1], np.float32)
