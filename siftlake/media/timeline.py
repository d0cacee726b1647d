"""Conversion between times and frame indices, for videos with a constant or a variable frame rate."""

import re

import numpy as np
from numpy.typing import ArrayLike, NDArray

from siftlake.arrays import Ints

Seconds = NDArray[np.float64]

# An optional spreadsheet epoch date, then [[hours:]minutes:]seconds
TIME_PATTERN = re.compile(
    r"(?:1899-12-3\d )?(?:(?:(\d{1,4}):)?(\d{1,4}):)?((?:\d{1,12}(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d\d?)?) ?s?"
)


def parse_seconds(text: str) -> float | None:
    """Parse `75.5`, `75,5`, `1:15.5`, `0:01:15.5` or a spreadsheet's time value. Return None for any other text."""
    match = TIME_PATTERN.fullmatch(text)
    if not match:
        return None
    hours, minutes, seconds = match.groups()
    return 3600 * int(hours or 0) + 60 * int(minutes or 0) + float(seconds.replace(",", "."))


def get_median_frame_duration(frame_times: Seconds) -> float:
    """Return the median interval between the sorted `frame_times`, or 0 for a single frame."""
    return float(np.median(np.diff(frame_times))) if len(frame_times) > 1 else 0.0


def find_frames_at(frame_times: Seconds, query_times: ArrayLike) -> Ints:
    """Return the index of the frame displayed at each of `query_times`, given the sorted `frame_times`.

    Query times are often rounded, so one within half a median frame duration of the next frame selects that frame.
    """
    query_times = np.asarray(query_times, np.float64)
    current_frames = np.maximum(np.searchsorted(frame_times, query_times, "right") - 1, 0)
    next_frames = np.minimum(current_frames + 1, len(frame_times) - 1)
    tolerance = np.minimum(query_times - frame_times[current_frames], get_median_frame_duration(frame_times) / 2)
    return np.where(frame_times[next_frames] - query_times < tolerance, next_frames, current_frames)


def sample_frames(frame_times: Seconds, fps: float) -> Ints:
    """Return the sorted, distinct indices of the frames displayed at the multiples of 1 / `fps` seconds."""
    # Only a tick next to some frame can select a new frame, so the cost does not grow with `fps` or with pauses.
    ticks = np.unique([np.floor(frame_times * fps), np.ceil(frame_times * fps)]) / fps
    end_time = frame_times[-1] + get_median_frame_duration(frame_times) / 2
    return np.unique(find_frames_at(frame_times, ticks[ticks <= end_time]))
