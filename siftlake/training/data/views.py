"""The geometry of training views: random crops with scale jitter, flips and mosaic, and their ground-truth boxes.

A view has one part, or four as a mosaic. Each part shows a window of one resized image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints
from siftlake.training.runtime import Array, ModelConfig, Size
from siftlake.training.tasks import ViewPolicy

PART_POSITIONS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])  # the row and column of each part of a mosaic
SPLIT_RANGE = (0.3, 0.7)  # of a mosaic's sides
ANCHOR_RANGE = (0.2, 0.8)  # the position of the anchor within its part, before the window is moved inside the image
ASPECT_JITTER = 0.2  # relative to the scale jitter
# A cropped box is ignored, like a crowd box, if its visible part is below both of these fractions.
MIN_VISIBLE_FRACTION = 0.35  # of the box
MIN_PART_FRACTION = 0.25  # of the part


class Views(NamedTuple):
    """n views. In each part, the image's (y, x) is `scales` times the view's (y, x) plus `offsets`."""

    image_indices: Ints  # (n, 4)
    scales: Floats  # (n, 4, 2); negative for a flip
    offsets: Floats  # (n, 4, 2)
    splits: Floats  # (n, 2): the y and x at which the first part ends; the view's size if it is the only part

    def select_rows(self, rows: Ints | slice) -> "Views":
        return Views(*(array[rows] for array in self))  # type: ignore[arg-type]


def concatenate_views(view_sets: Sequence[Views]) -> Views:
    return Views(*map(np.concatenate, zip(*view_sets, strict=True)))


def create_tile_views(config: ModelConfig, image_count: int) -> Views:
    """Return the tiles that inference uses, image by image."""
    corners = np.tile(np.array(config.get_tile_corners(), np.float32), (image_count, 1))
    image_indices = np.arange(image_count).repeat(len(corners) // image_count)
    offsets = corners[:, None].repeat(4, axis=1)
    return Views(
        image_indices[:, None].repeat(4, axis=1), np.ones_like(offsets), offsets, np.full_like(corners, config.tile)
    )


def sample_views(
    image_indices: Ints,
    anchors: Floats,
    canvas: Size,
    view_size: Size,
    policy: ViewPolicy,
    allowed_flips: tuple[bool, bool],
    rng: np.random.Generator,
) -> Views:
    """Return one random view for each row of (n, 4) `image_indices`. Without mosaic, it shows the row's first image.

    `anchors` is (images, points, 2): the y and x of objects, or NaN. `allowed_flips` is horizontal, then vertical.
    """
    count, size = len(image_indices), np.array(view_size)
    is_mosaic = rng.random((count, 1)) < policy.mosaic_probability
    splits = np.where(is_mosaic, (rng.uniform(*SPLIT_RANGE, (count, 2)) * size).round(), size)
    part_starts, part_stops = _get_part_bounds(splits, view_size)
    log_aspect_ratios = rng.uniform(-ASPECT_JITTER, ASPECT_JITTER, (count, 4, 1)) * [1, -1]
    scales = np.exp(policy.scale_jitter * (rng.uniform(-1, 1, (count, 4, 1)) + log_aspect_ratios))
    lengths = scales * (part_stops - part_starts)
    points = anchors[image_indices, rng.integers(anchors.shape[1], size=(count, 4))]
    is_anchored = (rng.random((count, 4, 1)) < policy.anchor_probability) & ~np.isnan(points)
    points = np.where(is_anchored, points, rng.random((count, 4, 2)) * canvas)
    slack = canvas - lengths  # negative where the window is larger than the image, which it then contains
    starts = (points - rng.uniform(*ANCHOR_RANGE, (count, 4, 2)) * lengths).clip(slack.clip(max=0), slack.clip(min=0))
    is_flipped = (rng.random((count, 4, 2)) < 0.5) & allowed_flips[::-1]
    scales = np.where(is_flipped, -scales, scales)
    offsets = starts + is_flipped * lengths - scales * part_starts
    return Views(image_indices, scales.astype(np.float32), offsets.astype(np.float32), splits.astype(np.float32))


class BoxTable:
    """The boxes of all images in one array, with rows of x1, y1, x2, y2, class and iscrowd."""

    def __init__(self, boxes_by_image: Sequence[Array]) -> None:
        self.boxes = np.concatenate(boxes_by_image)
        self.counts = np.array([len(boxes) for boxes in boxes_by_image])
        self.starts = self.counts.cumsum() - self.counts

    def transform_boxes(self, views: Views, view_size: Size, row_count: int | None = None) -> Floats:
        """Return the (n, row_count, 6) visible boxes in view coordinates, padded with rows of class -1.

        By default `row_count` is the largest number in one view. Surplus boxes are dropped, ignored ones first.
        """
        return np.ascontiguousarray(self.transform_objects(views, view_size, row_count)[..., :6])

    def transform_objects(self, views: Views, view_size: Size, row_count: int | None = None) -> Floats:
        """Return the rows of `transform_boxes` with nine more columns, which locate the objects' outlines.

        They are the index into `boxes`, the unclipped xyxy corners, which a flip exchanges, and those of the part.
        """
        image_indices = views.image_indices.ravel()
        parts = np.arange(len(image_indices)).repeat(self.counts[image_indices])
        box_indices = self.starts[image_indices][parts] + _rank_within_runs(parts)
        boxes = self.boxes[box_indices]
        scales, offsets, starts, stops = (
            array.reshape(-1, 1, 2)[parts, :, ::-1]
            for array in (views.scales, views.offsets, *_get_part_bounds(views.splits, view_size))
        )
        unsorted_corners = (boxes[:, :4].reshape(-1, 2, 2) - offsets) / scales
        corners = np.sort(unsorted_corners, axis=1)
        clipped = corners.clip(starts, stops)
        full_areas, visible_areas = (np.diff(array, axis=1).prod(axis=(1, 2)) for array in (corners, clipped))
        part_areas = (stops - starts).prod(axis=(1, 2))
        min_areas = np.minimum(MIN_VISIBLE_FRACTION * full_areas, MIN_PART_FRACTION * part_areas)
        is_ignored = (boxes[:, 5] > 0) | (visible_areas < min_areas)
        order = np.lexsort((is_ignored, parts // 4))
        order = order[visible_areas[order] > 0]
        view_indices = parts[order] // 4
        ranks = _rank_within_runs(view_indices)
        locations = np.concatenate([unsorted_corners, starts, stops], axis=1).reshape(-1, 8)
        rows = np.column_stack([clipped.reshape(-1, 4), boxes[:, 4], is_ignored, box_indices, locations])
        padded = np.zeros((len(views.splits), max(1 + int(ranks.max(initial=0)), row_count or 0), 15), np.float32)
        padded[..., 4] = -1
        padded[view_indices, ranks] = rows[order]
        return np.ascontiguousarray(padded[:, :row_count])


def _get_part_bounds(splits: Array, view_size: Size) -> tuple[Array, Array]:
    """Return the (n, 4, 2) first and last (y, x) of each part within its view."""
    return PART_POSITIONS * splits[:, None], np.where(PART_POSITIONS, view_size, splits[:, None])


def _rank_within_runs(sorted_values: Ints) -> Ints:
    return np.arange(len(sorted_values)) - np.searchsorted(sorted_values, sorted_values)
