"""Simulated annotators: one who clicks until an outline is good enough, and one who draws a polygon instead."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from transformers import Sam2Model, Sam2Processor

from siftlake import defaults
from siftlake.arrays import Mask, Pixels
from siftlake.formats.annotations.geometry import rasterise_outline, trace_contours
from siftlake.prompting.schema import Click

TARGET_IOU = 0.85
MAX_CLICK_COUNT = 10  # an object that needs more counts as this many

# (all clicks so far, the state that the last call returned or None) -> (mask, state)
type ClickHandler = Callable[[tuple[Click, ...], Any], tuple[Mask, Any]]


class ClickResult(NamedTuple):
    click_count: int
    first_iou: float
    is_reached: bool


class PlainSam:
    """transformers' SAM 2 as its documentation uses it: the top-scored of three masks, and then refinements of it."""

    def __init__(self) -> None:
        self.processor = Sam2Processor.from_pretrained(defaults.SAM_CHECKPOINT)
        self.model = Sam2Model.from_pretrained(defaults.SAM_CHECKPOINT).eval()

    @torch.no_grad()
    def encode(self, pixels: Pixels) -> ClickHandler:
        inputs = self.processor(images=pixels, return_tensors="pt")
        embeddings, sizes = self.model.get_image_embeddings(inputs["pixel_values"]), inputs["original_sizes"]

        @torch.no_grad()
        def handle_clicks(clicks: tuple[Click, ...], logits: Any) -> tuple[Mask, Any]:
            points = [[[[x - 0.5, y - 0.5] for x, y, _ in clicks]]]  # transformers takes pixel indices
            labels = [[[int(click.is_positive) for click in clicks]]]
            prompt = self.processor(input_points=points, input_labels=labels, original_sizes=sizes, return_tensors="pt")
            outputs = self.model(
                input_points=prompt["input_points"],
                input_labels=prompt["input_labels"],
                input_masks=logits,
                image_embeddings=embeddings,
                multimask_output=logits is None,
            )
            best = outputs.pred_masks[:, :, [int(outputs.iou_scores.argmax())]]
            return self.processor.post_process_masks(best, sizes)[0][0, 0].numpy(), best[0]

        return handle_clicks


def compute_iou(first: Mask, second: Mask) -> float:
    return np.count_nonzero(first & second) / np.count_nonzero(first | second)


def simulate_clicks(handle_clicks: ClickHandler, truth: Mask) -> ClickResult:
    """Click the point that is deepest inside an error, as SAM's own evaluation does, until TARGET_IOU is reached."""
    clicks: tuple[Click, ...] = ()
    mask, state, ious = np.zeros_like(truth), None, [0.0]
    while ious[-1] < TARGET_IOU and len(clicks) < MAX_CLICK_COUNT:
        clicks = (*clicks, find_next_click(mask, truth, clicks))
        mask, state = handle_clicks(clicks, state)
        ious.append(compute_iou(mask, truth))
    return ClickResult(len(clicks), ious[1], ious[-1] >= TARGET_IOU)


def find_next_click(mask: Mask, truth: Mask, earlier_clicks: Sequence[Click] = ()) -> Click:
    errors = np.stack([mask & ~truth, truth & ~mask])
    for x, y, _ in earlier_clicks:
        errors[:, int(y), int(x)] = False
    depths = np.stack([cv2.distanceTransform(np.pad(error, 1).view(np.uint8), cv2.DIST_L2, 3) for error in errors])
    is_missing, row, column = np.unravel_index(depths.argmax(), depths.shape)
    return Click(float(column) - 0.5, float(row) - 0.5, bool(is_missing))


def count_polygon_vertices(truth: Mask) -> int:
    """Return the fewest vertices with which a Douglas-Peucker simplification of `truth` reaches TARGET_IOU."""
    contours = [np.array(contour, np.float32).reshape(-1, 2) for contour in trace_contours(truth)]
    counts = []
    for tolerance in np.geomspace(0.5, 60, 40):
        rings = [ring for contour in contours if len(ring := cv2.approxPolyDP(contour, tolerance, closed=True)) > 2]
        mask = rasterise_outline([ring.ravel().tolist() for ring in rings], *truth.shape[::-1])
        if compute_iou(mask, truth) >= TARGET_IOU:
            counts.append(sum(map(len, rings)))
    return min(counts)
