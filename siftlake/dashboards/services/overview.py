"""Summary statistics of a data set, and the recommended next step."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.lake.runs import RunRecord, filter_completed_runs
from siftlake.pipelines.curation.issue_store import LABEL_ISSUE_KINDS, OBJECT_ISSUE_KINDS

MIN_LABELS_FOR_TRAINING = 40
RETRAINING_GROWTH_FACTOR = 1.2  # of the label count since the last training run
REPEATED_INGEST_SETTINGS = ("source", "domain", "fps", "skip_idle", "copy", "synthetic")
DATASETS_QUERY = """
    SELECT dataset, count(*) AS samples, count(DISTINCT video) AS videos FROM _present GROUP BY 1 ORDER BY 1"""
UNEMBEDDED_COUNT_QUERY = """
    SELECT (SELECT count(*) FROM _present) - count(*)
    FROM _embedded_samples SEMI JOIN encoders USING (dataset, encoder)"""
_IS_FILL = "synthetic AND starts_with(path, 'fills/')"
_WITHOUT_FILLS = f"ANTI JOIN (SELECT id AS sample_id FROM _present WHERE {_IS_FILL}) USING (sample_id)"
# In the remaining queries, $1 is the label set.
_LABELLED = f"""(
    FROM (
        SELECT sample_id FROM _class_labels WHERE label_set = $1 AND source <> 'model'
        UNION SELECT sample_id FROM _annotated WHERE label_set = $1 AND usable
    ) {_WITHOUT_FILLS})"""
COUNTS_QUERY = f"""
    SELECT (SELECT count(*) FROM _present) - (SELECT count(*) FROM _present WHERE {_IS_FILL}),
           (SELECT count(*) FROM {_LABELLED}),
           (SELECT count(*) FROM _class_labels {_WITHOUT_FILLS} WHERE label_set = $1 AND source = 'model'),
           (SELECT count(*) FROM queue {_WITHOUT_FILLS} WHERE label_set = $1)"""
CLASS_COUNTS_QUERY = f"""
    SELECT label, count(DISTINCT sample_id) AS samples FROM _class_uses SEMI JOIN {_LABELLED} USING (sample_id)
    WHERE label_set = $1 AND label IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1"""
ISSUE_COUNTS_QUERY = f"""
    SELECT kind, count(DISTINCT sample_id) AS samples FROM _unresolved {_WITHOUT_FILLS}
    WHERE coalesce(label_set = $1, true) GROUP BY 1 ORDER BY 2 DESC, 1"""
SPLIT_COUNTS_QUERY = f"""
    SELECT (SELECT count(*) FROM samples SEMI JOIN {_LABELLED} ON id = sample_id WHERE split = 'train'),
           (SELECT count(*) FROM samples WHERE split <> 'excluded' AND NOT ({_IS_FILL}))"""


@dataclass(frozen=True)
class Overview:
    sample_count: int
    labelled_count: int  # by people
    accepted_count: int  # from a model
    queued_count: int
    class_counts: pl.DataFrame  # label, samples
    issue_counts: pl.DataFrame  # kind, samples
    next_step: str  # embed, audit, label, review, train or export
    next_step_reason: str


def find_last_run(view: DatasetView, command: str) -> RunRecord | None:
    """Return the latest completed run of `command` that applies to the view's data set and label set."""
    for run in reversed(view.reader.refresh()):
        in_scope = run.affects_dataset(view.dataset) and run.settings.get("label_set", view.label_set) == view.label_set
        if in_scope and (run.verb, run.status) == (command, "done"):
            return run
    return None


def find_unused_labels(view: DatasetView) -> list[dict[str, Any]]:
    """Return the options of an `ingest` for each source whose last ingest found likely labels, but imported none."""
    ingests = filter_completed_runs(view.reader.refresh(), "ingest", view.dataset)
    last_ingests = {run.settings.get("source"): run for run in ingests}
    return [
        {name: run.settings[name] for name in REPEATED_INGEST_SETTINGS if name in run.settings} | {"labels": labels}
        for run in last_ingests.values()
        if (labels := run.outcome.get("unused_labels")) and not _has_labels_from(view, run)
    ]


def _has_labels_from(view: DatasetView, ingest: RunRecord) -> bool:
    """Return whether any of the samples that the run `ingest` added has been labelled since."""
    query = """
        SELECT count(*) FROM _class_uses SEMI JOIN (FROM _present WHERE run = $2) ON id = sample_id
        WHERE label_set = $1"""
    return bool(view.query_frame(query, ingest.id).item())


def compute_overview(view: DatasetView) -> Overview:
    """Return the statistics of the view's samples, without the fills."""
    sample_count, labelled_count, accepted_count, queued_count = view.query_frame(COUNTS_QUERY).row(0)
    issue_counts = view.query_frame(ISSUE_COUNTS_QUERY)
    next_step, next_step_reason = _recommend_next_step(view, labelled_count, issue_counts)
    return Overview(
        sample_count=sample_count,
        labelled_count=labelled_count,
        accepted_count=accepted_count,
        queued_count=queued_count,
        class_counts=view.query_frame(CLASS_COUNTS_QUERY),
        issue_counts=issue_counts,
        next_step=next_step,
        next_step_reason=next_step_reason,
    )


def _recommend_next_step(view: DatasetView, labelled_count: int, issue_counts: pl.DataFrame) -> tuple[str, str]:
    last_ingest = find_last_run(view, "ingest")

    def is_outdated(command: str) -> bool:
        run = find_last_run(view, command)
        return not run or bool(last_ingest and run.started_at < last_ingest.started_at)

    if is_outdated("embed") and (
        unembedded_count := view.reader.query_frame(view.dataset, UNEMBEDDED_COUNT_QUERY).item()
    ):
        return "embed", f"{unembedded_count:,} samples have no embedding yet, and every later step needs one."
    if is_outdated("audit"):
        return "audit", "Look for duplicates, low-quality images and wrong labels before you start labelling."
    if suspect_count := issue_counts.filter(pl.col("kind").is_in(LABEL_ISSUE_KINDS + OBJECT_ISSUE_KINDS))[
        "samples"
    ].sum():
        return "review", f"{suspect_count:,} labels are suspect, and a wrong label costs more than a missing one."

    last_train = find_last_run(view, "train")
    trained_count = last_train.outcome["trained_on"] - last_train.outcome.get("synthetic", 0) if last_train else 0
    train_label_count, usable_count = view.query_frame(SPLIT_COUNTS_QUERY).row(0)
    unlabelled_count = usable_count - labelled_count
    has_enough_labels = train_label_count >= max(MIN_LABELS_FOR_TRAINING, RETRAINING_GROWTH_FACTOR * trained_count)
    if has_enough_labels or (train_label_count and unlabelled_count <= 0 and not last_train):
        return "train", f"There are enough labels for a {'better' if last_train else 'first'} model."
    if unlabelled_count > 0:
        return "label", f"{unlabelled_count:,} samples have no label. The queue has the most informative ones."
    return "export", "Every sample has a label, and the model is up to date."
