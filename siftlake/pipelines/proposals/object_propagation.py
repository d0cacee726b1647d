"""Proposes the objects of a gap's frames. The walks from both ends meet, and there their tracks are joined."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Mask, Pixels
from siftlake.commands.active import ProposeOptions
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import Shape
from siftlake.lake.writing import Run
from siftlake.pipelines.proposals.frame_gaps import Frame, Gap, Step, walk_frames
from siftlake.pipelines.proposals.outline_tracing import COORDINATE_DECIMALS, crop_patch, get_box, trace_outline
from siftlake.pipelines.proposals.store import PENDING, Proposal
from siftlake.pipelines.proposals.track_ids import LabelledObjects, get_track_id, match_shapes
from siftlake.propagation.object_tracking import ObjectEstimate, ObjectTracker

if TYPE_CHECKING:
    from siftlake.pipelines.datasets.image_encodings import EncodingSource

type ObjectStep = Step[ObjectEstimate]


class ObjectPropagator:
    def __init__(self, run: Run, options: ProposeOptions, sources: pl.DataFrame, unreadable: dict[str, str]) -> None:
        """`sources` has the `id` of every labelled frame that will be used."""
        self._objects = LabelledObjects(run, options.label_set, sources)
        self._lake = run.lake
        self._options = options
        self._unreadable = unreadable

    @cached_property
    def _encodings(self) -> "EncodingSource":
        from siftlake.pipelines.datasets.image_encodings import EncodingSource  # defers PyTorch

        return EncodingSource(self._lake, str(self._options.checkpoint), self._options.device)

    def propose_gap(self, gap: Gap, count_frame: Callable[[str], None]) -> Iterator[Proposal]:
        steps: dict[str, ObjectStep] = {}
        meeting: list[ObjectStep] = []
        walks = deque(walk_frames(walk, self._start_tracker, self._unreadable) for walk in gap.walks)
        while walks:
            if not (step := next(walks[0], None)):
                walks.popleft()
                continue
            walks.rotate()
            count_frame(step.frame_id)
            earlier_step = steps.setdefault(step.frame_id, step)
            if earlier_step is not step:
                meeting = [earlier_step, step]
                if earlier_step.status == PENDING:
                    break
                steps[step.frame_id] = earlier_step if step.estimate.is_cut else step
        carried_sources = {step.source_id for step in steps.values() if not step.estimate.is_cut}
        self._assign_track_ids([source for source in gap.sources["id"] if source in carried_sources], meeting)
        for step in steps.values():
            shapes = None if step.estimate.is_cut else self._build_shapes(step)
            confidence = 0.0 if shapes is None else step.estimate.confidence
            yield Proposal(step.frame_id, confidence, shapes, sources=[step.source_id], status=step.status)

    def _start_tracker(self, source: Frame, source_pixels: Pixels) -> Callable[[Frame, Pixels], ObjectEstimate]:
        shapes = self._objects.get_shapes(source["id"])
        boxes = np.array(list(map(get_box, shapes)), np.float32)
        tracker = ObjectTracker(source_pixels, boxes, [_rasterise_patch(shape, source_pixels) for shape in shapes])
        return lambda frame, pixels: tracker.advance(pixels, partial(self._segment_box, frame, pixels))

    def _segment_box(self, frame: Frame, pixels: Pixels, box: Floats) -> tuple[Mask, float]:
        size = pixels.shape[1], pixels.shape[0]
        (candidate,) = self._encodings.outline_boxes(frame["content_hash"], lambda: pixels, size, [box.tolist()])
        return candidate.to_mask(), candidate.score

    def _assign_track_ids(self, source_ids: list[str], meeting: list[ObjectStep]) -> None:
        """Objects that the two steps of `meeting` put in one position share an id. The others start tracks."""
        pairs = match_shapes(*map(self._build_shapes, meeting)) if meeting else []
        links = [
            [(step.source_id, step.estimate.tracks[index].index) for step, index in zip(meeting, pair, strict=True)]
            for pair in pairs
        ]
        for source_id in source_ids:
            for link in links:
                for target, (other_id, other_index) in (link, link[::-1]):
                    self._objects.set_track_id(*target, get_track_id(self._objects.get_shapes(other_id)[other_index]))
            self._objects.start_missing_tracks(source_id)
        self._objects.store_track_ids()

    def _build_shapes(self, step: ObjectStep) -> list[Shape]:
        """Fields that only COCO has, such as keypoints, describe the labelled frame, and are not carried."""
        sources = self._objects.get_shapes(step.source_id)
        shapes = []
        for track in step.estimate.tracks:
            source = sources[track.index]
            box = track.visible_box.astype(float).round(COORDINATE_DECIMALS)
            outline = None if track.patch is None else trace_outline(track.patch, track.box, box)
            x1, y1, x2, y2 = box.tolist()
            shapes.append(Shape(source.label, x1, y1, x2, y2, outline, source.iscrowd, source.attributes))
        return shapes


def _rasterise_patch(shape: Shape, pixels: Pixels) -> Mask | None:
    if not shape.outline:
        return None
    return crop_patch(geometry.rasterise_outline(geometry.parse_outline(shape.outline), *pixels.shape[1::-1]), shape)
