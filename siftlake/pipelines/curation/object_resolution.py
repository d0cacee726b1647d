"""A person's decision on single issues of boxes and masks."""

from collections.abc import Sequence

import polars as pl

from siftlake import defaults
from siftlake.errors import SiftlakeError, format_names, get_choice
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import begin_run
from siftlake.pipelines.datasets.dataset_scope import open_dataset
from siftlake.pipelines.labels.object_edits import (
    ObjectEditResult,
    create_edit_provenance,
    resolve_current_class,
    store_corrections,
)

VERDICT_ACTIONS = {"accept": "answer", "dismiss": "dismiss"}


def resolve_object_issues(
    lake: LakeLike,
    issue_ids: Sequence[str],
    *,
    action: str,
    annotator: str,
    label: str | None = None,
    dataset: str | None = None,
    label_set: str = defaults.LABEL_SET,
) -> ObjectEditResult:
    """Accept or dismiss the rows `issue_ids` of the `object_issues` view, in one run.

    The `action` accept stores the suggested corrections as a review by `annotator`, with `label` in place of the
    suggested class if it is given. The images' other issues stay open. Raises SiftlakeError, and stores nothing,
    unless every issue is unresolved.
    """
    verdict_action = get_choice("action", action, VERDICT_ACTIONS)
    lake, dataset = open_dataset(lake, dataset)
    provenance = create_edit_provenance(label_set, annotator)
    with begin_run(lake, "annotate", dataset, vars(provenance), ("samples",)) as run:
        snapshot = run.get_snapshot()
        query = """
            FROM object_issues SEMI JOIN requested USING (issue_id)
            WHERE label_set = ? AND status NOT IN ('dismissed', 'answered', 'excluded') ORDER BY score, issue_id"""
        requested = pl.DataFrame({"issue_id": issue_ids}, {"issue_id": pl.String})
        issues = snapshot.query_frame(query, label_set, requested=requested)
        if closed_ids := sorted(set(issue_ids) - set(issues["issue_id"])):
            raise SiftlakeError(f"Nothing was saved: the issue {format_names(closed_ids, 3)} is not open.")
        if label is not None:
            name = resolve_current_class(snapshot, label, label_set)
            issues = issues.with_columns(
                suggested_label=pl.when(pl.col("suggested_label").is_not_null()).then(pl.lit(name))
            )
        if action == "accept":
            store_corrections(run, issues, provenance)
        run.write("object_verdicts", issues.with_columns(action=pl.lit(verdict_action)))
        return run.finish(ObjectEditResult.from_rows(dataset, issues))
