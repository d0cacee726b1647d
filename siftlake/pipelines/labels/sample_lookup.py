"""Queries for the samples, videos and frames that a label file can refer to."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
from msgspec import structs

from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.formats.paths.annotation_matcher import AnnotationMatcher
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.lake.snapshot import Snapshot
from siftlake.media.timeline import Seconds


def create_sample_matcher(snapshot: Snapshot) -> NameMatcher:
    """Return a matcher from file names to the ids of the data set's samples."""
    return NameMatcher(load_sample_files(snapshot))


def load_sample_files(snapshot: Snapshot) -> pl.DataFrame:
    """Return `id`, `path` and `origin` of every sample, in path order."""
    return snapshot.query_frame("SELECT id, path, origin FROM _present ORDER BY path")


def load_video_files(snapshot: Snapshot) -> pl.DataFrame:
    """Return `id`, `path` and `origin` of each available video. Of several with one `origin`, only the latest."""
    return snapshot.query_frame("""
        SELECT id, path, origin FROM _video_files WHERE copy IS NOT NULL OR NOT gone
        QUALIFY row_number() OVER (PARTITION BY origin ORDER BY gone, seq DESC) = 1 ORDER BY path""")


def load_sampled_frames(snapshot: Snapshot) -> pl.DataFrame:
    """Return `video`, `frame` and `sample_id` of every sample that is a video frame."""
    return snapshot.query_frame("SELECT video, frame, id AS sample_id FROM _present WHERE video IS NOT NULL")


def load_frame_times(snapshot: Snapshot) -> dict[str, Seconds]:
    """Map each video's id to the times of all its frames, sampled or not."""
    videos = snapshot.query_frame("SELECT id, times FROM _video_files")
    return {video_id: times.to_numpy() for video_id, times in zip(videos["id"], videos["times"], strict=True)}


def find_item_samples(
    snapshot: Snapshot, items: Sequence[ImageAnnotation], matcher: AnnotationMatcher
) -> list[list[str] | None]:
    """Return the ids of the samples that each item matches, or None for a video frame that was not sampled."""
    # A frame's `name` is that of its video, which must not match an image.
    image_items = [item if item.frame is None else structs.replace(item, name="") for item in items]
    matches: list[list[str] | None] = list(matcher.match(image_items))
    frame_indices = [index for index, item in enumerate(items) if item.frame is not None and not matches[index]]
    if frame_indices:
        frame_matches = _find_frame_ids(snapshot, [items[index] for index in frame_indices])
        for index, ids in zip(frame_indices, frame_matches, strict=True):
            matches[index] = ids
    return matches


def _find_frame_ids(snapshot: Snapshot, items: list[ImageAnnotation]) -> Iterator[list[str] | None]:
    """Yield each item's sample id, None for an unsampled frame, or its video ids unless exactly one matches."""
    videos = load_video_files(snapshot)
    frames = load_sampled_frames(snapshot)
    id_by_frame = {(video_id, frame): sample_id for video_id, frame, sample_id in frames.iter_rows()}
    aliased_items = [structs.replace(item, aliases=(Path(item.file).stem,)) for item in items]
    for item, video_ids in zip(items, AnnotationMatcher(videos).match(aliased_items), strict=True):
        if not video_ids and not item.name:  # a file that names no video refers to the only one
            video_ids = videos["id"].to_list()
        if len(video_ids) != 1:
            yield video_ids
        else:
            sample_id = id_by_frame.get((video_ids[0], item.frame))
            yield [sample_id] if sample_id else None
