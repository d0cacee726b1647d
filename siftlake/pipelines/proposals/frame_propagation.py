"""`propose --from frames`: the objects and masks of labelled frames, carried to the frames around them."""

from collections.abc import Callable, Iterator
from typing import Protocol

import polars as pl

from siftlake.commands.active import ProposeOptions
from siftlake.errors import SiftlakeError
from siftlake.lake.writing import Run
from siftlake.pipelines.proposals.frame_gaps import Gap, find_gaps
from siftlake.pipelines.proposals.mask_propagation import MaskPropagator
from siftlake.pipelines.proposals.object_propagation import ObjectPropagator
from siftlake.pipelines.proposals.store import Proposal, ProposalWriter
from siftlake.tasks import DETECT, SEGMENT, TASK_SPECS


class Propagator(Protocol):
    def __init__(
        self, run: Run, options: ProposeOptions, sources: pl.DataFrame, unreadable: dict[str, str]
    ) -> None: ...

    def propose_gap(self, gap: Gap, count_frame: Callable[[str], None]) -> Iterator[Proposal]:
        """Yield the proposals of `gap`, and call `count_frame` with the id of each frame that is reached."""


PROPAGATORS: dict[str, type[Propagator]] = {DETECT: ObjectPropagator, SEGMENT: MaskPropagator}


def propose_frames(run: Run, options: ProposeOptions, unreadable: dict[str, str]) -> None:
    """Propose annotations for the selected frames. Images that cannot be read are added to `unreadable`."""
    gaps_by_task = {task: find_gaps(run.get_snapshot(), options.label_set, task, options.where) for task in PROPAGATORS}
    if not any(gaps_by_task.values()):
        raise SiftlakeError(
            "No selected frame shares a video or a sequence of numbered files, and a split, with a frame that has "
            "boxes or a mask. Annotate one frame in `siftlake ui`, or import it with `label`."
        )
    for task, gaps in gaps_by_task.items():
        _propose_gaps(run, options, task, gaps, unreadable)


def _propose_gaps(run: Run, options: ProposeOptions, task: str, gaps: list[Gap], unreadable: dict[str, str]) -> None:
    model = str(options.checkpoint) if task == DETECT else "optical flow"
    writer = ProposalWriter(run, options.label_set, task, options.source, model)
    gaps = [gap for gap in gaps if not gap.is_finished(writer, gap.compute_digest(model))]
    if not gaps:
        return
    propagator = PROPAGATORS[task](run, options, pl.concat(gap.sources for gap in gaps).unique("id"), unreadable)
    total_count = sum(gap.frame_count for gap in gaps)
    finished_count = 0
    reached_ids: set[str] = set()

    def count_frame(frame_id: str) -> None:
        reached_ids.add(frame_id)
        options.progress(f"Propagating {TASK_SPECS[task].description}", finished_count + len(reached_ids), total_count)

    for gap in gaps:
        writer.add_proposals(propagator.propose_gap(gap, count_frame), gap.compute_digest(model))
        finished_count += gap.frame_count
        reached_ids.clear()
    writer.commit()
