"""Conversion of parsed boxes and masks to predictions in upright pixels. Any invalid one fails the import."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import cv2
import numpy as np
from msgspec import structs

from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.formats.annotations.coordinates import (
    ZERO_AREA_FAULT,
    CoordinateTransform,
    transform_shape,
)
from siftlake.formats.annotations.schema import ImageAnnotation, Shape
from siftlake.formats.tables.prediction_scores import get_score
from siftlake.media.limits import PIXEL_BUDGET
from siftlake.media.mask import find_distinct_values, remap_values
from siftlake.parallel import map_in_threads
from siftlake.pipelines.labels.image_transforms import ImageTransforms
from siftlake.pipelines.models.importing.prediction_set import ImportReport, PredictionSet
from siftlake.tasks import DETECT, SEGMENT
from siftlake.training.runtime import Prediction


def convert_boxes(
    items: Sequence[ImageAnnotation],
    format_name: str,
    names: Mapping[str, str],
    transforms: ImageTransforms,
    report: ImportReport,
) -> PredictionSet:
    """Return the boxes of the matched `items`. `names` has the class of each label; other labels are dropped.

    Boxes are not clipped and may have no area, so that they are scored as pycocotools scores them.
    """
    classes = list(dict.fromkeys(names.values()))
    class_indices = {label: classes.index(name) for label, name in names.items()}
    transforms.correct_declared_sizes(items)
    predictions = []
    for item, scores in zip(items, _read_scores(items, report), strict=True):
        with _translate_item_errors(item):
            transform = transforms.create_transform(item, (item.width, item.height), item.is_relative)
            shapes = [_transform_box(shape, transform) for shape in item.shapes or ()]
        report.unnamed_classes.update(shape.label for shape in shapes if shape.label not in names)
        ranked = sorted(zip(scores, shapes, strict=True), key=lambda entry: -entry[0])
        ranked = [(score, shape) for score, shape in ranked if shape.label in names]
        rows = [(class_indices[box.label], score, box.x1, box.y1, box.x2, box.y2) for score, box in ranked]
        table = np.array(rows, np.float64).reshape(-1, 6)
        outlines = [shape.outline for _, shape in ranked]
        report.digest.update(table.tobytes() + repr((item.sample_id, outlines)).encode())
        labels = table[:, 0].astype(np.int64)
        predictions.append(Prediction(labels, table[:, 1], None, table[:, 2:], outlines if any(outlines) else None))
    return PredictionSet(
        task=DETECT,
        format=format_name,
        classes=classes,
        class_counts=Counter(classes[index] for entry in predictions for index in entry.labels.tolist()),
        sample_ids=[str(item.sample_id) for item in items],
        load_prediction=predictions.__getitem__,
    )


def _read_scores(items: Sequence[ImageAnnotation], report: ImportReport) -> list[list[float]]:
    """Return the confidence of each shape of each item, from 0 to 1."""
    scores = [[get_score(shape, item) for shape in item.shapes or ()] for item in items]
    known_scores = [score for item_scores in scores for score in item_scores if score is not None]
    if any(scores) and not known_scores:
        raise SiftlakeError(
            "The boxes have no confidences, which mAP needs. Write each with its `score` (`save_conf=True` in "
            "Ultralytics), or import ground truth with `siftlake label`."
        )
    scale = 100 if known_scores and np.median(known_scores) > 1 else 1
    if scale > 1:
        report.notes.append("Confidences were read as percentages.")
    fractions = []
    for item, item_scores in zip(items, scores, strict=True):
        with _translate_item_errors(item):
            for shape, score in zip(item.shapes or (), item_scores, strict=True):
                if score is None or not 0 <= score <= scale * (1 + 1e-6):
                    confidence = "no confidence" if score is None else f"the confidence {score:g}"
                    raise ValueError(shape.fault or f"a box has {confidence}, and not one from 0 to {scale}")
        fractions.append([min(1.0, (score or 0) / scale) for score in item_scores])
    return fractions


def _transform_box(shape: Shape, transform: CoordinateTransform) -> Shape:
    if shape.outline and (shape.x1 == shape.x2 or shape.y1 == shape.y2):  # the outline is still checked and transformed
        outlined = structs.replace(shape, x1=math.nan)
        shape.outline = None
        return structs.replace(_transform_box(shape, transform), outline=_transform_box(outlined, transform).outline)
    transform_shape(shape, transform, may_be_rotated_box=False)
    if shape.fault not in (None, ZERO_AREA_FAULT):
        raise ValueError(f"a box is invalid: {shape.fault}")
    return shape


def convert_masks(
    items: Sequence[ImageAnnotation],
    format_name: str,
    names: Mapping[str, str],
    unnamed_values: set[int],
    transforms: ImageTransforms,
    report: ImportReport,
) -> PredictionSet:
    """Return the masks of the matched `items`. `names` has the class of every label in their legends.

    The masks that have one of `unnamed_values`, which the legends make void, are counted in `report`.
    """
    classes = list(dict.fromkeys(names.values()))
    class_indices = {label: classes.index(name) for label, name in names.items()}
    resized_ids = set()
    unnamed_by_index: dict[int, set[int]] = {}

    def load_prediction(index: int) -> Prediction:
        item = items[index]
        assert item.mask
        size = transforms.get_size(item)
        PIXEL_BUDGET.reserve(math.prod(size))
        with _translate_item_errors(item):
            values = item.mask.load()
            # As a relative annotation, a mask of another resolution only needs the image's aspect ratio.
            transform = transforms.create_transform(item, (values.shape[1], values.shape[0]), is_relative=True)
        if unnamed_values:
            unnamed_by_index[index] = unnamed_values.intersection(find_distinct_values(values))
        value_map = {value: class_indices[label] for value, label in item.mask.legend.items()}
        labels = remap_values(transform.transform_pixels(values), value_map)
        if labels.shape != size[::-1]:
            resized_ids.add(item.sample_id)
            labels = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
        return Prediction(labels, np.array([math.nan if item.score is None else item.score]))

    class_counts = Counter[str]()
    for item, prediction in zip(items, map_in_threads(load_prediction, range(len(items))), strict=True):
        class_counts.update(classes[index] for index in find_distinct_values(prediction.labels))
        report.digest.update(prediction.labels.tobytes() + repr((item.sample_id, item.score)).encode())
    report.unnamed_classes.update(str(value) for values in unnamed_by_index.values() for value in values)
    if resized_ids:
        report.notes.append(f"Masks that were resized to their images, by nearest neighbour: {len(resized_ids):,}.")
    return PredictionSet(
        task=SEGMENT,
        format=format_name,
        classes=classes,
        class_counts=class_counts,
        sample_ids=[str(item.sample_id) for item in items],
        load_prediction=load_prediction,
    )


@contextmanager
def _translate_item_errors(item: ImageAnnotation) -> Iterator[None]:
    try:
        yield
    except (ValueError, InvalidImageError) as error:
        location = item.file if item.is_sidecar else f"the prediction for {item.name!r}"
        raise SiftlakeError(f"Nothing was imported, because {location} cannot be used: {error}.") from error
