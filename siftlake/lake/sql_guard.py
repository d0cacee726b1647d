"""Execution of user-supplied SQL, which must be exactly one SELECT without side effects.

Locking the connection's configuration is not enough, because the lake's own files stay writable. Nor is checking the
statement type: `WITH x AS (COPY ...) SELECT ...` counts as a SELECT, and table functions such as `enable_logging`
write files. So the syntax tree is checked against allowlists of node types and table functions.
"""

import json
import re
from typing import Any

import duckdb
import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views import VIEWS

ALLOWED_NODE_TYPES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
ALLOWED_TABLE_FUNCTIONS = {
    "neighbours", "object_neighbours", "subset", "range", "generate_series", "unnest", "json_each", "json_tree",
}  # fmt: skip
PUBLIC_VIEWS = sorted(name for name in VIEWS if not name.startswith("_"))


def run_user_query(snapshot: Snapshot, query: str, limit: int | None = None) -> pl.DataFrame:
    """Validate and run the untrusted `query`, and return at most `limit` rows. Every failure is a SiftlakeError."""
    try:
        nodes = _parse_read_only_query(snapshot.connection, query)
        is_show_statement = any(node.get("show_type") for node in nodes)
        if is_show_statement or "information_schema" in query.lower():
            snapshot.define_views(" ".join(PUBLIC_VIEWS))
        # Not every word of the query: a column can share its name with a view that is slow to define.
        snapshot.define_views(" ".join(node.get("table_name", "") for node in nodes))
        relation = snapshot.connection.sql(query)
        if limit is not None and not is_show_statement:
            relation = relation.limit(limit)
        result = snapshot.retry_without_memory_limit(lambda: _convert_to_frame(relation))
    except duckdb.InterruptException as error:
        raise SiftlakeError("The query ran out of time. Narrow it, or run it with `siftlake sql`.") from error
    except duckdb.PermissionException as error:
        raise SiftlakeError("SQL cannot read files outside the lake. Import the file with `label`.") from error
    except (duckdb.Error, pl.exceptions.PolarsError, RecursionError) as error:
        if snapshot.function_error:
            raise snapshot.function_error from error
        cause = " ".join(str(error).split("\n\n")[0].split())
        if "Table with name" in cause:
            cause = f"{cause.partition(' Did you mean')[0]} The views are {', '.join(PUBLIC_VIEWS)}."
        raise SiftlakeError(f"Bad SQL: {cause}") from error
    if is_show_statement and result.columns == ["name"]:
        return result.filter(pl.col("name").is_in(PUBLIC_VIEWS))
    return result


def build_matching_query(where: str) -> str:
    """Return the untrusted query for the `id` of each sample that matches the SQL predicate `where`, with repetitions.

    It may use the columns of `samples`, and `label`, `label_set` and `withheld`. `label` takes each class that the
    sample has: as its class label, in a box or in its mask.
    """
    source = "samples"
    if re.search("label|withheld", where, re.IGNORECASE):  # these views are slow to define and to read
        classes = "SELECT DISTINCT sample_id AS id, label, label_set, withheld FROM _class_uses"
        source += f" LEFT JOIN ({classes}) labels USING (id)"
    return f"SELECT id FROM {source} WHERE (\n{where}\n)"


def list_subset_names(snapshot: Snapshot, query: str) -> list[str]:
    """Return the distinct arguments of the table function `subset` in the untrusted `query`."""
    if "subset" not in query.lower():
        return []
    try:
        nodes = _parse_read_only_query(snapshot.connection, query)
    except (duckdb.Error, RecursionError):
        return []  # `run_user_query` reports the error
    calls = [node["function"] for node in nodes if node.get("type") == "TABLE_FUNCTION"]
    names = [_get_text_argument(call) for call in calls if call["function_name"].lower() == "subset"]
    return list(dict.fromkeys(names))


def _get_text_argument(call: dict[str, Any]) -> str:
    match call["arguments"]:
        case [{"expression": {"literal": {"kind": "STRING", "text": str(text)}}}]:
            return text
    raise SiftlakeError("subset() takes one name in single quotes, as in subset('night').")


def check_condition(where: str) -> None:
    """Raise SiftlakeError unless `where` parses as a read-only SQL predicate. No lake is needed."""
    _parse_read_only_query(duckdb.connect(), f"SELECT 1 WHERE (\n{where}\n)")


def _parse_read_only_query(connection: duckdb.DuckDBPyConnection, query: str) -> list[dict[str, Any]]:
    """Return every node of the syntax tree of `query`. Raise SiftlakeError unless it is one read-only SELECT."""
    nodes: list[dict[str, Any]] = []

    def collect_node(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    serialised_tree = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()[0][0]
    tree = json.loads(serialised_tree, object_hook=collect_node)
    if tree["error"] and tree["error_type"] == "parser":
        raise SiftlakeError(f"Bad SQL: {' '.join(tree['error_message'].split())}")
    node_types = {node_type for node in nodes if (node_type := str(node.get("type"))).endswith("_NODE")}
    if tree["error"] or len(tree["statements"]) != 1 or node_types - ALLOWED_NODE_TYPES:
        raise SiftlakeError(
            "SQL here is read-only: give exactly one SELECT. Change the lake with its commands, such as `label`."
        )
    functions = {node["function"].get("function_name", "") for node in nodes if node.get("type") == "TABLE_FUNCTION"}
    if forbidden_functions := sorted(name for name in functions if name.lower() not in ALLOWED_TABLE_FUNCTIONS):
        raise SiftlakeError(
            f"SQL here reads only the lake, so {forbidden_functions[0]}() is not available. "
            f"The table functions are {format_names(sorted(ALLOWED_TABLE_FUNCTIONS))}."
        )
    return nodes


def _convert_to_frame(relation: duckdb.DuckDBPyRelation) -> pl.DataFrame:
    """Fetch `relation`. Intervals become text, because Polars has no duration type with months."""
    type_names = [str(column_type) for column_type in relation.types]
    if "INTERVAL" in type_names:
        projections = []
        for position, (name, type_name) in enumerate(zip(relation.columns, type_names, strict=True), 1):
            escaped_name = name.replace('"', '""')
            projections.append(
                f'#{position}::{"VARCHAR" if type_name == "INTERVAL" else type_name} AS "{escaped_name}"'
            )
        relation = relation.project(", ".join(projections))
    result: pl.DataFrame = relation.pl()
    return result.with_columns(_convert_decimal(column) for column in result if column.dtype == pl.Decimal)


def _convert_decimal(column: pl.Series) -> pl.Series:
    """Cast to Int64 if exact, else Float64. DuckDB returns sums and literals as decimals, which JSON would quote."""
    integers = column.cast(pl.Int64, strict=False)
    is_exact = getattr(column.dtype, "scale", 1) == 0 and integers.null_count() == column.null_count()
    return integers if is_exact else column.cast(pl.Float64)
