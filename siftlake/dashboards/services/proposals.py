"""The proposals that await a decision, as the Proposals page and the editor show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.formats.annotations.schema import MaskAnnotation, Shape
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.annotation_loading import load_mask

UNDECIDED_PROPOSALS_QUERY = """
    SELECT id, task, method, status, confidence, split FROM proposals JOIN samples ON id = sample_id
    WHERE label_set = ? AND status IN ('pending', 'unsure') AND split IS DISTINCT FROM 'excluded' ORDER BY path, id"""
PROPOSAL_CONTENTS_QUERY = """
    SELECT sample_id, run, objects, _in_lake(mask) AS uri, legend
    FROM _current_proposals SEMI JOIN requested ON id = sample_id
    WHERE label_set = ? AND task = ? AND status IN ('pending', 'unsure')
      AND (objects IS NOT NULL OR mask IS NOT NULL)"""


@dataclass(frozen=True)
class ProposedAnnotation:
    run: str  # the id of the run of `propose`
    shapes: list[Shape] | None = None
    mask: MaskAnnotation | None = None


def load_proposed_annotations(view: DatasetView, sample_ids: Sequence[str], task: str) -> dict[str, ProposedAnnotation]:
    """Return the undecided proposal of each of `sample_ids` that has one."""

    def read_proposals(snapshot: Snapshot) -> list[tuple[Any, ...]]:
        if not snapshot.list_writes("proposals"):
            return []
        requested = pl.DataFrame({"id": sample_ids}, {"id": pl.String})
        return snapshot.query_frame(PROPOSAL_CONTENTS_QUERY, view.label_set, task, requested=requested).rows()

    return {sample_id: _build_annotation(*columns) for sample_id, *columns in view.read_snapshot(read_proposals)}


def _build_annotation(
    run: str, objects: list[Any] | None, uri: str | None, legend: list[dict[str, Any]]
) -> ProposedAnnotation:
    if uri:
        mask = MaskAnnotation(partial(load_mask, uri), {entry["value"]: entry["label"] for entry in legend})
        return ProposedAnnotation(run, mask=mask)
    shapes = [shape for shape in msgspec.convert(objects, list[Shape]) if not shape.fault]
    return ProposedAnnotation(run, shapes)
