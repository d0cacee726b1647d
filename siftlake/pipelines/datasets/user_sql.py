"""Users' SQL with the functions that Siftlake adds to it: `cosine`, `neighbours` and `subset`."""

import re

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, list_datasets
from siftlake.lake.sql_guard import build_matching_query, list_subset_names, run_user_query
from siftlake.pipelines.datasets.vector_index import register_vector_functions

VECTOR_FUNCTION_PATTERN = re.compile("cosine|neighbours", re.IGNORECASE)
DEFINITIONS_QUERY = "SELECT dataset, condition, frozen, run FROM subsets WHERE name = ?"
SUBSET_MACRO = """
    CREATE OR REPLACE MACRO subset(subset_name) AS TABLE SELECT sample_id FROM _subset_rows WHERE name = subset_name"""


def execute_user_sql(
    snapshot: Snapshot, query: str, limit: int | None = None, *, enclosing_subsets: tuple[str, ...] = ()
) -> pl.DataFrame:
    """Validate and run the untrusted `query`, and return at most `limit` rows. Every failure is a SiftlakeError.

    `enclosing_subsets` are the live subsets whose evaluation has led to `query`, which therefore must not use them.
    """
    if VECTOR_FUNCTION_PATTERN.search(query):  # registering them takes longer than a small query
        register_vector_functions(snapshot)
    if names := list_subset_names(snapshot, query):
        members = [
            load_subset_ids(snapshot, name, enclosing_subsets).to_frame("sample_id").with_columns(name=pl.lit(name))
            for name in names
        ]
        snapshot.connection.register("_subset_rows", pl.concat(members).to_arrow())
        snapshot.connection.execute(SUBSET_MACRO)
    return run_user_query(snapshot, query, limit)


def find_matching_ids(snapshot: Snapshot, where: str, enclosing_subsets: tuple[str, ...] = ()) -> pl.Series:
    """Return the distinct ids of the samples that match the SQL predicate `where`, in arbitrary order."""
    query = build_matching_query(where)
    return execute_user_sql(snapshot, query, enclosing_subsets=enclosing_subsets).to_series().unique()


def load_subset_ids(snapshot: Snapshot, name: str, enclosing_subsets: tuple[str, ...] = ()) -> pl.Series:
    """Return the ids of the snapshot's samples that are in a subset `name` of their data set.

    If `snapshot` is a past version in which no such subset exists, the current definition is applied to it.
    """
    if name in enclosing_subsets:
        cycle = " -> ".join(map(repr, (*enclosing_subsets, name)))
        raise SiftlakeError(f"A live subset cannot use itself: {cycle}. Save one of them as frozen, or change it.")
    source = snapshot
    definitions = source.query_frame(DEFINITIONS_QUERY, name)
    if definitions.is_empty():
        source = Snapshot(snapshot.lake, read_runs(snapshot.lake), snapshot.dataset)
        definitions = source.query_frame(DEFINITIONS_QUERY, name)
    if definitions.is_empty():
        raise create_unknown_subset_error(source, name)
    ids = []
    for dataset, condition, is_frozen, run_id in definitions.iter_rows():
        if is_frozen:
            members = source.query_frame("SELECT sample_id AS id FROM _subset_members WHERE run = ?", run_id)
            query = "SELECT id FROM _present SEMI JOIN members USING (id)"
            ids.append(snapshot.query_frame(query, members=members).to_series())
        else:
            ids.append(
                _evaluate_live_subset(_restrict_to_dataset(snapshot, dataset), name, condition, enclosing_subsets)
            )
    return pl.concat(ids)


def create_unknown_subset_error(snapshot: Snapshot, name: str) -> SiftlakeError:
    """Return the error for the subset `name`, which `snapshot` lacks. It lists the existing names."""
    names = format_names(snapshot.query_frame("SELECT DISTINCT name FROM subsets ORDER BY name")["name"])
    owner = "The lake" if snapshot.dataset is None else repr(snapshot.dataset)
    advice = f"It has {names}." if names else "Create it with `siftlake subset save`."
    return SiftlakeError(f"{owner} has no subset {name!r}. {advice}")


def _evaluate_live_subset(
    snapshot: Snapshot, name: str, condition: str, enclosing_subsets: tuple[str, ...]
) -> pl.Series:
    try:
        return find_matching_ids(snapshot, condition, (*enclosing_subsets, name))
    except SiftlakeError as error:
        raise SiftlakeError(f"The subset {name!r} cannot be evaluated. {error}") from error


def _restrict_to_dataset(snapshot: Snapshot, dataset: str) -> Snapshot:
    """Return `snapshot` with only `dataset`, since a subquery of a condition must not see other data sets."""
    if snapshot.dataset == dataset or list_datasets(snapshot.runs) == [dataset]:
        return snapshot
    return Snapshot(snapshot.lake, snapshot.runs, dataset)
