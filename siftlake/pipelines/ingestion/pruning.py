"""Detection of samples whose source file is missing, and their removal by `ingest --prune`."""

import polars as pl

from siftlake.formats.paths.listing import FileListing
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.ingestion.candidate_samples import find_samples_from, narrow_snapshot
from siftlake.pipelines.ingestion.dataset_name import path_exists


def find_missing_files(
    snapshot: Snapshot, directory: str, listing: FileListing, *, include_overwritten: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of the images and of the videos from `directory` whose file is not in `listing`.

    `include_overwritten` adds those whose file was replaced, and which remain only through a stored copy.
    Files that were deleted before the directory moved here count too.
    Files under a subdirectory that could not be listed do not count as missing.
    """
    candidates = narrow_snapshot(snapshot, find_samples_from(snapshot, [directory]))
    previous_sources = candidates.query_frame(
        "SELECT DISTINCT source FROM _locations SEMI JOIN (FROM _located WHERE source = $1) ON id = sample_id "
        "WHERE source <> $1",
        directory,
    )
    deleted_sources = [source for source in previous_sources["source"] if not path_exists(source)]
    if deleted_sources:
        candidates = narrow_snapshot(snapshot, find_samples_from(snapshot, [directory, *deleted_sources]))
    tables = {
        "sources": pl.DataFrame({"source": [directory, *deleted_sources]}),
        "files": pl.concat([listing.files, listing.videos]),
        "unreadable": pl.DataFrame({"uri": listing.list_unreadable_locations()}, {"uri": pl.String}),
    }
    condition = """
        source IN (FROM sources) AND if(gone, copy IS NOT NULL AND ?, origin NOT IN (SELECT origin FROM files))
        AND NOT EXISTS (FROM unreadable WHERE starts_with(origin, uri || '/'))"""
    images, videos = (
        candidates.query_frame(f"FROM {relation} WHERE {condition}", include_overwritten, **tables)
        for relation in ("(FROM _present WHERE video IS NULL)", "_video_files")
    )
    return images, videos


def drop_missing_files(run: Run, images: pl.DataFrame, videos: pl.DataFrame) -> None:
    """Prune the rows from `find_missing_files`. Stored copies stay on disk, for `undo` and for restored files."""
    frames = run.get_snapshot().query_frame(
        "FROM _present SEMI JOIN pruned ON pruned.id = _present.video", pruned=videos.select("id")
    )
    pruned_columns = {"gone": pl.lit(True), "copy": pl.lit(None)}
    run.write("locations", pl.concat([images, frames]).with_columns(sample_id="id", **pruned_columns))
    run.write("videos", videos.with_columns(**pruned_columns))
