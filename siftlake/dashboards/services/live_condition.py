"""Translates the conditions of the Explore page into a `--where` predicate, which a live subset can store.

The predicate reads only public views, because it must stay valid in later releases.
"""

import re

import polars as pl

from siftlake.commands.shared import build_selection_condition
from siftlake.dashboards.services.column_filters import ColumnFilter
from siftlake.dashboards.services.dataset_view import TAG_LIST_SQL, DatasetView
from siftlake.dashboards.services.sample_query import SampleQuery, run_query
from siftlake.dashboards.services.sql_condition import CLASS_COLUMNS, quote_meta_columns
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import quote_literal

SAMPLE_COLUMNS = (
    "id", "path", "split", "domain", "video", "time_s", "width", "height", "brightness", "sharpness", "synthetic",
    "group_id", "content_hash",
)  # fmt: skip
_OWN_ROWS = "sample_id = id AND label_set = {label_set}"
_CLASS_LIST = "coalesce(list(DISTINCT label ORDER BY label) FILTER (label IS NOT NULL), [])"
# The other columns of `DatasetView.load_table`, as expressions on a row of `samples`.
DERIVED_COLUMNS = {
    "folder": "parse_dirpath(path)",
    **{
        name: f"(SELECT any_value({name}) FROM labels WHERE {_OWN_ROWS} AND task = 'classify')"
        for name in ("label", "source", "annotator")
    },
    "tags": f"(SELECT {TAG_LIST_SQL} FROM labels WHERE {_OWN_ROWS})",
    "predicted_tags": f"(SELECT {TAG_LIST_SQL} FROM predictions WHERE {_OWN_ROWS})",
    "drawn": (
        f"(SELECT if(count(*) > 0, {_CLASS_LIST}, NULL) FROM annotations "
        f"LEFT JOIN sample_classes USING (sample_id, label_set, task) WHERE {_OWN_ROWS} AND current AND task <> 'tag')"
    ),
    "prediction": f"(SELECT arg_max(label, confidence) FROM predictions WHERE {_OWN_ROWS} AND task <> 'tag')",
    "confidence": f"(SELECT max(confidence) FROM predictions WHERE {_OWN_ROWS} AND task <> 'tag')",
    "doubt": f"(SELECT max(doubt) FROM predictions WHERE {_OWN_ROWS})",
    "issues": (
        "(SELECT list(DISTINCT kind ORDER BY kind) FROM issues WHERE sample_id = id "
        "AND coalesce(label_set = {label_set}, true) AND status NOT IN ('dismissed', 'answered', 'excluded'))"
    ),
    "queued": "(id IN (SELECT sample_id FROM queue WHERE label_set = {label_set}))",
}
MODEL_COLUMNS = ("prediction", "confidence")  # a model that is chosen on the page replaces these
STRING_LITERAL_PATTERN = re.compile(r"'[^']*'")
IDENTIFIER_PATTERN = re.compile(r'"([^"]*)"|(\w+)')


def build_live_condition(view: DatasetView, query: SampleQuery) -> str:
    """Return a predicate for the samples that `query` selects, now and after any change to the lake.

    Raise SiftlakeError if one of its conditions has no equivalent in SQL.
    """
    unsupported = {
        "a lasso": query.lasso,
        "a list of samples": query.subset,
        "a search by text": query.text,
        "objects": query.unit != "sample",
    }
    for description, is_used in unsupported.items():
        if is_used:
            raise _create_unsupported_error(description)
    table = run_query(view, query).table
    conditions = [
        condition
        for name, column_filter in query.filters.items()
        for condition in _translate_filter(
            get_column_expression(view, query, table[name]), table[name].dtype, column_filter
        )
    ]
    if query.where:
        conditions.append(_translate_predicate(view, query, table))
    return build_selection_condition(" AND ".join(conditions) or None, query.saved_subset or None) or "true"


def get_column_expression(view: DatasetView, query: SampleQuery, column: pl.Series) -> str:
    """Return the SQL expression for a `column` of Explore's table."""
    name = column.name
    if name in SAMPLE_COLUMNS:
        return name
    if name.startswith("meta."):
        pointer = "/" + name.removeprefix("meta.").replace("~", "~0").replace("/", "~1")
        text = f"meta->>{quote_literal(pointer)}"
        return f"try_cast({text} AS DOUBLE)" if column.dtype.is_numeric() else f"({text})"
    if name not in DERIVED_COLUMNS or (query.models and name in MODEL_COLUMNS):
        raise _create_unsupported_error(f"the column {name!r}")
    return DERIVED_COLUMNS[name].format(label_set=quote_literal(view.label_set))


def _translate_filter(value: str, dtype: pl.DataType, column_filter: ColumnFilter) -> list[str]:
    """Return the predicates on the expression `value` that are equivalent to `ColumnFilter.match_rows`."""
    is_list = dtype == pl.List
    conditions = []
    if column_filter.values is not None:
        choices = ", ".join(quote_literal(choice) for choice in column_filter.values if choice is not None)
        alternatives = []
        if choices:
            alternatives.append(f"list_has_any({value}, [{choices}])" if is_list else f"{value} IN ({choices})")
        if None in column_filter.values:
            alternatives.append(f"coalesce(len({value}), 0) = 0" if is_list else f"{value} IS NULL")
        conditions.append(f"({' OR '.join(alternatives) or 'false'})")
    for operator, bound in ((">=", column_filter.minimum), ("<=", column_filter.maximum)):
        if bound is not None:
            conditions.append(f"{value} {operator} '{bound!r}'::DOUBLE" if dtype.is_numeric() else "false")
    if column_filter.contains is not None:
        text = f"array_to_string({value}, ' ')" if is_list else f"{value}::VARCHAR"
        conditions.append(f"contains(lower({text}), {quote_literal(column_filter.contains.lower())})")
    return conditions


def _translate_predicate(view: DatasetView, query: SampleQuery, table: pl.DataFrame) -> str:
    """Return `query.where`, evaluated over the same columns as in `find_condition_matches`."""
    condition = quote_meta_columns(query.where, table)
    matches = IDENTIFIER_PATTERN.findall(STRING_LITERAL_PATTERN.sub("", condition))
    words = {(quoted or bare).lower() for quoted, bare in matches}
    columns = [
        f"{get_column_expression(view, query, table[name])} AS {_quote_identifier(name)}"
        for name in table.columns
        if name.lower() in words and name not in (*SAMPLE_COLUMNS, *CLASS_COLUMNS)
    ]
    source = f"(SELECT *, {', '.join(columns)} FROM samples)" if columns else "samples"
    if words.intersection(CLASS_COLUMNS):
        restriction = "" if "label_set" in words else f" WHERE label_set = {quote_literal(view.label_set)}"
        classes = f"SELECT sample_id AS id, {', '.join(CLASS_COLUMNS)} FROM sample_classes{restriction}"
        source += f" LEFT JOIN ({classes}) USING (id)"
    condition = f"({condition}\n)" if "--" in condition else f"({condition})"  # a comment extends to the line's end
    return condition if source == "samples" else f"id IN (SELECT id FROM {source} WHERE {condition})"


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _create_unsupported_error(description: str) -> SiftlakeError:
    return SiftlakeError(f"A live subset cannot depend on {description}. Save the matching samples as a frozen subset.")
