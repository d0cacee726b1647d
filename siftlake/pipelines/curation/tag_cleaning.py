"""The verdicts of `clean` on suspect tags, their measured effect on a linear probe, and the sheet for their review."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from siftlake.commands.curation import CleanOptions
from siftlake.errors import NotEnoughLabelsError
from siftlake.lake.schema import TAG_ISSUE_KIND
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.curation.cleaning_effect import CleaningEffect
from siftlake.pipelines.curation.issue_store import MIN_RELABEL_PROBABILITY, POLICY_ACTIONS, replace_issues
from siftlake.pipelines.curation.tag_quality import assess_tags, load_given_tags
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, encode_categories
from siftlake.pipelines.datasets.duplicate_graph import load_training_pool
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.label_sheets import write_label_sheet
from siftlake.pipelines.datasets.tag_loading import encode_tags, list_tag_names, parse_tags
from siftlake.pipelines.models.exposure import exclude_exposed
from siftlake.pipelines.training.tag_probe import TRAINING_TAGS, fit_pool_tag_probe
from siftlake.tasks import TAG
from siftlake.training.metrics.base import compute_paired_interval
from siftlake.training.metrics.tagging import build_macro_f1


@dataclass(frozen=True)
class TagCleaningPlan:
    verdicts: pl.DataFrame  # all on tags that apply afterwards: sample_id, kind, action, suggestion, score
    effect: dict[str, CleaningEffect] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def plan_tag_cleaning(
    run: Run, samples: pl.DataFrame, current_verdicts: pl.DataFrame, selected: pl.DataFrame, options: CleanOptions
) -> TagCleaningPlan:
    """Check the tags and decide their verdicts. Unless it is a dry run, also write the issues that were found.

    Raises NotEnoughLabelsError if no tag can be checked.
    """
    snapshot, label_set = run.get_snapshot(), options.label_set
    options.progress("Checking tags", 0, 0)
    pool, duplicates = load_training_pool(snapshot, samples)
    try:
        assessment = assess_tags(snapshot, pool, duplicates, label_set, options.seed)
    except NotEnoughLabelsError as error:
        raise NotEnoughLabelsError(f"The tags cannot be checked yet: {error}.") from error
    is_selected = pl.col("sample_id").is_in(selected["sample_id"].implode())
    retained_verdicts = current_verdicts.filter(~is_selected | (pl.col("action") == "dismiss"))
    open_issues = assessment.issues.filter(is_selected).join(retained_verdicts, on="sample_id", how="anti")

    def build_verdicts(policy: str) -> pl.DataFrame:
        policy_verdicts = _decide_verdicts(open_issues, pool.samples, POLICY_ACTIONS[policy])
        return pl.concat([retained_verdicts, policy_verdicts], how="diagonal_relaxed")

    options.progress("Measuring the effect", 0, 0)
    verdicts, notes = build_verdicts(options.policy), assessment.notes
    effect = _measure_effect(snapshot, pool, verdicts, label_set, options.seed)
    if options.policy != "review" and "val" in effect and effect["val"].high < 0:
        note = f"The policy {options.policy!r} would make the model worse on val, so suspect tags were only queued."
        verdicts, notes = build_verdicts("review"), [*notes, note]
    if not options.dry_run:
        replace_issues(run, [assessment.issues], selected, label_set, [TAG_ISSUE_KIND])
    return TagCleaningPlan(verdicts, effect, notes)


def _decide_verdicts(issues: pl.DataFrame, samples: pl.DataFrame, action: str) -> pl.DataFrame:
    """Return a verdict for each of a TagAssessment's `issues`: `action` in train, and queue in the other splits.

    Tags are withheld instead of relabelled unless every change reaches MIN_RELABEL_PROBABILITY.
    """
    verdict_action = (
        pl.when(pl.col("split").ne_missing("train"))
        .then(pl.lit("queue"))
        .when((pl.col("min_probability") < MIN_RELABEL_PROBABILITY) & (action == "relabel"))
        .then(pl.lit("withhold"))
        .otherwise(pl.lit(action))
    )
    verdicts = issues.join(samples.select("split", sample_id="id"), on="sample_id")
    return verdicts.select("sample_id", "kind", verdict_action.alias("action"), "suggestion", "score")


def _measure_effect(
    snapshot: Snapshot, pool: EmbeddingPool, verdicts: pl.DataFrame, label_set: str, seed: int
) -> dict[str, CleaningEffect]:
    """Compare probes that are fitted on the annotators' tags in `pool` before and after `verdicts` are applied.

    Returns the effect by holdout split, with exact match as the accuracy. It is empty if there are no holdout tags,
    or if no training tag would change.
    """
    samples = pool.samples.join(load_given_tags(snapshot, label_set), on="id", how="left", maintain_order="left")
    original = exclude_exposed(snapshot, samples, TRAINING_TAGS, pool.encoder)
    original = original.with_columns(suspect_tags=pl.col("tags").list.head(0))
    is_holdout = pl.col("split").is_in(HOLDOUT_SPLITS) & pl.col("tags").is_not_null()
    holdout = replace(pool, samples=original)
    holdout = holdout.filter(holdout.compute_mask(is_holdout))
    changes = verdicts.filter(pl.col("action").is_in(["withhold", "relabel"]))
    classes = list_tag_names(original.filter(TRAINING_TAGS)["tags"])
    if holdout.samples.is_empty() or changes.is_empty() or not classes:
        return {}
    changes = changes.select("action", id="sample_id", suggested_tags=parse_tags(changes["suggestion"]))
    cleaned = original.join(changes, on="id", how="left", maintain_order="left").with_columns(
        tags=pl.when(action="relabel").then("suggested_tags").otherwise("tags"),
        suspect_tags=pl.when(action="withhold")
        .then(pl.col("tags").list.set_symmetric_difference("suggested_tags"))
        .otherwise("suspect_tags"),
    )
    before, after = (
        fit_pool_tag_probe(replace(pool, samples=rows), classes, seed).predict_tags(holdout.vectors)
        for rows in (original, cleaned)
    )
    is_true = encode_tags(holdout.samples["tags"], classes)
    effects = {}
    for split in HOLDOUT_SPLITS:
        if (rows := holdout.compute_mask(pl.col("split") == split)).any():
            groups = encode_categories(holdout.samples["group_id"].filter(rows))
            matches = [(predicted == is_true)[rows].all(axis=1) for predicted in (before, after)]
            weights = np.ones(len(groups), np.float32)
            f1_scores = [build_macro_f1(is_true[rows], predicted[rows])(weights) for predicted in (before, after)]
            accuracies = [float(is_match.mean()) for is_match in matches]
            low, high = compute_paired_interval(matches[0], matches[1], groups)
            effects[split] = CleaningEffect(len(groups), accuracies[0], accuracies[1], low, high, *f1_scores)
    return effects


def write_tag_review_sheet(run: Run, label_set: str) -> str | None:
    """Write the samples whose tags await review as a sheet for `label --review`, and return its path, if any."""
    query = f"""
        SELECT sample_id, path, uri, to_json(tags)::VARCHAR AS "tags in doubt", label AS "suggested tags"
        FROM (FROM _active_verdicts WHERE kind = '{TAG_ISSUE_KIND}' AND action IN ('withhold', 'queue'))
        JOIN _given_tags USING (sample_id, label_set) JOIN samples ON id = sample_id
        WHERE label_set = ? AND source <> 'review' ORDER BY score DESC, sample_id"""
    return write_label_sheet(run, run.get_snapshot().query_frame(query, label_set), label_set, "-review", TAG)
