"""The effect that new class labels would have on the current labels, under the rules of the `_voted` view."""

import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.labels.provenance import LabelProvenance

LABELLED_SAMPLES_QUERY = """
    SELECT DISTINCT sample_id FROM _labels SEMI JOIN incoming USING (sample_id)
    WHERE label_set = ? AND source <> 'model'"""
EFFECTS_QUERY = """
    WITH renamed AS (
        SELECT sample_id, coalesce((SELECT names FROM _name_maps WHERE label_set = $1)[label], label) AS new_label
        FROM contested
    ), other_votes AS (
        SELECT sample_id, label = new_label AS agrees, count(*) AS vote_count FROM _votes JOIN renamed USING (sample_id)
        WHERE label_set = $1 AND standing = 1 AND annotator IS DISTINCT FROM $2 GROUP BY sample_id, label, new_label
    ), outvoted AS (
        SELECT sample_id FROM other_votes GROUP BY 1
        HAVING max(if(agrees, 0, vote_count)) > max(if(agrees, vote_count, 0)) + 1
    )
    SELECT sample_id, CASE
        WHEN label = new_label AND source = 'review' THEN 'unchanged'
        WHEN $3 THEN 'changed'
        WHEN label = new_label AND NOT withheld AND source NOT IN ('clean', 'consensus') THEN 'unchanged'
        WHEN source = 'review' OR sample_id IN (FROM outvoted) THEN 'outranked'
        ELSE 'changed' END AS effect
    FROM renamed JOIN _class_labels USING (sample_id) WHERE label_set = $1"""


def predict_label_effects(snapshot: Snapshot, incoming: pl.DataFrame, provenance: LabelProvenance) -> pl.DataFrame:
    """Return `incoming`, which has `sample_id` and `label`, with the `effect` of storing each row.

    The effect is `unchanged` if the sample already has that label from a person or an import, `outranked` if a review
    or a majority of other annotators would keep another label, and otherwise `changed`.
    """
    effects = pl.DataFrame(schema={"sample_id": pl.String, "effect": pl.String})
    if len(incoming):
        labelled = snapshot.query_frame(LABELLED_SAMPLES_QUERY, provenance.label_set, incoming=incoming)
        contested = incoming.join(labelled, on="sample_id", how="semi").unique("sample_id", keep="last")
        if len(contested):  # the vote over all labels is evaluated only if one of these samples has a label
            parameters = provenance.label_set, provenance.annotator, provenance.review
            effects = snapshot.query_frame(EFFECTS_QUERY, *parameters, contested=contested)
    rows = incoming.join(effects, on="sample_id", how="left", maintain_order="left")
    return rows.with_columns(pl.col("effect").fill_null("changed"))
