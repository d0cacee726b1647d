"""The views that a large lake keeps in `cache/views/`, so that a command recomputes only the samples that changed.

A cached view is a base file with all rows as of some runs, and a delta file with the rows of the samples that have
changed since, together with the numbers of the base rows that they replace. The changed samples are those in the rows
of the runs that differ between the manifest and the snapshot, so `undo` and `--as-of` are changes like any other.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb
import polars as pl

from siftlake.lake.runs import read_runs
from siftlake.lake.schema import TABLES
from siftlake.lake.view_files import Manifest, TableWrites, ViewFiles
from siftlake.version import VERSION

if TYPE_CHECKING:
    from siftlake.lake.snapshot import Snapshot

VIEW_DIRECTORY = "cache/views"
# View -> its column of sample ids. A sample's rows in these views may depend only on its own visible rows, those of
# the sources of a fill, the vectors of its image, and tables without sample ids.
CACHED_VIEWS = {
    **dict.fromkeys(("_located", "samples", "_embedded_samples"), "id"),
    **dict.fromkeys(
        ("_current_splits", "_voted", "_last_verdicts", "_active_verdicts", "_class_labels", "_annotated", "_audited"),
        "sample_id",
    ),
}
MAX_DELTA_ROW_COUNT = 50_000  # a larger change is quicker to apply by rewriting the base file
REPLACED_ROW = "_replaced_row"  # the delta's column of base row numbers, which is null in the rows of the view
ROW_GROUP_SIZE = 32768


class CachedView:
    """One of CACHED_VIEWS in one snapshot. Its files remain on disk for as long as this object lives."""

    def __init__(self, snapshot: "Snapshot", name: str, definitions: Mapping[str, str], tables: Iterable[str]) -> None:
        """`definitions` has the SQL of the view and of all views that it reads, and `tables` their stored tables."""
        self._name = name
        self._definition = definitions[name]
        self._writes = {table: snapshot.list_writes(table) for table in tables}
        self._base, self._delta = f"_base_of_{name}", f"_delta_of_{name}"
        lake = snapshot.lake
        has_other_datasets = any(not run.affects_dataset(snapshot.dataset) for run in snapshot.runs)
        scope_digest = _compute_digest(snapshot.dataset if has_other_datasets else None)[:16]
        self._files = ViewFiles(lake.root / VIEW_DIRECTORY / f"{name}-{scope_digest}", lake.storage.locks_directory)
        address = lake.address if any("_in_lake" in definition for definition in definitions.values()) else None
        deletion_ids = [run.id for run in snapshot.runs if run.verb == "delete"]
        self._signature = _compute_digest([VERSION, sorted(definitions.items()), address, deletion_ids])

    def build_query(self, snapshot: "Snapshot") -> str | None:
        """Return a query for the view's rows, after updating the cache. None means that it must be computed in full."""
        if manifest := self._files.open_manifest(self._signature):
            self._open_files(snapshot, manifest.paths)
            if manifest.writes == self._writes:
                return self._select_rows(self._delta if len(manifest.paths) > 1 else None)
            if delta := self._create_delta_table(snapshot, manifest):
                self._save_rows(snapshot, f"FROM {delta}", manifest.paths[:1])
                return self._select_rows(delta)
        snapshot.define_dependencies(self._definition)
        if path := self._save_rows(snapshot, self._definition, []):
            self._open_files(snapshot, [path])
            return self._select_rows(None)
        return None

    def _open_files(self, snapshot: "Snapshot", paths: list[Path]) -> None:
        base_path, *delta_paths = map(str, paths)
        base = snapshot.connection.read_parquet(base_path, hive_partitioning=False, file_row_number=True)
        base.project(f"* EXCLUDE (file_row_number), file_row_number AS {REPLACED_ROW}").create_view(self._base)
        for path in delta_paths:
            snapshot.connection.read_parquet(path, hive_partitioning=False).create_view(self._delta)

    def _select_rows(self, delta: str | None) -> str:
        select = f"SELECT * EXCLUDE ({REPLACED_ROW}) FROM"
        if delta is None:
            return f"{select} {self._base}"
        return f"""
            {select} {self._base} ANTI JOIN {delta} USING ({REPLACED_ROW})
            UNION ALL {select} {delta} WHERE {REPLACED_ROW} IS NULL"""

    def _create_delta_table(self, snapshot: "Snapshot", manifest: Manifest) -> str | None:
        """Return the name of a new table with the delta from the base file to `snapshot`; None if it is too large."""
        previous_delta = self._delta if len(manifest.paths) > 1 else f"(FROM {self._base} LIMIT 0)"
        changed_ids = _find_changed_samples(snapshot, manifest.writes, self._writes)
        previous_row_count = snapshot.query_value(f"SELECT count(*) FROM {previous_delta}")
        if changed_ids is None or previous_row_count + len(changed_ids) > MAX_DELTA_ROW_COUNT:
            return None
        key = CACHED_VIEWS[self._name]
        changed, join = changed_ids.to_frame(key), f"JOIN _changed USING ({key})"
        rows = snapshot.restrict_to_samples(changed_ids).query_frame(f"FROM {self._name} SEMI {join}", _changed=changed)
        snapshot.register_frames(_changed=changed, _changed_rows=rows)
        table = f"_new{self._delta}"
        snapshot.connection.execute(f"""
            CREATE TABLE {table} AS FROM {previous_delta} ANTI {join};
            INSERT INTO {table} BY NAME FROM _changed_rows;
            INSERT INTO {table} BY NAME
            SELECT {REPLACED_ROW} FROM {self._base} SEMI {join} ANTI JOIN {table} USING ({REPLACED_ROW})""")
        return table

    def _save_rows(self, snapshot: "Snapshot", query: str, base_paths: list[Path]) -> Path | None:
        """Write the result of `query` to a file that follows `base_paths` in a new manifest, and return its path.

        Only the lake's current state is saved: not a past one, nor the rows of an unfinished run or a dry run.
        A cache is optional, so the result is also None if the disk is full or read-only.
        """
        if snapshot.lake.overlay:
            return None
        current = type(snapshot)(snapshot.lake, read_runs(snapshot.lake), snapshot.dataset)
        if any(current.list_writes(table) != writes for table, writes in self._writes.items()):
            return None
        with suppress(OSError, duckdb.IOException), self._files.create_file() as path:
            rows = snapshot.connection.sql(query)
            snapshot.retry_without_memory_limit(lambda: rows.write_parquet(str(path), row_group_size=ROW_GROUP_SIZE))
            self._files.publish(Manifest(self._signature, self._writes, [*base_paths, path]))
            return path
        return None


def get_sample_key(table: str) -> str | None:
    """Return the column of the stored `table` that has each row's sample id, if there is one."""
    return "id" if table == "samples" else "sample_id" if "sample_id" in TABLES[table] else None


def _find_changed_samples(snapshot: "Snapshot", old_writes: TableWrites, new_writes: TableWrites) -> pl.Series | None:
    """Return the ids of the samples whose rows may differ between two states; None if there are too many to list."""
    id_lists = [pl.Series("id", [], pl.String)]
    for table, entries in new_writes.items():
        changed_writes = set(entries) ^ set(old_writes.get(table, ()))
        row_counts = {run_id: row_count for _, run_id, row_count in sorted(changed_writes, key=lambda entry: entry[2])}
        if row_counts:
            if (ids := _find_written_samples(snapshot, table, row_counts)) is None:
                return None
            id_lists.append(ids)
    changed = pl.concat(id_lists).unique().drop_nulls().to_frame()
    fill_ids = snapshot.query_frame(
        """
        SELECT sample_id AS id FROM (SELECT sample_id, unnest(sources) AS id FROM _stored_fills)
        SEMI JOIN _changed USING (id) WHERE sample_id IS NOT NULL""",
        _changed=changed,
    )
    return pl.concat([changed, fill_ids])["id"].unique()


def _find_written_samples(snapshot: "Snapshot", table: str, row_counts: dict[str, int]) -> pl.Series | None:
    """Return the samples that the rows of some runs in `table` concern. `row_counts` has the count for each run id.

    The result is None if they may concern any sample, or if rows are missing, as in a lake restored from a backup.
    """
    column = "content_hash" if table == "vectors" else get_sample_key(table)
    expected_count = sum(row_counts.values())
    if column is None or expected_count > MAX_DELTA_ROW_COUNT:
        return None
    keys = snapshot.find_stored_values(table, column, pl.Series("run", list(row_counts)))
    if len(keys) < expected_count:
        return None
    if table != "vectors":
        return keys
    original_ids = snapshot.find_stored_values("samples", "id", keys)
    return pl.concat([original_ids, snapshot.find_stored_values("revisions", "sample_id", keys)])


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
