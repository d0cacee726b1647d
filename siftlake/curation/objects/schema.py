"""The inputs and outputs of the checks. Box coordinates are fractions of the image's width and height."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from siftlake.arrays import Floats, Ints, Mask, Pixels


class AnnotatedImage(NamedTuple):
    # Boxes: (n, 6) rows of x1, y1, x2, y2, class index and iscrowd. Mask: (side, side) class indices, -1 to ignore.
    target: NDArray[Any]
    fold: int
    rgb: Pixels | None = None  # (side, side, 3); a head needs it
    feature_map: NDArray[Any] | None = None  # (rows, columns, channels), over the whole image; a head needs it
    prediction: Any = None  # another model's Detections, or its mask with the shape of `target`


class Detections(NamedTuple):
    boxes_xyxy: Floats  # (n, 4)
    labels: Ints
    confidences: Floats


class Finding(NamedTuple):
    """One suspected error of an image, with its correction."""

    kind: str
    score: float  # the probability that it is an error
    label: int | None  # the annotated class; None for a missing box
    suggested_label: int | None  # None to remove the box
    box_index: int | None = None  # the annotated box's row in the image's target
    suggested_xyxy: Floats | None = None  # None if the box stays where it is
    region: Mask | None = None  # (side, side): the pixels of a mask that should get `suggested_label`
    is_whole_region: bool = False  # `region` is a connected region of the annotated mask
