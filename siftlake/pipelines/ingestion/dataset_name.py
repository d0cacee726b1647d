"""Selection of the data set for a source when `ingest` is called without `dataset`."""

import os
from contextlib import suppress
from itertools import count
from pathlib import PurePosixPath

import polars as pl

from siftlake import s3
from siftlake.arrays import get_evenly_spaced_indices
from siftlake.errors import InvalidImageError
from siftlake.formats.containers.naming import get_container_stem
from siftlake.formats.paths.listing import FileListing
from siftlake.lake.runs import RunRecord
from siftlake.lake.snapshot import Snapshot, list_datasets
from siftlake.lake.store import Lake
from siftlake.media.files import hash_file, read_and_hash_file
from siftlake.media.measurements import THUMBNAIL_SIDE
from siftlake.media.pixel_hash import hash_pixels
from siftlake.media.source_image import decode_source
from siftlake.pipelines.ingestion.candidate_samples import find_samples_at, narrow_snapshot

PROBED_FILE_COUNT = 16


def choose_dataset_name(lake: Lake, runs: list[RunRecord], source: str, directory: str, listing: FileListing) -> str:
    """Return the data set that was ingested from `source` or whose files moved there, or else a new name.

    A new name is the base name of `source`, qualified by its parent's if another existing directory has that name.
    A copy is not a move: while the original directory exists, `source` gets its own data set.
    """
    path = PurePosixPath(source)
    is_container = source in listing.unpacked_origins.values()
    name = get_container_stem(source) if is_container else path.name if source == directory else path.stem
    existing_names = list_datasets(runs)
    if not existing_names:
        return name
    ingest_runs = [
        run for run in runs if run.verb == "ingest" and run.status == "done" and run.dataset in existing_names
    ]
    for run in reversed(ingest_runs):
        if run.settings.get("source") == source:
            return str(run.dataset)
    if matching_dataset := _find_dataset_by_files(Snapshot(lake, runs), listing):
        return matching_dataset
    if not any(map(path_exists, {run.settings["source"] for run in ingest_runs if run.dataset == name})):
        return name
    qualified = f"{path.parent.name}-{name}".lstrip("-")
    candidates = (qualified if number == 1 else f"{qualified}-{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in existing_names)


def path_exists(path: str) -> bool:
    """Return whether a file or directory exists at the local path or S3 URL `path`."""
    return bool(s3.get_object_info(path) or s3.is_directory(path)) if s3.is_url(path) else os.path.exists(path)


def _find_dataset_by_files(snapshot: Snapshot, listing: FileListing) -> str | None:
    """Return the data set that has at least half of the probed files, at the same origin or at a deleted one."""
    probed = _hash_probed_files(listing)
    matches = narrow_snapshot(snapshot, find_samples_at(snapshot, probed)).query_frame(
        """
        WITH stored AS (
            SELECT dataset, path, origin, content_hash, pixel_hash FROM _still_images
            UNION ALL BY NAME SELECT dataset, path, origin, content_hash FROM _video_files
        )
        SELECT DISTINCT dataset, probed.path, stored.origin, stored.origin = probed.origin AS has_same_origin
        FROM stored JOIN probed ON stored.path = probed.path OR stored.origin = probed.origin
        WHERE stored.content_hash = probed.file_hash OR stored.pixel_hash = probed.pixel_hash""",
        probed=probed,
    )
    is_copy = pl.Series([path_exists(origin) for origin in matches["origin"]], dtype=pl.Boolean)
    counts = matches.filter(pl.col("has_same_origin") | ~is_copy).group_by("dataset").agg(pl.col("path").n_unique())
    ranked = counts.filter(2 * pl.col("path") >= len(probed)).sort("path", "dataset", descending=[True, False])
    return str(ranked["dataset"][0]) if len(ranked) else None


def _hash_probed_files(listing: FileListing) -> pl.DataFrame:
    files = pl.concat([listing.files.with_columns(is_image=True), listing.videos.with_columns(is_image=False)])
    probed_files = files[get_evenly_spaced_indices(len(files), PROBED_FILE_COUNT)]
    rows: list[tuple[str, str, str, str | None]] = []
    for path, origin, is_image in probed_files.select("path", "origin", "is_image").iter_rows():
        with suppress(InvalidImageError):
            if is_image:
                data, file_hash = read_and_hash_file(origin)
                rows.append(
                    (path, origin, file_hash, hash_pixels(decode_source(data, min_longer_side=THUMBNAIL_SIDE), data))
                )
            else:
                rows.append((path, origin, hash_file(origin), None))
    return pl.DataFrame(rows, dict.fromkeys(("path", "origin", "file_hash", "pixel_hash"), pl.String), orient="row")
