"""Ingestion of videos: each file is matched to a recorded video, and its sampled frames become samples."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from siftlake import defaults
from siftlake.arrays import Ints
from siftlake.cluster import Cluster
from siftlake.errors import InvalidImageError
from siftlake.lake.store import get_content_path
from siftlake.lake.writing import Run
from siftlake.media.bit_depth import Scales, measure_range
from siftlake.media.files import hash_file
from siftlake.media.timeline import sample_frames
from siftlake.parallel import get_core_count
from siftlake.pipelines.datasets.intensity_scales import update_scales
from siftlake.pipelines.datasets.preprocessing import Preprocessor
from siftlake.pipelines.datasets.tombstones import Tombstones, get_video_copy_key
from siftlake.pipelines.datasets.write_buffer import WriteBuffer
from siftlake.pipelines.ingestion.frame_extraction import (
    DecodeTask,
    ExtractedFrame,
    Row,
    get_frame_path,
    run_decode_tasks,
)
from siftlake.pipelines.ingestion.identity import VIDEO_QUERY, SampleRecord, SampleRegistry, compute_sample_id
from siftlake.pipelines.ingestion.image_reader import SourceFile
from siftlake.pipelines.ingestion.remuxing import FrameMatcher
from siftlake.progress import Progress

if TYPE_CHECKING:
    from siftlake.media.video import Video

MAX_FRAMES_PER_TASK = 2048  # a task holds its frames' thumbnails in memory


class SamplingConfig(NamedTuple):
    """The field names are columns of the `videos` table."""

    fps: float
    skip_idle: bool


@dataclass
class VideoCounts:
    """The outcome of ingesting videos."""

    videos: int = 0  # videos that were read
    new: int = 0  # of those, the new ones; the others had moved or were resampled
    frames: int = 0  # frames that were added
    idle: int = 0  # sampled frames that were skipped because the scene had not changed
    moved: int = 0  # recorded videos that were found at a new location
    resaved: int = 0  # recorded videos whose file has different bytes and the same frames
    overwritten: int = 0  # recorded videos whose file now has different frames
    damaged: dict[str, str] = field(default_factory=dict)  # the defect of each path; intact frames were added
    assumed_rate: int = 0  # raw streams that declare no frame rate, whose times assume 25 frames per second


@dataclass
class VideoIngestor:
    run: Run
    source_directory: str
    write_buffer: WriteBuffer
    copy_originals: bool
    preprocessor: Preprocessor
    cluster: Cluster
    tombstones: Tombstones
    requested_sampling: SamplingConfig | None  # if None, a video's recorded one, or else the data set's latest

    def __post_init__(self) -> None:
        self.counts = VideoCounts()
        self.deleted_count = 0  # files that were skipped, or not copied, because of their tombstones
        self.rejects: dict[str, str | None] = {}  # uri -> reason
        query = "SELECT * EXCLUDE (times) FROM _video_files ORDER BY seq, written_at"
        self._recorded_rows = {row["id"]: row for row in self.run.get_snapshot().query_frame(query).to_dicts()}
        self._frame_hashes: dict[str, dict[int, str]] = defaultdict(dict)  # video id -> frame index -> content hash
        self._overwritten_ids: set[str] = set()

    def ingest_files(self, files: pl.DataFrame, progress: Progress) -> None:
        """Ingest those of `files`, which has the columns of a SourceFile, that are new, changed or to be resampled."""
        present_rows = [row for row in self._recorded_rows.values() if not row["gone"]]
        latest_by_origin = {row["origin"]: row for row in present_rows}
        # An interrupted run may have added a file's new content without marking the old content as gone.
        self._overwritten_ids = {row["id"] for row in present_rows if latest_by_origin[row["origin"]] != row}
        pending_files = [
            file
            for file in map(SourceFile._make, files.iter_rows())
            if not self._is_up_to_date(file, latest_by_origin.get(file.origin))
        ]
        if not (pending_files or self._overwritten_ids):
            return
        self._load_records()
        self._process_files(pending_files, progress)
        self.counts.overwritten = len(self._overwritten_ids)
        if self._overwritten_ids:
            self._drop_overwritten_videos()

    def _get_sampling(self, recorded_row: Row | None) -> SamplingConfig:
        if self.requested_sampling:
            return self.requested_sampling
        row = recorded_row or next(reversed(self._recorded_rows.values()), None)
        return _get_recorded_sampling(row) if row else SamplingConfig(defaults.FPS, skip_idle=False)

    def _is_up_to_date(self, file: SourceFile, row: Row | None) -> bool:
        return (
            row is not None
            and not self.tombstones.restores
            and (row["bytes"], row["stamp"]) == (file.bytes, file.stamp)
            and _get_recorded_sampling(row) == self._get_sampling(row)
            and (row["copy"] is not None or not self.copy_originals)
        )

    def _load_records(self) -> None:
        snapshot = self.run.get_snapshot()
        preprocessor = self.preprocessor  # a closure over `self` would be a reference cycle
        self._registry = SampleRegistry(
            VIDEO_QUERY, lambda record: preprocessor.has_unchanged_files(record.origin, record.content_hash)
        )
        self._registry.load_records(snapshot)
        self._frame_matcher = FrameMatcher(snapshot, self.preprocessor.steps)
        frames = snapshot.query_frame("SELECT video, frame, content_hash FROM _located WHERE video IS NOT NULL")
        for video_id, frame_index, content_hash in frames.iter_rows():
            self._frame_hashes[video_id][frame_index] = content_hash

    def _process_files(self, files: list[SourceFile], progress: Progress) -> None:
        progress("Reading videos", 0, 0)
        tasks = (task for file in files for task in self._create_tasks(file))
        results = self.cluster.map_batches(partial(run_decode_tasks, self.preprocessor), tasks, len(files), 1)
        undecodable_count = 0  # in the current video
        for task, frames, decoded_count in results:
            self._add_frames(task, frames)
            self.counts.idle += decoded_count - len(frames)
            undecodable_count += len(task.frame_indices) - decoded_count
            if task.is_last:
                self._finish_video(task, undecodable_count)
                undecodable_count = 0
            self.write_buffer.commit_if_due()
            video_number = min(self.counts.videos + (not task.is_last), len(files))
            frame_number = int(task.frame_indices.max(initial=0)) + 1
            progress(f"Reading video {video_number} of {len(files)}", frame_number, len(task.video.times))
        self.write_buffer.commit()

    def _create_tasks(self, file: SourceFile) -> Iterator[DecodeTask]:
        """Yield the tasks that extract the missing frames of `file`: at least one, unless the file is rejected."""
        try:
            content_hash = hash_file(file.origin)
            if overwritten := self._registry.find_overwritten(file.origin, content_hash):
                self._overwritten_ids.add(overwritten.id)
            video = self._scan_video(file)
        except InvalidImageError as error:
            self.rejects[file.origin] = str(error)
            return
        if not (identity := self._identify_video(file, content_hash, video)):
            self.deleted_count += 1
            return
        row, recorded_row = identity
        sampling = self._get_sampling(recorded_row)
        frame_indices = sample_frames(video.times, sampling.fps)
        if recorded_row and _get_recorded_sampling(recorded_row) == sampling and not self.tombstones.restores:
            frame_indices = frame_indices[:0]
        elif not sampling.skip_idle:
            frame_indices = np.setdiff1d(frame_indices, list(self._frame_hashes[row["id"]]))
        if self.tombstones.fingerprints:
            frame_ids = (_compute_frame_id(row["id"], index) for index in frame_indices.tolist())
            frame_indices = frame_indices[~np.fromiter(map(self.tombstones.blocks_addition, frame_ids), bool)]
        scales = self._fit_scales(video, frame_indices) if video.is_high_bit_depth and len(frame_indices) else None
        partitions = _partition_frames(video, frame_indices, sampling.skip_idle)
        thread_count = max(1, get_core_count() // len(partitions))
        for number, partition in enumerate(partitions, 1):
            yield DecodeTask(
                row | sampling._asdict(), video, partition, thread_count, number == len(partitions), scales
            )

    def _scan_video(self, file: SourceFile) -> "Video":
        """Raise InvalidImageError if the video is unreadable, or if its first frame is too small for the crop."""
        from siftlake.media.video import scan_video

        video = scan_video(file.origin)
        if self.preprocessor.steps:
            for _, rgb in video.decode_frames(np.zeros(1, np.int64)):
                self.preprocessor.steps.apply_crop(rgb)
        return video

    def _fit_scales(self, video: "Video", frame_indices: Ints) -> Scales:
        frames = video.read_raw_frames(frame_indices, get_core_count())
        return update_scales(self.run, [measure_range(values) for _, values in frames])

    def _match_remuxed(self, file: SourceFile, video: "Video") -> SampleRecord | None:
        """Lake formats 1 to 4 stored untagged HD frames with the colours of BT.601, so that matrix is tried too."""
        for variant in (video, replace(video, untagged_hd_matrix="ITU601")):
            candidate_ids = self._frame_matcher.find_candidate_ids(variant)
            verify = partial(self._frame_matcher.has_same_frames, variant)
            if record := self._registry.match_resaved(file.path, file.origin, candidate_ids, verify):
                return record
        return None

    def _identify_video(self, file: SourceFile, content_hash: str, video: "Video") -> tuple[Row, Row | None] | None:
        """Return the video's updated row, and its recorded row if it has one; or None if it has been deleted.

        A duplicate of a file that still exists does not change the recorded location.
        """
        location = file._asdict() | {"source": self.source_directory, "gone": False, "content_hash": content_hash}
        record = self._registry.match_by_content(file.path, file.origin, content_hash)
        record = record or self._match_remuxed(file, video)
        if record:
            recorded_row = self._recorded_rows[record.id]
            is_duplicate = record.origin != file.origin and self._registry.is_at_origin(record)
            row = recorded_row if is_duplicate else recorded_row | location
            self.counts.moved += row["origin"] != record.origin
            self.counts.resaved += record.content_hash != content_hash
            self._overwritten_ids.discard(record.id)
        elif self.tombstones.blocks_addition(content_hash):
            return None
        else:
            recorded_row = None
            row = location | {"id": self._registry.create_id(file.path, content_hash), "copy": None, "damage": None}
        has_stale_copy = recorded_row and recorded_row["copy"] and recorded_row["content_hash"] != content_hash
        is_unpacked = self.run.lake.is_cached_file(file.origin)
        requires_copy = self.copy_originals or has_stale_copy or is_unpacked
        if requires_copy and self.tombstones.blocks_addition(get_video_copy_key(str(row["id"]))):
            self.deleted_count += 1
            row = row | {"gone": is_unpacked}
        elif requires_copy:
            lake_path = get_content_path("originals", content_hash, Path(file.path).suffix)
            row = row | {"copy": self.run.lake.store_content(lake_path, file.origin)}
        return row, recorded_row

    def _add_frames(self, task: DecodeTask, frames: list[ExtractedFrame]) -> None:
        video_id = task.video_row["id"]
        for frame_index, content_hash, measurements, contents_row in frames:
            if frame_index in self._frame_hashes[video_id]:
                continue
            self._frame_hashes[video_id][frame_index] = content_hash
            sample_id = _compute_frame_id(video_id, frame_index)
            position = {"video": video_id, "frame": frame_index, "time_s": task.video.times[frame_index]}
            self.write_buffer.add_sample(measurements, id=sample_id, content_hash=content_hash, **position)
            if contents_row:
                self.write_buffer.add("contents", contents_row | {"sample_id": sample_id})
            self._write_frame_location(task.video_row, frame_index, content_hash)
            self.counts.frames += 1

    def _finish_video(self, task: DecodeTask, undecodable_count: int) -> None:
        """Write the video's row if it changed, and its frames' locations if it moved."""
        row = task.video_row
        frame_hashes = self._frame_hashes[row["id"]]
        if not frame_hashes:
            self.rejects[row["origin"]] = "damaged video: no frame could be decoded"
            return
        damage = _describe_damage(task.video, undecodable_count)
        row = row | {"damage": damage or row["damage"], "times": task.video.times}
        recorded_row = self._recorded_rows.get(row["id"])
        if recorded_row and any(row[name] != recorded_row[name] for name in ("path", "origin", "gone")):
            for frame_index, content_hash in frame_hashes.items():
                self._write_frame_location(row, frame_index, content_hash)
        if not recorded_row or any(row[name] != value for name, value in recorded_row.items()):
            self.write_buffer.add("videos", row)
        if damage:
            self.counts.damaged[row["path"]] = damage
        self.counts.videos += 1
        self.counts.assumed_rate += task.video.has_assumed_rate
        self.counts.new += recorded_row is None

    def _write_frame_location(self, video_row: Row, frame_index: int, content_hash: str) -> None:
        """A frame's `path` and `origin` are its video's, followed by a file name such as /000010.jpg."""
        paths = {name: f"{video_row[name]}/{frame_index:06}.jpg" for name in ("path", "origin")}
        sample = {"sample_id": _compute_frame_id(video_row["id"], frame_index), "copy": get_frame_path(content_hash)}
        self.write_buffer.add("locations", video_row | paths | sample)

    def _drop_overwritten_videos(self) -> None:
        """Mark the videos as gone. Their unlabelled frames are removed, unless the lake has a copy of the video."""
        snapshot = self.run.get_snapshot()
        query = "SELECT * REPLACE (true AS gone) FROM _video_files WHERE id IN ?"
        video_rows = snapshot.query_frame(query, list(self._overwritten_ids))
        frame_rows = snapshot.query_frame(
            """
            SELECT frames.id AS sample_id, frames.* REPLACE (
                true AS gone,
                if(overwritten.copy IS NOT NULL
                   OR frames.id IN (SELECT sample_id FROM _labels UNION SELECT sample_id FROM _annotations),
                   frames.copy, NULL) AS copy)
            FROM _present frames JOIN overwritten ON overwritten.id = frames.video""",
            overwritten=video_rows,
        )
        self.run.write("locations", frame_rows)
        self.run.write("videos", video_rows)


def _get_recorded_sampling(video_row: Row) -> SamplingConfig:
    return SamplingConfig(video_row["fps"], video_row["skip_idle"])


def _partition_frames(video: "Video", frame_indices: Ints, skip_idle: bool) -> list[Ints]:
    if not len(frame_indices):
        return [frame_indices]
    # Each partition restarts scene detection, so with `skip_idle` their number must not depend on the core count.
    parallelism = 1 if skip_idle else max(get_core_count(), min(16, len(frame_indices) // 128))
    return video.partition_frames(frame_indices, max(parallelism, math.ceil(len(frame_indices) / MAX_FRAMES_PER_TASK)))


def _describe_damage(video: "Video", undecodable_count: int) -> str:
    """Return the value of the `damage` column, or an empty string for an intact video."""
    defects = []
    if video.is_truncated:
        defects.append(f"it is cut off after {video.times[-1]:.1f} s")
    if undecodable_count:
        defects.append(f"{undecodable_count} sampled frames could not be decoded")
    return ", and ".join(defects)


def _compute_frame_id(video_id: str, frame_index: int) -> str:
    return compute_sample_id(f"{video_id}\0{frame_index}")
