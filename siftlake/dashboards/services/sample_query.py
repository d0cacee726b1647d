"""The filters, search and sort order of the Explore page, and the samples or objects that they select."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import Annotated

import msgspec
import polars as pl

from siftlake.dashboards.services.column_filters import ColumnFilter, Facet, compute_facet
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.embedding_map import find_points_in_polygon
from siftlake.dashboards.services.grid_units import GRID_UNITS, GridUnit, UnitName
from siftlake.dashboards.services.id_lists import load_id_list
from siftlake.dashboards.services.model_predictions import ModelChoice, ModelInfo, resolve_models
from siftlake.dashboards.services.search import search_by_text
from siftlake.dashboards.services.sql_condition import find_condition_matches, find_subset_members
from siftlake.errors import SiftlakeError
from siftlake.lake.cache import VersionedCache

MAX_CACHED_RESULTS = 8
HIDDEN_COLUMNS = ("id", "sample_id", "content_hash")


class SampleQuery(msgspec.Struct, forbid_unknown_fields=True):
    """A row must meet every condition. One that cannot be evaluated is an error, and is never ignored."""

    unit: UnitName = "sample"  # what a row is
    models: Annotated[list[ModelChoice], msgspec.Meta(max_length=2)] = []  # add the columns of their errors
    filters: dict[str, ColumnFilter] = {}
    where: str = ""  # a SQL predicate
    lasso: list[tuple[float, float]] = []  # the vertices of a polygon on the embedding map
    subset: str = ""  # a reference to an id list, whose order is the default; a sample's id selects its objects too
    saved_subset: str = ""  # the name of a subset of the data set
    text: str = ""  # keeps the best matches of a text search, and adds the column `similarity`
    similar_to: str = ""  # a row's id; adds the column `similarity`, in place of that of `text`
    sort: str = ""  # a column; by default the most similar rows come first, or those with the most errors
    descending: bool = False


@dataclass(frozen=True)
class QueryResult:
    unit: GridUnit
    models: list[ModelInfo]
    table: pl.DataFrame  # all rows
    masks: dict[tuple[str, ...], pl.Series]  # (field of SampleQuery, any column) -> whether each row meets it
    ids: pl.Series  # of the rows that meet all conditions, in sort order

    def list_sample_ids(self) -> list[str]:
        """Return the distinct samples of the rows `ids`, in order."""
        samples = self.table.select("id", sample=self.unit.sample_column)
        rows = self.ids.to_frame("id").join(samples, on="id", maintain_order="left")
        return rows["sample"].unique(maintain_order=True).to_list()

    def list_columns(self) -> list[str]:
        return [name for name in self.table.columns if name not in HIDDEN_COLUMNS]

    def match_other_conditions(self, *condition: str) -> pl.Series:
        """Return whether each row meets all conditions except the one with the key `condition` in `masks`."""
        return _combine_masks([mask for key, mask in self.masks.items() if key != condition], len(self.table))

    def compute_facet(self, column: str) -> Facet:
        """Return the counts of `column` under the other conditions, which are those that choosing a value gives."""
        return compute_facet(self.table[column], self.match_other_conditions("filters", column))


def run_query(view: DatasetView, query: SampleQuery) -> QueryResult:
    return _get_cached(view, msgspec.json.encode(query), lambda: _evaluate_query(view, query))


def _get_cached[T](view: DatasetView, key: Hashable, compute: Callable[[], T]) -> T:
    """Cache a result that holds a whole table. A new run discards all of them, so outdated tables never accumulate."""
    return view.get_recent("query results", lambda: VersionedCache(MAX_CACHED_RESULTS)).get_or_compute(
        key, None, compute
    )


def get_column(table: pl.DataFrame, name: str) -> pl.Series:
    """Return the column `name`. Raise SiftlakeError if `table` has none."""
    if name not in table.columns:
        raise SiftlakeError(f"There is no column {name!r}. Remove that filter or sort order.")
    return table[name]


def _evaluate_query(view: DatasetView, query: SampleQuery) -> QueryResult:
    unit, models = GRID_UNITS[query.unit], resolve_models(view, query.models)
    table = unit.load_table(view)
    if models:
        table = _get_cached(view, (query.unit, *models), partial(unit.add_model_columns, view, table, models))
    id_sets: dict[str, pl.Series] = {}
    scores = None
    if query.text:
        scores = search_by_text(view, query.text, query.unit == "object")
        id_sets["text"] = scores["id"]
    if query.similar_to:
        scores = unit.score_similarity(view, query.similar_to)
    if scores is not None:
        table = table.hstack(table.select("id").join(scores, on="id", how="left", maintain_order="left").drop("id"))
    if query.subset:
        id_sets["subset"] = _resolve_id_list(load_id_list(view.reader.lake, query.subset), table, unit)
    if name := query.saved_subset:
        member_ids = view.get_recent(("subset", name), lambda: find_subset_members(view, name))
        id_sets["saved_subset"] = table["id"].filter(table[unit.sample_column].is_in(member_ids.implode()))
    if query.lasso:
        id_sets["lasso"] = find_points_in_polygon(unit.load_map(view.reader, view.dataset), query.lasso)
    if query.where:
        key = "where", query.where, query.text, query.similar_to, query.unit, *models
        id_sets["where"] = view.get_recent(
            key, lambda: find_condition_matches(view, table, query.where, unit.sample_column)
        )

    masks: dict[tuple[str, ...], pl.Series] = {
        ("filters", name): column_filter.match_rows(get_column(table, name))
        for name, column_filter in query.filters.items()
    }
    masks |= {(name,): table["id"].is_in(ids.cast(pl.String).implode()) for name, ids in id_sets.items()}
    is_matching = _combine_masks(list(masks.values()), len(table))
    return QueryResult(unit, models, table, masks, _sort_matching_ids(table, is_matching, query, id_sets.get("subset")))


def _resolve_id_list(ids: list[str], table: pl.DataFrame, unit: GridUnit) -> pl.Series:
    """Return the rows of `table` that `ids` name, directly or through their samples, in that order."""
    keys = pl.concat(table.select("id", key=column) for column in dict.fromkeys(("id", unit.sample_column)))
    requested = pl.DataFrame({"key": ids}, {"key": pl.String})
    return requested.join(keys, on="key", maintain_order="left_right")["id"].unique(maintain_order=True)


def _combine_masks(masks: list[pl.Series], row_count: int) -> pl.Series:
    return reduce(and_, masks, pl.repeat(True, row_count, eager=True))


def _sort_matching_ids(
    table: pl.DataFrame, is_matching: pl.Series, query: SampleQuery, subset_ids: pl.Series | None
) -> pl.Series:
    matching_ids = table["id"].filter(is_matching)
    if query.sort:
        sort_key, descending = get_column(table, query.sort), query.descending
    elif "similarity" in table.columns:
        # The reference row comes before its duplicates.
        sort_key, descending = table["similarity"] + (table["id"] == query.similar_to), True
    elif subset_ids is not None:
        return subset_ids.filter(subset_ids.is_in(matching_ids.implode()))
    elif "errors" in table.columns:
        sort_key, descending = table.get_column("error_change", default=table["errors"]).abs(), True
    else:
        return matching_ids
    rows = pl.DataFrame({"id": matching_ids, "key": sort_key.filter(is_matching)})
    return rows.sort("key", descending=descending, nulls_last=True, maintain_order=True)["id"]
