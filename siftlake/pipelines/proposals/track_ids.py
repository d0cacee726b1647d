"""Track ids for the objects of labelled frames. They are stored beside a person's annotation, which stays as it is."""

from collections.abc import Sequence

import msgspec
import numpy as np
import polars as pl
from scipy.optimize import linear_sum_assignment

from siftlake.formats.annotations.schema import Shape, decode_json, encode_json
from siftlake.lake.writing import Run
from siftlake.pipelines.proposals.outline_tracing import get_box
from siftlake.pipelines.proposals.store import load_objects
from siftlake.training.runtime import compute_box_iou

TRACK_ATTRIBUTE = "track_id"
MIN_TRACK_IOU = 0.3
# Ids are never reused, not even those of undone runs, which can be restored.
LAST_TRACK_ID_QUERY = """
    SELECT coalesce(max(try_cast(track_id AS BIGINT)), 0) FROM (
        SELECT track_id FROM boxes UNION ALL SELECT track_id FROM _stored_object_tracks)"""
EARLIER_PROPOSALS_QUERY = """
    SELECT sample_id, objects FROM _current_proposals SEMI JOIN requested ON id = sample_id
    WHERE label_set = ? AND len(objects) > 0"""


class LabelledObjects:
    """The valid objects of the labelled frames `sources`, whose attributes receive the track ids."""

    def __init__(self, run: Run, label_set: str, sources: pl.DataFrame) -> None:
        snapshot = run.get_snapshot()
        self._run = run
        self._objects = load_objects(snapshot, sources, label_set)
        self._last_track_id = snapshot.query_value(LAST_TRACK_ID_QUERY)
        self._new_rows: list[tuple[str, str, str]] = []
        # A person who redrew a frame in another tool continues the tracks that had been proposed for it.
        proposals = snapshot.query_frame(EARLIER_PROPOSALS_QUERY, label_set, requested=sources.select("id"))
        for sample_id, objects in proposals.iter_rows():
            proposed_shapes = [shape for shape in msgspec.convert(objects, list[Shape]) if not shape.fault]
            for index, other_index in match_shapes(self.get_shapes(sample_id), proposed_shapes):
                self.set_track_id(sample_id, index, get_track_id(proposed_shapes[other_index]))

    def get_shapes(self, sample_id: str) -> list[Shape]:
        return [shape for shape in self._objects[sample_id].values() if not shape.fault]

    def set_track_id(self, sample_id: str, index: int, track_id: str | None) -> None:
        """Give `track_id` to the object at `index`, unless it has an id, or another object of the frame has it."""
        shapes = self.get_shapes(sample_id)
        shape = shapes[index]
        if track_id is None or get_track_id(shape) is not None or track_id in map(get_track_id, shapes):
            return
        shape.attributes = encode_json(decode_json(shape.attributes) | {TRACK_ATTRIBUTE: track_id})
        object_id = next(key for key, candidate in self._objects[sample_id].items() if candidate is shape)
        self._new_rows.append((sample_id, object_id, track_id))

    def start_missing_tracks(self, sample_id: str) -> None:
        for index, shape in enumerate(self.get_shapes(sample_id)):
            if get_track_id(shape) is None:
                self._last_track_id += 1
                self.set_track_id(sample_id, index, str(self._last_track_id))

    def store_track_ids(self) -> None:
        self._run.write(
            "object_tracks", pl.DataFrame(self._new_rows, ["sample_id", "object_id", "track_id"], orient="row")
        )
        self._new_rows = []


def get_track_id(shape: Shape) -> str | None:
    track_id = decode_json(shape.attributes).get(TRACK_ATTRIBUTE)
    return None if track_id is None else str(track_id)


def match_shapes(first: Sequence[Shape], second: Sequence[Shape]) -> list[tuple[int, int]]:
    """Return the index pairs of the shapes that have one class and overlap enough to be one object."""
    if not (first and second):
        return []
    iou = compute_box_iou(*(np.array(list(map(get_box, shapes))) for shapes in (first, second)))
    iou *= np.equal.outer(*([shape.label for shape in shapes] for shapes in (first, second)))
    pairs = zip(*linear_sum_assignment(iou, maximize=True), strict=True)
    return [(int(row), int(column)) for row, column in pairs if iou[row, column] >= MIN_TRACK_IOU]
