"""Files re-saved with the same pixels: matching them to samples without a pixel hash, and reusing embeddings."""

import hashlib
from functools import cached_property
from typing import Any

import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.media.measurements import ImageMeasurements


class ThumbnailMatcher:
    """Matches samples from lake formats 1 to 4, which have no pixel hash, by their measurements and thumbnail."""

    def __init__(self, snapshot: Snapshot, files: pl.DataFrame) -> None:
        """Consider only the samples at the `path` or `origin` of one of `files`."""
        self._snapshot = snapshot
        self._files = files.select("path", "origin")

    @property
    def has_candidates(self) -> bool:
        return bool(self._samples_by_measurements)

    def find_sample_ids(self, measurements: ImageMeasurements, content_hash: str) -> list[str]:
        """Return the ids of the samples that match `measurements`, which describe the file with `content_hash`."""
        key = (
            measurements.width,
            measurements.height,
            measurements.brightness,
            measurements.highlight,
            measurements.sharpness,
            hashlib.sha256(measurements.sketch).hexdigest(),
        )
        thumbnail_hash = hashlib.sha256(measurements.jpeg).hexdigest()
        # A small JPEG without metadata is its own thumbnail, whose bytes a metadata edit therefore changes.
        return [
            sample_id
            for sample_id, stored_hash in self._samples_by_measurements.get(key, [])
            if stored_hash in (None, thumbnail_hash) or thumbnail_hash == content_hash
        ]

    @cached_property
    def _samples_by_measurements(self) -> dict[tuple[Any, ...], list[tuple[str, str | None]]]:
        """Each sample's id and thumbnail hash, which is None if the image is its own thumbnail."""
        samples = self._snapshot.query_frame(
            """
            SELECT id, image_hash, width, height, brightness, highlight, sharpness FROM _still_images
            WHERE pixel_hash IS NULL AND (path IN (SELECT path FROM files) OR origin IN (SELECT origin FROM files))""",
            files=self._files,
        )
        if samples.is_empty():
            return {}
        query = """
            SELECT DISTINCT id, nullif(sha256(jpeg), image_hash), width, height, brightness, highlight, sharpness,
                   sha256(sketch)
            FROM candidates JOIN _thumbnails ON content_hash = image_hash"""
        index: dict[tuple[Any, ...], list[tuple[str, str | None]]] = {}
        for row in self._snapshot.query_frame(query, candidates=samples).iter_rows():
            index.setdefault(row[2:], []).append(row[:2])
        return index


def copy_resaved_vectors(run: Run) -> None:
    """Copy the embeddings of the samples that `run` found re-saved to their new content hashes."""
    if not run.written_row_counts["revisions"]:
        return
    snapshot = run.get_snapshot()
    rows = snapshot.query_frame(
        """
        SELECT revised.content_hash, previous.encoder, file_index, file_row_number
        FROM _revisions revised JOIN _current_contents USING (sample_id)
        JOIN _content_hash_history history USING (sample_id)
        JOIN _unique_vectors previous ON previous.content_hash = history.content_hash
        ANTI JOIN _vectors existing
            ON (existing.content_hash, existing.encoder) = (revised.content_hash, previous.encoder)
        WHERE revised.run = ? AND pixel_format IS NULL""",
        run.record.id,
    )
    for batch in snapshot.gather_column("vectors", "vector", rows.unique(["content_hash", "encoder"])):
        run.write("vectors", batch)
