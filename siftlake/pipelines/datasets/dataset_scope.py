"""The part of a lake that a command works on: one data set, narrowed by `--where`."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import polars as pl

from siftlake.arrays import Ints
from siftlake.cluster import Cluster
from siftlake.errors import SiftlakeError
from siftlake.lake.runs import filter_completed_runs, read_runs
from siftlake.lake.snapshot import Snapshot, resolve_dataset
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import Run, begin_run
from siftlake.pipelines.datasets.user_sql import find_matching_ids
from siftlake.progress import Progress, ignore_progress
from siftlake.tasks import CLASSIFY, TAG, TASK_SPECS

HOLDOUT_SPLITS = ("val", "test")
MANUAL_SELECTION_ORIGIN = "selection"  # the `origin` of labels for samples that a user selected by hand

# The tables that an embedding pool can depend on.
POOL_TABLES = (
    "samples", "locations", "meta", "labels", "annotations", "class_maps", "splits", "groups", "encoders", "vectors",
    "verdicts", "object_verdicts", "split_plans", "skips", "fill_verdicts",
)  # fmt: skip
RESULT_TABLES = ("issues", "object_issues", "picks", "models", "outputs")  # from audits, selections and models
SELECTION_KEY = "selection"  # of the result of `compute_selection_digest`, in a run's inputs or settings
SUBSET_CONDITION_PATTERN = re.compile(r"id IN \(FROM subset\(('(?:[^']|'')*')\)\)")  # that of `--subset` alone

# A predicate is evaluated once per snapshot, so a run uses the samples that it has recorded even if it is random.
_matching_ids = WeakKeyDictionary[Snapshot, dict[str, pl.Series]]()


def open_dataset(lake: LakeLike, dataset: str | None, where: str | None = None) -> tuple[Lake, str]:
    """Return the opened lake and the resolved name of `dataset`.

    `where` is evaluated once, so that an invalid predicate is rejected before anything is written.
    """
    lake = Lake.open(lake)
    runs = read_runs(lake)
    dataset = resolve_dataset(runs, dataset)
    if where is not None:
        select_sample_ids(Snapshot(lake, runs, dataset), where)
    return lake, dataset


def create_cluster(ray: str | None, lake: Lake, *shared_paths: str, device: str = "cpu") -> Cluster:
    """Return the Ray cluster at the address `ray`, whose nodes must be able to access `lake` and `shared_paths`.

    Call it within a run, which has created the lake's `locks` directory.
    """
    return Cluster(ray, [lake.get_uri("locks"), *shared_paths], use_gpus=device != "cpu")


def select_sample_ids(snapshot: Snapshot, where: str) -> pl.Series:
    """Return the ids of the samples that match the SQL predicate `where`. Raise SiftlakeError if there are none."""
    ids = _get_matching_ids(snapshot, where)
    if ids.is_empty():
        if match := SUBSET_CONDITION_PATTERN.fullmatch(where):
            raise SiftlakeError(f"The subset {match[1]} has no samples. `siftlake subset list` shows its condition.")
        raise SiftlakeError(f"No sample matches --where {where!r}. Try the condition with `siftlake sql`.")
    return ids


def build_selection_filter(snapshot: Snapshot, where: str | None) -> pl.Expr:
    """Return a predicate on a frame's `id` column that is true for the samples matching `where`, or for all."""
    if where is None:
        return pl.col("id").is_not_null()
    return pl.col("id").is_in(select_sample_ids(snapshot, where).implode())


def compute_selection_digest(snapshot: Snapshot, where: str) -> str:
    """Return a digest of the ids of the samples that match `where`.

    A predicate can depend on any table, on a subset or on the time, so table versions do not reveal its changes.
    """
    return hashlib.sha256(_get_matching_ids(snapshot, where).sort().str.join(" ").item().encode()).hexdigest()[:16]


@contextmanager
def begin_selection_run(
    lake: Lake,
    verb: str,
    dataset: str | None,
    settings: Mapping[str, Any],
    extra_tables: Sequence[str] = (),
    progress: Progress = ignore_progress,
    *,
    seed: int | None = None,
    resumable: bool = False,
) -> Iterator[Run]:
    """Call `begin_run` for a command that reads POOL_TABLES and `extra_tables`, restricted to `settings["where"]`.

    The matching samples are an input, so no outcome is reused and no run is resumed after they have changed.
    """
    where = settings["where"]
    if resumable and where is not None:
        digest = compute_selection_digest(Snapshot(lake, read_runs(lake), dataset), where)
        settings = {**settings, SELECTION_KEY: digest}
    tables = (*POOL_TABLES, *extra_tables)
    with begin_run(lake, verb, dataset, settings, tables, progress, seed=seed, resumable=resumable) as run:
        if where is not None:
            run.record.inputs[SELECTION_KEY] = compute_selection_digest(run.get_snapshot(), where)
        yield run


def _get_matching_ids(snapshot: Snapshot, where: str) -> pl.Series:
    ids_by_condition = _matching_ids.setdefault(snapshot, {})
    if where not in ids_by_condition:
        ids_by_condition[where] = find_matching_ids(snapshot, where)
    return ids_by_condition[where]


def infer_task(snapshot: Snapshot, label_set: str) -> str:
    """Return the task with the most labelled samples in `label_set`, or classification if there are none."""
    return next(iter(_rank_tasks(snapshot, label_set)), CLASSIFY)


def infer_model_task(snapshot: Snapshot, label_set: str) -> str:
    """Return `infer_task`, or if several tasks learn from its annotations, the one that was trained last."""
    annotation_task = infer_task(snapshot, label_set)
    trained_tasks = [
        run.outcome.get("task", CLASSIFY)
        for run in filter_completed_runs(snapshot.runs, "train", snapshot.dataset)
        if run.settings["label_set"] == label_set
    ]
    matching_tasks = [task for task in trained_tasks if TASK_SPECS[task].annotation_task == annotation_task]
    return matching_tasks[-1] if matching_tasks else annotation_task


def infer_synthetic_task(snapshot: Snapshot, label_set: str) -> str:
    """Return `infer_task` among the tasks that synthetic samples support. Raise SiftlakeError if only tags exist."""
    tasks = _rank_tasks(snapshot, label_set)
    if tasks == [TAG]:
        raise SiftlakeError(
            f"The label set {label_set!r} has only tags. This command needs class labels, boxes or masks."
        )
    return next((task for task in tasks if task != TAG), CLASSIFY)


def has_tags(snapshot: Snapshot, label_set: str) -> bool:
    """Return whether any tags were stored in `label_set`. It is much faster than `infer_task`."""
    query = """
        SELECT count(*) > 0 FROM _annotations JOIN _runs r ON r.id = run
        WHERE task = 'tag' AND label_set = ? AND _in_scope(r.dataset)"""
    return bool(snapshot.query_value(query, label_set))


def is_tag_label_set(snapshot: Snapshot, label_set: str) -> bool:
    """Return whether tags are the most frequent kind of annotation in `label_set`."""
    return has_tags(snapshot, label_set) and infer_task(snapshot, label_set) == TAG


def _rank_tasks(snapshot: Snapshot, label_set: str) -> list[str]:
    query = "SELECT task FROM _class_uses WHERE label_set = ? GROUP BY 1 ORDER BY count(DISTINCT sample_id) DESC, 1"
    return snapshot.query_frame(query, label_set)["task"].to_list()


def build_unbiased_val_filter(snapshot: Snapshot, label_set: str) -> pl.Expr:
    """Return a predicate on the rows of `load_samples` that is true for real, labelled val samples.

    Samples that were labelled only because a user selected them by hand are excluded, as they are not a random sample.
    """
    query = """
        SELECT sample_id FROM _labels ANTI JOIN _picks USING (sample_id, label_set)
        WHERE label_set = ? AND source <> 'model' GROUP BY 1 HAVING bool_and(origin = ?)"""
    manually_selected_ids = snapshot.query_frame(query, label_set, MANUAL_SELECTION_ORIGIN)["sample_id"]
    return (
        (pl.col("split") == "val")
        & pl.col("given").is_not_null()
        & ~pl.col("synthetic")
        & ~pl.col("id").is_in(manually_selected_ids.implode())
    )


def load_samples(snapshot: Snapshot, label_set: str, *, fills: bool = False) -> pl.DataFrame:
    """Return the data set's samples in path order: those that `fill` generated if `fills`, otherwise the rest.

    Besides columns of the `samples` view and the `pixels` count, each row has, ignoring labels from models:
    - `label`: the current class label.
    - `given`: the same without `clean`'s relabelling.
    - `voted`: the annotators' label before any cleaning.
    - `withheld`: whether `clean` withholds the label.
    - `reviewed`: whether the label is a review, or an annotator confirmed it after `clean` had flagged it.
    - `annotated`: whether the sample has usable boxes or a mask.
    - `tagged`: whether it has tags, or is confirmed to have none.
    """
    return snapshot.query_frame(
        """
        SELECT id, path, content_hash, width, height, width * height AS pixels, highlight, sharpness, group_id, split,
               synthetic, l.label, if(l.source = 'clean', v.label, l.label) AS given, v.label AS voted,
               coalesce(withheld, false) AS withheld, coalesce(l.source = 'review' OR is_confirmed, false) AS reviewed,
               id IN (SELECT sample_id FROM _annotated WHERE usable AND task <> 'tag' AND label_set = $1) AS annotated,
               id IN (SELECT sample_id FROM _annotated WHERE task = 'tag' AND label_set = $1) AS tagged
        FROM samples LEFT JOIN (FROM _class_labels WHERE label_set = $1 AND source <> 'model') l ON l.sample_id = id
        LEFT JOIN (FROM _voted WHERE label_set = $1 AND source <> 'model') v ON v.sample_id = id
        LEFT JOIN (
            SELECT DISTINCT sample_id, later_label, true AS is_confirmed
            FROM _last_verdicts WHERE label_set = $1 AND kind <> 'consensus'
        ) a ON (a.sample_id, later_label) = (id, v.label)
        WHERE (id IN (SELECT sample_id FROM _parents)) = $2 ORDER BY path, id""",
        label_set,
        fills,
    )


def encode_categories(names: pl.Series) -> Ints:
    """Return the index of each of `names` among the sorted distinct names, with shape (len(names),)."""
    return (names.rank("dense") - 1).cast(pl.Int64).to_numpy()
