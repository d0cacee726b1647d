"""Square patches of labelled content: an image for a class label or a tag, a box, or a connected region of a mask."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from siftlake.arrays import Floats, Ints, Pixels
from siftlake.tasks import CLASSIFY, DETECT, INSTANCE, SEGMENT, TAG

PATCH_SIDE = 96  # pixels
MAX_PATCHES = 4096
MAX_PATCHES_PER_CLASS = 64
MAX_PATCHES_PER_IMAGE_AND_CLASS = 4
MIN_REGION_PIXELS = 16
MARGIN = 0.15  # of a box's side, added on each side
# Random shifts hide sub-pixel biases, such as inclusive box corners, that would otherwise count as an orientation.
CROP_JITTER = 0.05  # as a fraction of a box's side
POSITION_JITTER = 0.03  # as a fraction of the image's side


@dataclass(frozen=True)
class LabelledPatches:
    class_names: Sequence[str]  # by class id
    pixels: Pixels  # (n, PATCH_SIDE, PATCH_SIDE, 3)
    class_ids: Ints
    image_ids: Ints
    group_ids: Ints
    # (n, 2, 2): x and y as fractions of the image, from its centre and from the centroid of its objects.
    positions: Floats

    def select_rows(self, rows: Ints) -> "LabelledPatches":
        columns: tuple[Any, ...] = self.pixels, self.class_ids, self.image_ids, self.group_ids, self.positions
        return LabelledPatches(self.class_names, *(column[rows] for column in columns))


def _get_image_boxes(image: Pixels, class_ids: Any) -> Floats:
    """A classifier of several label sets has one class id per set, with -1 for no label."""
    boxes = [[0, 0, image.shape[1], image.shape[0], class_id] for class_id in np.ravel(class_ids) if class_id >= 0]
    return np.array(boxes, np.float32).reshape(-1, 5)


def _get_object_boxes(image: Pixels, boxes: Floats) -> Floats:
    return np.asarray(boxes[boxes[:, 5] == 0, :5])


def _get_region_boxes(image: Pixels, mask: Ints) -> Floats:
    boxes = []
    for class_id in np.flatnonzero(np.bincount(mask[mask >= 0])):
        stats = cv2.connectedComponentsWithStats((mask == class_id).astype(np.uint8))[2][1:]
        largest = stats[np.argsort(-stats[:, cv2.CC_STAT_AREA])[:MAX_PATCHES_PER_IMAGE_AND_CLASS]]
        boxes += [[x, y, x + w, y + h, class_id] for x, y, w, h, area in largest if area >= MIN_REGION_PIXELS]
    return np.array(boxes, np.float32).reshape(-1, 5)


# Task -> function from an image and its ground truth to rows of x1, y1, x2, y2 and class id.
BOX_READERS: dict[str, Callable[[Pixels, Any], Floats]] = {
    CLASSIFY: _get_image_boxes,
    TAG: lambda image, target: _get_image_boxes(image, np.flatnonzero(target > 0)),
    DETECT: _get_object_boxes,
    SEGMENT: _get_region_boxes,
    INSTANCE: lambda image, target: _get_object_boxes(image, target.boxes),
}


def collect_patches(
    task: str, class_names: Sequence[str], examples: Iterable[tuple[Pixels, Any, int]]
) -> LabelledPatches:
    """Return the first patches of each class in `examples`: tuples of an image, its ground truth and its group id."""
    rows = list(_iterate_patches(task, examples))
    pixels, class_ids, image_ids, group_ids, positions = ([row[column] for row in rows] for column in range(5))
    return LabelledPatches(
        class_names,
        np.array(pixels, np.uint8).reshape(-1, PATCH_SIDE, PATCH_SIDE, 3),
        np.array(class_ids, np.int64),
        np.array(image_ids, np.int64),
        np.array(group_ids, np.int64),
        np.array(positions, np.float32).reshape(-1, 2, 2),
    )


def _iterate_patches(task: str, examples: Iterable[tuple[Pixels, Any, int]]) -> Iterator[tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    patch_counts = Counter[int]()
    for image_id, (image, ground_truth, group_id) in enumerate(examples):
        boxes = rng.permutation(BOX_READERS[task](image, ground_truth))
        if not len(boxes):
            continue
        centres = (boxes[:, :2] + boxes[:, 2:4]) / 2 / image.shape[1::-1] - 0.5
        positions = np.stack([centres, centres - centres.mean(axis=0)], axis=1)
        for class_id in np.unique(boxes[:, 4]).astype(int).tolist():
            limit = min(MAX_PATCHES_PER_IMAGE_AND_CLASS, MAX_PATCHES_PER_CLASS - patch_counts[class_id])
            for row in np.flatnonzero(boxes[:, 4] == class_id)[:limit]:
                patch_counts[class_id] += 1
                position = positions[row] + rng.normal(0, POSITION_JITTER, (2, 2))
                yield _crop_box(image, boxes[row, :4], rng), class_id, image_id, group_id, position
        if patch_counts.total() >= MAX_PATCHES:
            return


def _crop_box(image: Pixels, box: Floats, rng: np.random.Generator) -> Pixels:
    size = np.tile(box[2:] - box[:2], 2)
    corners = box + size * (MARGIN * np.array([-1, -1, 1, 1]) + np.tile(rng.uniform(-CROP_JITTER, CROP_JITTER, 2), 2))
    limits = np.array(image.shape[1::-1])
    left, top = np.floor(corners[:2]).clip(0, limits - 1).astype(int)
    right, bottom = np.ceil(corners[2:]).clip([left + 1, top + 1], limits).astype(int)
    return np.asarray(cv2.resize(image[top:bottom, left:right], (PATCH_SIDE,) * 2, interpolation=cv2.INTER_AREA))
