"""The runs of unlabelled frames between labelled ones, and a tracker's walk into such a gap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import polars as pl

from siftlake.arrays import Pixels
from siftlake.lake.snapshot import Snapshot
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.dataset_scope import build_selection_filter
from siftlake.pipelines.datasets.image_loading import attach_uris, decode_samples
from siftlake.pipelines.proposals.store import PENDING, UNRELATED, UNSURE, ProposalWriter, compute_inputs_digest

MAX_DISTANCE = 500  # in frames from a labelled one; it bounds the memory of a gap, and the work that a kill loses
LAST_NUMBER_PATTERN = r"([0-9]+)([^0-9/]*\.[^./]*)$"
# A sequence is a video, or the files whose paths differ only in their last number. It never spans two splits, so that
# no label of val or test reaches train. A sample with an annotation from a person has an `annotation_run`.
FRAMES_QUERY = f"""
    SELECT id, content_hash, annotation_run, video IS NOT NULL AS is_video,
           dense_rank() OVER (
               ORDER BY coalesce(video, regexp_replace(path, '{LAST_NUMBER_PATTERN}', '#\\2')), width, height,
                        coalesce(split, 'train')) AS sequence,
           coalesce(frame, try_cast(regexp_extract(path, '{LAST_NUMBER_PATTERN}', 1) AS BIGINT)) AS number
    FROM (SELECT id, video FROM _present) JOIN (SELECT * EXCLUDE (video) FROM samples) USING (id) LEFT JOIN (
        SELECT sample_id AS id, run AS annotation_run FROM _annotated
        WHERE usable AND manual_run IS NOT NULL AND label_set = ? AND task = ?
    ) USING (id)
    WHERE number IS NOT NULL AND NOT synthetic AND split IS DISTINCT FROM 'excluded' ORDER BY sequence, number, id"""

type Frame = dict[str, Any]  # a row of FRAMES_QUERY


class Estimate(Protocol):
    @property
    def is_sure(self) -> bool: ...

    @property
    def is_cut(self) -> bool: ...


@dataclass(frozen=True)
class Step[E]:
    """What one labelled frame implies for one frame of a gap."""

    frame_id: str
    source_id: str
    estimate: E
    status: str


@dataclass(frozen=True)
class Gap:
    """Each of `walks` is a labelled frame at one end of the gap, followed by the gap's frames by their distance."""

    walks: list[pl.DataFrame]

    @property
    def frame_count(self) -> int:
        return len(self.walks[0]) - 1

    @property
    def sources(self) -> pl.DataFrame:
        return pl.concat(walk.head(1) for walk in self.walks)

    def compute_digest(self, model: str) -> str:
        return compute_inputs_digest(self.sources.select("id", "content_hash", "annotation_run").rows(), model)

    def is_finished(self, writer: ProposalWriter, digest: str) -> bool:
        """Return whether the stored proposals reach, from each end, the other end or a frame where they stop."""
        for walk in self.walks:
            statuses = (writer.get_stored_status(frame_id, digest) for frame_id in walk["id"][1:])
            if next((status for status in statuses if status != PENDING), PENDING) is None:
                return False
        return True


def find_gaps(snapshot: Snapshot, label_set: str, task: str, where: str | None) -> list[Gap]:
    """Return the gaps next to the frames that a person annotated for `task`. `where` limits the unlabelled frames."""
    is_labelled = pl.col("annotation_run").is_not_null()
    frames = snapshot.query_frame(FRAMES_QUERY, label_set, task)
    frames = frames.filter(is_labelled | build_selection_filter(snapshot, where))
    frames = frames.filter((is_labelled.any() & ~is_labelled.all()).over("sequence"))
    gaps = []
    for sequence in attach_uris(snapshot, frames).partition_by("sequence"):
        labelled_indices = sequence["annotation_run"].is_not_null().arg_true()
        for start, stop in pairwise([-1, *labelled_indices, len(sequence)]):
            if stop - start > 1:
                forward = [sequence[start:stop]] if start >= 0 else []
                backward = [sequence[start + 1 : stop + 1].reverse()] if stop < len(sequence) else []
                gaps.append(Gap(forward + backward))
    return gaps


def walk_frames[E: Estimate](
    walk: pl.DataFrame,
    start_tracker: Callable[[Frame, Pixels], Callable[[Frame, Pixels], E]],
    unreadable: dict[str, str],
) -> Iterator[Step[E]]:
    """Yield a step for each frame of `walk` after the labelled one, up to the first that is not PENDING.

    `start_tracker` receives the labelled frame, and returns the function that receives each further one.
    """
    images = decode_samples(walk, decode_image, unreadable)
    source = walk.row(0, named=True)
    index, image = next(images, (None, None))
    if image is None or index != 0:
        return
    advance = start_tracker(source, image.rgb)
    for index, image in images:
        frame = walk.row(index, named=True)
        estimate = advance(frame, image.rgb)
        status = PENDING if estimate.is_sure and index < MAX_DISTANCE else UNSURE
        if estimate.is_cut and index == 1 and not frame["is_video"]:  # photos are numbered too
            status = UNRELATED
        yield Step(frame["id"], source["id"], estimate, status)
        if status != PENDING:
            return
