"""`split`: divide a data set into train, val and test, by whole groups and stratified by class."""

from dataclasses import dataclass, replace

import polars as pl

from siftlake.commands.curation import SplitOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.views.samples import GROUPING_COLUMNS, get_group_value_sql
from siftlake.lake.writing import DatasetOutcome, begin_run
from siftlake.pipelines.curation.issue_detection import find_group_leaks
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, POOL_TABLES, open_dataset
from siftlake.pipelines.splits.assignment import assign_splits
from siftlake.pipelines.splits.automatic import prepare_split_request
from siftlake.pipelines.splits.class_coverage import cover_missing_classes
from siftlake.pipelines.splits.grouping import NO_GROUPING
from siftlake.pipelines.splits.plan import SplitPlan, load_split_plan

AUTO_GROUPING = "auto"
NO_HOLD_OUT = "none"
STORED_SETTINGS = ("by", "val", "test", "hold_out", "redraw", "label_set")


@dataclass(frozen=True, kw_only=True)
class SplitResult(DatasetOutcome):
    by: str | None  # the group column that was named, now or earlier
    group_columns: list[str]  # `by`, or else the detected columns
    samples: dict[str, int]  # split -> its sample count
    groups: dict[str, int]  # split -> its group count
    assigned: int  # samples that had no split
    moved: int  # samples that had another split
    waiting: int  # samples that have no split until they have a vector
    declared: int  # samples whose split is declared by the user's files
    crossing: int  # groups that span several splits because of those declarations
    lacking: dict[str, list[str]]  # split -> the classes that it has no sample of


def validate_split_options(options: SplitOptions) -> None:
    _check_fractions(options.val, options.test)


@define_command(SplitOptions, validate_split_options)
def split(lake: LakeLike, options: SplitOptions) -> SplitResult:
    """Assign a split to each sample that lacks one. Samples with the same value of `by` stay in one split.

    Without `by`, so do the samples of one subject, lot or recording, and consecutive frames; `by="none"` turns that
    off. `hold_out`, as in `site=north`, makes exactly those samples the test split.

    The settings are stored, and apply to samples that arrive later. Changing them reassigns every split that Siftlake
    assigned, and `redraw` also overrides those that the user's files declare.
    """
    label_set, seed = options.label_set, options.seed
    lake, dataset = open_dataset(lake, options.dataset)
    settings = {name: getattr(options, name) for name in STORED_SETTINGS}
    with begin_run(lake, "split", dataset, settings, POOL_TABLES, options.progress, seed=seed) as run:
        snapshot = run.get_snapshot()
        previous_splits = snapshot.query_frame("SELECT id, split FROM samples")
        stored_plan = load_split_plan(snapshot)
        previous_plan = stored_plan or SplitPlan()
        plan = _update_plan(snapshot, previous_plan, options)
        reassigns_all = plan != previous_plan or (
            options.redraw and (_get_last_seed(snapshot) != seed or len(find_group_leaks(snapshot)) > 0)
        )
        if plan != stored_plan or reassigns_all:
            row = {"by_column": plan.by, "val": plan.val, "test": plan.test, "own": plan.ignores_declared}
            run.write("split_plans", pl.DataFrame([{"dataset": dataset, **row}]))
        if plan.hold_out != previous_plan.hold_out:
            column, value = plan.hold_out or (None, None)
            run.write("hold_outs", pl.DataFrame([{"dataset": dataset, "by_column": column, "value": value}]))

        options.progress("Grouping near-duplicates", 0, 0)
        # Automatic assignment may have left val or test empty. It is filled from train, and the other is unchanged.
        has_empty_split = stored_plan is None and not set(HOLDOUT_SPLITS) <= set(previous_splits["split"])
        if reassigns_all:
            reassigned_splits = ["train", *HOLDOUT_SPLITS, "excluded"]
        else:
            reassigned_splits = ["train"] if has_empty_split else []
        snapshot = run.get_snapshot()
        request = prepare_split_request(snapshot, _find_unassigned_ids(snapshot, reassigned_splits))
        notes = request.grouping.build_notes()
        notes += assign_splits(run, replace(request, balances_all_samples=has_empty_split), label_set, seed)
        notes += cover_missing_classes(run, label_set, seed)
        result = _build_result(run.get_snapshot(), previous_splits, plan, request.grouping.columns, label_set)
        return run.finish(replace(result, split_notes=list(dict.fromkeys(notes))))


def load_column_values(snapshot: Snapshot, column: str) -> pl.DataFrame:
    """Return each sample's `id`, and its `value` of `column` in lower case."""
    _check_column(snapshot, column)
    query = f"SELECT id, {get_group_value_sql('$1')} AS value FROM _present s LEFT JOIN _merged_meta ON id = sample_id"
    return snapshot.query_frame(query, column)


def _update_plan(snapshot: Snapshot, plan: SplitPlan, options: SplitOptions) -> SplitPlan:
    """Return `plan` with the settings that `options` has, after checking them against the data set."""
    plan = replace(
        plan,
        val=plan.val if options.val is None else options.val,
        test=plan.test if options.test is None else options.test,
        ignores_declared=plan.ignores_declared or options.redraw,
    )
    if options.by is not None:
        plan = replace(plan, by=None if options.by == AUTO_GROUPING else options.by)
    if options.hold_out is not None:
        plan = replace(plan, hold_out=_parse_hold_out(snapshot, options.hold_out, plan.ignores_declared))
    _check_fractions(plan.val, plan.test)
    if plan.by and plan.by != NO_GROUPING:
        _check_column(snapshot, plan.by)
    return plan


def _check_fractions(val: float | None, test: float | None) -> None:
    fractions = [fraction for fraction in (val, test) if fraction is not None]
    if not (all(fraction >= 0 for fraction in fractions) and sum(fractions) < 1):
        raise SiftlakeError("--val and --test must be fractions such as 0.1: at least 0, and together under 1.")


def _check_column(snapshot: Snapshot, column: str) -> None:
    keys = snapshot.query_frame("SELECT DISTINCT unnest(json_keys(meta)) FROM samples ORDER BY 1").to_series().to_list()
    if column not in (*GROUPING_COLUMNS, *keys):
        choices = format_names([*keys, *GROUPING_COLUMNS, AUTO_GROUPING, NO_GROUPING])
        raise SiftlakeError(
            f"There is no column {column!r}. Choose one of {choices}, or import the column with a label table."
        )


def _parse_hold_out(snapshot: Snapshot, text: str, ignores_declared: bool) -> tuple[str, str] | None:
    if text == NO_HOLD_OUT:
        return None
    column, _, value = (part.strip() for part in text.partition("="))
    values = load_column_values(snapshot, column)["value"].drop_nulls().unique().sort()
    if value.lower() not in values:
        raise SiftlakeError(
            f"--hold-out takes COLUMN=VALUE, or none. The values of {column!r} are {format_names(values)}."
        )
    declared_query = "SELECT count(*) FROM _current_splits SEMI JOIN _present ON id = sample_id WHERE declared"
    if not ignores_declared and snapshot.query_value(declared_query):
        raise SiftlakeError("Your files already declare splits. Add --redraw to override them.")
    return column, value


def _get_last_seed(snapshot: Snapshot) -> int | None:
    seed: int | None = snapshot.query_value("SELECT max(seed) FROM _plan p JOIN _runs r ON r.id = p.run")
    return seed


def _find_unassigned_ids(snapshot: Snapshot, reassigned_splits: list[str]) -> pl.Series:
    """Return the samples with no group or split, and those in `reassigned_splits`."""
    query = """
        SELECT id FROM _present ANTI JOIN _parents p ON id = p.sample_id ANTI JOIN (
            FROM _current_splits SEMI JOIN _groups USING (sample_id) WHERE NOT list_contains(?::VARCHAR[], split)
        ) s ON id = s.sample_id"""
    return snapshot.query_frame(query, reassigned_splits)["id"]


def _build_result(
    snapshot: Snapshot, previous_splits: pl.DataFrame, plan: SplitPlan, group_columns: list[str], label_set: str
) -> SplitResult:
    samples = snapshot.query_frame(
        """
        SELECT s.id, s.split, p.split AS previous_split, group_id, coalesce(declared, false) AS declared
        FROM samples s JOIN previous_splits p USING (id) LEFT JOIN _current_splits ON sample_id = s.id""",
        previous_splits=previous_splits,
    )
    assigned = samples.drop_nulls("split")
    sizes = assigned.group_by("split").agg(pl.len(), pl.col("group_id").n_unique())
    sizes = sizes.sort("len", "split", descending=True)
    split_classes = snapshot.query_frame(
        "SELECT DISTINCT split, label FROM _class_uses JOIN samples ON id = sample_id WHERE label_set = ?", label_set
    )
    missing_classes = {
        name: sorted(set(split_classes["label"]) - set(split_classes.filter(split=name)["label"]))
        for name in ("train", *HOLDOUT_SPLITS)
        if name in sizes["split"]
    }
    splits_per_group = (
        assigned.filter(pl.col("split") != "excluded").group_by("group_id").agg(pl.col("split").n_unique())
    )
    return SplitResult(
        dataset=str(snapshot.dataset),
        by=None if plan.by == NO_GROUPING else plan.by,
        group_columns=group_columns,
        samples=dict(sizes.select("split", "len").iter_rows()),
        groups=dict(sizes.select("split", "group_id").iter_rows()),
        assigned=assigned["previous_split"].null_count(),
        moved=int((assigned["previous_split"] != assigned["split"]).sum()),
        waiting=len(samples) - len(assigned),
        declared=int(samples["declared"].sum()),
        crossing=int((splits_per_group["split"] > 1).sum()),
        lacking={name: classes for name, classes in missing_classes.items() if classes},
    )
