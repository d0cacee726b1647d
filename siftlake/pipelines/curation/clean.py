"""`clean`: apply a reversible policy to suspect labels, and measure its effect on a model."""

from dataclasses import dataclass, field, replace

import polars as pl

from siftlake.commands.curation import CleanOptions
from siftlake.commands.definition import define_command
from siftlake.errors import NotEnoughLabelsError, get_choice
from siftlake.lake.schema import TAG_ISSUE_KIND
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import TRUNCATED_IN_RECORD, DatasetOutcome, Run
from siftlake.pipelines.curation.cleaning_effect import CleaningEffect, measure_effect
from siftlake.pipelines.curation.compared_models import get_prediction_state
from siftlake.pipelines.curation.issue_store import (
    ISSUE_KINDS,
    LABEL_CHECK_KINDS,
    LABEL_ISSUE_KINDS,
    MIN_RELABEL_PROBABILITY,
    OBJECT_ISSUE_KINDS,
    POLICY_ACTIONS,
    replace_issues,
)
from siftlake.pipelines.curation.object_cleaning import ObjectCleaning, clean_objects, dismiss_object_issues
from siftlake.pipelines.datasets.dataset_scope import (
    begin_selection_run,
    build_selection_filter,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.datasets.label_sheets import write_label_sheet
from siftlake.pipelines.models.exposure import exclude_exposed
from siftlake.pipelines.splits.automatic import assign_missing_splits
from siftlake.tasks import CLASSIFY, TAG

VERDICT_KEY = ["sample_id", "kind"]
STORED_SETTINGS = ("where", "policy", "dismiss", "dry_run", "label_set", "model", "exhaustive")


@dataclass(frozen=True)
class Change:
    sample_id: str  # the sample's id
    path: str  # its path within the data set
    label: str | None  # the annotators' label, before any cleaning
    action: str  # withhold, relabel, queue, consensus, dismiss or release
    suggestion: str | None  # the suggested class
    score: float | None  # the issue's score from 0 to 1, or the confidence of a consensus
    task: str = CLASSIFY  # or tag, for which `label` and `suggestion` are JSON lists


@dataclass(frozen=True, kw_only=True)
class CleanResult(DatasetOutcome):
    policy: str  # the applied policy: `review` if the requested one made the model worse on val
    dry_run: bool  # whether writing was turned off
    changes: dict[str, int]  # action -> samples, in this run
    listed: list[Change] = field(metadata=TRUNCATED_IN_RECORD)  # the changes, by descending score
    withheld: int  # labels that are withheld, from all runs
    waiting: int  # labels that await review, from all runs
    sheet: str | None = None  # the path of a CSV file to fill in and pass to `label --review`
    effect: dict[str, CleaningEffect] = field(default_factory=dict)  # of the requested policy, on val and test
    notes: list[str] = field(default_factory=list)  # on unchecked classes, and on a change of policy
    tag_sheet: str | None = None  # as `sheet`, for tags
    tag_effect: dict[str, CleaningEffect] = field(default_factory=dict)  # as `effect`; accuracy is exact match
    objects: ObjectCleaning = field(default_factory=ObjectCleaning)  # the same for boxes and mask regions


@dataclass(frozen=True)
class CleaningPlan:
    policy: str
    verdicts: pl.DataFrame  # all that apply afterwards: sample_id, kind, action, suggestion, score
    effect: dict[str, CleaningEffect] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tag_effect: dict[str, CleaningEffect] = field(default_factory=dict)


def validate_clean_options(options: CleanOptions) -> None:
    get_choice("policy", options.policy, POLICY_ACTIONS)
    if options.dismiss is not None:
        get_choice("kind of issue", options.dismiss, dict.fromkeys((*ISSUE_KINDS, *OBJECT_ISSUE_KINDS, "bad_box")))


@define_command(CleanOptions, validate_clean_options)
def clean(lake: LakeLike, options: CleanOptions) -> CleanResult:
    """Apply the annotators' consensus, keep suspect labels, tags and objects out of training, and queue them.

    With `dismiss`, it instead dismisses the open issues of that kind permanently. Reviewed labels and test labels are
    never changed. `dry_run` writes nothing.
    """
    label_set, seed, progress = options.label_set, options.seed, options.progress
    lake, dataset = open_dataset(lake, options.dataset, options.where)
    if options.dry_run:
        lake = lake.for_dry_run()
    split_notes = [] if options.dismiss else assign_missing_splits(lake, dataset, label_set, seed, progress)
    settings = {name: getattr(options, name) for name in STORED_SETTINGS}
    settings |= get_prediction_state(lake, dataset, label_set)
    extra_tables = ["issues", "object_issues"] if options.dismiss else []
    with begin_selection_run(lake, "clean", dataset, settings, extra_tables, progress, seed=seed) as run:
        if previous_result := run.find_reusable_outcome(CleanResult):
            objects = replace(previous_result.objects, changes={}, listed=[])
            return replace(previous_result, changes={}, listed=[], objects=objects)
        snapshot = run.get_snapshot()
        samples = load_samples(snapshot, label_set)
        selected = samples.filter(build_selection_filter(snapshot, options.where)).select(sample_id="id")
        current_verdicts = snapshot.query_frame(
            """
            SELECT sample_id, kind, action, label AS suggestion, score FROM _active_verdicts
            WHERE coalesce(label_set = ?, true)""",
            label_set,
        )
        plan, objects = _plan_and_clean_objects(run, samples, current_verdicts, selected, options)
        changes = _diff_verdicts(current_verdicts, plan.verdicts)
        result = replace(_build_result(snapshot, samples, plan, changes, options), objects=objects)
        if options.dry_run:
            return result
        has_label_set = pl.col("kind").is_in([*LABEL_ISSUE_KINDS, "consensus", "bad_box"])
        run.write(
            "verdicts",
            changes.with_columns(label="suggestion", label_set=pl.when(has_label_set).then(pl.lit(label_set))),
        )
        result = replace(result, sheet=_write_review_sheet(run, label_set))
        if samples["tagged"].any():
            from siftlake.pipelines.curation.tag_cleaning import write_tag_review_sheet

            result = replace(result, tag_sheet=write_tag_review_sheet(run, label_set))
        return replace(run.finish(result, even_if_empty=not options.dismiss), split_notes=split_notes)


def _plan_and_clean_objects(
    run: Run, samples: pl.DataFrame, current_verdicts: pl.DataFrame, selected: pl.DataFrame, options: CleanOptions
) -> tuple[CleaningPlan, ObjectCleaning]:
    """Return the plan for the verdicts on whole samples, after writing the verdicts on objects."""
    if options.dismiss in OBJECT_ISSUE_KINDS:
        return CleaningPlan(options.policy, current_verdicts), dismiss_object_issues(run, selected, options)
    if options.dismiss:
        return _plan_dismissal(run.get_snapshot(), current_verdicts, selected, options), ObjectCleaning()
    has_objects, has_tags = samples["annotated"].any(), samples["tagged"].any()
    objects = clean_objects(run, samples, selected, options) if has_objects else ObjectCleaning()
    is_tag_verdict = pl.col("kind") == TAG_ISSUE_KIND
    plan = CleaningPlan(options.policy, current_verdicts.remove(is_tag_verdict))
    has_labels = samples["voted"].count() > 0 or not (has_objects or has_tags)
    errors = []
    if has_labels:
        try:
            plan = _plan_cleaning(run, samples, plan.verdicts, selected, options)
        except NotEnoughLabelsError as error:
            errors.append(str(error))
    tag_verdicts = current_verdicts.filter(is_tag_verdict)
    if has_tags:
        from siftlake.pipelines.curation.tag_cleaning import plan_tag_cleaning

        try:
            tag_plan = plan_tag_cleaning(run, samples, tag_verdicts, selected, options)
            tag_verdicts = tag_plan.verdicts
            plan = replace(plan, notes=plan.notes + tag_plan.notes, tag_effect=tag_plan.effect)
        except NotEnoughLabelsError as error:
            errors.append(str(error))
    if len(errors) == has_labels + has_tags and not has_objects:
        raise NotEnoughLabelsError(" ".join(errors))
    verdicts = pl.concat([plan.verdicts, tag_verdicts], how="diagonal_relaxed")
    return replace(plan, verdicts=verdicts, notes=plan.notes + errors), objects


def _plan_dismissal(
    snapshot: Snapshot, current_verdicts: pl.DataFrame, selected: pl.DataFrame, options: CleanOptions
) -> CleaningPlan:
    dismissals = snapshot.query_frame(
        """
        SELECT DISTINCT sample_id, kind, 'dismiss' AS action FROM issues SEMI JOIN selected USING (sample_id)
        WHERE kind = ? AND coalesce(label_set = ?, true)""",
        options.dismiss,
        options.label_set,
        selected=selected,
    )
    other_verdicts = current_verdicts.join(dismissals, on=VERDICT_KEY, how="anti")
    return CleaningPlan(options.policy, pl.concat([other_verdicts, dismissals], how="diagonal"))


def _plan_cleaning(
    run: Run, samples: pl.DataFrame, current_verdicts: pl.DataFrame, selected: pl.DataFrame, options: CleanOptions
) -> CleaningPlan:
    """Check the labels and decide their verdicts. Unless it is a dry run, also write the issues that were found."""
    from siftlake.pipelines.curation.issue_detection import find_duplicate_issues
    from siftlake.pipelines.curation.label_quality import assess_labels
    from siftlake.pipelines.datasets.duplicate_graph import load_training_pool

    snapshot = run.get_snapshot()
    options.progress("Checking labels", 0, 0)
    pool, duplicates = load_training_pool(snapshot, samples.with_columns(label="voted"))
    try:
        assessment = assess_labels(snapshot, pool, duplicates, options.label_set, options.model, options.seed)
    except NotEnoughLabelsError as error:
        raise NotEnoughLabelsError(f"The labels cannot be checked yet: {error}.") from error
    consensus_verdicts, assessment = assessment.apply_consensus(selected)
    relabelled = pool.samples.update(consensus_verdicts.select(id="sample_id", label="suggestion"), on="id")
    duplicate_issues = find_duplicate_issues(snapshot, relabelled, relabelled, duplicates.links.get_duplicates())
    issues = pl.concat(
        [assessment.build_issues(), duplicate_issues.filter(kind="label_conflict")], how="diagonal_relaxed"
    )
    unselected_verdicts = current_verdicts.join(selected, on="sample_id", how="anti")
    retained_verdicts = pl.concat([unselected_verdicts, current_verdicts.filter(action="dismiss")]).unique(VERDICT_KEY)
    open_issues = issues.join(selected, on="sample_id", how="semi").join(retained_verdicts, on=VERDICT_KEY, how="anti")

    def build_verdicts(policy: str) -> pl.DataFrame:
        policy_verdicts = _apply_policy(open_issues, pool.samples, policy)
        return pl.concat([retained_verdicts, consensus_verdicts, policy_verdicts], how="diagonal_relaxed")

    options.progress("Measuring the effect", 0, 0)
    is_fitted = pl.col("trainable") & pl.col("label").is_not_null()
    unexposed_pool = replace(pool, samples=exclude_exposed(snapshot, pool.samples, is_fitted, pool.encoder))
    verdicts = build_verdicts(options.policy)
    effect = measure_effect(unexposed_pool, verdicts, options.seed)
    plan = CleaningPlan(options.policy, verdicts, effect, assessment.notes)
    if options.policy != "review" and "val" in effect and effect["val"].high < 0:
        note = f"The policy {options.policy!r} would make the model worse on val, so suspect labels were only queued."
        plan = CleaningPlan("review", build_verdicts("review"), effect, [*assessment.notes, note])
    if not options.dry_run:
        replace_issues(run, [issues], selected, options.label_set, LABEL_CHECK_KINDS)
        assessment.write_statistics(run, options.label_set)
    return plan


def _apply_policy(issues: pl.DataFrame, samples: pl.DataFrame, policy: str) -> pl.DataFrame:
    """Return a verdict for each of `issues` on an unreviewed label.

    A disputed label is only queued. A conflict between duplicates is never relabelled, since either may be correct.
    """
    unreviewed = samples.filter(~pl.col("reviewed")).select("split", sample_id="id")
    action = (
        pl.when((pl.col("split") != "train") | (pl.col("kind") == "disputed"))
        .then(pl.lit("queue"))
        .when((policy == "relabel") & ((pl.col("kind") != "label") | (pl.col("score") < MIN_RELABEL_PROBABILITY)))
        .then(pl.lit("withhold"))
        .otherwise(pl.lit(POLICY_ACTIONS[policy]))
    )
    verdicts = issues.join(unreviewed, on="sample_id").with_columns(action=action)
    is_relabelled = (pl.col("action") == "relabel").any().over("sample_id")
    verdicts = verdicts.filter(~is_relabelled | (pl.col("kind") == "label"))
    return verdicts.select(*VERDICT_KEY, "action", "suggestion", "score")


def _diff_verdicts(before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    """Return the verdicts that are new in `after`, and a release for each one that is only in `before`."""
    added = after.join(before, on=[*VERDICT_KEY, "action", "suggestion"], how="anti", nulls_equal=True)
    released = before.join(after, on=VERDICT_KEY, how="anti").select(*VERDICT_KEY, action=pl.lit("release"))
    changes = pl.concat([added, released], how="diagonal_relaxed")
    return changes.sort("score", *VERDICT_KEY, descending=[True, False, False], nulls_last=True)


def _build_result(
    snapshot: Snapshot, samples: pl.DataFrame, plan: CleaningPlan, changes: pl.DataFrame, options: CleanOptions
) -> CleanResult:
    def count_samples(*actions: str) -> int:
        return plan.verdicts.filter(pl.col("action").is_in(actions))["sample_id"].n_unique()

    changes = changes.join(samples.select("path", "voted", sample_id="id"), on="sample_id", maintain_order="left")
    changes = changes.with_columns(task=pl.when(kind=TAG_ISSUE_KIND).then(pl.lit(TAG)).otherwise(pl.lit(CLASSIFY)))
    if TAG in changes["task"]:
        query = "SELECT sample_id, 'tag' AS task, to_json(tags)::VARCHAR AS voted FROM _given_tags WHERE label_set = ?"
        changes = changes.update(snapshot.query_frame(query, options.label_set), on=["sample_id", "task"])
    changes = changes.unique(["sample_id", "action", "task"], keep="first", maintain_order=True)
    changes = changes.select("sample_id", "path", "voted", "action", "suggestion", "score", "task")
    return CleanResult(
        dataset=str(snapshot.dataset),
        policy=plan.policy,
        dry_run=options.dry_run,
        changes=dict(changes["action"].value_counts().sort("action").iter_rows()),
        listed=[Change(*row) for row in changes.iter_rows()],
        withheld=count_samples("withhold"),
        waiting=count_samples("withhold", "queue"),
        effect=plan.effect,
        notes=plan.notes,
        tag_effect=plan.tag_effect,
    )


def _write_review_sheet(run: Run, label_set: str) -> str | None:
    rows = run.get_snapshot().query_frame(
        """
        SELECT sample_id, path, uri, l.label AS "label in doubt", suggestion AS "suggested label"
        FROM _reviews JOIN samples ON id = sample_id JOIN _class_labels l USING (sample_id, label_set)
        WHERE task = 'classify' AND label_set = ? ORDER BY rank""",
        label_set,
    )
    return write_label_sheet(run, rows, label_set, "-review")
