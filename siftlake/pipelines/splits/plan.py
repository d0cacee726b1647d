"""A data set's stored split settings."""

from dataclasses import dataclass

from siftlake import defaults
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS


@dataclass(frozen=True)
class SplitPlan:
    by: str | None = None  # None detects the group columns, and `none` turns that off
    val: float = defaults.HOLDOUT_FRACTION
    test: float = defaults.HOLDOUT_FRACTION
    ignores_declared: bool = False  # the splits that the user's files declare; stored in the column `own`
    hold_out: tuple[str, str] | None = None  # a column, and the value that puts a sample in test


def load_split_plan(snapshot: Snapshot) -> SplitPlan | None:
    """Return the settings of the last `split` command, or None if it has never run."""
    rows = snapshot.query_frame("SELECT by_column, val, test, own FROM _plan").rows()
    if not rows:
        return None
    by, val, test, ignores_declared = rows[0]
    hold_out = next(snapshot.query_frame("SELECT by_column, value FROM _hold_out").iter_rows(), None)
    return SplitPlan(by, val, test, ignores_declared, hold_out)


def load_split_fractions(snapshot: Snapshot) -> dict[str, float]:
    """Return the fractions of test and val, in the order of assignment; none if the user's files declare either."""
    query = "SELECT count(*) FROM _current_splits SEMI JOIN _present ON id = sample_id WHERE declared AND split IN ?"
    if snapshot.query_value(query, list(HOLDOUT_SPLITS)):
        return {}
    plan = load_split_plan(snapshot) or SplitPlan()
    return {"test": 0 if plan.hold_out else plan.test, "val": plan.val}
