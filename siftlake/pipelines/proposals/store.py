"""The rows of `proposals`. Each is a complete annotation of one sample, which a person has yet to accept."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import polars as pl

from siftlake.formats.annotations.schema import MaskAnnotation, Shape
from siftlake.lake.nested_frames import build_nested_frame
from siftlake.lake.schema import TABLES
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.media.mask import encode_mask, find_distinct_values
from siftlake.pipelines.datasets.write_buffer import COMMIT_SECONDS

PENDING, UNSURE, UNRELATED = "pending", "unsure", "unrelated"  # the stored statuses


@dataclass(frozen=True)
class Proposal:
    """It has `shapes` or a `mask`, except for a frame that nothing could be carried to."""

    sample_id: str
    confidence: float
    shapes: list[Shape] | None = None
    mask: MaskAnnotation | None = None
    sources: Sequence[str] = ()  # the ids of the other samples that it was derived from
    status: str = PENDING


@dataclass(kw_only=True)
class ProposalCounts:
    """The outcome of proposing outlines, objects or masks."""

    samples: int = 0  # samples that received a proposal
    objects: int = 0  # objects in those proposals
    masks: int = 0  # proposals that are a mask
    unsure: int = 0  # frames at which propagation stopped, and that `select` asks for
    waiting: int = 0  # proposals of this source, from any run, that nobody has decided on
    held_out: int = 0  # those of them in val or test, which a person must see one by one
    unreadable: dict[str, str] = field(default_factory=dict)  # URI of an image that could not be read -> reason


class ProposalWriter:
    """Appends the proposals of one `method` and `task` to `run`, in commits that bound the work lost by a kill."""

    def __init__(self, run: Run, label_set: str, task: str, method: str, model: str) -> None:
        self.run = run
        self.label_set = label_set
        self._constants = {"label_set": label_set, "task": task, "method": method, "model": model}
        snapshot = run.get_snapshot()
        query = "SELECT sample_id, manual_run FROM _annotated WHERE label_set = ? AND task = ?"
        self._manual_runs = dict(snapshot.query_frame(query, label_set, task).iter_rows())
        query = """
            SELECT sample_id, inputs, status FROM _proposals WHERE label_set = ? AND task = ? AND method = ?
            QUALIFY row_number() OVER (PARTITION BY sample_id ORDER BY seq DESC, written_at DESC) = 1"""
        self._stored = snapshot.query_frame(query, label_set, task, method).rows_by_key("sample_id", unique=True)
        self._rows: list[dict[str, Any]] = []
        self._committed_at = time.monotonic()

    def get_stored_status(self, sample_id: str, inputs: str) -> str | None:
        """Return the status of the sample's latest proposal, if that was made from `inputs`."""
        stored_inputs, status = self._stored.get(sample_id, (None, None))
        return status if stored_inputs == inputs else None

    def add_proposals(self, proposals: Iterable[Proposal], inputs: str) -> None:
        """Store those of `proposals` that are new, all in one commit. `inputs` is from `compute_inputs_digest`."""
        self._rows += [
            self._build_row(proposal) | {"inputs": inputs}
            for proposal in proposals
            if self.get_stored_status(proposal.sample_id, inputs) != proposal.status
        ]
        if time.monotonic() - self._committed_at > COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        self.run.write("proposals", build_nested_frame(self._rows, TABLES["proposals"]))
        self._rows = []
        self._committed_at = time.monotonic()

    def _build_row(self, proposal: Proposal) -> dict[str, Any]:
        row: dict[str, Any] = self._constants | {
            "sample_id": proposal.sample_id,
            "status": proposal.status,
            "confidence": proposal.confidence,
            "base_run": self._manual_runs.get(proposal.sample_id),
            "sources": list(proposal.sources),
            "source_runs": [self._manual_runs.get(source_id) for source_id in proposal.sources],
            "objects": None if proposal.shapes is None else list(map(msgspec.structs.astuple, proposal.shapes)),
        }
        if mask := proposal.mask:
            values = mask.load()
            row["mask"] = self.run.lake.store_mask(encode_mask(values, mask.colours))
            row["legend"] = [(value, mask.legend[value]) for value in find_distinct_values(values)]
        return row


def compute_inputs_digest(*inputs: object) -> str:
    """Return a digest of everything that a proposal depends on."""
    return hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:16]


def load_objects(snapshot: Snapshot, samples: pl.DataFrame, label_set: str) -> dict[str, dict[str, Shape]]:
    """Return the current objects of each `id` of `samples`, by object id and in order, including the invalid ones."""
    query = """
        SELECT * FROM _tracked_objects SEMI JOIN requested ON id = sample_id WHERE label_set = ?
        ORDER BY sample_id, object_index"""
    objects = defaultdict[str, dict[str, Shape]](dict)
    for row in snapshot.query_frame(query, label_set, requested=samples.select("id")).iter_rows(named=True):
        objects[row["sample_id"]][row["object_id"]] = msgspec.convert(row, Shape)
    return objects


def count_proposals(run: Run, label_set: str, method: str, unreadable: dict[str, str]) -> ProposalCounts:
    """Return the counts of `run`, including those from before it was interrupted."""
    query = """
        SELECT count(*) FILTER (is_new AND is_pending) AS samples,
               coalesce(sum(object_count) FILTER (is_new AND is_pending), 0)::BIGINT AS objects,
               count(uri) FILTER (is_new AND is_pending) AS masks, count(*) FILTER (status = 'unsure') AS unsure,
               count(*) FILTER (is_pending) AS waiting,
               count(*) FILTER (is_pending AND split IN ('val', 'test')) AS held_out
        FROM (SELECT *, run = ? AS is_new, status = 'pending' AS is_pending FROM proposals)
        LEFT JOIN (SELECT sample_id, split FROM _current_splits) USING (sample_id)
        WHERE label_set = ? AND method = ?"""
    counts = run.get_snapshot().query_frame(query, run.record.id, label_set, method)
    return ProposalCounts(**counts.row(0, named=True), unreadable=unreadable)
