"""Proposes the masks of a gap's frames. Where the masks from both ends reach a frame, they vote."""

from collections.abc import Callable, Iterator
from functools import partial

import polars as pl

from siftlake.arrays import Pixels
from siftlake.commands.active import ProposeOptions
from siftlake.formats.annotations.schema import VOID_NAMES, MaskAnnotation
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.annotation_loading import load_annotations
from siftlake.pipelines.labels.object_edits import remap_masks
from siftlake.pipelines.proposals.frame_gaps import Frame, Gap, Step, walk_frames
from siftlake.pipelines.proposals.store import PENDING, Proposal
from siftlake.propagation.mask_tracking import MaskEstimate, MaskTracker, fuse_masks


class MaskPropagator:
    def __init__(self, run: Run, options: ProposeOptions, sources: pl.DataFrame, unreadable: dict[str, str]) -> None:
        """`sources` has the `id` of every labelled frame that will be used."""
        snapshot = run.get_snapshot()
        items, _ = load_annotations(snapshot, sources["id"], options.label_set)
        remap_masks(snapshot, items, options.label_set)  # so that all of them have one legend
        self._masks = {item.sample_id: item.mask for item in items if item.mask}
        self._unreadable = unreadable

    def propose_gap(self, gap: Gap, count_frame: Callable[[str], None]) -> Iterator[Proposal]:
        *earlier_walks, last_walk = (walk_frames(walk, self._start_tracker, self._unreadable) for walk in gap.walks)
        waiting_steps: dict[str, list[Step[MaskEstimate]]] = {}
        for walk in earlier_walks:
            for step in walk:
                count_frame(step.frame_id)
                waiting_steps[step.frame_id] = [step]
        for step in last_walk:
            count_frame(step.frame_id)
            yield self._fuse_steps([*waiting_steps.pop(step.frame_id, ()), step])
        yield from map(self._fuse_steps, waiting_steps.values())

    def _start_tracker(self, source: Frame, source_pixels: Pixels) -> Callable[[Frame, Pixels], MaskEstimate]:
        tracker = MaskTracker(source_pixels, self._masks[source["id"]].load())
        return lambda _, pixels: tracker.advance(pixels)

    def _fuse_steps(self, steps: list[Step[MaskEstimate]]) -> Proposal:
        usable_steps = [step for step in steps if not step.estimate.is_cut]
        if not usable_steps:
            return Proposal(steps[0].frame_id, 0.0, sources=[steps[0].source_id], status=steps[0].status)
        steps = [step for step in usable_steps if step.status == PENDING] or usable_steps
        source_mask = self._masks[steps[0].source_id]
        void_values = {value for value, label in source_mask.legend.items() if label.lower() in VOID_NAMES}
        load = partial(fuse_masks, [step.estimate for step in steps], void_values)
        return Proposal(
            steps[0].frame_id,
            max(step.estimate.confidence for step in steps),
            mask=MaskAnnotation(load, source_mask.legend, source_mask.colours),
            sources=[step.source_id for step in steps],
            status=steps[0].status,
        )
