"""Exposed samples: those that share a group with an image that a model was fitted on, and so must not be scored.

The current groups are used, so a later `split --by` also applies to the models that were fitted before it.
"""

from collections import defaultdict
from collections.abc import Iterable

import polars as pl

from siftlake.curation.group_columns import match_group_column
from siftlake.lake.runs import get_table_versions
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.fragments import select_latest
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS
from siftlake.pipelines.models.fitted_images import (
    SHORT_HASH_SQL,
    list_images,
    load_encoder_images,
    load_model_images,
    merge_images,
)
from siftlake.pipelines.splits.grouping import NO_GROUPING, load_group_values, load_grouping

# `_samples` also has those that were pruned or edited since the fit. $1 is the data set that is scored.
_FITTED_SAMPLES = f"""
    SELECT id, dataset, video FROM _samples
    WHERE id IN (
        SELECT sample_id FROM _content_hash_history WHERE {SHORT_HASH_SQL} IN (SELECT short_hash FROM fitted_images)
    ) AND (dataset = $1 OR dataset IN (SELECT DISTINCT dataset FROM fitted_images))"""
# A fill's stored group is its source's at the time of generation; `load_generator_images` accounts for its sources.
_SAME_GROUP = f"""
    WITH members AS (
        SELECT id, coalesce(group_id, video, id) AS group_id, id IN (SELECT id FROM fitted_samples) AS is_fitted
        FROM _samples LEFT JOIN (FROM {select_latest("groups", "sample_id")} ANTI JOIN _parents USING (sample_id))
        ON sample_id = id WHERE dataset = $1
    )
    SELECT id FROM members WHERE group_id IN (SELECT group_id FROM members WHERE is_fitted)"""
_SAME_VIDEO_FILE = """
    SELECT id FROM _samples WHERE dataset = $1 AND video IN (
        SELECT id FROM _videos WHERE content_hash IN (
            SELECT content_hash FROM _videos WHERE id IN (SELECT video FROM fitted_samples WHERE dataset <> $1)
        )
    )"""


def is_exposed(snapshot: Snapshot, fitted_images: pl.DataFrame) -> pl.Expr:
    """Return a predicate on `id` that matches the samples that share a group with one of `fitted_images`.

    `group_id` does not span data sets, so a video file and a value of a group column also identify a group.
    """
    if fitted_images.is_empty():
        return pl.col("id").is_null()
    fitted_samples = snapshot.query_frame(_FITTED_SAMPLES, snapshot.dataset, fitted_images=fitted_images)
    exposed_ids = [
        snapshot.query_frame(query, snapshot.dataset, fitted_samples=fitted_samples)["id"]
        for query in (_SAME_GROUP, _SAME_VIDEO_FILE)
    ]
    for column_names in _find_group_columns(snapshot, fitted_samples["dataset"].unique()):
        samples = snapshot.query_frame("SELECT DISTINCT sample_id AS id FROM _meta")
        samples = samples.with_columns(value=load_group_values(snapshot, samples, column_names)).drop_nulls()
        fitted_values = samples.join(fitted_samples, on="id", how="semi")
        exposed_ids.append(samples.join(fitted_values, on="value", how="semi")["id"])
    return pl.col("id").is_in(pl.concat(exposed_ids).implode())


def _find_group_columns(snapshot: Snapshot, fitted_datasets: Iterable[str]) -> list[list[str]]:
    """Return the spellings of each metadata column that groups the scored data set or one of `fitted_datasets`."""
    if not get_table_versions(snapshot.runs, snapshot.dataset, ["meta"]):
        return []
    if snapshot.query_value("SELECT count(*) FROM _plan WHERE by_column = ?", NO_GROUPING):
        return []
    names_by_key = defaultdict[str, list[str]](list)
    for dataset in {str(snapshot.dataset), *fitted_datasets}:
        for name in _load_group_columns(snapshot, dataset):
            rule = match_group_column(name)
            names_by_key[rule.key if rule else name].append(name)
    return [sorted(set(names)) for names in names_by_key.values()]


def _load_group_columns(snapshot: Snapshot, dataset: str) -> list[str]:
    dataset_snapshot = snapshot if dataset == snapshot.dataset else Snapshot(snapshot.lake, snapshot.runs, dataset)
    version = get_table_versions(snapshot.runs, dataset, ("samples", "locations", "meta", "labels", "split_plans"))
    return snapshot.lake.cache.results.get_or_compute(
        ("group_columns", dataset), version, lambda: load_grouping(dataset_snapshot).columns
    )


def add_near_duplicates(snapshot: Snapshot, fitted_images: pl.DataFrame, samples: pl.DataFrame) -> pl.DataFrame:
    """Return `fitted_images` plus their near-duplicates among `samples`, where no stored group can link the two.

    That is the case for an image of another data set, and for a sample that has no split yet.
    """
    if (fitted_images["dataset"] == snapshot.dataset).all() and not samples["split"].has_nulls():
        return fitted_images
    from siftlake.pipelines.datasets.duplicate_graph import load_duplicate_graph

    query = f"""
        SELECT DISTINCT content_hash FROM _content_hash_history
        WHERE {SHORT_HASH_SQL} IN (SELECT short_hash FROM fitted_images)"""
    fitted_hashes = snapshot.query_frame(query, fitted_images=fitted_images)
    images = pl.concat([fitted_hashes, samples.select("content_hash")]).unique().sort("content_hash")
    links = load_duplicate_graph(snapshot, images, use_embeddings=False)[1].links.get_duplicates()
    is_fitted = images["content_hash"].is_in(fitted_hashes["content_hash"].implode()).to_numpy()
    duplicates = images[links.first[is_fitted[links.second]]], images[links.second[is_fitted[links.first]]]
    return merge_images([fitted_images, list_images(snapshot.dataset, pl.concat(duplicates))])


def exclude_exposed(snapshot: Snapshot, samples: pl.DataFrame, fitted_on: pl.Expr, *encoders: str) -> pl.DataFrame:
    """Return `samples` with the split of each exposed val or test row set to `excluded`.

    Exposure is that of a model to be fitted on the rows that match `fitted_on`, with the weights of `encoders`.
    """
    training_images = list_images(snapshot.dataset, samples.filter(fitted_on))
    fitted_images = merge_images([training_images, *(load_encoder_images(snapshot, encoder) for encoder in encoders)])
    is_excluded = pl.col("split").is_in(HOLDOUT_SPLITS) & is_exposed(snapshot, fitted_images)
    return samples.with_columns(split=pl.when(is_excluded).then(pl.lit("excluded")).otherwise("split"))


def find_exposed_held_out(snapshot: Snapshot, fitted_images: pl.DataFrame) -> pl.Series:
    """Return the ids of the val and test samples that share a group with one of `fitted_images`."""
    if fitted_images.is_empty():
        return pl.Series("id", [], pl.String)
    held_out = snapshot.query_frame("SELECT id FROM samples WHERE split IN ?", list(HOLDOUT_SPLITS))
    return held_out.filter(is_exposed(snapshot, fitted_images))["id"]


def find_outdated_scores(snapshot: Snapshot) -> set[str]:
    """Return the ids of the models whose stored scores may include a group that they were fitted on.

    Such a model is exposed to val or test, and was scored before a sample's group last changed or by a release that
    did not check for exposure.
    """
    last_regrouping_index = snapshot.query_value("""
        SELECT coalesce(max(seq), -1) FROM (
            SELECT seq, group_id <> lag(group_id) OVER (PARTITION BY sample_id ORDER BY seq, written_at) AS has_changed
            FROM _groups WHERE run IN (SELECT id FROM _runs WHERE _in_scope(dataset))
        ) WHERE has_changed""")
    model_ids = set(snapshot.query_frame("SELECT id FROM models")["id"])
    return {
        record.id
        for index, record in enumerate(snapshot.runs)
        if record.id in model_ids
        and (index < last_regrouping_index or "exposed" not in record.outcome)
        and len(find_exposed_held_out(snapshot, load_model_images(snapshot, record.id)))
    }
