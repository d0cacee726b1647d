"""Conversion of per-frame label tracks into labels of sampled frames, and exclusion of ambiguous frames."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake import defaults
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.schema import AnnotationProblem, ImageAnnotation, ParsedAnnotations, VideoAnnotation
from siftlake.formats.codecs.hand_washing import (
    FORMAT,
    UNLABELLED_CODE,
    AmbiguousFrames,
    align_track_to_frames,
    get_movement_class,
)
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.media.timeline import Seconds
from siftlake.pipelines.labels.sample_lookup import load_frame_times, load_sampled_frames, load_video_files

# The `annotator` that the `skips` view shows for an excluded frame.
DISPUTED = "(annotators disagree)"
NEAR_CHANGE = "(near a change of label)"

type AlignedTrack = tuple[VideoAnnotation, NDArray[Any]]  # a track, and its code for each frame of the video


def check_margin(margin: float | None) -> None:
    if margin is not None and not 0 <= margin < math.inf:
        raise SiftlakeError(f"--margin must be a finite, non-negative number of seconds, not {margin}.")


@dataclass
class FrameLabelImporter:
    """Keeps every annotator's label. An ambiguous frame is only marked unusable, so a later import can restore it."""

    margin: float | None = None
    keep_disputed: bool = False
    _exclusion_reasons: dict[str, str | None] = field(default_factory=dict, init=False)  # by labelled frame's id

    def check_options_apply(self, annotations: list[ParsedAnnotations]) -> None:
        """Raise SiftlakeError if `margin` or `keep_disputed` is set and `annotations` has no label tracks."""
        has_tracks = any(parsed.format == FORMAT for parsed in annotations)
        if (self.margin is not None or self.keep_disputed) and not has_tracks:
            raise SiftlakeError(
                "--margin and --keep-disputed apply to hand-washing annotations such as Annotations/Annotator1/x.json, "
                "and none were found."
            )

    def create_frame_annotations(self, snapshot: Snapshot, parsed: ParsedAnnotations) -> list[ImageAnnotation]:
        """Return a label for each sampled frame and track. Tracks that fit no video are added to `parsed.problems`."""
        if not parsed.tracks:
            return []
        frame_times = load_frame_times(snapshot)
        tracks_by_video = _align_tracks(snapshot, parsed, frame_times)
        sampled_frames = load_sampled_frames(snapshot).filter(pl.col("video").is_in(list(tracks_by_video)))
        items = []
        for (video_id,), frames in sampled_frames.group_by("video"):
            items += self._label_frames(frames, tracks_by_video[video_id], frame_times[video_id])
        return items

    def exclude_ambiguous_frames(self, run: Run) -> tuple[int, int]:
        """Update `skips`, and return the numbers of disputed frames and of frames near a label change.

        A frame that the `skip` command has marked or restored is left as it is.
        """
        if self._exclusion_reasons:
            schema = dict.fromkeys(("sample_id", "annotator"), pl.String)
            changed_rows = run.get_snapshot().query_frame(
                """
                SELECT sample_id, reasons.annotator, reasons.annotator IS NOT NULL AS skipped FROM reasons
                LEFT JOIN (
                    SELECT sample_id, arg_max_null(annotator, seq) AS previous_reason,
                           bool_and(verb <> 'skip') AS is_automatic
                    FROM _skips JOIN (SELECT id AS run, verb FROM _runs) USING (run) WHERE label_set IS NULL GROUP BY 1
                ) USING (sample_id)
                WHERE reasons.annotator IS DISTINCT FROM previous_reason AND coalesce(is_automatic, true)""",
                reasons=pl.DataFrame(list(self._exclusion_reasons.items()), schema, orient="row"),
            )
            run.write("skips", changed_rows)
        reasons = list(self._exclusion_reasons.values())
        return reasons.count(DISPUTED), reasons.count(NEAR_CHANGE)

    def _label_frames(self, frames: pl.DataFrame, tracks: list[AlignedTrack], times: Seconds) -> list[ImageAnnotation]:
        margin = defaults.LABEL_MARGIN_SECONDS if self.margin is None else self.margin
        ambiguous = AmbiguousFrames.from_codes(np.stack([codes for _, codes in tracks]), times, margin)
        items = []
        for _, frame, sample_id in frames.iter_rows():
            for track, codes in tracks:
                if codes[frame] == UNLABELLED_CODE:
                    continue
                label = get_movement_class(codes[frame])
                items.append(
                    ImageAnnotation(sample_id, track.file, sample_id=sample_id, annotator=track.annotator, label=label)
                )
                self._exclusion_reasons[sample_id] = self._get_exclusion_reason(ambiguous, frame)
        return items

    def _get_exclusion_reason(self, ambiguous: AmbiguousFrames, frame: int) -> str | None:
        if ambiguous.disputed[frame] and not self.keep_disputed:
            return DISPUTED
        return NEAR_CHANGE if ambiguous.near_change[frame] else None


def _align_tracks(
    snapshot: Snapshot, parsed: ParsedAnnotations, frame_times: dict[str, Seconds]
) -> dict[str, list[AlignedTrack]]:
    matcher = NameMatcher(load_video_files(snapshot))
    tracks_by_video = defaultdict(list)
    for track, video_ids in zip(parsed.tracks, matcher.match([track.video for track in parsed.tracks]), strict=True):
        if not video_ids and track.video.count("/") == 1:
            video_ids = matcher.match([track.video.rpartition("/")[2]])[0]
        if len(video_ids) != 1:
            parsed.problems.append(AnnotationProblem(track.file, track.video, f"matches {len(video_ids)} videos"))
            continue
        codes_or_reason = align_track_to_frames(track, frame_times[video_ids[0]])
        if isinstance(codes_or_reason, str):
            parsed.problems.append(AnnotationProblem(track.file, track.video, codes_or_reason))
        else:
            tracks_by_video[video_ids[0]].append((track, codes_or_reason))
    return tracks_by_video
