"""A model's probabilities, boxes or masks as arrays or tensors, in a mapping from each image's name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import (
    ClassInfo,
    ImageAnnotation,
    MaskAnnotation,
    ParsedAnnotations,
    Shape,
    encode_json,
)
from siftlake.formats.codecs.coco import normalise_id
from siftlake.formats.codecs.masks.class_keys import assign_classes
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.media.mask import MAX_MASK_VALUE, find_distinct_values
from siftlake.tasks import CLASSIFY, DETECT, SEGMENT

FORMAT = "arrays"
BOX_ROW_LENGTH = 6  # x1, y1, x2, y2, confidence, class


def convert_to_array(value: Any) -> NDArray[Any]:
    """Return a list, an array, or a PyTorch tensor on any device as a NumPy array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def infer_task(values: Mapping[Any, Any]) -> str:
    """Return the task that the first non-empty one of `values` is a prediction for."""
    for value in values.values():
        if isinstance(value, Mapping):
            return DETECT
        if (array := convert_to_array(value)).size:
            if array.ndim < 2:
                return CLASSIFY
            return DETECT if array.ndim == 2 and array.shape[1] == BOX_ROW_LENGTH else SEGMENT
    return DETECT


def stack_probabilities(values: Mapping[Any, Any]) -> NDArray[np.float64]:
    """Return the (images, classes) matrix of `values`, which are vectors of equal length."""
    vectors = [convert_to_array(value).astype(np.float64) for value in values.values()]
    for name, vector in zip(values, vectors, strict=True):
        if vector.ndim != 1 or vector.shape != vectors[0].shape or not vector.size:
            raise ValueError(f"{str(name)!r} has the shape {vector.shape}, and not one probability for each class")
    return np.stack(vectors)


def convert_boxes(values: Mapping[Any, Any], parsed: ParsedAnnotations) -> None:
    """Append an item for each of `values`: (n, 6) rows, or a dict of `boxes`, `scores`, `labels` and any `masks`."""
    for name, value in values.items():
        try:
            shapes = _build_shapes(value if isinstance(value, Mapping) else _split_rows(convert_to_array(value)))
        except (ValueError, TypeError, KeyError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"the boxes of {str(name)!r} are malformed: {cause}") from error
        parsed.items.append(ImageAnnotation(str(name), shapes=shapes))


def _split_rows(rows: NDArray[Any]) -> dict[str, Any]:
    if rows.size and (rows.ndim != 2 or rows.shape[1] != BOX_ROW_LENGTH):
        raise ValueError(f"their shape is {rows.shape}, and not (n, 6) for x1, y1, x2, y2, confidence and class")
    rows = rows.reshape(-1, BOX_ROW_LENGTH)
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}


def _build_shapes(fields: Mapping[str, Any]) -> list[Shape]:
    boxes = convert_to_array(fields["boxes"]).astype(float).reshape(-1, 4).tolist()
    scores, labels = (convert_to_array(fields[key]).reshape(-1).tolist() for key in ("scores", "labels"))
    if not len(boxes) == len(scores) == len(labels):
        raise ValueError(f"there are {len(boxes)} boxes, {len(scores)} scores and {len(labels)} labels")
    shapes = [
        Shape(
            normalise_class_name(normalise_id(label)), x1, y1, x2, y2, attributes=encode_json({"score": float(score)})
        )
        for (x1, y1, x2, y2), score, label in zip(boxes, scores, labels, strict=True)
    ]
    if fields.get("masks") is not None:
        for shape, mask in zip(shapes, convert_to_array(fields["masks"]), strict=True):
            shape.outline = geometry.encode_rle(mask.reshape(mask.shape[-2:]) > 0.5)
    return shapes


def convert_masks(values: Mapping[Any, Any], class_table: Sequence[ClassInfo], parsed: ParsedAnnotations) -> None:
    """Append an item for each of `values`: (height, width) class ids, or (classes, height, width) probabilities.

    The channels of probabilities are the values 0, 1, ... of `class_table`, which may be empty.
    """
    masks = {}
    for name, value in values.items():
        try:
            masks[str(name)] = _convert_mask(convert_to_array(value))
        except (ValueError, TypeError) as error:
            raise ValueError(f"the mask of {str(name)!r} is malformed: {error}") from error
    used_values = sorted({value for pixels, _ in masks.values() for value in find_distinct_values(pixels)})
    classes = assign_classes(used_values, class_table, False, [])
    parsed.classes += sorted(classes.values(), key=lambda info: info.value or 0)
    legend = {value: info.label for value, info in classes.items()}
    for name, (pixels, confidence) in masks.items():
        parsed.items.append(ImageAnnotation(name, mask=MaskAnnotation(pixels.view, legend), score=confidence))


def _convert_mask(array: NDArray[Any]) -> tuple[NDArray[Any], float | None]:
    """Return the class ids, and their mean probability if `array` has probabilities."""
    if array.ndim == 3 and len(array) > 1 and array.dtype.kind == "f":
        if not (array.min() >= 0 and np.allclose(array.sum(axis=0), 1, atol=0.02)):
            raise ValueError(f"its shape is {array.shape}, and it does not sum to 1 over its first axis; apply softmax")
        return array.argmax(axis=0).astype(np.min_scalar_type(len(array))), float(array.max(axis=0).mean())
    pixels = array[0] if array.ndim == 3 and len(array) == 1 else array
    if pixels.ndim != 2 or not pixels.size:
        raise ValueError(f"its shape is {array.shape}, and not (height, width) or (classes, height, width)")
    if not (pixels.min() >= 0 and pixels.max() <= MAX_MASK_VALUE and (pixels == np.floor(pixels)).all()):
        raise ValueError(f"its values are not whole numbers from 0 to {MAX_MASK_VALUE}")
    return pixels.astype(np.min_scalar_type(int(pixels.max())), copy=False), None
