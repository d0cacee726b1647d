"""Counts of the information in a lake that an export omits or changes.

Each function returns a Counter whose keys are the text that follows the count in the summary.
"""

from collections import Counter

import polars as pl

from siftlake.commands.data import ExportOptions
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.usability import describe_exclusions, drop_unusable


def count_unmarked_labels(
    snapshot: Snapshot, sample_ids: pl.Series, tasks: list[str], options: ExportOptions, include_accepted: bool
) -> Counter[str]:
    """Count the labels of `tasks` on `sample_ids` that `clean` or `accept` decided, which no format can mark."""
    query = """
        SELECT source, withheld FROM (
            SELECT sample_id, label_set, source, withheld, 'classify' AS task FROM _class_labels
            UNION ALL SELECT sample_id, label_set, source, len(suspect_tags) > 0, 'tag' FROM _tag_sets
        ) SEMI JOIN selected USING (sample_id) WHERE label_set = ? AND task IN ?"""
    labels = snapshot.query_frame(query, options.label_set, tasks, selected=sample_ids.to_frame("sample_id"))
    withheld_count = int(labels["withheld"].sum()) if options.include_excluded else 0
    query = """
        SELECT count(*) FROM _annotated SEMI JOIN selected USING (sample_id)
        WHERE run IS DISTINCT FROM manual_run AND label_set = ? AND task IN ?"""
    accepted_count = snapshot.query_frame(query, options.label_set, tasks, selected=sample_ids.to_frame("sample_id"))
    model_label_outcome = "are not marked as such" if include_accepted else "were left out; --accepted writes them"
    return Counter(
        {
            "labels that `clean` withholds are included, and are not marked": withheld_count,
            "labels are `clean`'s choice, and are not marked as such": int((labels["source"] == "clean").sum()),
            f"labels are a model's, and {model_label_outcome}": int((labels["source"] == "model").sum()),
            "annotations are proposals that were accepted in bulk, and are not marked as such": accepted_count.item(),
        }
    )


def count_unmarked_samples(snapshot: Snapshot, sample_ids: pl.Series, options: ExportOptions) -> Counter[str]:
    """Count the excluded and the synthetic samples among `sample_ids`, which only Parquet can mark."""
    samples = sample_ids.to_frame("id")
    losses = Counter[str]()
    if options.include_excluded:
        _, exclusion_counts = drop_unusable(snapshot, samples, options.label_set, requires_class_label=False)
        description = f"samples that `train` excludes are included ({describe_exclusions(exclusion_counts)})"
        losses[description] = sum(exclusion_counts.values())
    query = "SELECT count(*) FROM _present SEMI JOIN selected USING (id) WHERE synthetic"
    synthetic_count = snapshot.query_frame(query, selected=samples).item()
    losses["samples are synthetic, and not marked; --where 'NOT synthetic' leaves them out"] = synthetic_count
    return losses


def count_omitted_annotations(snapshot: Snapshot, items: list[ImageAnnotation], label_set: str) -> Counter[str]:
    """Count the annotations of `items` that only Parquet stores: other label sets and annotators, and invalid boxes."""
    counts = snapshot.query_frame(
        """
        WITH annotators AS (
            SELECT sample_id, label_set, 'classify' AS task, annotator FROM _votes WHERE source <> 'model'
            UNION SELECT sample_id, label_set, task, annotator FROM _annotations
        ), annotator_counts AS (
            SELECT sample_id, label_set, task, count(*) AS annotator_count
            FROM annotators SEMI JOIN selected USING (sample_id) GROUP BY ALL
        ), invalid_objects AS (
            FROM _objects SEMI JOIN selected USING (sample_id) WHERE fault IS NOT NULL AND label_set = $1
        )
        SELECT count(DISTINCT sample_id) FILTER (label_set <> $1),
               count(DISTINCT sample_id) FILTER (label_set = $1 AND annotator_count > 1),
               (SELECT count(*) FROM invalid_objects)
        FROM annotator_counts""",
        label_set,
        selected=pl.DataFrame({"sample_id": [item.sample_id for item in items]}),
    )
    descriptions = (
        "samples lost their labels in other label sets",
        "samples with several annotators have only their current label",
        "flagged boxes were left out",
    )
    return Counter(dict(zip(descriptions, counts.row(0), strict=True)))


def count_scaled_images(snapshot: Snapshot, items: list[ImageAnnotation]) -> Counter[str]:
    """Count the `items` whose source has more than 8 bits; an export contains the lake's 8-bit conversion."""
    query = """
        SELECT count(*) FROM _present SEMI JOIN selected USING (id)
        WHERE id IN (SELECT id FROM _still_images WHERE pixel_format IS NOT NULL AND copy IS NOT NULL)
           OR (video IS NOT NULL AND scaling IS NOT NULL)"""
    scaled_count = snapshot.query_frame(query, selected=pl.DataFrame({"id": [item.sample_id for item in items]})).item()
    return Counter({"images of more than 8 bits were written in 8 bits, as models see them": scaled_count})
