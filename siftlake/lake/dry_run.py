"""The rows that a dry run would have written, kept outside the lake."""

import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import polars as pl


class Overlay:
    """Parquet files in a temporary directory, which is deleted when the overlay is garbage-collected."""

    def __init__(self) -> None:
        self._visible_run_ids: set[str] | None = None
        self.directory = Path(tempfile.mkdtemp(prefix="siftlake-dry-run-"))
        self.row_counts = Counter[str]()
        weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)

    def append(self, table: str, rows: pl.DataFrame) -> None:
        rows.write_parquet(self.directory / f"{table}-{self.row_counts[table]:012}.parquet")
        self.row_counts[table] += len(rows)
        if table == "runs" and self._visible_run_ids is not None:
            self._visible_run_ids.update(rows["run"])

    def restrict_history(self, run_ids: Iterable[str]) -> None:
        """Hide every stored run except `run_ids`, so that the dry run continues from that version of the lake."""
        self._visible_run_ids = set(run_ids)

    def includes_run(self, run_id: str) -> bool:
        return self._visible_run_ids is None or run_id in self._visible_run_ids

    def list_files(self, table: str) -> list[str]:
        return sorted(map(str, self.directory.glob(f"{table}-*.parquet")))
