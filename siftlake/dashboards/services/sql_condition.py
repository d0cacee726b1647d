"""The SQL condition of the Explore page, which can use every column that the page offers as a filter."""

import re

import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.user_sql import execute_user_sql, load_subset_ids
from siftlake.pipelines.maintenance.sql import interrupt_after_timeout

TIMEOUT_SECONDS = 30
OTHER_SAMPLE_COLUMNS = ("dataset", "uri", "highlight", "scaling", "frame", "meta", "run")  # not in the view's table
CLASS_COLUMNS = ("label", "label_set", "withheld")
CLASS_USES_QUERY = "SELECT DISTINCT sample_id AS id, label, label_set, withheld FROM _class_uses"
# Quoted text is matched too, so that a name inside it is left as it is.
META_COLUMN_PATTERN = re.compile(r"""'[^']*'|"[^"]*"|\bmeta\.\w+""")
LIST_COLUMN_ADVICE = "`issues`, `tags` and `drawn` are lists: write 'duplicate' IN issues, or issues IS NOT NULL."


def find_condition_matches(view: DatasetView, table: pl.DataFrame, condition: str, sample_column: str) -> pl.Series:
    """Return the ids of the rows of `table` that match the SQL predicate `condition`.

    It may use the columns of `table` and of `samples`, and `label_set` and `withheld`. As in `--where`, `label` takes
    each class that the sample has. Those are the classes in the view's label set, unless `label_set` is mentioned.
    In a table of objects, whose `sample_column` is not `id`, `label` is the object's class.
    """
    condition = quote_meta_columns(condition, table)
    words = set(re.findall(r"\w+", condition.lower()))
    # A user's predicate can be arbitrarily slow, so it must not block the shared snapshot.
    snapshot = Snapshot(view.reader.lake, view.reader.refresh(), view.dataset)
    # The Arrow conversion copies every string, so unused columns are dropped first.
    used_columns = [name for name in table.columns if name.lower() in f"id {sample_column} {condition.lower()}"]
    joins_classes = sample_column == "id" and words.intersection(CLASS_COLUMNS)
    if joins_classes:
        used_columns = [name for name in used_columns if name != "label"]
    snapshot.connection.register("_explored", table.select(used_columns).to_arrow())
    source = "_explored"
    if joins_classes:
        class_uses = view.reader.query_frame(view.dataset, CLASS_USES_QUERY)
        if "label_set" not in words:
            class_uses = class_uses.filter(label_set=view.label_set)
        snapshot.connection.register("_explored_classes", class_uses.to_arrow())
        source += " LEFT JOIN _explored_classes USING (id)"
    if words.intersection(OTHER_SAMPLE_COLUMNS):
        columns = ", ".join(OTHER_SAMPLE_COLUMNS)
        source += f" JOIN (SELECT id AS {sample_column}, {columns} FROM samples) USING ({sample_column})"
    try:
        with interrupt_after_timeout(snapshot, TIMEOUT_SECONDS):
            return execute_user_sql(snapshot, f"SELECT id FROM {source} WHERE (\n{condition}\n)").to_series()
    except SiftlakeError as error:
        raise SiftlakeError(_explain_error(str(error), table)) from error


def find_subset_members(view: DatasetView, name: str) -> pl.Series:
    """Return the ids of the samples in the saved subset `name`, whose condition is subject to the same timeout."""
    snapshot = Snapshot(view.reader.lake, view.reader.refresh(), view.dataset)
    with interrupt_after_timeout(snapshot, TIMEOUT_SECONDS):
        return load_subset_ids(snapshot, name)


def quote_meta_columns(condition: str, table: pl.DataFrame) -> str:
    """Return `condition` with each `meta.KEY` that is a column of `table` in double quotes."""
    return META_COLUMN_PATTERN.sub(lambda match: f'"{match[0]}"' if match[0] in table.columns else match[0], condition)


def _explain_error(message: str, table: pl.DataFrame) -> str:
    if unknown_column := re.search(r'Referenced column "(.*?)"', message):
        columns = ", ".join([*table.columns, *OTHER_SAMPLE_COLUMNS, "label_set", "withheld"])
        return f"Bad SQL: there is no column {unknown_column[1]!r}. The columns are {columns}."
    return f"{message} {LIST_COLUMN_ADVICE}" if "VARCHAR[]" in message else message
