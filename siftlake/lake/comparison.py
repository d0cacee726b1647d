"""The differences between two snapshots of one lake."""

import polars as pl

from siftlake.lake.runs import get_table_versions
from siftlake.lake.snapshot import Snapshot, find_referenced_tables

# Kind of change -> a query for `sample_id`, `label_set`, `item` and `value`. The first three identify a row.
STATE_QUERIES = {
    "sample": "SELECT id, NULL, NULL, format('{} (content {})', path, left(content_hash, 8)) FROM _present",
    "label": """
        SELECT sample_id, label_set, NULL,
               label || if(withheld, ' (withheld)', '') || if(source = 'model', ' (from a model)', '')
        FROM _class_labels""",
    "tag": """
        SELECT sample_id, label_set, label, coalesce(label, 'no tags') || if(withheld, ' (withheld)', '')
        FROM _tag_labels""",
    "box": """
        SELECT sample_id, label_set, object_id, concat_ws(', ',
            format('{} at {:.2f} {:.2f} {:.2f} {:.2f}', label, x1, y1, x2, y2), if(iscrowd, 'crowd', NULL),
            'outline ' || left(md5(outline::VARCHAR), 8), nullif(attributes::VARCHAR, '{}'))
        FROM boxes
        UNION ALL SELECT sample_id, label_set, NULL, 'no objects'
        FROM annotations WHERE current AND task = 'detect' AND len(objects) = 0""",
    "mask": """
        SELECT sample_id, label_set, NULL, format(
            '{} (mask {})', array_to_string(list_sort(list_transform(legend, lambda entry: entry.label)), ', '),
            left(md5(parse_filename(uri) || list_sort(legend)::VARCHAR), 8))
        FROM masks""",
    "split": "SELECT id, NULL, NULL, split FROM samples WHERE split IS NOT NULL",
    "meta": """
        SELECT sample_id, NULL, entry.key, entry.key || ': ' || (entry.value->>'$')
        FROM (FROM _merged_meta SEMI JOIN _present ON id = sample_id), json_each(meta) entry
        WHERE entry.type <> 'NULL' """,
}
CHANGE_TYPES = ("added", "removed", "changed")
KEY_COLUMNS = ("sample_id", "label_set", "item")
STATE_SCHEMA = pl.Schema(dict.fromkeys((*KEY_COLUMNS, "value"), pl.String))


def compare_snapshots(before: Snapshot, after: Snapshot, sample_ids: pl.Series | None = None) -> pl.DataFrame:
    """Return one row per change to any of `sample_ids`, or to any sample, ordered by kind, data set and path.

    The columns are `kind` (a key of STATE_QUERIES), `change` (one of CHANGE_TYPES), `dataset`, `sample_id`, `path`,
    `label_set`, and the values `before` and `after`, which are null where there is none.
    """
    changes = pl.concat(_compare_kind(before, after, kind, sample_ids) for kind in STATE_QUERIES)
    changed = changes.select(id="sample_id").unique()
    query = "SELECT id AS sample_id, dataset, path FROM _present SEMI JOIN changed USING (id)"
    locations = pl.concat(snapshot.query_frame(query, changed=changed) for snapshot in (before, after))
    change = pl.coalesce(
        pl.when(pl.col("before").is_null()).then(pl.lit("added")),
        pl.when(pl.col("after").is_null()).then(pl.lit("removed")),
        pl.lit("changed"),
    )
    return (
        changes.join(locations.unique("sample_id", keep="last"), on="sample_id")
        .select("kind", change.alias("change"), "dataset", "sample_id", "path", "label_set", "before", "after")
        .sort(pl.col("kind").cast(pl.Enum(list(STATE_QUERIES))), "dataset", "path", "label_set", "before", "after")
    )


def _compare_kind(before: Snapshot, after: Snapshot, kind: str, sample_ids: pl.Series | None) -> pl.DataFrame:
    state_query = f"""
        SELECT sample_id, label_set::VARCHAR AS label_set, item::VARCHAR AS item, value
        FROM ({STATE_QUERIES[kind]}) state(sample_id, label_set, item, value)"""
    tables = find_referenced_tables(state_query)
    old_rows = new_rows = STATE_SCHEMA.to_frame()
    if get_table_versions(before.runs, None, tables) != get_table_versions(after.runs, None, tables):
        changed = _find_changed_samples(before, after, state_query)
        if sample_ids is not None:
            changed = changed.filter(pl.col("sample_id").is_in(sample_ids.implode()))
        query = f"FROM ({state_query}) SEMI JOIN changed USING (sample_id)"
        if len(changed):
            old_rows, new_rows = (snapshot.query_frame(query, changed=changed) for snapshot in (before, after))
    rows = old_rows.rename({"value": "before"}).join(
        new_rows.rename({"value": "after"}), on=KEY_COLUMNS, how="full", coalesce=True, nulls_equal=True
    )
    return rows.filter(pl.col("before").ne_missing(pl.col("after"))).with_columns(kind=pl.lit(kind))


def _find_changed_samples(before: Snapshot, after: Snapshot, state_query: str) -> pl.DataFrame:
    """Return the `sample_id` of the samples whose rows differ. Comparing one checksum per sample bounds the memory."""
    checksum = "bit_xor(md5_number_lower(concat_ws('|', label_set, item, value)))"
    query = f"SELECT sample_id, {checksum} AS checksum FROM ({state_query}) GROUP BY sample_id"
    checksums = pl.concat(snapshot.query_frame(query) for snapshot in (before, after))
    return checksums.unique(keep="none").select("sample_id").unique()
