"""The PSKUS and METC hand-washing data sets: `Videos/x.mp4` with `Annotations/AnnotatorK/x.json` or `x.csv`."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from siftlake.arrays import Ints, Mask
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.documents import Document, read_file_head
from siftlake.formats.annotations.schema import VideoAnnotation
from siftlake.formats.codecs.annotated_directory import AnnotatedDirectory
from siftlake.formats.tables.reader import normalise_header, pad_row, read_grids
from siftlake.media.timeline import Seconds, find_frames_at, get_median_frame_duration, parse_seconds

FORMAT = "hand-washing"
PATH_PATTERN = re.compile(
    r"(?i)(?:^|(?P<site>.*/))(?:annotations/)?(?P<annotator>annotator[ _-]?\w+)/(?P<video>[^/]+)\.(?P<suffix>json|csv)"
)
REQUIRED_HEADERS = ("frametime", "iswashing", "movementcode")
NOT_WASHING_CLASS = "not washing"
NOT_WASHING_CODE = -1
UNLABELLED_CODE = -2  # the code of a frame that the annotator did not label
BOOLEANS = {"0": False, "false": False, "1": True, "true": True}
LENGTH_TOLERANCE = 0.02  # the fraction by which a file's length may differ from its video's


class _FrameLabel(msgspec.Struct):
    is_washing: bool
    code: int


class _JsonFile(msgspec.Struct):
    labels: list[_FrameLabel]


def read_movement_files(directory: AnnotatedDirectory) -> None:
    """Read each annotator's file for each video. If it exists as both CSV and JSON, the JSON is read."""
    matches_by_stem = defaultdict(list)
    for name in directory.listing.documents:
        match = PATH_PATTERN.fullmatch(name)
        if match and re.search(r"(?i)is.?washing", read_file_head(directory.root / name)):
            matches_by_stem[name.rpartition(".")[0]].append(match)
    for matches in matches_by_stem.values():
        *duplicates, match = sorted(matches, key=lambda match: match["suffix"].lower())
        with directory.open_document(match[0], FORMAT) as document:
            codes, times = _read_json(document) if match["suffix"].lower() == "json" else _read_table(document)
            site = re.sub(r"(?i)annotations/$", "", match["site"] or "")
            video = f"{site}Videos/{match['video']}"
            document.parsed.tracks.append(VideoAnnotation(video, document.name, match["annotator"], codes, times))
            document.parsed.consumed_uris.update(str(directory.root / duplicate[0]) for duplicate in duplicates)


def _read_json(document: Document) -> tuple[Ints, None]:
    return _encode_labels(msgspec.convert(document.read_json(), _JsonFile, strict=False).labels), None


def _read_table(document: Document) -> tuple[Ints, Seconds]:
    document.read_bytes()  # checks the size, and adds the file to the digest
    try:
        (grid,) = read_grids(document.path).values()
    except SiftlakeError as error:
        raise ValueError(error) from error
    header_indices = (index for index, row in enumerate(grid) if set(map(normalise_header, row)) >= {*REQUIRED_HEADERS})
    header_index = next(header_indices, None)
    if header_index is None:
        raise ValueError("it needs the columns frame_time, is_washing and movement_code")
    header = [normalise_header(cell) for cell in grid[header_index]]
    column_indices = [header.index(name) for name in REQUIRED_HEADERS]
    labels_by_time: dict[float, _FrameLabel] = {}
    for row_number, cells in enumerate(grid[header_index + 1 :], header_index + 2):
        if any(cells) and cells != grid[header_index]:
            padded_cells = pad_row(cells, len(header))
            time, label = _parse_row([padded_cells[index] for index in column_indices], row_number)
            if labels_by_time.setdefault(time, label) != label:
                raise ValueError(f"row {row_number} has the time of an earlier row, and another movement")
    times = sorted(labels_by_time)
    return _encode_labels([labels_by_time[time] for time in times]), np.array(times)


def _parse_row(cells: list[str], row_number: int) -> tuple[float, _FrameLabel]:
    """`cells` are in the order of REQUIRED_HEADERS."""
    time = parse_seconds(cells[0])
    is_washing, code = (re.sub(r"[.,]0$", "", cell).lower() for cell in cells[1:])
    if time is None or is_washing not in BOOLEANS or not re.fullmatch(r"[0-9]{1,9}", code):
        raise ValueError(f"row {row_number} is not a time, a 0 or 1, and a whole number")
    return time, _FrameLabel(BOOLEANS[is_washing], int(code))


def _encode_labels(labels: list[_FrameLabel]) -> Ints:
    if not labels or min(label.code for label in labels) < 0:
        raise ValueError("it needs a movement code from 0 up for each frame")
    return np.array([label.code if label.is_washing else NOT_WASHING_CODE for label in labels], np.int64)


def align_track_to_frames(track: VideoAnnotation, frame_times: Seconds) -> Ints | str:
    """Return the code of each frame (frames,), or the reason that `track` cannot belong to this video.

    Entries are matched to frames by index if their counts agree, and otherwise by time.
    """
    frame_count = len(frame_times)
    codes = np.full(frame_count, UNLABELLED_CODE)
    count_tolerance = max(2, LENGTH_TOLERANCE * frame_count) if track.times is None else 0
    if abs(len(track.codes) - frame_count) <= count_tolerance:
        codes[: len(track.codes)] = track.codes[:frame_count]
        return codes
    if track.times is None:
        return f"it has {len(track.codes):,} frames, and the video {frame_count:,}"
    is_in_milliseconds = get_median_frame_duration(track.times) > 2
    entry_times = track.times / (1000 if is_in_milliseconds else 1)
    frame_duration = get_median_frame_duration(frame_times)
    if entry_times[-1] > (1 + LENGTH_TOLERANCE) * frame_times[-1] + 3 * frame_duration:
        return f"it runs to {entry_times[-1]:.1f} s, and the video to {frame_times[-1]:.1f} s"
    entry_indices = find_frames_at(entry_times, frame_times)
    max_offset = 1.5 * max(get_median_frame_duration(entry_times), frame_duration)
    has_nearby_entry = np.abs(entry_times[entry_indices] - frame_times) <= max_offset
    return np.where(has_nearby_entry, track.codes[entry_indices], codes)


@dataclass(frozen=True)
class AmbiguousFrames:
    """The frames of a video whose label is unreliable."""

    disputed: Mask  # (frames,): the annotators disagree
    near_change: Mask  # (frames,): within the margin of a change of movement

    @classmethod
    def from_codes(cls, codes: Ints, frame_times: Seconds, margin_seconds: float) -> Self:
        """`codes` is (annotators, frames). The time of a change is that of the new movement's first frame."""
        is_labelled = codes != UNLABELLED_CODE
        is_disputed = (is_labelled & (codes != codes.max(axis=0))).any(axis=0)
        is_change = (codes[:, 1:] != codes[:, :-1]) & is_labelled[:, 1:] & is_labelled[:, :-1]
        change_times = frame_times[1:][is_change.any(axis=0)]
        changes_before_window = np.searchsorted(change_times, frame_times - margin_seconds + 1e-4)
        changes_through_window = np.searchsorted(change_times, frame_times + margin_seconds + 1e-4)
        return cls(is_disputed, changes_through_window > changes_before_window)


def get_movement_class(code: int) -> str:
    return NOT_WASHING_CLASS if code == NOT_WASHING_CODE else str(code)
