"""A buffer for ingested rows. Frequent commits bound both memory and the work that an interruption loses."""

import time
from collections import defaultdict
from typing import Any

import polars as pl

from siftlake.lake.schema import TABLES
from siftlake.lake.writing import Run
from siftlake.media.measurements import ImageMeasurements

# A commit is due when either of these limits is reached.
COMMIT_SECONDS = 5
COMMIT_ROWS = 8192
MAX_THUMBNAIL_BYTES = 16 * 2**20  # beyond this, only the thumbnails are written, since they come first in a commit
# The key column of each table, in commit order: a row in `samples` or `videos` marks the rows before it as complete.
# The rows of one commit are unordered, so only the last row for each key is written.
KEY_COLUMNS = {
    "thumbnails": "content_hash", "revisions": "sample_id", "contents": "sample_id", "locations": "sample_id",
    "samples": "id", "videos": "id",
}  # fmt: skip


class WriteBuffer:
    """Collects rows for `run`, and adds the run's data set, `domain` and `synthetic` to each."""

    def __init__(self, run: Run, domain: str | None, synthetic: bool = False) -> None:
        self._run = run
        self._constant_columns = {
            "dataset": pl.lit(run.record.dataset),
            "domain": pl.lit(domain),
            "synthetic": pl.lit(synthetic),
        }
        self._rows: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)  # table -> key -> row
        self._committed_at = time.monotonic()
        self._thumbnail_bytes = 0

    def add(self, table: str, row: dict[str, Any]) -> None:
        """Buffer `row` for `table`. Keys that are not columns of `table` are ignored."""
        self._rows[table][row[KEY_COLUMNS[table]]] = row

    def add_sample(self, measurements: ImageMeasurements, **columns: Any) -> None:
        """Buffer a new sample and its thumbnail. `columns` are its values besides the `measurements`."""
        row = measurements._asdict() | columns
        self.add("thumbnails", row)
        self.add("samples", row)
        self._thumbnail_bytes += len(measurements.jpeg)

    def add_revision(self, row: dict[str, Any]) -> None:
        """Buffer a sample's new image. `row` has `sample_id`, `content_hash` and the fields of ImageMeasurements."""
        self.add("thumbnails", row)
        self.add("revisions", row)
        self._thumbnail_bytes += len(row["jpeg"])

    def commit_if_due(self) -> None:
        if time.monotonic() - self._committed_at > COMMIT_SECONDS or len(self._rows["locations"]) >= COMMIT_ROWS:
            self.commit()
        elif self._thumbnail_bytes > MAX_THUMBNAIL_BYTES:
            self._write_table("thumbnails")

    def commit(self) -> None:
        for table in KEY_COLUMNS:
            self._write_table(table)
        self._committed_at = time.monotonic()

    def _write_table(self, table: str) -> None:
        if rows := self._rows.pop(table, {}).values():
            columns = [pl.Series(name, [row.get(name) for row in rows], dtype) for name, dtype in TABLES[table].items()]
            self._run.write(table, pl.DataFrame(columns).with_columns(**self._constant_columns))
        if table == "thumbnails":
            self._thumbnail_bytes = 0
