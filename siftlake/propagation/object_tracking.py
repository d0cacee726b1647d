"""Carries boxes and outlines from frame to frame.

Optical flow predicts where an object is, and its template confirms that. Only if the template no longer matches,
because the object has turned or changed its shape, is the much slower segmenter asked for its outline.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import cv2
import numpy as np

from siftlake.arrays import Floats, Mask, Pixels
from siftlake.propagation.optical_flow import (
    MISMATCH_THRESHOLD,
    FrameMotion,
    compute_mismatch,
    estimate_motion,
    reduce_frame,
    warp_values,
)
from siftlake.propagation.template_matching import Template, TemplateMatch, clip_box, get_box_size, scale_box
from siftlake.training.runtime import compute_box_iou

MIN_RIGID_CORRELATION = 0.85  # from which an object is taken to have only moved and scaled
MIN_UNCONFIRMED_CORRELATION = 0.7  # from which a match stands although the segmenter finds no plausible outline
MIN_OBJECT_CONFIDENCE = 0.5
MIN_SEGMENTER_SCORE = 0.75
MIN_SEGMENTED_IOU = 0.6  # between the segmenter's box and the expected one
MIN_PATCH_IOU = 0.65  # the same for the outlines
PROMPT_MARGIN = 0.06  # of the size of a box; one that cuts off a part of its object gets only fragments
MAX_GROWTH = 0.3  # per frame, of the size of an object that is entering the frame
LOCAL_RADIUS, LOCAL_SCALES = 0.25, (1, 0.97, 1.03)
WIDE_RADIUS, WIDE_SCALES = 2.5, (1, 0.87, 1.15)
EXIT_RADIUS, EXIT_FRACTIONS = 0.6, (0.6, 0.3, 0.15)
MIN_VISIBLE_FRACTION = 0.1  # of a box, below which its object has left the frame
MAX_EXIT_FRACTION = 0.6  # the same for an object that cannot be found
BORDER_MARGIN = 2  # in pixels
SURROUNDING_SCALE = 1.3  # of a box, to include its object's shadow
NOVELTY_KERNEL = (7, 7)  # it averages out foliage and reflections, which the flow never matches pixel by pixel
NEW_OBJECT_SIDE_LIMITS = (0.03, 0.08)  # as fractions of the frame's shorter side

# Returns the mask, at the frame's size, of the object in a box, and its predicted IoU.
type BoxSegmenter = Callable[[Floats], tuple[Mask, float]]


@dataclass(frozen=True)
class Track:
    """One object in one frame."""

    index: int  # among the objects of the labelled frame
    box: Floats  # x1, y1, x2, y2, which may extend beyond the frame
    patch: Mask | None  # its pixels, to be stretched over `box`; None for a box without an outline
    template: Template
    cut_sides: Mask  # the sides of `box` at which the border cut it off when `template` was taken
    velocity: Floats  # of `box`, per frame
    frame_box: Floats  # 0, 0, width, height
    confidence: float = 1.0

    @property
    def visible_box(self) -> Floats:
        return self.box.clip(0, np.tile(self.frame_box[2:], 2))


@dataclass(frozen=True)
class ObjectEstimate:
    """The objects of one frame."""

    tracks: list[Track]
    has_new_content: bool  # whether something of an object's size has appeared outside `tracks`
    is_cut: bool

    @property
    def confidence(self) -> float:
        return min((track.confidence for track in self.tracks), default=1.0)

    @property
    def is_sure(self) -> bool:
        return self.confidence >= MIN_OBJECT_CONFIDENCE and not (self.has_new_content or self.is_cut)


class ObjectTracker:
    """Follows the `boxes` (n, 4) of the labelled frame `pixels` through the frames that are passed to `advance`."""

    def __init__(self, pixels: Pixels, boxes: Floats, patches: Sequence[Mask | None]) -> None:
        frame_box, velocity = np.array([0, 0, *pixels.shape[1::-1]], np.float32), np.zeros(4, np.float32)
        self._tracks = [
            Track(index, box, patch, Template(pixels, box), _find_cut_sides(box, pixels), velocity, frame_box)
            for index, (box, patch) in enumerate(zip(boxes, patches, strict=True))
        ]
        self._frame = reduce_frame(pixels)
        self._scale = np.tile(np.divide(self._frame.shape[1::-1], pixels.shape[1::-1]), 2).astype(np.float32)
        self._novelty = np.zeros(self._frame.shape[:2], np.float32)  # 1 where the labelled frame has no counterpart
        limits = np.multiply(NEW_OBJECT_SIDE_LIMITS, min(self._novelty.shape))
        sides = [float(get_box_size(box * self._scale).min()) / 2 for box in boxes] or [0.0]
        self._new_object_side = max(3, round(float(np.clip(np.median(sides), *limits))))

    def advance(self, pixels: Pixels, segment_box: BoxSegmenter) -> ObjectEstimate:
        """Return the estimate for the next frame, without the objects that have left it."""
        frame = reduce_frame(pixels)
        motion = estimate_motion(self._frame, frame)
        self._frame = frame
        previous_tracks = self._tracks
        matches = [_locate_template(track, pixels, self._predict_box(track, motion)) for track in previous_tracks]
        if motion.detect_cut(self._find_background([*previous_tracks, *matches])):
            return ObjectEstimate([], has_new_content=True, is_cut=True)
        moved = (_follow_track(*pair, pixels, segment_box) for pair in zip(previous_tracks, matches, strict=True))
        self._tracks = _flag_merged_tracks(previous_tracks, [track for track in moved if track])
        is_background = self._find_background([*previous_tracks, *self._tracks])
        return ObjectEstimate(self._tracks, self._detect_new_content(motion, is_background), is_cut=False)

    def _find_background(self, objects: Sequence[Track | TemplateMatch]) -> Mask:
        """Return the reduced pixels that are not in or next to the box of any of `objects`."""
        is_background = np.ones(self._frame.shape[:2], bool)
        for item in objects:
            x1, y1, x2, y2 = (scale_box(item.box, SURROUNDING_SCALE) * self._scale).clip(0).round().astype(int)
            is_background[y1:y2, x1:x2] = False
        return is_background

    def _predict_box(self, track: Track, motion: FrameMotion) -> Floats:
        """Shift the box by the median flow of the pixels that come from its centre, or else by its velocity."""
        x1, y1, x2, y2 = scale_box(track.box, 0.6) * self._scale
        is_source = cv2.inRange(motion.source_coordinates, (float(x1), float(y1)), (float(x2), float(y2))) > 0
        rows, columns = np.nonzero(is_source & (motion.mismatch < MISMATCH_THRESHOLD))
        if len(rows) < max(1, (x2 - x1) * (y2 - y1) / 4):
            return track.box + track.velocity
        shift = np.median(np.column_stack([columns, rows]) - motion.source_coordinates[rows, columns], axis=0)
        return (track.box + np.tile(shift, 2) / self._scale).astype(np.float32)

    def _detect_new_content(self, motion: FrameMotion, is_background: Mask) -> bool:
        """Unexplained pixels accumulate along the flow, because a slow object enters by a few columns a frame."""
        carried_novelty = warp_values(self._novelty, motion.source_coordinates)
        frames = self._frame, motion.warped_frame
        mismatch = compute_mismatch(*(np.asarray(cv2.blur(frame, NOVELTY_KERNEL), np.uint8) for frame in frames))
        self._novelty = np.maximum(carried_novelty, mismatch >= MISMATCH_THRESHOLD) * is_background
        side = self._new_object_side
        return bool(cv2.blur(self._novelty, (side, side), borderType=cv2.BORDER_CONSTANT).max() > 0.9)


def _follow_track(track: Track, match: TemplateMatch, pixels: Pixels, segment_box: BoxSegmenter) -> Track | None:
    """Return `track` in the frame `pixels`, or None if its object has left."""
    if _has_left(match.box, pixels):
        return None
    moved = replace(track, box=match.box, velocity=match.box - track.box, confidence=float(match.correlation))
    growing_sides = track.cut_sides & ~_find_cut_sides(match.box, pixels)  # more of the object has entered there
    is_rigid = match.correlation >= MIN_RIGID_CORRELATION and not growing_sides.any()
    if not is_rigid and match.correlation >= MIN_OBJECT_CONFIDENCE:
        grown_box, loose_box = (scale_box(match.box, 1 + 2 * margin) for margin in (MAX_GROWTH, PROMPT_MARGIN))
        prompt_box = clip_box(np.where(growing_sides, grown_box, loose_box), pixels)
        fallback = moved if match.correlation >= MIN_UNCONFIRMED_CORRELATION else replace(moved, confidence=0.0)
        moved = _segment_track(moved, prompt_box, pixels, segment_box) or fallback
    is_leaving = _compute_visible_fraction(track.box + track.velocity, pixels) < MAX_EXIT_FRACTION
    return None if is_leaving and moved.confidence < MIN_OBJECT_CONFIDENCE else moved


def _locate_template(track: Track, pixels: Pixels, expected_box: Floats) -> TemplateMatch:
    """Search around `expected_box`, and further away only if the flow has evidently missed the object."""
    match = track.template.find_match(pixels, expected_box, LOCAL_RADIUS, LOCAL_SCALES)
    if match.correlation >= MIN_OBJECT_CONFIDENCE or _has_left(match.box, pixels):
        return match
    expected_box = track.box + track.velocity
    matches = [track.template.find_match(pixels, expected_box, WIDE_RADIUS, WIDE_SCALES)]
    matches += [track.template.find_match(pixels, box, EXIT_RADIUS, WIDE_SCALES) for box in _list_exit_boxes(track)]
    matches = [track.template.find_match(pixels, candidate.box, LOCAL_RADIUS, LOCAL_SCALES) for candidate in matches]
    matches = [candidate for candidate in matches if not _has_left(candidate.box, pixels)]
    return max([match, *matches], key=lambda candidate: candidate.correlation)


def _list_exit_boxes(track: Track) -> list[Floats]:
    """Return the positions at which the object would be partly beyond a nearby border."""
    size = get_box_size(track.box)
    boxes = []
    for side, fraction in product(range(4), EXIT_FRACTIONS):
        axis, direction = side % 2, 1 if side >= 2 else -1
        shift = track.frame_box[side] - track.box[side] + direction * (1 - fraction) * size[axis]
        if 0 < direction * shift < WIDE_RADIUS * size.max():
            boxes.append(track.box + shift * (np.arange(4) % 2 == axis))
    return boxes


def _segment_track(track: Track, prompt_box: Floats, pixels: Pixels, segment_box: BoxSegmenter) -> Track | None:
    """Return `track` with the segmenter's outline and a new template, or None if that is not plausibly its object."""
    mask, score = segment_box(prompt_box)
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    box = np.array([x, y, x + width, y + height], np.float32)
    expected_box = np.median([track.visible_box, prompt_box, box], axis=0)  # each edge may lie between the first two
    if score < MIN_SEGMENTER_SCORE or compute_box_iou(box[None], expected_box[None]).item() < MIN_SEGMENTED_IOU:
        return None
    if track.patch is not None and _compute_patch_iou(track.patch, track.box, mask) < MIN_PATCH_IOU:
        return None
    patch = None if track.patch is None else mask[y : y + height, x : x + width].copy()
    return replace(track, box=box, patch=patch, template=Template(pixels, box), cut_sides=_find_cut_sides(box, pixels))


def _compute_patch_iou(patch: Mask, box: Floats, mask: Mask) -> float:
    """Return the IoU between `patch` and the frame-sized `mask`, within the visible part of `box`."""
    x1, y1, x2, y2 = box.round().astype(int)
    actual = mask[max(y1, 0) : y2, max(x1, 0) : x2]
    stretched = cv2.resize(patch.astype(np.uint8), (max(x2 - x1, 1), max(y2 - y1, 1))) > 0
    expected = stretched[max(-y1, 0) :, max(-x1, 0) :][: actual.shape[0], : actual.shape[1]]
    return int((expected & actual).sum()) / max(int((expected | actual).sum()), 1)


def _flag_merged_tracks(previous_tracks: list[Track], tracks: list[Track]) -> list[Track]:
    """Two tracks that have jumped onto one object both lose their confidence."""
    previous_boxes = {track.index: track.box for track in previous_tracks}
    boxes = np.array([track.box for track in tracks], np.float32).reshape(-1, 4)
    earlier_boxes = np.array([previous_boxes[track.index] for track in tracks], np.float32).reshape(-1, 4)
    is_merged = (compute_box_iou(boxes, boxes) - compute_box_iou(earlier_boxes, earlier_boxes) > 0.5).any(axis=1)
    return [
        replace(track, confidence=0.0) if merged else track for track, merged in zip(tracks, is_merged, strict=True)
    ]


def _has_left(box: Floats, pixels: Pixels) -> bool:
    return _compute_visible_fraction(box, pixels) < MIN_VISIBLE_FRACTION


def _compute_visible_fraction(box: Floats, pixels: Pixels) -> float:
    return float(get_box_size(clip_box(box, pixels)).prod() / get_box_size(box).prod())


def _find_cut_sides(box: Floats, pixels: Pixels) -> Mask:
    """Return whether the left, top, right and bottom side of `box` is at or beyond the border."""
    return np.concatenate([box[:2], pixels.shape[1::-1] - box[2:]]) <= BORDER_MARGIN
