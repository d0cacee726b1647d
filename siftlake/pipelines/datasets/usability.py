"""The definition of a usable sample, shared by every command that fits on, scores or exports samples."""

import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, load_samples
from siftlake.pipelines.datasets.exclusion_rules import EXCLUDED_SPLIT, get_exclusion_reason
from siftlake.tasks import CLASSIFY, TAG

# Exclusion reason -> the text that follows a sample count in summaries and error messages.
EXCLUSION_DESCRIPTIONS = {
    "unusable": "marked unusable",
    "excluded_split": "in the split `excluded`",
    "synthetic_held_out": "synthetic, and in val or test",
    "held_out_copy": "copies of val or test samples",
    "generated_from_copy": "generated from copies of val or test samples",
    "withheld_label": "with a label that `clean` withholds",
    "withheld_object": "with an object that `clean` withholds, which only `train` and COCO can ignore",
}


def drop_unusable(
    snapshot: Snapshot, samples: pl.DataFrame, label_set: str, *, requires_class_label: bool
) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return the usable rows of `samples`, identified by `id`, and the dropped row count per exclusion reason.

    A withheld class label excludes its sample only if `requires_class_label`; its image, boxes and mask stay usable.
    """
    candidates = snapshot.query_frame("SELECT id, split, synthetic FROM samples")
    candidates = candidates.join(samples.select("id"), on="id", how="semi")

    def has_id_in(ids: pl.Series) -> pl.Expr:
        return pl.col("id").is_in(ids.implode())

    # A test sample is never excluded as a copy, so scoring on test needs no neighbour graph.
    needs_copy_check = not candidates["split"].is_in(["test", EXCLUDED_SPLIT]).fill_null(False).all()
    copy_ids = _find_held_out_copies(snapshot, label_set) if needs_copy_check else candidates["id"].clear()
    parents = snapshot.query_frame("FROM _parents")
    generated_ids = parents.filter(pl.col("parent").is_in(copy_ids.implode()))["sample_id"]
    reason = pl.coalesce(
        pl.when(has_id_in(snapshot.query_frame("FROM _unusable")["sample_id"])).then(pl.lit("unusable")),
        get_exclusion_reason(has_id_in(copy_ids)),
        pl.when(has_id_in(generated_ids)).then(pl.lit("generated_from_copy")),
        pl.when(has_id_in(load_withheld_ids(snapshot, label_set)) & requires_class_label).then(
            pl.lit("withheld_label")
        ),
    )
    excluded = candidates.select("id", reason=reason).drop_nulls("reason")
    counts_by_reason = dict(excluded["reason"].value_counts().sort("reason").iter_rows())
    return samples.filter(~has_id_in(excluded["id"])), counts_by_reason


def load_withheld_ids(snapshot: Snapshot, label_set: str, task: str = CLASSIFY) -> pl.Series:
    """Return the ids of the samples whose class label, or for the `task` tag any tag, `clean` withholds."""
    rows = "_tag_sets WHERE len(suspect_tags) > 0" if task == TAG else "_class_labels WHERE withheld"
    query = f"SELECT sample_id FROM {rows} AND label_set = ?"
    return snapshot.query_frame(query, label_set)["sample_id"]


def describe_exclusions(counts: dict[str, int]) -> str:
    """Format the counts of `drop_unusable`, as in `2 marked unusable; 3 copies of val or test samples`."""
    return "; ".join(f"{count:,} {EXCLUSION_DESCRIPTIONS[reason]}" for reason, count in counts.items())


def _find_held_out_copies(snapshot: Snapshot, label_set: str) -> pl.Series:
    """Return the ids of the samples that have a duplicate in a later split, in the order train, val, test.

    A sample without a split counts as a training sample, because exports and queries use it as one.
    """
    if snapshot.query_frame("SELECT id FROM samples WHERE split IN ? LIMIT 1", list(HOLDOUT_SPLITS)).is_empty():
        return pl.Series("id", [], pl.String)
    from siftlake.pipelines.datasets.duplicate_graph import load_duplicate_graph

    samples = load_samples(snapshot, label_set).with_columns(pl.col("split").fill_null("train"))
    embedded_samples, embedding_graph = load_duplicate_graph(snapshot, samples)
    graphs = [(embedded_samples, embedding_graph)]
    if len(embedded_samples) < len(samples):  # samples that have no embedding yet are compared by their pixels
        graphs.append(load_duplicate_graph(snapshot, samples, use_embeddings=False))
    return pl.concat(rows["id"].filter(graph.find_leaks(rows["split"])) for rows, graph in graphs)
