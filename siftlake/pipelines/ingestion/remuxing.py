"""Recognition of a video whose container or metadata changed, by the pixels of its sampled frames."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from siftlake.lake.snapshot import Snapshot
from siftlake.media.measurements import encode_full_quality_jpeg
from siftlake.media.pixel_hash import hash_array
from siftlake.media.preprocessing import PreprocessingConfig
from siftlake.pipelines.ingestion.identity import SampleRecord

if TYPE_CHECKING:
    from siftlake.media.video import Video


class FrameMatcher:
    """Compares videos by frame keys: a frame's pixel hash if it has one, or else the hash of its stored JPEG."""

    def __init__(self, snapshot: Snapshot, preprocessing: PreprocessingConfig) -> None:
        self._preprocessing = preprocessing
        self._frame_keys: dict[str, dict[int, str]] = {}  # video id -> frame index -> key
        # frame count -> (index, key) of the first sampled frame -> video ids
        self._video_ids: dict[int, dict[tuple[int, str], list[str]]] = defaultdict(lambda: defaultdict(list))
        videos = snapshot.query_frame("""
            SELECT video, frame_count, list(frame ORDER BY frame),
                   list(coalesce(pixel_hash, content_hash) ORDER BY frame)
            FROM _located JOIN (SELECT id AS video, len(times) AS frame_count FROM _video_files) USING (video)
            LEFT JOIN _current_contents ON sample_id = _located.id GROUP BY video, frame_count""")
        for video_id, frame_count, indices, keys in videos.iter_rows():
            self._frame_keys[video_id] = dict(zip(indices, keys, strict=True))
            self._video_ids[frame_count][indices[0], keys[0]].append(video_id)

    def find_candidate_ids(self, video: "Video") -> list[str]:
        """Return the ids of the recorded videos with the frame count of `video` and the same first sampled frame."""
        ids = self._video_ids.get(len(video.times), {})
        frames = self._compute_keys(video, sorted({index for index, _ in ids}))
        return [video_id for index, keys in frames for key in keys for video_id in ids.get((index, key), ())]

    def has_same_frames(self, video: "Video", record: SampleRecord) -> bool:
        """Return whether `video` has every recorded frame of `record`."""
        expected_keys = self._frame_keys[record.id]
        matched_count = 0
        for index, keys in self._compute_keys(video, list(expected_keys)):
            if expected_keys[index] not in keys:
                return False
            matched_count += 1
        return matched_count == len(expected_keys)

    def _compute_keys(self, video: "Video", indices: list[int]) -> Iterator[tuple[int, set[str]]]:
        from siftlake.media.video import convert_to_rgb

        if not indices:
            return
        for index, values in video.read_raw_frames(np.array(indices)):
            jpeg = encode_full_quality_jpeg(self._preprocessing.apply_crop(convert_to_rgb(values, None)))
            keys = {hashlib.sha256(jpeg).hexdigest()}
            if video.is_high_bit_depth:
                keys.add(hash_array(values))
            yield index, keys
