"""The samples that a few files can concern, so that a small ingest into a large lake derives no views of the others.

Each search reads a few stored columns, including superseded and undone rows, so it finds a superset of those samples.
Its result is None if the lake is small or the keys are many, since the complete views are then as quick.
"""

import polars as pl

from siftlake.lake.snapshot import Snapshot

MAX_KEY_COUNT = 16_384


def narrow_snapshot(snapshot: Snapshot, *id_lists: pl.Series | None) -> Snapshot:
    """Return a snapshot that has at least the samples in `id_lists`, where None stands for all samples."""
    short_lists = [ids.alias("id") for ids in id_lists if ids is not None and len(ids) <= MAX_KEY_COUNT]
    if snapshot.uses_view_cache and len(short_lists) == len(id_lists):
        return snapshot.restrict_to_samples(pl.concat(short_lists))
    return snapshot


def find_samples_at(snapshot: Snapshot, files: pl.DataFrame) -> pl.Series | None:
    """Find the samples, and the frames of the videos, that have had the `path` or the `origin` of one of `files`."""
    locations = files["path"], files["origin"]
    video_ids = _find_ids(snapshot, *(("videos", "id", keys) for keys in locations))
    if video_ids is None:
        return None
    frames = "samples", "id", video_ids.alias("video")
    return _find_ids(snapshot, frames, *(("locations", "sample_id", keys) for keys in locations))


def find_samples_from(snapshot: Snapshot, sources: list[str]) -> pl.Series | None:
    """Find the samples that have been in one of the ingested directories `sources`."""
    return _find_ids(snapshot, ("locations", "sample_id", pl.Series("source", sources)))


def find_samples_located_by(snapshot: Snapshot, run_id: str) -> pl.Series | None:
    """Find the samples that the run `run_id` has added or moved."""
    return _find_ids(snapshot, ("locations", "sample_id", pl.Series("run", [run_id])))


def find_samples_with_hashes(snapshot: Snapshot, hashes: pl.DataFrame) -> pl.Series | None:
    """Find the samples that have had a file with a `content_hash` in `hashes`, or an image with a `pixel_hash`."""
    file_hashes = hashes["content_hash"].drop_nulls()
    searches = [
        ("contents", "sample_id", hashes["pixel_hash"].drop_nulls()),
        ("contents", "sample_id", file_hashes.alias("file_hash")),
        ("prepared", "sample_id", file_hashes.alias("source_hash")),
        ("revisions", "sample_id", file_hashes),
    ]
    # A file's hash is in `samples` alone only for fills, and for images that formats 1 to 4 stored.
    if any(run.outputs.get("samples", 0) > run.outputs.get("contents", 0) for run in snapshot.runs):
        searches.append(("samples", "id", file_hashes))
    return _find_ids(snapshot, *searches)


def _find_ids(snapshot: Snapshot, *searches: tuple[str, str, pl.Series]) -> pl.Series | None:
    """Return the distinct results of `searches`, each of which has the arguments of `find_stored_values`."""
    if not snapshot.uses_view_cache or any(len(keys) > MAX_KEY_COUNT for _, _, keys in searches):
        return None
    return pl.concat([snapshot.find_stored_values(*search) for search in searches]).unique()
