"""Detection of labels and annotations that repeat stored ones, so that an old file never reverts a correction.

Rows are compared by a `fingerprint` column: a list of hashes, first of the main content and then of each optional
detail, which is 0 if the row lacks that detail.
"""

import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.fragments import LATEST

# Whether the row `incoming` repeats the row `stored`, even after export to a format that drops some details.
IS_REPEAT_SQL = """
    (stored.sample_id, stored.label_set, stored.task, stored.fingerprint[1])
        = (incoming.sample_id, incoming.label_set, incoming.task, incoming.fingerprint[1])
    AND list_bool_and(
        list_transform(list_zip(incoming.fingerprint, stored.fingerprint), lambda pair: pair[1] IN (0, pair[2])))"""
KEY_COLUMNS = ("sample_id", "label_set", "task", "annotator", "source", "origin")

type OriginAliases = dict[tuple[str, str], str]  # stored (run, origin) -> the same file's origin in this import


def flag_new_annotations(
    snapshot: Snapshot, stored_query: str, incoming: pl.DataFrame, *, may_be_export: bool, aliases: OriginAliases
) -> pl.Series:
    """Return, for each row of `incoming`, whether it differs from the latest stored row with the same KEY_COLUMNS.

    A file that grows and is imported every night therefore never reverts a correction made elsewhere.
    `incoming` and the result of `stored_query` both have KEY_COLUMNS and `fingerprint`. `aliases` is applied to
    the `origin` of the stored rows.

    A row whose key is not stored is new, unless `may_be_export` is set and it repeats a stored row of its annotator
    (of anyone, if it names no annotator). One annotator's files with the same extension are treated as successive
    exports, and only the latest of their rows counts as stored.
    """
    key = ", ".join(KEY_COLUMNS)
    extension = "coalesce(split_part(origin, '.', -1), '')"
    has_same_key = " AND ".join(f"incoming.{name} IS NOT DISTINCT FROM latest.{name}" for name in KEY_COLUMNS)
    alias_rows = [(run_id, origin, alias) for (run_id, origin), alias in aliases.items()]
    return snapshot.query_frame(
        f"""
        WITH history AS MATERIALIZED (
            SELECT * EXCLUDE (run, origin_alias) REPLACE (coalesce(origin_alias, origin) AS origin)
            FROM (SELECT {key}, fingerprint, run, seq, written_at FROM ({stored_query}))
            LEFT JOIN aliases USING (run, origin)
        ),
        latest AS (SELECT {key}, arg_max(fingerprint, (seq, written_at)) AS fingerprint FROM history GROUP BY ALL),
        repeats AS (
            SELECT row_index FROM incoming JOIN (
                SELECT *, {extension} AS extension, row_number() OVER (
                    PARTITION BY sample_id, label_set, task, annotator, {extension} {LATEST}) AS recency
                FROM history
            ) stored ON {IS_REPEAT_SQL}
            WHERE ? AND incoming.source <> 'review' AND (
                incoming.annotator IS NULL OR incoming.annotator = stored.annotator
                AND (recency = 1 OR NOT ends_with(incoming.origin, '.' || stored.extension)))
        )
        SELECT coalesce(latest.fingerprint <> incoming.fingerprint, row_index NOT IN (FROM repeats))
        FROM incoming LEFT JOIN latest ON {has_same_key} ORDER BY row_index""",
        may_be_export,
        aliases=pl.DataFrame(alias_rows, dict.fromkeys(("run", "origin", "origin_alias"), pl.String), orient="row"),
        incoming=incoming.select(*KEY_COLUMNS, "fingerprint").with_row_index("row_index"),
    ).to_series()
