"""The columns of a label table that select the frames of a video that a row applies to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from siftlake.errors import SiftlakeError
from siftlake.formats.tables.reader import normalise_header
from siftlake.media.timeline import Seconds, find_frames_at, get_median_frame_duration, parse_seconds

UNITS_BY_PREFERENCE = ("frames", "s", "ms")
UNITS_BY_AFFIX = {"frame": "frames", "ms": "ms"} | dict.fromkeys(("time", "s", "sec", "seconds", "times", ""), "s")
BOUND_KEYWORDS = {"start": ("start", "begin", "from"), "end": ("end", "stop", "to")}
# A normalised header -> its role (`start` or `end` of an interval, or `instant`) and its unit.
TIME_HEADERS = {
    **dict.fromkeys(("frame", "frameindex", "frameidx", "framenumber", "frameno", "frameid"), ("instant", "frames")),
    **dict.fromkeys(("times", "time", "timestamp", "timestamps", "seconds", "frametime", "t"), ("instant", "s")),
    **dict.fromkeys(("timems", "timestampms", "ms"), ("instant", "ms")),
    **{
        header: (role, unit)
        for role, keywords in BOUND_KEYWORDS.items()
        for keyword in keywords
        for affix, unit in UNITS_BY_AFFIX.items()
        for header in (keyword + affix, affix + keyword)
    },
}
ROUNDING_TOLERANCE_SECONDS = 0.0006  # a time that was rounded to milliseconds still selects its own frame


@dataclass(frozen=True)
class TimeColumns:
    column_indices: tuple[int, ...]  # none for a whole video, one for a single frame, two for an interval
    unit: str  # one of UNITS_BY_PREFERENCE
    is_unit_assumed: bool = False  # the headers, such as `start` and `end`, do not state the unit

    @classmethod
    def from_header(cls, header: list[str]) -> Self:
        """Select the time columns of `header`. An interval is preferred to an instant, and frame numbers to times."""
        names = list(map(normalise_header, header))
        indices = {TIME_HEADERS[name]: index for index, name in enumerate(names) if name in TIME_HEADERS}
        for unit in UNITS_BY_PREFERENCE:
            if ("start", unit) in indices and ("end", unit) in indices:
                end_name = names[indices["end", unit]]
                is_unit_assumed = unit == "s" and len(end_name) <= 4 and end_name != "ends"
                return cls((indices["start", unit], indices["end", unit]), unit, is_unit_assumed)
        if any(role != "instant" for role, _ in indices):
            raise SiftlakeError(
                "An interval of a video needs both a start and an end column in one unit, such as `start_s,end_s`."
            )
        for unit in UNITS_BY_PREFERENCE:
            if ("instant", unit) in indices:
                return cls((indices["instant", unit],), unit)
        return cls((), "")

    def find_frame_range(self, cells: Sequence[str], frame_times: Seconds) -> tuple[int, int] | str:
        """Return the half-open range of frame indices that the row `cells` selects, or the reason that it is invalid.

        An interval of times excludes its end, and an interval of frame numbers includes it.
        """
        frame_count = len(frame_times)
        time_cells = [cells[index] for index in self.column_indices]
        if not time_cells:
            return 0, frame_count
        values = []
        for cell in time_cells:
            value = self._parse_cell(cell)
            if value is None:
                return f"{cell!r} is not a {'frame number' if self.unit == 'frames' else 'time'}"
            values.append(value)
        if ambiguous_cells := [cell for cell in time_cells if self._has_ambiguous_separator(cell, frame_times)]:
            return f"{ambiguous_cells[0]!r} may have a decimal mark or a thousands separator"
        start, end = values[0], values[-1]
        if end < start:
            return "it ends before it starts"
        if self.unit != "frames":
            return self._convert_times_to_frames(start, end, frame_times)
        if start >= frame_count:
            return f"the video has {frame_count:,} frames"
        return int(start), int(min(end + 1, frame_count))

    def _convert_times_to_frames(self, start: float, end: float, frame_times: Seconds) -> tuple[int, int] | str:
        last_time = frame_times[-1]
        if self.is_unit_assumed and end.is_integer() and 2 * last_time + 1 < end <= len(frame_times):
            raise SiftlakeError(
                f"An interval ends at {end:g} in a video of {last_time:.1f} s and {len(frame_times):,} frames. "
                "Call the columns `start_frame,end_frame` or `start_s,end_s`."
            )
        if start > last_time + get_median_frame_duration(frame_times[-100:]):
            return f"the video ends at {last_time:.2f} s"
        if start == end:
            frame = int(find_frames_at(frame_times, start))
            return frame, frame + 1
        bounds = [start - ROUNDING_TOLERANCE_SECONDS, end - ROUNDING_TOLERANCE_SECONDS]
        start_frame, stop_frame = np.searchsorted(frame_times, bounds).tolist()
        return start_frame, stop_frame

    def _has_ambiguous_separator(self, cell: str, frame_times: Seconds) -> bool:
        """Return whether a cell such as `1,234` could be a number of thousands as well as a decimal fraction."""
        match = re.fullmatch(r"([1-9]\d{0,2})([.,])\d{3}", cell)
        return bool(match and (self.unit == "ms" or (match[2] == "," and 1000 * int(match[1]) <= frame_times[-1])))

    def _parse_cell(self, cell: str) -> float | None:
        """Return a frame number or a time in seconds, or None if `cell` is malformed."""
        if self.unit == "frames":
            match = re.fullmatch(r"([0-9]{1,12})(?:[.,]0)?", cell)
            return float(match[1]) if match else None
        value = parse_seconds(cell)
        return value / 1000 if value and self.unit == "ms" else value
