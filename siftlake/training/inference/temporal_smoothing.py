"""Viterbi smoothing of a video's per-frame class probabilities into segments of one class."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats
from siftlake.media.timeline import Seconds


class TemporalSegment(NamedTuple):
    start_s: float
    end_s: float
    class_index: int
    confidence: float  # the mean probability of the class over the segment's frames


def find_segments(
    frame_times: Seconds, end_time: float, probabilities: Floats, min_seconds: float
) -> list[TemporalSegment]:
    """Partition a video into segments from its (frames, classes) `probabilities`. A frame lasts until the next one.

    Each second adds a reward of up to 1 to a class: half for being the most probable, and half in proportion to its
    probability. A class change costs `min_seconds`, so if there are several segments, each is longer than that.
    """
    boundaries = np.append(frame_times, end_time)
    classes = np.arange(probabilities.shape[1])
    is_most_probable = classes == probabilities.argmax(axis=1)[:, None]
    rewards = np.diff(boundaries)[:, None] * (probabilities + is_most_probable) / 2
    totals = np.zeros(len(classes))
    backpointers = np.empty(rewards.shape, np.int64)
    for frame, reward in enumerate(rewards):
        total_after_change = totals.max() - min_seconds
        backpointers[frame] = np.where(total_after_change > totals + 1e-9, totals.argmax(), classes)
        totals = np.maximum(totals, total_after_change) + reward
    path = np.full(len(frame_times), totals.argmax())
    for frame in range(len(frame_times) - 1, 0, -1):
        path[frame - 1] = backpointers[frame, path[frame]]
    change_frames = np.flatnonzero(np.diff(path)) + 1
    return [
        TemporalSegment(
            start_s=float(boundaries[start]),
            end_s=float(boundaries[end]),
            class_index=int(path[start]),
            confidence=float(probabilities[start:end, path[start]].mean()),
        )
        for start, end in pairwise([0, *change_frames, len(path)])
    ]


def find_tag_segments(
    frame_times: Seconds, end_time: float, probabilities: Floats, thresholds: Floats, min_seconds: float
) -> list[TemporalSegment]:
    """Return the segments in which each tag of (frames, tags) `probabilities` is present. They may overlap."""
    segments = []
    for tag_index, (tag_probabilities, threshold) in enumerate(zip(probabilities.T, thresholds, strict=True)):
        presence = np.interp(tag_probabilities, [0, threshold, 1], [0, 0.5, 1]).astype(np.float32)
        states = np.column_stack([presence, 1 - presence])
        for start, end, state, _ in find_segments(frame_times, end_time, states, min_seconds):
            if state == 0:
                confidence = tag_probabilities[(frame_times >= start) & (frame_times < end)].mean()
                segments.append(TemporalSegment(start, end, tag_index, float(confidence)))
    return sorted(segments)
