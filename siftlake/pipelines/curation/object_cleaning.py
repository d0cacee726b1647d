"""The part of `clean` that decides what happens to suspect boxes and mask regions."""

from dataclasses import dataclass, field

import polars as pl

from siftlake.commands.curation import CleanOptions
from siftlake.lake.schema import SUGGESTED_BOX_COLUMNS
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import TRUNCATED_IN_RECORD, Run
from siftlake.pipelines.curation.check_coverage import Coverage, summarize_coverage
from siftlake.pipelines.curation.cleaning_effect import ObjectCleaningEffect
from siftlake.pipelines.curation.compared_models import find_compared_models
from siftlake.pipelines.curation.issue_store import MIN_RELABEL_PROBABILITY, POLICY_ACTIONS
from siftlake.pipelines.curation.object_issue_store import replace_object_issues
from siftlake.tasks import TASK_SPECS

UNRESOLVED_QUERY = """
    SELECT i.*, path, split
    FROM (FROM object_issues SEMI JOIN selected USING (sample_id)) i JOIN samples ON id = sample_id
    WHERE label_set = ? AND status NOT IN ('dismissed', 'answered', 'excluded') ORDER BY score DESC, issue_id"""


@dataclass(frozen=True)
class ObjectChange:
    issue_id: str  # its row in `object_issues`
    path: str  # the image's path within the data set
    kind: str  # the kind of issue
    action: str  # withhold, relabel, queue or dismiss
    suggestion: str  # describes the correction
    score: float  # the probability of an error


@dataclass(frozen=True)
class ObjectCleaning:
    """What `clean` does to boxes and mask regions."""

    changes: dict[str, int] = field(default_factory=dict)  # action -> issues, in this run
    listed: list[ObjectChange] = field(default_factory=list, metadata=TRUNCATED_IN_RECORD)  # by descending score
    withheld: int = 0  # regions that training ignores, from all runs
    waiting: int = 0  # issues that await review, from all runs
    effect: list[ObjectCleaningEffect] = field(default_factory=list)  # of the requested policy, by task and split
    notes: list[str] = field(default_factory=list)  # on checks that could not run, and on a change of policy


def dismiss_object_issues(run: Run, selected: pl.DataFrame, options: CleanOptions) -> ObjectCleaning:
    """Dismiss the unresolved issues of the kind `options.dismiss` on the `sample_id` of `selected`."""
    issues = run.get_snapshot().query_frame(UNRESOLVED_QUERY, options.label_set, selected=selected)
    verdicts = issues.filter(kind=options.dismiss).with_columns(action=pl.lit("dismiss"))
    run.write("object_verdicts", verdicts)
    return _summarise(run.get_snapshot(), verdicts, options.label_set, [], [])


def clean_objects(run: Run, samples: pl.DataFrame, selected: pl.DataFrame, options: CleanOptions) -> ObjectCleaning:
    """Check the boxes and masks, and write the issues and verdicts of the `sample_id` of `selected`."""
    from siftlake.pipelines.curation.object_cleaning_effect import measure_object_effect
    from siftlake.pipelines.curation.object_quality import assess_objects

    label_set = options.label_set
    models = find_compared_models(run.get_snapshot(), label_set, options.model)
    assessment = assess_objects(run, samples, models.object_models, options)
    replace_object_issues(run, assessment.issues, selected, label_set)
    snapshot = run.get_snapshot()
    issues = snapshot.query_frame(UNRESOLVED_QUERY, label_set, selected=selected)
    verdicts = _apply_policy(issues, options.policy)
    notes = [*assessment.notes, *_describe_coverage(assessment.coverages, selected, issues)]
    options.progress("Measuring the effect", 0, 0)
    effects = []
    for task, task_samples in assessment.samples_by_task.items():
        task_effects = measure_object_effect(snapshot, task_samples, task, verdicts, label_set, options.seed)
        effects += task_effects
        if any(effect.split == "val" and effect.high < 0 for effect in task_effects):
            verdicts = verdicts.with_columns(action=pl.when(task=task).then(pl.lit("queue")).otherwise("action"))
            notes.append(
                f"The policy {options.policy!r} would make the model worse on val, so suspect "
                f"{TASK_SPECS[task].description} were only queued."
            )
    query = "FROM _active_object_verdicts SEMI JOIN selected USING (sample_id) WHERE label_set = ?"
    active = snapshot.query_frame(query, label_set, selected=selected)
    key = ["issue_id", "action", "label", "suggested_label", "region", *SUGGESTED_BOX_COLUMNS]
    added = verdicts.join(active, on=key, how="anti", nulls_equal=True, maintain_order="left")
    released = active.join(verdicts, on="issue_id", how="anti").select("issue_id", "sample_id", "label_set")
    changes = pl.concat([added, released.with_columns(action=pl.lit("release"))], how="diagonal_relaxed")
    run.write("object_verdicts", changes)
    return _summarise(run.get_snapshot(), changes, label_set, effects, notes)


def _describe_coverage(coverages: list[Coverage], selected: pl.DataFrame, issues: pl.DataFrame) -> list[str]:
    summary = summarize_coverage(coverages, selected["sample_id"], dict(issues["kind"].value_counts().iter_rows()))
    return [f"The {kind} check could not run: {reason}." for kind, reason in summary.not_run.items()] + summary.notes


def _apply_policy(issues: pl.DataFrame, policy: str) -> pl.DataFrame:
    action = (
        pl.when(pl.col("split").ne_missing("train"))
        .then(pl.lit("queue"))
        .when((policy == "relabel") & (pl.col("score") < MIN_RELABEL_PROBABILITY))
        .then(pl.lit("withhold"))
        .otherwise(pl.lit(POLICY_ACTIONS[policy]))
    )
    return issues.with_columns(action=action)


def _summarise(
    snapshot: Snapshot, changes: pl.DataFrame, label_set: str, effects: list[ObjectCleaningEffect], notes: list[str]
) -> ObjectCleaning:
    query = """
        SELECT count(*) FILTER (action = 'withhold'), count(*) FILTER (action IN ('withhold', 'queue'))
        FROM _active_object_verdicts WHERE label_set = ?"""
    withheld_count, waiting_count = snapshot.query_frame(query, label_set).row(0)
    listed = changes.remove(action="release").select("issue_id", "path", "kind", "action", "suggestion", "score")
    return ObjectCleaning(
        dict(changes["action"].value_counts().sort("action").iter_rows()),
        [ObjectChange(*row) for row in listed.iter_rows()],
        withheld=withheld_count,
        waiting=waiting_count,
        effect=effects,
        notes=notes,
    )
