"""`select`: queue the samples that are most informative to label next."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import polars as pl

from siftlake import defaults
from siftlake.active.strategies import STRATEGIES
from siftlake.commands.active import SelectOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError, check_minimum, get_choice
from siftlake.lake.queries import get_active_encoder, load_skipped_ids
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome, Run
from siftlake.pipelines.active.queue import (
    claim_queued_samples,
    load_propagated_ids,
    queue_round,
    select_suspect_labels,
    select_unsure_frames,
)
from siftlake.pipelines.datasets.dataset_scope import (
    begin_selection_run,
    build_selection_filter,
    is_tag_label_set,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.datasets.label_sheets import write_label_sheet
from siftlake.pipelines.splits.automatic import assign_missing_splits
from siftlake.tasks import TAG, TASK_SPECS, get_task_spec

STORED_SETTINGS = ("n", "where", "strategy", "find", "suspects", "annotator", "label_set", "top_up", "task", "model")


@dataclass(frozen=True)
class SelectedSample:
    sample_id: str  # the sample's id
    path: str  # its path within the data set
    uri: str  # the location of its file
    split: str  # train, val or test
    reason: str  # why it was selected


@dataclass(frozen=True, kw_only=True)
class SelectResult(DatasetOutcome):
    asked: int  # the number of new picks requested
    picks: list[SelectedSample]  # the new picks, best first
    waiting: int  # samples in the queue, from all rounds; only the annotator's, if one is named
    sheet: str | None  # the path of a CSV file to fill in and pass to `label`
    task: str | None = None  # the task for which the picks are queued, if any


def validate_select_options(options: SelectOptions) -> None:
    check_minimum("--suspects", options.suspects, 0)
    if options.find and options.strategy not in (defaults.STRATEGY, "rare"):
        raise SiftlakeError("--find has a strategy of its own. Omit --strategy.")
    check_minimum("-n", options.n, 1)
    get_choice("strategy", options.strategy, STRATEGIES)
    if options.task is not None and get_task_spec(options.task).is_spatial and (options.find or options.suspects):
        raise SiftlakeError(f"--find and --suspects apply to class labels and tags, not to --task {options.task}.")


@define_command(SelectOptions, validate_select_options)
def select(lake: LakeLike, options: SelectOptions) -> SelectResult:
    """Add a round of `n` samples to the `queue` view; with `top_up`, only as many as bring the queue to `n`.

    `find` searches for more samples of the named classes. Up to `suspects` of the `n` are labels that `audit` flagged.
    An `annotator` has a separate queue, which `top_up` first fills with unclaimed picks. With `task`, a sample counts
    as labelled only if it has that task's annotation, so images with class labels can be picked for boxes or masks.
    In a label set that has mostly tags, `task` is tag by default. `model` sets `task`, and replaces the current models.
    """
    options = replace(options, find=[options.find] if isinstance(options.find, str) else list(options.find or ()))
    label_set, annotator = options.label_set, options.annotator
    lake, dataset = open_dataset(lake, options.dataset, options.where)
    if options.model is not None:
        from siftlake.pipelines.models.loading import find_model

        model = find_model(Snapshot(lake, read_runs(lake), dataset), options.model, options.task, label_set, "cpu")
        options = replace(options, task=model.config.task)
        validate_select_options(options)
    if options.task is not None:
        options = replace(options, task=TASK_SPECS[options.task].annotation_task)
    if options.task is None and is_tag_label_set(Snapshot(lake, read_runs(lake), dataset), label_set):
        options = replace(options, task=TAG)
    split_notes = assign_missing_splits(lake, dataset, label_set, options.seed, options.progress)
    settings = {name: getattr(options, name) for name in STORED_SETTINGS}
    extra_tables = "picks", "models", "outputs"
    with begin_selection_run(
        lake, "select", dataset, settings, extra_tables, options.progress, seed=options.seed
    ) as run:
        snapshot = run.get_snapshot()
        where_filter = build_selection_filter(snapshot, options.where)
        queued = snapshot.query_frame(
            """
            SELECT sample_id AS id, reason, annotator, claimed_at, task FROM _pending_picks
            WHERE label_set = ? ORDER BY round, rank""",
            label_set,
        )
        task_queue = queued.filter((pl.col("task") == pl.lit(options.task, pl.String)).fill_null(True))
        own_queue = task_queue if annotator is None else task_queue.filter(annotator=annotator)
        load_candidates = cache(partial(_load_candidates, snapshot, queued["id"], where_filter, options))
        if options.top_up and annotator:
            shortfall = max(0, options.n - len(own_queue))
            claimed = claim_queued_samples(run, task_queue.filter(where_filter), shortfall, label_set, annotator)
            if len(claimed) and options.task != TAG:  # the picks may predate the labels that a probe needs
                from siftlake.pipelines.active.batch_selection import suggest_labels

                run.write("suggestions", suggest_labels(snapshot, load_candidates(), claimed["id"], options))
            own_queue = pl.concat([own_queue, claimed])
        count = max(0, options.n - len(own_queue)) if options.top_up else options.n

        unqueued_filter = where_filter & ~pl.col("id").is_in(queued["id"].implode())
        picks = _pick_samples(run, snapshot, load_candidates, unqueued_filter, count, options)
        queue_round(run, snapshot, picks, label_set, annotator)

        sheet_picks = pl.concat([own_queue if options.top_up else own_queue.clear(), picks], how="diagonal")
        sheet_rows = snapshot.query_frame(
            """
            SELECT id AS sample_id, path, uri, split, reason FROM sheet_picks JOIN samples USING (id)
            ORDER BY pick_index""",
            sheet_picks=sheet_picks.with_row_index("pick_index"),
        )
        result = SelectResult(
            dataset=dataset,
            split_notes=split_notes,
            asked=count,
            picks=[SelectedSample(*row) for row in sheet_rows.tail(len(picks)).iter_rows()],
            waiting=len(own_queue) + len(picks),
            sheet=write_label_sheet(run, sheet_rows.drop("split", "reason"), label_set, task=options.task),
            task=options.task,
        )
        return run.finish(result)


def _pick_samples(
    run: Run,
    snapshot: Snapshot,
    load_candidates: Callable[[], pl.DataFrame],
    sample_filter: pl.Expr,
    count: int,
    options: SelectOptions,
) -> pl.DataFrame:
    """Return up to `count` picks: frames at which propagation stopped, the strategy's picks, and suspect labels."""
    suspects = select_suspect_labels(run, sample_filter, min(count, options.suspects), options.label_set, options.task)
    count -= len(suspects)
    picks = select_unsure_frames(snapshot, sample_filter, 0 if options.find else count, options.label_set, options.task)
    needs_strategy = picks.is_empty() or get_active_encoder(snapshot)  # unsure frames need no embeddings
    if count > len(picks) and needs_strategy:
        samples = load_candidates().with_columns(pl.col("is_covered") | pl.col("id").is_in(picks["id"].implode()))
        if (samples["is_candidate"] & ~samples["is_covered"]).any():
            from siftlake.pipelines.active.batch_selection import select_samples

            options.progress("Choosing the next batch", 0, 0)
            picks = pl.concat([picks, select_samples(snapshot, samples, count - len(picks), options)], how="diagonal")
    return pl.concat([picks, suspects], how="diagonal")


def _load_candidates(
    snapshot: Snapshot, queued_ids: pl.Series, where_filter: pl.Expr, options: SelectOptions
) -> pl.DataFrame:
    """Return all samples, with `is_covered` (labelled, queued or skipped) and `is_candidate` (real and selected)."""
    samples = load_samples(snapshot, options.label_set)
    if options.task and not TASK_SPECS[options.task].has_class_label:
        query = "SELECT sample_id FROM _annotated WHERE usable AND label_set = ? AND task = ?"
        annotated_ids = snapshot.query_frame(query, options.label_set, options.task)["sample_id"]
        samples = samples.with_columns(
            label=pl.lit(None, pl.String), annotated=pl.col("id").is_in(annotated_ids.implode())
        )
    elif options.task:
        samples = samples.with_columns(annotated=False)
    else:
        samples = samples.with_columns(annotated=pl.col("annotated") | pl.col("tagged"))
    unavailable_ids = pl.concat([queued_ids, load_skipped_ids(snapshot, options.label_set)])
    if options.where is None:  # a condition may ask for such frames on purpose
        unavailable_ids = pl.concat([unavailable_ids, load_propagated_ids(snapshot, options.label_set, options.task)])
    return samples.with_columns(
        is_covered=pl.col("label").is_not_null() | pl.col("annotated") | pl.col("id").is_in(unavailable_ids.implode()),
        is_candidate=where_filter & ~pl.col("synthetic"),
    )
