"""A consistent, read-only view of a lake, queried by an in-memory DuckDB."""

import os
import re
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, wraps
from typing import Any

import duckdb
import polars as pl

from siftlake.errors import SiftlakeError, format_names, get_first_line
from siftlake.lake.runs import RUN_ROW_SCHEMA, RunRecord, get_table_versions
from siftlake.lake.schema import TABLES, TEXT, TIME
from siftlake.lake.store import Lake
from siftlake.lake.view_cache import CACHED_VIEWS, VIEW_DIRECTORY, CachedView, get_sample_key
from siftlake.lake.views import VIEWS

VIEW_DEFINITIONS = VIEWS | {
    f"_{table}": f"SELECT t.*, seq FROM _stored_{table} t JOIN _runs r ON r.id = t.run WHERE r.visible"
    for table in TABLES
    if table != "runs"
}
RELATION_REFERENCE = re.compile(r"(?:FROM|JOIN)\s+(\w+)")
# Other views reference these many times, and planning them repeatedly costs more than storing their rows.
MATERIALISED_VIEWS = {
    "_located", "_plan", "_current_splits", "_skipped", "_renames", "_name_maps", "_votes", "_voted",
    "_last_verdicts", "_active_verdicts", "_reviews", "_annotated", "_cleaned_labels", "_parents", "_excluded",
}  # fmt: skip
VIEW_CACHE_ROW_COUNT = 200_000  # samples plus labels; a larger lake keeps CACHED_VIEWS on disk
LARGE_LAKE_ROW_COUNT = 500_000  # the same; in a larger lake, materialised views are not cached in memory
MEMORY_BYTES_PER_ROW = 750  # DuckDB's memory limit in a large lake, where the vectors need the remaining memory
# These expose `file_index` and `file_row_number` for `gather_column`.
TABLES_WITH_FILE_POSITIONS = ("vectors", "object_vectors")
BATCH_ROW_COUNT = 8192


class Snapshot:
    """The rows of the `done` runs in `runs` and of the unfinished run `active_run_id`, limited to `dataset` if given.

    Runs are read before tables, so every row of a finished run is in the files that the snapshot lists.
    Its connection can access no file outside the lake's tables and cached views.
    """

    def __init__(
        self, lake: Lake, runs: list[RunRecord], dataset: str | None = None, active_run_id: str | None = None
    ) -> None:
        self.lake = lake
        self.runs = runs
        self.dataset = dataset
        self.function_error: SiftlakeError | None = None  # see `add_function`
        self._active_run_id = active_run_id
        self._lease = lake.acquire_lease()
        self._defined_names: set[str] = set()
        self._table_files: dict[str, list[str]] = {}
        self._cached_views: list[CachedView] = []
        self._sample_ids: pl.Series | None = None  # see `restrict_to_samples`
        self._last_restriction: Snapshot | None = None
        self._writer_indices = defaultdict[str, list[int]](list)  # table -> indices of the visible runs that wrote it
        for index, run in enumerate(runs):
            if run.status == "done" or run.id == active_run_id:
                for table in run.outputs:
                    self._writer_indices[table].append(index)
        row_counts = [self._count_visible_rows(table) for table in ("samples", "labels")]
        self.uses_view_cache = sum(row_counts) > VIEW_CACHE_ROW_COUNT
        self._is_large = sum(row_counts) > LARGE_LAKE_ROW_COUNT
        self._memory_limit_bytes: int | None = None
        if self._is_large and os.access(lake.root, os.W_OK):  # a limit requires a directory to spill to
            self._memory_limit_bytes = MEMORY_BYTES_PER_ROW * max(LARGE_LAKE_ROW_COUNT, *row_counts)

    @cached_property
    def connection(self) -> duckdb.DuckDBPyConnection:
        lake = self.lake
        spill_directory = lake.root / f".spill-{uuid.uuid4().hex}"  # created only by a query that exceeds memory
        directories = [lake.tables_directory, lake.root / VIEW_DIRECTORY]
        directories += [lake.overlay.directory] if lake.overlay else []
        allowed_directories = ", ".join(quote_literal(f"{directory}/") for directory in directories)
        memory_settings = ""
        if self._memory_limit_bytes:
            memory_settings = (
                f"SET memory_limit = '{self._memory_limit_bytes}B'; SET allocator_background_threads = true;"
            )
        scope_condition = "true" if self.dataset is None else f"name = {quote_literal(self.dataset)}"
        connection = duckdb.connect(
            config={"temp_directory": str(spill_directory), "autoinstall_known_extensions": False}
        )
        connection.execute(f"""
            SET python_enable_replacements = false; SET enable_progress_bar = false; SET TimeZone = 'UTC';
            SET enable_external_file_cache = false; SET allowed_directories = [{allowed_directories}];
            {memory_settings}
            SET allowed_configs = ['memory_limit']; SET enable_external_access = false; SET lock_configuration = true;
            CREATE MACRO _in_lake(name) AS {quote_literal(lake.get_uri(""))} || name;
            CREATE MACRO _in_scope(name) AS {scope_condition};
        """)
        connection.register("_runs", self._build_runs_table())
        return connection

    def query_frame(self, query: str, *parameters: object, **frames: pl.DataFrame) -> pl.DataFrame:
        """Return the result of a trusted `query`, in which each of `frames` is a table named by its keyword."""
        with self._prepare_query(query, frames):
            result: pl.DataFrame = self.retry_without_memory_limit(
                lambda: self.connection.sql(query, params=parameters).pl()
            )
        return result

    def query_batches(self, query: str, *parameters: object, **frames: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the result of `query_frame` in batches of up to BATCH_ROW_COUNT rows."""
        with self._prepare_query(query, frames):
            for batch in self.connection.sql(query, params=parameters).to_arrow_reader(BATCH_ROW_COUNT):
                yield pl.DataFrame(batch)

    def query_value(self, query: str, *parameters: object) -> Any:
        """Return the value of a `query` with one row and one column."""
        return self.query_frame(query, *parameters).item()

    def query_cached(self, query: str, *parameters: Hashable) -> pl.DataFrame:
        """Return the result of `query_frame`, cached until a run changes a table that `query` reads."""
        tables = find_referenced_tables(query)
        return self.get_cached(query, tables, lambda: self.query_frame(query, *parameters), parameters)

    def get_cached[T](
        self, key: Hashable, tables: Iterable[str], compute: Callable[[], T], variant: object = None
    ) -> T:
        """Return `compute()`, cached under `key` until `variant`, the data set or one of the stored `tables` changes.

        The rows of an active run do not invalidate the cache, so do not call this on a run's own snapshot,
        nor on a result of `restrict_to_samples`.
        """
        version = self.dataset, variant, get_table_versions(self.runs, None, tables)
        return self.lake.cache.results.get_or_compute(key, version, compute)

    def restrict_to_samples(self, ids: pl.Series) -> "Snapshot":
        """Return a snapshot whose stored tables have the rows of the samples `ids`, and may lack those of any other.

        Its views are quick to compute, and are right for those samples unless they compare samples with each other.
        """
        previous = self._last_restriction
        if previous and previous._sample_ids is not None and ids.is_in(previous._sample_ids.implode()).all():
            return previous
        sources = self.find_stored_values("fills", "sources", ids.alias("sample_id"))
        parent_ids = sources.explode(empty_as_null=False).drop_nulls()
        restricted = self._last_restriction = Snapshot(self.lake, self.runs, self.dataset, self._active_run_id)
        restricted._sample_ids = pl.concat([ids, parent_ids]).alias("id")
        restricted._table_files = self._table_files
        restricted.uses_view_cache = False
        return restricted

    def find_stored_values(self, table: str, column: str, keys: pl.Series) -> pl.Series:
        """Return `column` of the stored rows of `table` that have one of `keys` in the column of that name.

        The rows need not be visible. Polars skips the other rows sooner than a join in DuckDB does.
        """
        if not (len(keys) and (paths := self._list_table_files(table))):
            return pl.Series(column, [], TABLES[table][column])
        rows = pl.scan_parquet(paths, glob=False, hive_partitioning=False)
        with _translate_read_errors():
            return rows.filter(pl.col(keys.name).is_in(keys.implode())).select(column).collect().to_series()

    def update_view_cache(self, tables: Iterable[str]) -> None:
        """Bring the cached views that read any of the stored `tables` up to date, if the lake has a view cache."""
        names = [name for name in CACHED_VIEWS if find_referenced_tables(VIEW_DEFINITIONS[name]) & set(tables)]
        if self.uses_view_cache:
            with _translate_read_errors():
                self._define_relations(names)

    def list_writes(self, table: str) -> list[tuple[int, str, int]]:
        """Return the index in `runs`, the id and the row count of each visible run that wrote to `table`."""
        return [(index, self.runs[index].id, self.runs[index].outputs[table]) for index in self._writer_indices[table]]

    def gather_column(self, table: str, column: str, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield `rows` file by file, with `column` of `table` in place of their `file_index` and `file_row_number`.

        This is faster than selecting a large column in SQL: only the files that hold one of `rows` are opened, and
        Polars decodes lists several times as fast as DuckDB.
        """

        def attach_column(file_rows: pl.DataFrame) -> pl.DataFrame:
            path = self._table_files[table][file_rows["file_index"][0]]
            values = pl.read_parquet(path, columns=[column], glob=False, hive_partitioning=False)
            return file_rows.drop("file_index", "file_row_number").hstack(values[file_rows["file_row_number"]])

        with _translate_read_errors():
            yield from map(attach_column, rows.sort("file_index", "file_row_number").partition_by("file_index"))

    def retry_without_memory_limit[T](self, execute: Callable[[], T]) -> T:
        """Return `execute()`, repeating it without the memory limit if DuckDB cannot spill enough to disk."""
        try:
            return execute()
        except duckdb.OutOfMemoryException:
            self.connection.execute("RESET memory_limit")
            return execute()

    def add_function(
        self, name: str, function: Callable[..., Any], parameter_types: list[Any], return_type: str
    ) -> None:
        """Register `function` as the SQL function `name`.

        DuckDB does not preserve exceptions, so a SiftlakeError that it raises is also stored in `function_error`.
        """
        lock = threading.Lock()
        snapshot = weakref.proxy(self)  # a reference cycle through DuckDB would never be collected

        @wraps(function)
        def call_function(*arguments: Any) -> Any:
            try:
                with lock:
                    return function(*arguments)
            except SiftlakeError as error:
                snapshot.function_error = error
                raise

        if name not in self._defined_names:
            self._defined_names.add(name)
            self.connection.create_function(name, call_function, parameter_types, return_type)

    def define_views(self, query: str) -> None:
        """Create the views that `query` mentions. Views are created lazily, so that unused tables are not opened."""
        self._define_relations(re.findall(r"\w+", query.lower()))

    def define_dependencies(self, definition: str) -> None:
        """Create the views that follow FROM or JOIN in the trusted query `definition`."""
        self._define_relations(RELATION_REFERENCE.findall(definition))

    def register_frames(self, **frames: pl.DataFrame) -> None:
        """Make each of `frames` a table named by its keyword, in place of any earlier frame of that name."""
        for name, rows in frames.items():
            self.connection.register(name, rows.to_arrow())

    @contextmanager
    def _prepare_query(self, query: str, frames: dict[str, pl.DataFrame]) -> Iterator[None]:
        with _translate_read_errors():
            self.define_views(query)
            self.register_frames(**frames)
            yield

    def _count_visible_rows(self, table: str) -> int:
        return sum(self.runs[index].outputs[table] for index in self._writer_indices[table])

    def _define_relations(self, names: list[str]) -> None:
        for name in sorted(set(names)):
            if name in self._defined_names:
                continue
            if name in VIEW_DEFINITIONS:
                self._defined_names.add(name)
                if self.uses_view_cache and name in CACHED_VIEWS and (query := self._open_cached_view(name)):
                    self.connection.execute(f"CREATE VIEW {name} AS {query}")
                elif name not in MATERIALISED_VIEWS:
                    self._create_relation("VIEW", name)
                elif self._is_large or self._sample_ids is not None:
                    self._create_relation("TABLE", name)
                else:
                    self._create_cached_table(name)
            elif name.startswith("_stored_") and (table := name.removeprefix("_stored_")) in TABLES:
                self._defined_names.add(name)
                self._open_stored_table(table)

    def _open_cached_view(self, name: str) -> str | None:
        view = CachedView(self, name, collect_definitions(name), find_referenced_tables(VIEW_DEFINITIONS[name]))
        self._cached_views.append(view)
        return view.build_query(self)

    def _create_relation(self, relation_type: str, name: str) -> None:
        definition = VIEW_DEFINITIONS[name]
        self.define_dependencies(definition)
        statement = f"CREATE {relation_type} {name} AS {definition}"
        self.retry_without_memory_limit(lambda: self.connection.execute(statement))

    def _create_cached_table(self, name: str) -> None:
        """Materialise the view `name`, reusing an earlier snapshot's rows if the same runs wrote its source tables."""

        is_created = False

        def compute_rows() -> Any:
            nonlocal is_created
            self._create_relation("TABLE", name)
            is_created = True
            return self.connection.table(name).to_arrow_table()

        source_writes = list(map(self.list_writes, sorted(find_referenced_tables(VIEW_DEFINITIONS[name]))))
        rows = self.lake.cache.state.get_or_compute(("view", name), (self.dataset, source_writes), compute_rows)
        if not is_created:
            self.connection.register(f"_cached{name}", rows)
            self.connection.execute(f"CREATE TABLE {name} AS FROM _cached{name}")

    def _list_table_files(self, table: str) -> list[str]:
        if table not in self._table_files:
            self._table_files[table] = self.lake.list_table_files(table, self._count_visible_rows(table))
        return self._table_files[table]

    def _open_stored_table(self, table: str) -> None:
        paths = self._list_table_files(table)
        key = None
        if paths and self._sample_ids is not None and (key := get_sample_key(table)):
            self.register_frames(_sample_ids=self._sample_ids.to_frame(key))
            query = f"SELECT DISTINCT file_index FROM {_scan_files(paths)} SEMI JOIN _sample_ids USING ({key})"
            # Only the files with one of the samples are read in full.
            file_indices = self.connection.execute(query).fetchall() if len(self._sample_ids) else []
            paths = [paths[index] for (index,) in file_indices]
        if paths:
            source = _scan_files(paths)
            position_columns = "file_index, file_row_number"
        else:
            self.connection.register(f"_empty_{table}", pl.DataFrame(schema=TABLES[table]).to_arrow())
            source = f"_empty_{table} WHERE false"  # lets the planner eliminate every join with it
            position_columns = "0 AS file_index, 0 AS file_row_number"
        columns = f"*, {position_columns}" if table in TABLES_WITH_FILE_POSITIONS else "*"
        statement = f"CREATE VIEW _stored_{table} AS SELECT {columns} FROM {source}"
        if paths and key:
            statement = f"CREATE TABLE _stored_{table} AS FROM {source} SEMI JOIN _sample_ids USING ({key})"
        self.connection.execute(statement)

    def _build_runs_table(self) -> Any:
        """Return `runs` as an Arrow table. The history mostly grows at its end, so the cached prefix is reused."""
        runs = self.runs
        cached_runs, cached_rows = self.lake.cache.state.get("run rows") or ([], pl.DataFrame(schema=RUN_ROW_SCHEMA))
        pairs = enumerate(zip(cached_runs, runs, strict=False))
        changed_indices = (index for index, (old, new) in pairs if old is not new and old != new)
        prefix_length = next(changed_indices, min(len(cached_runs), len(runs)))
        new_rows = pl.DataFrame([run.row for run in runs[prefix_length:]], RUN_ROW_SCHEMA, orient="row")
        rows = pl.concat([cached_rows[:prefix_length], new_rows], rechunk=True)
        self.lake.cache.state.put("run rows", (list(runs), rows))
        is_visible = (pl.col("status") == "done") | pl.col("id").eq_missing(pl.lit(self._active_run_id, TEXT))
        times = pl.col("started_at", "finished_at").cast(TIME)
        return rows.with_columns(times, seq=pl.int_range(pl.len()), visible=is_visible).to_arrow()


@cache
def find_referenced_tables(query: str) -> frozenset[str]:
    """Return the stored tables that a trusted `query` reads, directly or through views."""
    names = set(RELATION_REFERENCE.findall(query))
    tables = {name.removeprefix("_stored_") for name in names if name.startswith("_stored_")}
    for name in names & VIEW_DEFINITIONS.keys():
        tables |= find_referenced_tables(VIEW_DEFINITIONS[name])
    return frozenset(tables)


@cache
def collect_definitions(name: str) -> dict[str, str]:
    """Return the SQL of the view `name` and of every view that it reads, directly or through other views."""
    definitions = {name: VIEW_DEFINITIONS[name]}
    for referenced_name in VIEW_DEFINITIONS.keys() & RELATION_REFERENCE.findall(VIEW_DEFINITIONS[name]):
        definitions |= collect_definitions(referenced_name)
    return definitions


def quote_literal(text: str) -> str:
    """Return `text` as a SQL string literal, for statements that accept no parameters."""
    return "'" + text.replace("'", "''") + "'"


def list_datasets(runs: list[RunRecord]) -> list[str]:
    """Return the sorted names of the data sets to which a `done` run has added samples."""
    return sorted({run.dataset for run in runs if run.dataset and run.status == "done" and run.outputs.get("samples")})


def resolve_dataset(runs: list[RunRecord], name: str | None) -> str:
    """Return `name` if such a data set exists. If `name` is None, return the name of the lake's only data set."""
    names = list_datasets(runs)
    if not names:
        raise SiftlakeError("The lake holds no samples. Add some with `siftlake ingest FOLDER`.")
    if name is None and len(names) > 1:
        raise SiftlakeError(f"The lake holds several data sets. Pass --dataset with one of {format_names(names)}.")
    if name is not None and name not in names:
        raise SiftlakeError(f"The lake has no data set {name!r}. It has {format_names(names)}.")
    return name or names[0]


def _scan_files(paths: list[str]) -> str:
    return f"read_parquet([{', '.join(map(quote_literal, paths))}], hive_partitioning = false)"


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except (duckdb.IOException, duckdb.InvalidInputException, pl.exceptions.ComputeError) as error:
        raise SiftlakeError(f"Could not read the lake: {get_first_line(error)}. Run `siftlake check`.") from error
