"""The pending changes to one stored table, which is read and rewritten one data file at a time."""

import io
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from siftlake.lake.commit_log import count_deleted_rows
from siftlake.lake.deletion_journal import DataFile, TableChange
from siftlake.lake.deletion_rules import TABLE_RULES
from siftlake.lake.schema import TABLES, conform_rows
from siftlake.lake.store import Lake

ROW_GROUP_SIZE = 8192


class TableRewrite:
    """The rows of `table` to delete, the edits of the remaining ones, and the rows to add."""

    def __init__(self, lake: Lake, table: str) -> None:
        self.table = table
        self.rule = TABLE_RULES[table]
        self.edits: dict[str, pl.Expr] = {}  # column -> its new value, in terms of the stored columns
        self.new_rows = pl.DataFrame(schema=TABLES[table])
        self._lake = lake
        # data file -> whether each of its rows is deleted
        self._deletion_masks = {
            path: pl.repeat(False, _scan_file(path).select(pl.len()).collect().item(), eager=True)
            for path in lake.list_table_files(table)
        }

    @property
    def deleted_row_count(self) -> int:
        return sum(int(mask.sum()) for mask in self._deletion_masks.values())

    def delete_rows(self, predicate: pl.Expr) -> None:
        """Mark the rows that match `predicate`. It is evaluated once for all files, so that a set is hashed once."""
        if not self._deletion_masks:
            return
        rows = pl.concat(
            _scan_file(path).select(*dict.fromkeys(predicate.meta.root_names())) for path in self._deletion_masks
        )
        matches = rows.collect().select(predicate.fill_null(False)).to_series()
        offset = 0
        for path, mask in self._deletion_masks.items():
            self._deletion_masks[path] = mask | matches.slice(offset, len(mask))
            offset += len(mask)

    def iterate_rows(self, columns: Iterable[str], *, deleted: bool) -> Iterator[pl.DataFrame]:
        """Yield, file by file, the edited `columns` of the deleted or of the remaining rows."""
        selection = [self.edits.get(name, pl.col(name)).alias(name) for name in dict.fromkeys(columns)]
        for path, mask in self._deletion_masks.items():
            is_selected = mask if deleted else ~mask
            if selection and is_selected.any():
                yield _scan_file(path).select(selection).collect().filter(is_selected)

    def iterate_values(self, columns: Iterable[str], *, deleted: bool) -> Iterator[pl.Series]:
        """Yield, file by file, the distinct values of the text `columns`, which are named as in a TableRule."""
        paths = [column.partition(".")[::2] for column in columns]
        for rows in self.iterate_rows((name for name, _ in paths), deleted=deleted):
            yield merge_values(_flatten_column(rows[name], field_name) for name, field_name in paths).drop_nulls()

    def collect_rows(self, columns: list[str], *, deleted: bool) -> pl.DataFrame:
        """Return the distinct rows of `iterate_rows`."""
        batches = (rows.unique() for rows in self.iterate_rows(columns, deleted=deleted))
        return pl.concat([self.new_rows.clear().select(columns), *batches]).unique()

    def count_rows_by_run(self) -> dict[str, int]:
        """Return the number of rows that each run has after the rewrite."""
        batches = [self.new_rows.select("run"), *self.iterate_rows(["run"], deleted=False)]
        return dict(pl.concat(rows.group_by("run").len() for rows in batches).group_by("run").sum().iter_rows())

    def stage_files(self) -> TableChange | None:
        """Write the new data files, without committing them. Return None if the table does not change."""
        changed_paths = [path for path in self._deletion_masks if self._is_changed(path)]
        if not changed_paths and self.new_rows.is_empty():
            return None
        files = [self._write_file(self.new_rows)]
        for path in changed_paths:
            if not (mask := self._deletion_masks[path]).all():
                files.append(self._write_file(_scan_file(path).with_columns(**self.edits).collect().filter(~mask)))
        deleted_row_count = count_deleted_rows(self._lake.load_table(self.table)) + self.deleted_row_count
        removed_names = [Path(path).name for path in changed_paths]
        return TableChange(self.table, removed_names, list(filter(None, files)), deleted_row_count)

    def _is_changed(self, path: str) -> bool:
        if self._deletion_masks[path].any():
            return True
        comparisons = [edit.ne_missing(pl.col(name)).any() for name, edit in self.edits.items()]
        return bool(comparisons) and _scan_file(path).select(pl.any_horizontal(comparisons)).collect().item()

    def _write_file(self, rows: pl.DataFrame) -> DataFile | None:
        if rows.is_empty():
            return None
        buffer = io.BytesIO()
        conform_rows(self.table, rows).write_parquet(buffer, compression="snappy", row_group_size=ROW_GROUP_SIZE)
        name = f"part-00000-{uuid.uuid4()}-c000.snappy.parquet"
        self._lake.storage.write_file(f"tables/{self.table}/{name}", buffer.getvalue())
        return DataFile(name, buffer.getbuffer().nbytes, len(rows))


def merge_values(batches: Iterable[pl.Series]) -> pl.Series:
    """Return the distinct strings of `batches`, of which there may be none."""
    return pl.concat([pl.Series("value", [], pl.String), *(batch.alias("value") for batch in batches)]).unique()


def _flatten_column(column: pl.Series, field_name: str) -> pl.Series:
    values = column.explode() if column.dtype == pl.List else column
    return values.struct.field(field_name) if field_name else values


def _scan_file(path: str) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)
