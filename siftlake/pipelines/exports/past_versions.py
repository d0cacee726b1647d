"""The past versions of a data set that can be exported: as of a run, and as a model was trained on it."""

from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from siftlake.errors import SiftlakeError
from siftlake.lake.runs import RunRecord, find_run, get_table_versions, read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.fragments import URI_SQL
from siftlake.pipelines.datasets.annotation_loading import ImageFile
from siftlake.pipelines.datasets.dataset_scope import (
    HOLDOUT_SPLITS,
    POOL_TABLES,
    build_selection_filter,
    load_samples,
)
from siftlake.pipelines.models.base import SHORT_HASH
from siftlake.pipelines.models.targets import attach_target_classes
from siftlake.tasks import TASK_SPECS

MAX_COMMIT_DELAY = timedelta(minutes=1)  # from a run's `finished_at` until other processes see the run


@dataclass(frozen=True)
class ModelData:
    """The samples that a model was fitted and scored on."""

    snapshot: Snapshot  # the data set as the model's run read it
    label_set: str
    samples: pl.DataFrame  # `id` and `split`, in path order
    missing_count: int  # training samples that are no longer in any version of the lake


def load_model_data(current: Snapshot, model_id: str) -> ModelData:
    """Return the data of the model `model_id`, which must have been trained on the data set of `current`."""
    record = next((run for run in current.runs if run.id == model_id and run.finished_at), None)
    if record is None or record.verb != "train":
        raise SiftlakeError(
            f"{model_id!r} is not a model that `siftlake train` fitted in this lake, so it has no training data. "
            '`siftlake sql "FROM models"` lists the models.'
        )
    if record.dataset != current.dataset:
        raise SiftlakeError(f"{model_id} was trained on {record.dataset!r}, not {current.dataset!r}. Omit --dataset.")
    # All models of a multi-task network are trained on what the first one's run has read.
    first_record = find_run(current.runs, record.settings.get("with", model_id))
    snapshot = Snapshot(current.lake, _read_input_history(current, first_record), current.dataset)
    label_set = record.settings["label_set"]
    samples = current.query_frame("SELECT sample_id AS id, split FROM _stored_model_samples WHERE run = ?", model_id)
    if samples.is_empty():
        samples = _derive_model_samples(current, snapshot, record)
    # The count of a multi-task network includes the samples of its other label sets.
    expected_count = 0 if record.settings.get("also") else record.outcome.get("trained_on", 0)
    samples = snapshot.query_frame(
        "SELECT id, split FROM selected JOIN _present USING (id) ORDER BY path, id",
        selected=samples.select("id", "split"),
    )
    return ModelData(snapshot, label_set, samples, max(0, expected_count - len(samples.filter(split="train"))))


def find_current_originals(past: Snapshot) -> dict[str, ImageFile]:
    """Return the current file, by sample id, of each sample whose original has been moved or re-saved since `past`.

    A sample keeps its id only while its pixels are the same. A copy in the lake never changes, and is preferred.
    """
    linked = past.query_frame("SELECT id, origin AS uri, content_hash FROM _present WHERE copy IS NULL")
    query = f"""
        SELECT id, {URI_SQL} AS uri, content_hash FROM _present SEMI JOIN linked USING (id) EXCEPT FROM linked"""
    rows = Snapshot(past.lake, read_runs(past.lake), past.dataset).query_frame(query, linked=linked)
    return {sample_id: (uri, content_hash) for sample_id, uri, content_hash in rows.iter_rows()}


def _read_input_history(current: Snapshot, record: RunRecord) -> list[RunRecord]:
    """Return the history that the run `record` read, which lacks the runs that finished while it was running."""
    earlier_runs = [run for run in current.runs if run.finished_at and run.finished_at <= record.started_at]
    input_versions = {table: record.inputs[table] for table in POOL_TABLES if table in record.inputs}
    # A run that finished just before the start may have been committed after it.
    for last_run in reversed(earlier_runs):
        history = read_runs(current.lake, as_of=last_run.id)
        if get_table_versions(history, record.dataset, POOL_TABLES) == input_versions:
            return history
        if last_run.finished_at and record.started_at - last_run.finished_at > MAX_COMMIT_DELAY:
            break
    return read_runs(current.lake, as_of=earlier_runs[-1].id)


def _derive_model_samples(current: Snapshot, snapshot: Snapshot, record: RunRecord) -> pl.DataFrame:
    """Return `id` and `split` for a model of lake formats 1 to 4, which recorded at most its images' hashes."""
    task = current.query_value("SELECT task FROM _stored_models WHERE run = ?", record.id)
    label_set = record.settings["label_set"]
    samples = pl.concat(load_samples(snapshot, label_set, fills=fills) for fills in (False, True))
    samples = samples.filter(build_selection_filter(snapshot, record.settings.get("where")))
    samples = attach_target_classes(snapshot, samples, task, label_set)
    is_fitted = (pl.col("split") == "train") & ~(pl.col("withheld") & TASK_SPECS[task].has_class_label)
    hashes = current.query_frame("SELECT unnest(seen) FROM _stored_model_cards WHERE run = ?", record.id).to_series()
    if len(hashes):
        is_fitted &= SHORT_HASH.is_in(hashes.implode())
    return samples.filter(is_fitted | (pl.col("split").is_in(HOLDOUT_SPLITS) & ~pl.col("synthetic")))
