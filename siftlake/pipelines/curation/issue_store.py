"""The kinds of issue, and the function that updates the `issues` view."""

from collections.abc import Sequence

import polars as pl

from siftlake.lake.schema import TAG_ISSUE_KIND, conform_rows
from siftlake.lake.writing import Run

LABEL_CHECK_KINDS = ("label", "label_conflict", "disputed")
LABEL_ISSUE_KINDS = (*LABEL_CHECK_KINDS, TAG_ISSUE_KIND, "model_disagrees")
ISSUE_KINDS = (*LABEL_ISSUE_KINDS, "leak", "duplicate", "near_duplicate", "outlier", "blurry", "dark")
# These are stored in `object_issues`, and a sample may have several of one kind.
BOX_ISSUE_KINDS = ("wrong_class", "missing_box", "misplaced_box", "spurious_box", "duplicate_box")
OBJECT_ISSUE_KINDS = (*BOX_ISSUE_KINDS, "wrong_mask")
# Each policy's action on a suspect training label or object. A suspect in val or test is only ever queued.
POLICY_ACTIONS = {"withhold": "withhold", "relabel": "relabel", "review": "queue"}
MIN_RELABEL_PROBABILITY = 0.8  # of an error


def replace_issues(
    run: Run, issue_tables: list[pl.DataFrame], selected: pl.DataFrame, label_set: str, kinds: Sequence[str]
) -> None:
    """Append the issues of `kinds` on the samples in `selected`, and withdraw the stored ones that did not recur."""
    issues = pl.concat(conform_rows("issues", table) for table in issue_tables)
    issues = issues.unique(["sample_id", "kind"], keep="first", maintain_order=True)
    issues = issues.join(selected, on="sample_id", how="semi").filter(pl.col("kind").is_in(kinds))
    issues = issues.with_columns(
        status=pl.lit("open"), label_set=pl.when(pl.col("kind").is_in(LABEL_ISSUE_KINDS)).then(pl.lit(label_set))
    )
    stale_issues = run.get_snapshot().query_frame(
        """
        SELECT sample_id, kind, label_set FROM _audited SEMI JOIN selected USING (sample_id)
        ANTI JOIN new_issues USING (sample_id, kind) WHERE coalesce(label_set = ?, true) AND kind IN ?""",
        label_set,
        list(kinds),
        selected=selected,
        new_issues=issues,
    )
    run.write("issues", pl.concat([issues, conform_rows("issues", stale_issues)]))
