"""The `imports` table, which records the content of each imported file so that a repeated import adds nothing."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from siftlake.lake.writing import Run
from siftlake.pipelines.labels.deduplication import OriginAliases
from siftlake.pipelines.labels.label_files import get_annotation_root
from siftlake.pipelines.labels.provenance import LabelProvenance

STORED_ROWS_SQL = """
    SELECT sample_id, run, origin, seq FROM _labels UNION ALL SELECT sample_id, run, origin, seq FROM _annotations"""


@dataclass(frozen=True)
class _ImportRow:
    key: str  # digest[/accepted]/label set/annotator/source
    location: str
    run_id: str
    run_seq: int

    @property
    def digest(self) -> str:
        return self.key.partition("/")[0]


class FileImport:
    """One import of the file or directory at `location`, whose content has `digest`.

    Imports with another label set, annotator or source than those of `provenance` are unrelated to it.
    """

    def __init__(
        self, run: Run, location: Path, digest: str, provenance: LabelProvenance, accept_suggestions: bool
    ) -> None:
        self._run = run
        self._location = location
        key_suffix = f"/{provenance.label_set}/{provenance.annotator or ''}/{provenance.source}"
        self._key = digest + ("/accepted" if accept_suggestions else "") + key_suffix
        rows = [row for row in _read_import_rows(run) if row.key.endswith(key_suffix)]
        self._versions = [row for row in rows if row.location == str(location)]
        self._other_rows = [row for row in rows if row.location != str(location)]
        is_edited = bool(self._versions) and self._versions[-1].digest != digest
        # The last import of the same content, unless this file has had other content since.
        self._repeated_seq = None
        if not is_edited:
            self._repeated_seq = max((row.run_seq for row in rows if row.key == self._key), default=None)

    @property
    def earlier_run_ids(self) -> list[str]:
        """The runs that imported any version of this file."""
        return [row.run_id for row in self._versions]

    def find_unseen_samples(self) -> pl.Series:
        """Return the ids of the samples to which this content has not been applied.

        Content that was imported before, under any name, applies only to later samples. A file that was edited since
        its own last import applies to all samples, even if the edit restores earlier content.
        """
        query = "SELECT id FROM _present WHERE coalesce(seq > ?, true)"
        return self._run.get_snapshot().query_frame(query, self._repeated_seq)["id"]

    def find_origin_aliases(self, root: Path, origins: set[str]) -> OriginAliases:
        """Find the stored rows that came from the files `origins`, relative to `root`, through another location.

        A file can be imported both by itself and as part of a directory, and its `origin` is relative to each.
        """
        locations_by_run = {row.run_id: Path(row.location) for row in self._other_rows}
        roots_by_run = {
            run_id: get_annotation_root(location)
            for run_id, location in locations_by_run.items()
            if (location.is_relative_to(root) or root.is_relative_to(location)) and location.exists()
        }
        if not roots_by_run:
            return {}
        query = f"SELECT DISTINCT run, origin FROM ({STORED_ROWS_SQL}) WHERE origin IS NOT NULL AND run IN ?"
        origins_by_path = {root / origin: origin for origin in origins}
        return {
            (run_id, origin): origins_by_path[roots_by_run[run_id] / origin]
            for run_id, origin in self._run.get_snapshot().query_frame(query, list(roots_by_run)).iter_rows()
            if roots_by_run[run_id] / origin in origins_by_path
        }

    def find_edited_samples(self, aliases: OriginAliases) -> set[str]:
        """Return the ids of the samples that a later version of these files changed through another location."""
        if not aliases or self._repeated_seq is None:
            return set()
        query = f"SELECT sample_id, run, origin FROM ({STORED_ROWS_SQL}) WHERE seq > ?"
        rows = self._run.get_snapshot().query_frame(query, self._repeated_seq)
        return {sample_id for sample_id, run_id, origin in rows.iter_rows() if (run_id, origin) in aliases}

    def write_record(self) -> None:
        row = {"dataset": [self._run.record.dataset], "digest": [f"{self._key}\n{self._location}"]}
        self._run.write("imports", pl.DataFrame(row))


def _read_import_rows(run: Run) -> list[_ImportRow]:
    """Return the rows, oldest first. Those of release 0.4 and earlier take their location from their run's settings."""
    query = "SELECT digest, run, seq FROM _imports WHERE _in_scope(dataset) ORDER BY seq, written_at"
    settings_by_run = {record.id: record.settings for record in run.history}
    rows = []
    for stored_digest, run_id, seq in run.get_snapshot().query_frame(query).iter_rows():
        key, _, location = stored_digest.partition("\n")
        settings = settings_by_run.get(run_id, {})
        location = location or settings.get("file") or settings.get("labels") or settings.get("source")
        rows.append(_ImportRow(key, str(location), run_id, seq))
    return rows
