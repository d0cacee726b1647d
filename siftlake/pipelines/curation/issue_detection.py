"""The audit's image checks. Each turns the output of an algorithm into rows of the `issues` view."""

import polars as pl

from siftlake.arrays import Floats
from siftlake.curation import image_quality
from siftlake.curation.duplicates import SAME_IMAGE_GAP, SimilarityLinks
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.duplicate_graph import DuplicateGraph
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.splits.grouping import load_grouping

# The condition under which the sample `s` has an issue of each kind, given its duplicate `o`. The duplicate with the
# lowest rank is the one to keep.
DUPLICATE_CONDITIONS = {
    "duplicate": "first_hash = second_hash AND o.rank < s.rank",
    "near_duplicate": "first_hash <> second_hash AND o.rank < s.rank AND s.rank = s.image_rank",
    "label_conflict": f"s.label <> o.label AND gap < {SAME_IMAGE_GAP}",
    "leak": "s.split_index < o.split_index",
}


def _build_issues(samples: pl.DataFrame, kind: str, scores: Floats) -> pl.DataFrame:
    return samples.with_columns(sample_id="id", kind=pl.lit(kind), score=pl.Series(scores)).filter(scores > 0)


def find_quality_issues(samples: pl.DataFrame) -> list[pl.DataFrame]:
    """Return the dark and the blurry `samples`. A dark image is never blurry, since its sharpness is unreliable."""
    darkness = image_quality.score_darkness(samples["highlight"].to_numpy())
    blurriness = image_quality.score_blurriness(samples["sharpness"].to_numpy()) * (darkness == 0)
    return [_build_issues(samples, "dark", darkness), _build_issues(samples, "blurry", blurriness)]


def find_outlier_issues(pool: EmbeddingPool, duplicates: DuplicateGraph) -> pl.DataFrame:
    """Return the samples of `pool` that are far from their nearest neighbours."""
    return _build_issues(
        pool.samples, "outlier", image_quality.score_outliers(duplicates.neighbours)[duplicates.image_indices]
    )


def find_duplicate_issues(
    snapshot: Snapshot, samples: pl.DataFrame, graph_samples: pl.DataFrame, links: SimilarityLinks
) -> pl.DataFrame:
    """Return the issues of `samples` by DUPLICATE_CONDITIONS, each with the closest duplicate that causes it.

    `links` joins rows of `graph_samples`.
    """
    hashes = graph_samples["content_hash"]
    pairs = pl.DataFrame({"first_hash": hashes[links.first], "second_hash": hashes[links.second], "gap": links.gap})
    is_linked = pl.col("content_hash").is_in(pl.concat([pairs["first_hash"], pairs["second_hash"]]).implode())
    kinds = ", ".join(f"if({condition}, '{kind}', NULL)" for kind, condition in DUPLICATE_CONDITIONS.items())
    return snapshot.query_frame(
        f"""
        WITH ordered AS (
            SELECT *, list_position(['train', 'val', 'test'], split) AS split_index,
                   row_number() OVER (ORDER BY pixels DESC, label IS NULL, path, id) AS rank
            FROM candidates
        ), ranked AS (
            SELECT *, min(rank) OVER (PARTITION BY content_hash) AS image_rank FROM ordered
        ), representatives AS (  -- one per label and split is enough, however many exact duplicates there are
            FROM ranked QUALIFY rank = min(rank) OVER (PARTITION BY content_hash, label, split)
        ), matches AS (
            SELECT s.id AS sample_id, o.id AS other_id, gap, o.rank, unnest([{kinds}]) AS kind
            FROM (
                FROM pairs UNION SELECT second_hash, first_hash, gap FROM pairs
                UNION SELECT content_hash, content_hash, 0 FROM candidates
            )
            JOIN ranked s ON s.content_hash = first_hash JOIN representatives o ON o.content_hash = second_hash
        )
        SELECT sample_id, kind, 1 - min(gap) / 2 AS score, arg_min(other_id, (gap, rank)) AS other_id
        FROM matches WHERE kind IS NOT NULL GROUP BY sample_id, kind""",
        candidates=samples.filter(pl.col("content_hash").is_duplicated() | is_linked),
        pairs=pairs,
    )


def find_group_leaks(snapshot: Snapshot) -> pl.DataFrame:
    """Return a leak for each sample whose video, or value of a group column, also occurs in a later split."""
    query = """
        WITH members AS (
            SELECT id, entity, list_position(['train', 'val', 'test'], split) AS split_index
            FROM entities JOIN _current_splits ON id = sample_id
        ), last_splits AS (
            SELECT entity, max(split_index) AS last_index, arg_max(id, (split_index, id)) AS other_id
            FROM members WHERE split_index > 0 GROUP BY entity
        )
        SELECT id AS sample_id, 'leak' AS kind, 0.5 AS score, other_id
        FROM members JOIN last_splits USING (entity) WHERE split_index < last_index"""
    return snapshot.query_frame(query, entities=load_grouping(snapshot).entities)
