"""Infers the meaning of the numbers in YOLO rows. One row can be ambiguous, so a directory is judged as a whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BOX_LENGTH = 4
MIN_AGREEMENT = 0.9  # the fraction of rows that must agree with a layout
EDGE_TOLERANCE = 0.02  # of the image size
KEYPOINT_MARGIN = 0.1  # of a box's size
MAX_KEYPOINT_IMBALANCE = 0.5  # 0 for points all around the centre, and 1 for points in one direction from it
MIN_KEYPOINT_CONFIDENCE = 0.8  # the median in predicted poses
MIN_KEYPOINT_COUNT = 8  # in all rows together; fewer vertices of polygons can lie inside their "box" by chance
MAX_SMALL_TRACK_ID = 10
MAX_DEGREES = 360

type Row = list[float]  # the numbers after the class id


class SplitRow(NamedTuple):
    coordinates: list[float]
    score: float | None = None
    track_id: int | None = None


@dataclass(frozen=True)
class RowLayout:
    """The columns of a row, which are a box or a polygon, and then optionally keypoints, a score and a track id."""

    keypoint_value_count: int | None = None  # None if there are no keypoints, and 0 if their number is unknown
    has_track_ids: bool = False
    has_leading_track_id: bool = False  # before the box, as in FairMOT

    def split_row(self, values: Row) -> SplitRow:
        if len(values) <= BOX_LENGTH:
            return SplitRow(values)
        if self.has_leading_track_id and values[0].is_integer():
            return SplitRow(values[1:], None, int(values[0]))
        if self.keypoint_value_count is not None:
            extras = values[BOX_LENGTH + self.keypoint_value_count :] if self.keypoint_value_count else []
            return self._split_extras(values[:BOX_LENGTH], extras if len(extras) <= 2 else [])
        is_track_id = values[-1].is_integer() and (self.has_track_ids or values[-1] > 1)
        extra_count = is_track_id + (len(values) - is_track_id) % 2
        coordinate_count = len(values) - extra_count
        return self._split_extras(values[:coordinate_count], values[coordinate_count:])

    def _split_extras(self, coordinates: list[float], extras: list[float]) -> SplitRow:
        """Return a row without coordinates if `extras` are not a score, a track id, or both."""
        track_id = None
        if extras and extras[-1].is_integer() and (self.has_track_ids or extras[-1] > 1 or len(extras) == 2):
            track_id = int(extras.pop())
        if len(extras) > 1 or (extras and not 0 <= extras[0] <= 1):
            return SplitRow([])
        return SplitRow(coordinates, extras[0] if extras else None, track_id)


def infer_layout(files: Sequence[Sequence[Row]], task: str, keypoint_value_count: int | None) -> RowLayout:
    """Return the layout of the rows of `files`, which are consecutive. Raise ValueError if it is ambiguous.

    `task` and `keypoint_value_count` come from `data.yaml`, and take precedence.
    """
    rows = [row for file in files for row in file if len(row) > BOX_LENGTH and np.isfinite(row).all()]
    if not rows:
        return RowLayout(keypoint_value_count)
    if _agree([len(row) == BOX_LENGTH + 1 and row[0].is_integer() and _is_box(row[1:]) for row in rows]):
        return RowLayout(has_leading_track_id=True)
    rows = [row for row in rows if max(row[:BOX_LENGTH]) <= 2]  # the others are in pixels, and are flagged
    if keypoint_value_count is None and task not in ("segment", "obb"):
        keypoint_value_count = _infer_keypoint_value_count(rows)
    if keypoint_value_count is not None:
        return RowLayout(keypoint_value_count)
    if rows and all(len(row) == BOX_LENGTH + 1 for row in rows):
        return RowLayout(has_track_ids=task == "track" or _is_fifth_number_a_track_id(files))
    return RowLayout(has_track_ids=task != "segment" and _end_with_track_ids(rows))


def _agree(votes: Sequence[bool]) -> bool:
    return bool(votes) and sum(votes) >= MIN_AGREEMENT * len(votes)


def _is_box(row: Row) -> bool:
    """Return whether `row` starts with the centre and the size of a box inside the image."""
    x, y, width, height = row[:BOX_LENGTH]
    return min(width, height) > 0 and max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + EDGE_TOLERANCE


def _end_with_track_ids(rows: list[Row]) -> bool:
    """A last number of 0 or 1 can also be a vertex on the image's edge, or a score."""
    if 2 * sum(row[-1].is_integer() for row in rows) <= len(rows):
        return False
    return any(row[-1] > 1 for row in rows) or all(len(row) <= BOX_LENGTH + 2 and _is_box(row) for row in rows)


def _is_fifth_number_a_track_id(files: Sequence[Sequence[Row]]) -> bool:
    """Return False if it is a score. Track ids are distinct within a file, and are small or recur in the next one."""
    columns = [[row[-1] for row in file if len(row) == BOX_LENGTH + 1] for file in files]
    values = [value for column in columns for value in column]
    are_integers = all(value.is_integer() and value >= -1 for value in values)
    if _agree([0 <= value <= 1 for value in values]) and not (are_integers and max(values) > 1):
        return False
    is_recurring = [value in following for column, following in pairwise(map(set, columns)) for value in column]
    has_distinct_ids = _agree(
        [len(set(ids)) == len(ids) for column in columns if (ids := [value for value in column if value > 0])]
    )
    is_numbering = max(values) > MAX_DEGREES or 2 * sum(is_recurring) > len(is_recurring)
    if are_integers and (max(values) <= MAX_SMALL_TRACK_ID or (has_distinct_ids and is_numbering)):
        return True
    raise ValueError(
        f"the number after each box, from {min(values):g} to {max(values):g}, is not a confidence from 0 to 1. If it "
        "is an angle, write each box's four corners instead; if it is a track id, add `task: track` to data.yaml"
    )


def _infer_keypoint_value_count(rows: list[Row]) -> int | None:
    """Return the number of keypoint values after each box, or None if `rows` are polygons or have no keypoints."""
    if not rows:
        return None
    length = Counter(map(len, rows)).most_common(1)[0][0]
    if not _agree([len(row) == length and _is_box(row) for row in rows]):
        return None
    table = np.array([row for row in rows if len(row) == length])
    value_count = length - BOX_LENGTH
    visibilities = table[:, BOX_LENGTH + 2 : length - value_count % 3 : 3]
    if (
        visibilities.size
        and np.isin(visibilities, (0, 1, 2)).all()
        and (visibilities.max() == 2 or visibilities.shape[1] > 2)
    ):
        return value_count - value_count % 3
    ends_with_integer = bool((table[:, -1] % 1 == 0).all() and table[:, -1].min() >= 1)
    has_confidences = visibilities.size and np.median(visibilities) >= MIN_KEYPOINT_CONFIDENCE
    for dimension in (2, 3) if has_confidences else (2,):
        extra_count = value_count % dimension
        if ends_with_integer and not extra_count:
            extra_count = dimension
        if value_count > extra_count and _are_keypoints(table[:, : length - extra_count], dimension):
            return value_count - extra_count
    return None


def _are_keypoints(table: NDArray[np.float64], dimension: int) -> bool:
    """Return whether the points after the first four columns of `table` are keypoints of that box, and not vertices.

    Keypoints lie inside their box. Unlike the vertices of a polygon, they also surround the first "point", which is
    the centre, or lie apart from the second, which is the size.
    """
    centres, sizes = table[:, None, 0:2], table[:, None, 2:4]
    points = table[:, BOX_LENGTH:].reshape(len(table), -1, dimension)[..., :2]
    is_visible = points.any(axis=2)
    offsets = (points - centres) / sizes * is_visible[..., None]
    if not _agree((np.abs(offsets).max(axis=(1, 2)) <= 0.5 + KEYPOINT_MARGIN).tolist()):
        return False
    if table.shape[1] == 8 and np.allclose(table[:, 0:2] + table[:, 4:6], table[:, 2:4] + table[:, 6:8], atol=2e-3):
        return False  # parallelograms, as rotated boxes are
    distance_sums = np.linalg.norm(offsets, axis=2).sum(axis=1)
    if (np.linalg.norm(offsets.sum(axis=1), axis=1) < MAX_KEYPOINT_IMBALANCE * distance_sums).mean() >= 0.5:
        return True
    if (np.abs((sizes - centres) / sizes).max(axis=(1, 2)) > 0.5 + KEYPOINT_MARGIN).mean() < 0.5:
        return False
    if is_visible.sum() < MIN_KEYPOINT_COUNT:
        raise ValueError(
            "its rows fit both polygons and boxes with keypoints; add `task: segment` or `kpt_shape` to data.yaml"
        )
    return True
