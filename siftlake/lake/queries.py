"""Queries that several commands and dashboard pages share."""

from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

import polars as pl

from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot, find_referenced_tables

MAX_SCANNED_LOOKUPS = 4  # about as many lookups as take the time of loading the whole result


class Encoder(NamedTuple):
    """A data set's active encoder: a row of the `encoders` view."""

    key: str  # identifies its rows in the `vectors` table
    model: str | None  # the name that it is loaded by; None for imported vectors
    dim: int


def look_up_rows(snapshot: Snapshot, query: str, keys: pl.Series, *parameters: Hashable) -> pl.DataFrame:
    """Return the rows of `query` in which the column named like `keys` has one of its values, in arbitrary order.

    In a large lake, the first lookups scan the cached views, so a command does not load the whole result. A process
    that makes more of them keeps that result in memory, as `Snapshot.query_cached` does.
    """
    tables = find_referenced_tables(query)
    counter = snapshot.get_cached(("lookup count", query, keys.name), tables, count, parameters)
    if snapshot.uses_view_cache and next(counter) < MAX_SCANNED_LOOKUPS:
        lookup = f"FROM ({query}) SEMI JOIN _keys USING ({keys.name})"
        return snapshot.query_frame(lookup, *parameters, _keys=keys.to_frame())
    return snapshot.query_cached(query, *parameters).filter(pl.col(keys.name).is_in(keys.implode()))


def get_active_encoder(snapshot: Snapshot) -> Encoder | None:
    """Return the active encoder of the snapshot's data set, or None if the data set has not been embedded."""
    rows = snapshot.query_frame("SELECT encoder, model, dim FROM encoders").rows()
    return Encoder(*rows[0]) if rows else None


def require_active_encoder(snapshot: Snapshot) -> Encoder:
    """Return the active encoder of the snapshot's data set. Raise SiftlakeError if it has none."""
    encoder = get_active_encoder(snapshot)
    if encoder is None:
        raise create_missing_embeddings_error(snapshot)
    return encoder


def get_active_encoder_model(snapshot: Snapshot) -> str | None:
    """Return the name that the active encoder is loaded by, or None if there is none or its vectors were imported."""
    encoder = get_active_encoder(snapshot)
    return encoder.model if encoder else None


def load_sample_hashes(snapshot: Snapshot) -> pl.DataFrame:
    """Return `id` and `content_hash` of every sample, in path order."""
    return snapshot.query_frame("SELECT id, content_hash FROM _present ORDER BY path")


def load_skipped_ids(snapshot: Snapshot, label_set: str) -> pl.Series:
    """Return the ids of the samples that are skipped for `label_set` or marked unusable."""
    query = "SELECT sample_id FROM skips WHERE coalesce(label_set = ?, true)"
    return snapshot.query_frame(query, label_set)["sample_id"]


def load_queued_ids(snapshot: Snapshot, label_set: str) -> pl.Series:
    """Return the ids of the samples in the labelling queue of `label_set`, in queue order."""
    query = "SELECT sample_id FROM queue WHERE label_set = ? ORDER BY round, rank"
    return snapshot.query_frame(query, label_set)["sample_id"]


def load_current_networks(snapshot: Snapshot, label_set: str) -> pl.DataFrame:
    """Return `id` and `task` of the current models of `label_set` that are not linear probes, ordered by task."""
    query = "SELECT id, task FROM models WHERE current AND label_set = ? AND architecture <> 'probe' ORDER BY task"
    return snapshot.query_frame(query, label_set)


def create_missing_embeddings_error(snapshot: Snapshot) -> SiftlakeError:
    return SiftlakeError(f"These samples of {snapshot.dataset!r} have no vectors yet. Run `siftlake embed` first.")
