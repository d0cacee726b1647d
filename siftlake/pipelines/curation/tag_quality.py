"""The check of tags that `audit` and `clean` share. It converts between tables and `curation.tag_issues`."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Mask
from siftlake.errors import NotEnoughLabelsError, format_names
from siftlake.lake.schema import TAG_ISSUE_KIND
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.curation.label_folds import compute_fold_groups
from siftlake.pipelines.curation.label_quality import MIN_GROUP_COUNT, MIN_IMAGE_COUNT, SUSPECT_PROBABILITY
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.duplicate_graph import DuplicateGraph
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.tag_loading import encode_tags, format_tags, list_tag_names

# Tags count as reviewed if they are a review, or if an annotator stored them after `clean` had flagged the sample.
GIVEN_TAGS_QUERY = f"""
    SELECT sample_id AS id, tags, source = 'review' OR later_label IS NOT NULL AS has_reviewed_tags FROM _given_tags
    LEFT JOIN (
        SELECT sample_id, label_set, later_label FROM _last_verdicts WHERE kind = '{TAG_ISSUE_KIND}'
    ) USING (sample_id, label_set) WHERE label_set = ?"""


@dataclass(frozen=True)
class TagAssessment:
    """The result of the check of tags.

    `issues` has sample_id, kind, suggestion, the `score`, which is the probability that any tag of the sample is wrong,
    and `min_probability`, the lowest error probability among the tags that the suggestion changes.
    """

    issues: pl.DataFrame
    noise_rate: float  # the expected fraction of the checked samples that has a wrong tag
    notes: list[str]  # on the tags that could not be checked


def load_given_tags(snapshot: Snapshot, label_set: str) -> pl.DataFrame:
    """Return `id`, `tags` before any cleaning, and `has_reviewed_tags`, for each labelled sample."""
    return snapshot.query_frame(GIVEN_TAGS_QUERY, label_set)


def assess_tags(
    snapshot: Snapshot, pool: EmbeddingPool, duplicates: DuplicateGraph, label_set: str, seed: int
) -> TagAssessment:
    """Check the annotators' tags of `pool`. Test samples are scored but never fitted.

    Raises NotEnoughLabelsError if no tag can be checked.
    """
    from siftlake.curation.tag_issues import estimate_tag_errors
    from siftlake.training.trainers.tag_probe import predict_audit_logits

    samples = pool.samples.select("id", "split", compute_fold_groups(snapshot, pool.samples, duplicates))
    samples = samples.with_row_index("row").join(load_given_tags(snapshot, label_set), on="id", maintain_order="left")
    is_trainable = samples["split"].ne_missing("test")
    tags = _list_checkable_tags(samples.filter(is_trainable))
    if not tags:
        raise NotEnoughLabelsError(
            f"it needs a tag that {MIN_GROUP_COUNT} distinct labelled images have and {MIN_GROUP_COUNT} lack, "
            "outside test"
        )
    vectors = pool.vectors if len(samples) == len(pool.samples) else pool.vectors[samples["row"].to_numpy()]
    is_given = encode_tags(samples["tags"], tags)
    groups = encode_categories(samples["group_id"])
    logits = predict_audit_logits(vectors, is_given, groups, is_trainable.to_numpy(), seed)
    errors = estimate_tag_errors(logits, is_given, is_trainable.to_numpy())
    if errors.is_unrecognised.all():
        raise NotEnoughLabelsError("the embeddings predict none of the tags well enough")
    errors.probabilities[samples["has_reviewed_tags"].to_numpy()] = 0
    scores = 1 - (1 - errors.probabilities).prod(axis=1)
    unchecked_tags = {
        "too few distinct images have them or lack them": sorted(set(list_tag_names(samples["tags"])) - set(tags)),
        "the model cannot recognise them": pl.Series(tags).filter(errors.is_unrecognised).to_list(),
    }
    is_suspect = errors.probabilities.max(axis=1) > SUSPECT_PROBABILITY
    suspects = samples.with_columns(score=pl.Series(scores)).filter(is_suspect)
    return TagAssessment(
        _build_issues(suspects, errors.probabilities[is_suspect], tags),
        float(scores.mean()),
        [
            f"The tags {format_names(names)} were not checked: {reason}."
            for reason, names in unchecked_tags.items()
            if names
        ],
    )


def _list_checkable_tags(samples: pl.DataFrame) -> list[str]:
    """Return the tags that enough distinct images of `samples` have, and enough lack."""
    entries = samples.select("group_id", tag="tags").explode("tag", empty_as_null=False)
    counts = entries.group_by("tag").agg(image_count=pl.len(), group_count=pl.col("group_id").n_unique())
    image_count, group_count = pl.col("image_count"), pl.col("group_count")
    is_frequent = (group_count >= MIN_GROUP_COUNT) | ((group_count >= 2) & (image_count >= MIN_IMAGE_COUNT))
    return counts.filter(is_frequent, image_count + MIN_GROUP_COUNT <= len(samples))["tag"].sort().to_list()


def _build_issues(suspects: pl.DataFrame, error_probabilities: Floats, tags: list[str]) -> pl.DataFrame:
    """Return an issue for each row of `suspects`, whose suggestion reverses each tag that is probably wrong."""
    is_wrong: Mask = error_probabilities > SUSPECT_PROBABILITY
    names = np.array(tags, object)
    suggestions = [
        format_tags(set(given_tags).symmetric_difference(names[row]))
        for given_tags, row in zip(suspects["tags"].to_list(), is_wrong, strict=True)
    ]
    return suspects.select("score", sample_id="id", kind=pl.lit(TAG_ISSUE_KIND)).with_columns(
        suggestion=pl.Series(suggestions, dtype=pl.String),
        min_probability=pl.Series(np.where(is_wrong, error_probabilities, 1).min(axis=1)),
    )
