"""Decoding, measuring and storing of video frames. This needs no lake table, so it can run on any cluster node."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from siftlake.arrays import Ints
from siftlake.lake.store import get_content_path
from siftlake.media.bit_depth import Scales, measure_range
from siftlake.media.measurements import ImageMeasurements, encode_full_quality_jpeg, measure_image
from siftlake.media.pixel_hash import hash_array
from siftlake.media.scene_change import SceneChangeDetector
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.preprocessing import Preprocessor

if TYPE_CHECKING:
    from siftlake.media.video import Video

type Row = dict[str, Any]


class DecodeTask(NamedTuple):
    """The frames of one video that one worker thread extracts."""

    video_row: Row  # of the `videos` table
    video: "Video"
    frame_indices: Ints
    decoder_thread_count: int
    is_last: bool  # the video's last task
    scales: Scales | None


class ExtractedFrame(NamedTuple):
    frame_index: int
    content_hash: str
    measurements: ImageMeasurements
    contents_row: Row | None  # of the `contents` table, for greyscale of more than 8 bits


class DecodeResult(NamedTuple):
    task: DecodeTask
    frames: list[ExtractedFrame]  # without idle frames
    decoded_count: int  # including idle frames


def run_decode_tasks(preprocessor: Preprocessor, tasks: Iterable[DecodeTask]) -> Iterator[DecodeResult]:
    """Run `tasks` in threads, and yield their results in order. Each frame is stored in the lake as a JPEG."""
    return map_in_threads(partial(_extract_frames, preprocessor), tasks)


def get_frame_path(content_hash: str) -> str:
    """Return the lake path of a stored frame."""
    return get_content_path("frames", content_hash, ".jpg")


def _extract_frames(preprocessor: Preprocessor, task: DecodeTask) -> DecodeResult:
    from siftlake.media.video import convert_to_rgb

    if not len(task.frame_indices):
        return DecodeResult(task, [], 0)
    frames = []
    decoded_count = 0
    detector = SceneChangeDetector()
    for frame_index, values in task.video.read_raw_frames(task.frame_indices, task.decoder_thread_count):
        decoded_count += 1
        rgb = preprocessor.steps.apply_crop(convert_to_rgb(values, task.scales))
        if task.video_row["skip_idle"] and not detector.detect_change(rgb):
            continue
        data = encode_full_quality_jpeg(rgb)
        content_hash = hashlib.sha256(data).hexdigest()
        preprocessor.lake.store_content(get_frame_path(content_hash), data)
        measurements = measure_image(data)
        contents_row = None
        if task.scales:
            value_range = measure_range(values)
            contents_row = value_range._asdict() | {"pixel_hash": hash_array(values)}
            measurements = measurements._replace(scaling=str(task.scales[value_range.pixel_format]))
        frames.append(ExtractedFrame(frame_index, content_hash, measurements, contents_row))
    return DecodeResult(task, frames, decoded_count)
