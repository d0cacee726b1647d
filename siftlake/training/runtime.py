"""Preprocessing and post-processing: from an image to a network's input, and from its outputs to a prediction.

Siftlake predicts through this file, and exports it beside `model.onnx` as `predict.py`. There it needs only NumPy,
Pillow and ONNX Runtime: `python predict.py IMAGE ...` prints one line of JSON per image, and `load(folder)(rgb)`
returns a `Prediction`. `read_image(folder, path)` returns `rgb`. For a model trained on images of more than 8 bits or
on chosen bands, it uses the exported `decoder` package, which needs OpenCV, tifffile and imagecodecs too.
"""

import importlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

Array = NDArray[Any]
Size = tuple[int, int]  # height, width

MIN_TILE_OVERLAP = 0.25  # as a fraction of a tile's side
NMS_IOU_THRESHOLD = 0.55
MIN_BOX_CONFIDENCE = 0.02
MAX_BOXES_PER_TILE = 300
TILE_EDGE_MARGIN = 0.015  # as a fraction of a tile's side; a box this close to an inner tile edge is truncated
MIN_TRUNCATED_COVERAGE = 0.8  # a truncated box is suppressed by a box that covers more than this fraction of it
MASK_MARGIN = 0.15  # as a fraction of a box's side; an object's mask may extend this far beyond its predicted box
MIN_MASK_BOUNDS_IOU = 0.5  # with the predicted box, for a mask's bounds to replace it
MIN_MASK_GRID_SIDE = 32  # the points per side at which an object's mask is evaluated before resizing
MAX_BOUNDARY_FRACTION = 0.3  # of a mask's pixels; with more, resizing whole class maps is faster


@dataclass(frozen=True)
class ModelConfig:
    """A model's task, classes and input geometry. It is stored as JSON, under `card` in `model.json`.

    An image is resized without cropping to `canvas`, and split into overlapping tiles if that is larger than `tile`.
    """

    task: str
    classes: list[str]
    canvas: Size  # of the resized image
    tile: Size  # of the network's input
    interpolation: str = "bicubic"
    threshold: float = 0.5  # the minimum confidence of a reported box
    fps: float | None = None  # the frame rate that a temporal model expects
    thresholds: list[float] | None = None  # the minimum probability of each reported tag; by default `threshold`

    @classmethod
    def create_square(cls, task: str, classes: list[str], side: int, interpolation: str = "bicubic") -> "ModelConfig":
        """Create a configuration with a single square tile of `side` pixels."""
        return cls(task, classes, (side, side), (side, side), interpolation)

    def get_tile_corners(self) -> list[tuple[int, int]]:
        """Return the top and left coordinates of each tile, in row-major order."""
        tops, lefts = map(_get_tile_offsets, self.canvas, self.tile)
        return [(top, left) for top in tops for left in lefts]

    def resize_image(self, rgb: Array) -> Array:
        """Resize the uint8 (height, width, 3) image `rgb` to `canvas`."""
        return np.asarray(Image.fromarray(rgb).resize(self.canvas[::-1], Image.Resampling[self.interpolation.upper()]))

    def cut_tiles(self, resized_image: Array) -> Array:
        """Return the (tiles, height, width, ...) tiles of an image of size `canvas`."""
        height, width = self.tile
        corners = self.get_tile_corners()
        return np.stack([resized_image[top : top + height, left : left + width] for top, left in corners])

    def decode_outputs(self, outputs: Sequence[Array], image_size: Size) -> "Prediction":
        """Merge the network's `outputs` for all tiles into one prediction for the original image of `image_size`."""
        return OUTPUT_DECODERS[self.task](self, outputs, image_size)


class Prediction(NamedTuple):
    """A model's prediction for one image."""

    labels: Array  # indices into `ModelConfig.classes`: one in total, or one per tag, box or pixel
    confidences: Array  # one per label; for a mask, at the resolution of `ModelConfig.canvas`
    probabilities: Array | None = None  # one per class, for class labels and for tags
    boxes: Array | None = None  # (n, 4) of x1, y1, x2, y2 in the image's pixels, by descending confidence
    outlines: list[str | None] | None = None  # one per box, as the JSON of a COCO `segmentation`

    def filter_by_confidence(self, threshold: float) -> "Prediction":
        """Drop the boxes with a confidence below `threshold`. Other predictions are unchanged."""
        if self.boxes is None:
            return self
        is_confident = self.confidences >= threshold
        outlines = self.outlines and list(compress(self.outlines, is_confident))
        labels, confidences = self.labels[is_confident], self.confidences[is_confident]
        return Prediction(labels, confidences, boxes=self.boxes[is_confident], outlines=outlines)


def compute_box_iou(first_xyxy: Array, second_xyxy: Array) -> Array:
    """Return the (n, m) pairwise IoU of n and m boxes, whose first four columns are x1, y1, x2 and y2."""

    def compute_overlap(axis: int) -> Array:
        starts = np.maximum(first_xyxy[:, None, axis], second_xyxy[:, axis])
        ends = np.minimum(first_xyxy[:, None, axis + 2], second_xyxy[:, axis + 2])
        return np.asarray((ends - starts).clip(min=0))

    intersections = compute_overlap(0) * compute_overlap(1)
    unions = _compute_box_areas(first_xyxy)[:, None] + _compute_box_areas(second_xyxy) - intersections
    return np.asarray(intersections / np.maximum(unions, 1e-9))


def create_class_prediction(probabilities: Array) -> Prediction:
    """Return the prediction of a classifier with these class `probabilities`."""
    labels = probabilities.argmax(axis=0, keepdims=True)
    return Prediction(labels, probabilities[labels], probabilities)


def encode_outline(patch: Array, top: int, left: int, image_size: Size) -> str:
    """Return the JSON of COCO's compressed RLE for an image that is empty but for boolean `patch` at `top`, `left`."""
    height, width = image_size
    columns, rows = np.nonzero(np.diff(patch.T, prepend=False, append=False))
    edges, edge_counts = np.unique((left + columns) * height + top + rows, return_counts=True)
    edges = edges[(edge_counts == 1) & (edges < height * width)]  # a run may continue in the next column
    runs = np.diff(edges, prepend=0, append=height * width)
    runs[3:] = runs[3:] - runs[1:-2]
    # Each number is written in signed 5-bit digits offset by 48, and 32 is added to all its digits except the last.
    shifted = runs[:, None] >> 5 * np.arange(7)
    has_next_digit = (shifted < -16) | (shifted > 15)
    characters = (48 + (shifted & 31) + 32 * has_next_digit).astype(np.uint8)
    is_written = np.insert(has_next_digit[:, :-1], 0, True, axis=1)
    return json.dumps({"size": [height, width], "counts": characters[is_written].tobytes().decode()})


def _get_tile_offsets(image_side: int, tile_side: int) -> list[int]:
    tile_count = 1 + math.ceil((image_side - tile_side) / ((1 - MIN_TILE_OVERLAP) * tile_side))
    offsets: list[int] = np.linspace(0, image_side - tile_side, tile_count).astype(int).tolist()
    return offsets


def _compute_box_areas(xyxy: Array) -> Array:
    return np.asarray((xyxy[:, 2:4] - xyxy[:, :2]).prod(axis=1))


def _decode_class(config: ModelConfig, outputs: Sequence[Array], image_size: Size) -> Prediction:
    return create_class_prediction(outputs[0][0])


def _decode_tags(config: ModelConfig, outputs: Sequence[Array], image_size: Size) -> Prediction:
    """Return the tags that reach their thresholds, by descending probability."""
    probabilities = outputs[0][0]
    labels = np.flatnonzero(probabilities >= np.array(config.thresholds or config.threshold))
    labels = labels[np.argsort(-probabilities[labels], kind="stable")]
    return Prediction(labels, probabilities[labels], probabilities)


def _decode_mask(config: ModelConfig, outputs: Sequence[Array], image_size: Size) -> Prediction:
    """Label each pixel with the class whose probability is highest after bilinear resizing to `image_size`."""
    probabilities = outputs[0][0] if len(outputs[0]) == 1 else _blend_tiles(config, outputs[0])
    confidences = probabilities.max(axis=0)
    # NumPy's argmax is several times slower along the first axis. The ranks make the first class win a tie.
    ranks = np.arange(len(probabilities))[::-1].astype(np.min_scalar_type(len(probabilities)))
    labels = ranks[0] - ((probabilities == confidences) * ranks[:, None, None]).max(axis=0)
    if labels.shape != tuple(image_size):
        labels = _resize_labels(labels, probabilities, image_size)
    return Prediction(labels.astype(np.int16), confidences)


def _blend_tiles(config: ModelConfig, tile_probabilities: Array) -> Array:
    """Return the (classes, *canvas) mean of `tile_probabilities`, with weights that peak at each tile's centre."""
    height, width = config.tile
    weights = np.outer(*(np.bartlett(side + 2)[1:-1] for side in config.tile)).astype(np.float32)
    probabilities = np.zeros((len(config.classes), *config.canvas), np.float32)
    for (top, left), tile in zip(config.get_tile_corners(), tile_probabilities, strict=True):
        probabilities[:, top : top + height, left : left + width] += weights * tile
    probabilities /= probabilities.sum(axis=0)
    return probabilities


def _resize_labels(labels: Array, probabilities: Array, size: Size) -> Array:
    """Return the most probable of the classes in `labels` after resizing `probabilities` to `size`.

    In an enlargement, a pixel between four pixels of one class has that class, so only the boundaries are interpolated.
    """
    height, width = labels.shape
    is_boundary = np.zeros(labels.shape, bool)  # whether a pixel differs from its right, lower or lower right neighbour
    is_boundary[:, :-1] = labels[:, :-1] != labels[:, 1:]
    is_boundary[:-1] |= is_boundary[1:] | (labels[:-1] != labels[1:])
    classes = np.union1d(labels[is_boundary], labels[-1, -1])
    if size[0] < height or size[1] < width or is_boundary.mean() > MAX_BOUNDARY_FRACTION:
        maps = (Image.fromarray(probabilities[index]) for index in classes)
        return _find_most_probable(classes, (image.resize(size[::-1], Image.Resampling.BILINEAR) for image in maps))
    (tops, y_weights), (lefts, x_weights) = map(_locate_source_pixels, labels.shape, size)
    resized: Array = labels.take(lefts, axis=1).take(tops, axis=0)
    y, x = np.divmod(np.flatnonzero(is_boundary.take(lefts, axis=1).take(tops, axis=0)), size[1])
    sources, y_weights, x_weights = tops[y] * width + lefts[x], y_weights[y], x_weights[x]
    corners = sources + np.array([[0], [1], [width], [width + 1]])  # those past an edge have a weight of 0
    weights = (np.stack([1 - y_weights, y_weights])[:, None] * np.stack([1 - x_weights, x_weights])).reshape(4, -1)
    scores = (np.einsum("ij,ij->j", probabilities[index].take(corners, mode="clip"), weights) for index in classes)
    resized[y, x] = _find_most_probable(classes, scores)
    return resized


def _locate_source_pixels(source_side: int, side: int) -> tuple[Array, Array]:
    """Return, along one axis of an enlargement, the preceding source index and the weight of the following one."""
    positions = ((np.arange(side) + 0.5) * (source_side / side) - 0.5).clip(0, source_side - 1)
    return positions.astype(np.intp), (positions % 1).astype(np.float32)


def _find_most_probable(classes: Array, class_scores: Iterable[Any]) -> Array:
    """Return the element-wise argmax of `class_scores` as one of the ascending `classes`, holding one at a time."""
    arrays = map(np.asarray, class_scores)
    max_scores = next(arrays).copy()
    labels = np.full(max_scores.shape, classes[0])
    for class_index, scores in zip(classes[1:], arrays, strict=True):
        np.maximum(labels, (scores > max_scores) * class_index, out=labels)
        np.maximum(max_scores, scores, out=max_scores)
    return labels


def _decode_boxes(config: ModelConfig, outputs: Sequence[Array], image_size: Size) -> Prediction:
    return _select_detections(config, outputs, image_size)[0]


def _decode_instances(config: ModelConfig, outputs: Sequence[Array], image_size: Size) -> Prediction:
    """Add each box's outline, and scale its confidence by the mean probability of the pixels inside that outline."""
    prediction, sources = _select_detections(config, outputs[:2], image_size)
    _, cell_boxes, coefficients, prototypes = outputs
    tile_starts = np.array(config.get_tile_corners()) / config.canvas * image_size
    tile_sides = np.divide(config.tile, config.canvas) * image_size
    boxes, confidences, outlines = np.array(prediction.boxes), prediction.confidences.copy(), []
    for index, (tile, cell) in enumerate(sources):
        window = cell_boxes[tile, cell].reshape(2, 2)[:, ::-1]  # the first and last y and x, as fractions of the tile
        window = window + MASK_MARGIN * (window - window[::-1])
        starts, stops = (tile_starts[tile] + window.clip(0, 1) * tile_sides).round().astype(int)
        y, x = map(_locate_pixel_centres, starts, stops, tile_starts[tile], tile_sides)
        logits = _compute_mask_logits(prototypes[tile], coefficients[tile, cell], window, y, x)
        patch = logits > 0
        outlines.append(encode_outline(patch, starts[0], starts[1], image_size))
        boxes[index] = _fit_box_to_mask(boxes[index], patch, *starts)
        confidences[index] *= (1 / (1 + np.exp(-logits[patch]))).mean() if patch.any() else 0.5
    order = np.argsort(-confidences, kind="stable")
    return Prediction(prediction.labels[order], confidences[order], None, boxes[order], [outlines[i] for i in order])


def _locate_pixel_centres(start: int, stop: int, tile_start: float, tile_side: float) -> Array:
    return (np.arange(start, stop) + 0.5 - tile_start) / tile_side


def _fit_box_to_mask(box_xyxy: Array, patch: Array, top: int, left: int) -> Array:
    """Return the bounds of the mask, which are more precise than a regressed box unless the mask has failed."""
    y, x = top + np.flatnonzero(patch.any(axis=1)), left + np.flatnonzero(patch.any(axis=0))
    bounds = np.array([x[0], y[0], x[-1] + 1, y[-1] + 1]) if len(x) else box_xyxy
    return bounds if compute_box_iou(bounds[None], box_xyxy[None]).item() >= MIN_MASK_BOUNDS_IOU else box_xyxy


def _compute_mask_logits(prototypes: Array, coefficients: Array, window: Array, y: Array, x: Array) -> Array:
    """Return the (y, x) sum of `prototypes`, which span the tile, weighted by `coefficients`, which span `window`.

    The sum is taken on a grid of about the prototypes' resolution, and then interpolated.
    """

    def compute_axis_weights(fractions: Array, start: float, stop: float, cell_count: int, side: int) -> list[Array]:
        point_count = max(MIN_MASK_GRID_SIDE, math.ceil((stop - start) * cell_count))
        points = (np.arange(point_count) + 0.5) / point_count
        return [
            _compute_linear_weights(start + points * (stop - start), cell_count),
            _compute_linear_weights(points, side),
            _compute_linear_weights((fractions - start) / (stop - start), point_count),
        ]

    rows, columns = map(compute_axis_weights, (y, x), *window, prototypes.shape[1:], coefficients.shape[1:])
    logits = ((rows[0] @ prototypes @ columns[0].T) * (rows[1] @ coefficients @ columns[1].T)).sum(axis=0)
    return np.asarray(rows[2] @ logits @ columns[2].T)


def _compute_linear_weights(fractions: Array, cell_count: int) -> Array:
    """Return the (n, cell_count) weights that interpolate a row of cells at n `fractions` of its length."""
    positions = (fractions * cell_count - 0.5).clip(0, cell_count - 1)
    return np.asarray((1 - np.abs(positions[:, None] - np.arange(cell_count))).clip(min=0), np.float32)


def _select_detections(config: ModelConfig, outputs: Sequence[Array], image_size: Size) -> tuple[Prediction, Array]:
    """Collect the boxes of all tiles, suppress duplicates, and scale the rest to the image.

    Also return the indices of the tile and the cell of each box.
    """
    tile_scale = np.tile(config.tile[::-1], 2)
    canvas_scale = np.tile(config.canvas[::-1], 2)
    tile_detections = []
    for tile, (corner, scores, candidate_boxes) in enumerate(zip(config.get_tile_corners(), *outputs, strict=True)):
        box_indices, labels = np.nonzero(scores > MIN_BOX_CONFIDENCE)
        order = np.argsort(-scores[box_indices, labels], kind="stable")[:MAX_BOXES_PER_TILE]
        box_indices, labels = box_indices[order], labels[order]
        boxes = candidate_boxes[box_indices].clip(0, 1)
        offset = np.tile(corner[::-1], 2)
        is_inner_edge = np.concatenate([offset[:2] > 0, (offset + tile_scale < canvas_scale)[2:]])
        is_truncated = ((np.abs(boxes - [0, 0, 1, 1]) < TILE_EDGE_MARGIN) & is_inner_edge).any(axis=1)
        columns = [boxes * tile_scale + offset, scores[box_indices, labels], labels, is_truncated]
        tile_detections.append(np.column_stack([*columns, np.full(len(labels), tile), box_indices]))
    detections = np.concatenate(tile_detections)
    detections = detections[_suppress_non_maxima(detections[:, :7])]
    detections = detections[np.argsort(-detections[:, 4], kind="stable")]
    boxes = detections[:, :4] * np.tile(image_size[::-1], 2) / canvas_scale
    return Prediction(detections[:, 5].astype(int), detections[:, 4], boxes=boxes), detections[:, 7:].astype(int)


def _suppress_non_maxima(detections: Array) -> Array:
    """Return the indices that survive non-maximum suppression within each class.

    The columns of `detections` are x1, y1, x2, y2, confidence, class, and whether an inner tile edge truncates the box.
    A truncated box is ranked at half its confidence, so that the complete box from a neighbouring tile replaces it.
    """
    order = np.argsort(-detections[:, 4] * (1 - detections[:, 6] / 2), kind="stable")
    x1, y1, x2, y2, _, labels, is_truncated = np.ascontiguousarray(detections[order].T)
    areas = (x2 - x1) * (y2 - y1)
    is_selected = (areas > 0).tolist()
    for start in range(0, len(order), MAX_BOXES_PER_TILE):  # blocks bound the size of the matrix of pairs
        block, rest = np.s_[start : start + MAX_BOXES_PER_TILE, None], np.s_[start:]
        is_overlapping = (x1[block] < x2[rest]) & (x2[block] > x1[rest]) & (labels[block] == labels[rest])
        is_overlapping &= (y1[block] < y2[rest]) & (y2[block] > y1[rest])
        pairs = start + np.stack(np.divmod(np.flatnonzero(is_overlapping), len(order) - start))
        first, second = pairs[:, pairs[0] < pairs[1]]
        intersections = np.minimum(x2[first], x2[second]) - np.maximum(x1[first], x1[second])
        intersections *= np.minimum(y2[first], y2[second]) - np.maximum(y1[first], y1[second])
        suppresses = intersections > NMS_IOU_THRESHOLD * (areas[first] + areas[second] - intersections)
        suppresses |= (intersections > MIN_TRUNCATED_COVERAGE * areas[second]) & (is_truncated[second] > 0)
        for index, suppressed_index in zip(first[suppresses].tolist(), second[suppresses].tolist(), strict=True):
            if is_selected[index]:
                is_selected[suppressed_index] = False
    return np.extract(is_selected, order)


OUTPUT_DECODERS: dict[str, Callable[[ModelConfig, Sequence[Array], Size], Prediction]] = {
    "classify": _decode_class,
    "tag": _decode_tags,
    "segment": _decode_mask,
    "detect": _decode_boxes,
    "instance": _decode_instances,
}


def load(folder: str | Path) -> Callable[[Array], Prediction]:
    """Load the model exported to `folder`, as a function of an upright uint8 (height, width, 3) RGB image."""
    config = ModelConfig(**_read_metadata(folder)["card"])
    session = create_onnx_session(Path(folder, "model.onnx"))

    def predict(rgb: Array) -> Prediction:
        outputs = session.run(None, {"images": config.cut_tiles(config.resize_image(rgb))})
        return config.decode_outputs(outputs, (rgb.shape[0], rgb.shape[1])).filter_by_confidence(config.threshold)

    return predict


def create_onnx_session(path: Path) -> Any:
    """Open the ONNX file at `path` for CPU inference, with telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def _read_metadata(directory: str | Path) -> Any:
    return json.loads(Path(directory, "model.json").read_bytes())


def read_image(folder: str | Path, path: str | Path) -> Array:
    """Return the image file at `path` as upright uint8 RGB, converted as for training the model in `folder`."""
    decoding = _read_metadata(folder).get("decoding")
    if not decoding:
        return _read_rgb_or_exit(str(path))
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    scale_type = importlib.import_module("decoder.media.bit_depth").IntensityScale
    scales = {pixel_format: scale_type(**fields) for pixel_format, fields in decoding["scales"].items()}
    decode_source = importlib.import_module("decoder.media.source_image").decode_source
    try:
        return np.asarray(decode_source(Path(path).read_bytes(), scales=scales, bands=decoding["bands"]).rgb)
    except importlib.import_module("decoder.errors").InvalidImageError as error:
        sys.exit(f"{path} cannot be used: {error}.")


def _read_rgb_or_exit(path: str) -> Array:
    try:
        source = Image.open(path)
    except UnidentifiedImageError:
        sys.exit(f"{path} is not an 8-bit grey or colour image. `siftlake export` converts it as for training.")
    # Pillow opens 16-bit colour as RGB, and only its raw mode shows the bit depth.
    has_high_bit_depth = source.mode.startswith(("I", "F")) or any(";16" in str(tile) for tile in source.tile)
    image = ImageOps.exif_transpose(source)
    if has_high_bit_depth or image.convert("RGBA").getchannel("A").getextrema() != (255, 255):
        sys.exit(f"{path} is transparent or has more than 8 bits. `siftlake export` converts it as for training.")
    return np.asarray(image.convert("RGB"))


def main(model_directory: Path, arguments: list[str]) -> None:
    """Print one line of JSON for each image path in `arguments`.

    A mask of class indices is saved as a PNG file in the working directory. It never overwrites a file.
    """
    predict = load(model_directory)
    metadata = _read_metadata(model_directory)
    classes = metadata["card"]["classes"]
    if (options := metadata.get("preparation")) and "--prepared" not in arguments:
        sys.exit(f"This model needs images preprocessed by `siftlake ingest {options}`. If these are, pass --prepared.")
    for path in (argument for argument in arguments if argument != "--prepared"):
        prediction = predict(read_image(model_directory, path))
        result: dict[str, Any] = {"image": path}
        if prediction.labels.ndim == 2:
            result["mask"] = f"{Path(path).name}.mask.png"
            mask = prediction.labels.astype(np.uint8 if len(classes) <= 256 else np.uint16)
            with open(result["mask"], "xb") as file:
                Image.fromarray(mask).save(file, "PNG")
        else:
            result["labels"] = [classes[index] for index in prediction.labels]
            result["confidences"] = prediction.confidences.tolist()
            if prediction.boxes is not None:
                result["boxes"] = prediction.boxes.tolist()
            if prediction.outlines is not None:
                result["outlines"] = [json.loads(str(outline)) for outline in prediction.outlines]
        print(json.dumps(result))


if __name__ == "__main__":
    main(Path(__file__).parent, sys.argv[1:])
