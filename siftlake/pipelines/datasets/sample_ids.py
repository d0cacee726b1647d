"""Resolving the samples that a user specifies by id, by path or by a SQL predicate."""

from collections.abc import Sequence

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import select_sample_ids


def resolve_sample_selection(snapshot: Snapshot, names: Sequence[str] | None, where: str | None) -> pl.Series:
    """Return the distinct ids of the samples with the ids or paths `names`, or of those that match `where`."""
    if bool(names) == (where is not None):
        raise SiftlakeError("Name the samples, by id or path, or pass --where; but not both.")
    if names:
        ids = resolve_sample_ids(snapshot, [names] if isinstance(names, str) else names)
    else:
        ids = select_sample_ids(snapshot, str(where))
    return ids.unique(maintain_order=True)


def resolve_sample_ids(snapshot: Snapshot, names: Sequence[str]) -> pl.Series:
    """Return the sample id for each id or path in `names`. Raise SiftlakeError for an unknown or ambiguous one."""
    query = """
        SELECT name, list(DISTINCT id) AS ids
        FROM (SELECT id, id AS name FROM _present UNION ALL SELECT id, path FROM _present)
        SEMI JOIN requested USING (name) GROUP BY name"""
    requested = pl.DataFrame({"name": list(names)}, {"name": pl.String})
    matches = requested.join(
        snapshot.query_frame(query, requested=requested), on="name", how="left", maintain_order="left"
    )
    unknown_names = matches.filter(pl.col("ids").is_null())["name"]
    if len(unknown_names):
        raise SiftlakeError(f"{snapshot.dataset!r} has no sample with the id or path {format_names(unknown_names, 3)}.")
    ambiguous_paths = matches.filter(pl.col("ids").list.len() > 1)["name"]
    if len(ambiguous_paths):
        raise SiftlakeError(f"Several samples have the path {format_names(ambiguous_paths, 3)}. Name them by id.")
    return matches["ids"].list.first()
