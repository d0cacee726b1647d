"""`delete`: remove samples or a data set from the lake permanently."""

from dataclasses import asdict, dataclass, field, replace

import msgspec
import polars as pl

from siftlake.commands.definition import define_command
from siftlake.commands.maintenance import DeleteOptions
from siftlake.errors import SiftlakeError
from siftlake.lake.deletion_journal import Journal, apply_journal, read_journal, write_journal
from siftlake.lake.deletion_rules import DELETE_VERB
from siftlake.lake.runs import RunRecord, read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.sql_guard import check_condition
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.write_access import finish_interrupted_deletion, hold_exclusive_access
from siftlake.lake.writing import DatasetOutcome
from siftlake.pipelines.deletion.execution import stage_deletion
from siftlake.pipelines.deletion.plan import DeletionPlan, plan_deletion
from siftlake.pipelines.deletion.targets import NothingToDeleteError, find_targets
from siftlake.pipelines.models.fitted_images import SHORT_HASH_SQL, load_encoder_images, load_model_images

MAX_LISTED_PATHS = 1000
# The fields of the result that its run stores. None of them describes a sample.
RECORDED_FIELDS = (
    "whole_dataset",
    "samples",
    "hidden",
    "generated",
    "videos",
    "video_copies",
    "rows",
    "files",
    "models",
)
SHORT_HASHES_QUERY = f"""
    SELECT {SHORT_HASH_SQL} AS short_hash FROM (
        SELECT id, content_hash FROM _stored_samples UNION SELECT sample_id, content_hash FROM _stored_revisions
    ) SEMI JOIN deleted USING (id)"""
DUPLICATES_QUERY = """
    SELECT dataset, count(*) FROM _present s LEFT JOIN _current_contents ON sample_id = id
    WHERE id NOT IN (FROM deleted) AND (content_hash IN (FROM shared) OR pixel_hash IN (FROM shared))
    GROUP BY 1 ORDER BY 1"""


@dataclass(frozen=True)
class AffectedModel:
    """A model or a pretrained encoder that was fitted on deleted samples, directly or through its initial weights."""

    id: str  # the id of the run that trained it
    kind: str  # model or encoder
    images: int  # the number of deleted images that it was fitted on
    deleted: bool  # whether it is deleted with its data set


@dataclass(frozen=True, kw_only=True)
class DeleteResult(DatasetOutcome):
    """The result of `delete`. Without `yes`, the counts are of what would be deleted."""

    deleted: bool = False  # False for a preview
    ok: bool = True  # False if there are `warnings`
    whole_dataset: bool = False  # whether the data set goes too, with its classes, runs and models
    samples: int = 0  # the number of samples, including the `hidden` and `generated` ones
    hidden: int = 0  # samples that no view shows, because they were pruned, overwritten or undone
    generated: int = 0  # images that `fill` generated, which go with their source samples
    paths: list[str] = field(default_factory=list)  # of the first 1,000 samples
    videos: int = 0  # videos that lose all their frames, and so their record
    video_copies: int = 0  # videos that keep some frames but lose their stored copy, which shows the others
    rows: dict[str, int] = field(default_factory=dict)  # table -> the number of deleted rows
    files: int = 0  # stored originals, frames, masks and weights
    classes: list[str] = field(default_factory=list)  # classes that only these samples have; they get pseudonyms
    duplicates: dict[str, int] = field(default_factory=dict)  # data set -> remaining samples with a deleted image
    models: list[AffectedModel] = field(default_factory=list)  # the models and encoders fitted on the samples
    resumed: bool = False  # whether an interrupted deletion was finished first
    warnings: list[str] = field(default_factory=list)  # places where deleted data may be left


def _validate_options(options: DeleteOptions) -> None:
    if options.where is not None:
        check_condition(options.where)
    elif options.dataset is None:
        raise SiftlakeError("Pass --where or --subset to delete samples, or --dataset to delete a whole data set.")


@define_command(DeleteOptions, _validate_options)
def delete(lake: LakeLike, options: DeleteOptions) -> DeleteResult:
    """Permanently remove the samples that match `where`, or else all of `dataset`. Without `yes`, only report them.

    Their rows and stored files are erased from the whole history, with the images generated from them, and so is any
    mention of them in runs, sheets, reports and caches. This cannot be undone. Files outside the lake are not touched,
    and `ingest` skips them from now on. A class that only these samples have gets a pseudonym, unless `keep_classes`.

    It waits for running writers. If it is interrupted, the lake is unchanged or the next writer finishes it.
    """
    lake = Lake.open(lake)
    if not options.yes:
        if (journal := read_journal(lake)) and journal != Journal():
            raise SiftlakeError("A deletion is running or was interrupted. Wait for it, or finish it with `compact`.")
        with lake.acquire_lease():
            return _prepare_deletion(lake, read_runs(lake), options)[1]

    earlier_warnings = finish_interrupted_deletion(lake, options.progress)
    try:
        with hold_exclusive_access(lake, options.progress):
            runs = read_runs(lake)
            plan, result = _prepare_deletion(lake, runs, options)
            outcome = {name: value for name, value in asdict(result).items() if name in RECORDED_FIELDS}
            run_id, journal = stage_deletion(lake, runs, plan, outcome, options.progress)
            write_journal(lake, journal)
            warnings = apply_journal(lake, journal, options.progress)
    except NothingToDeleteError:
        if earlier_warnings is None:
            raise
        record = next(run for run in reversed(read_runs(lake)) if run.verb == DELETE_VERB)
        result = msgspec.convert(record.outcome | {"dataset": options.dataset or record.dataset}, DeleteResult)
        run_id, warnings = record.id, earlier_warnings
    resumed = earlier_warnings is not None
    return replace(result, run=run_id, deleted=True, resumed=resumed, warnings=warnings, ok=not warnings)


def _prepare_deletion(lake: Lake, runs: list[RunRecord], options: DeleteOptions) -> tuple[DeletionPlan, DeleteResult]:
    options.progress("Finding the samples", 0, 0)
    targets = find_targets(lake, runs, options.dataset, options.where)
    plan = plan_deletion(lake, runs, targets, options.keep_classes, options.progress)
    samples, snapshot = targets.samples, Snapshot(lake, runs)
    duplicates = {}
    if len(plan.shared_hashes):
        frames = {"deleted": samples.select("id"), "shared": plan.shared_hashes.to_frame()}
        duplicates = dict(snapshot.query_frame(DUPLICATES_QUERY, **frames).iter_rows())
    is_whole_dataset = targets.where is None
    return plan, DeleteResult(
        dataset=targets.dataset,
        whole_dataset=is_whole_dataset,
        samples=len(samples),
        hidden=len(samples.filter(is_hidden=True, is_generated=False)),
        generated=len(samples.filter("is_generated")),
        paths=samples["path"].drop_nulls().head(MAX_LISTED_PATHS).to_list(),
        videos=len(targets.videos.filter(keeps_frames=False)),
        video_copies=len(targets.videos.filter("keeps_frames", "has_copy")),
        rows={name: table.deleted_row_count for name, table in plan.rewrites.items() if table.deleted_row_count},
        files=len(plan.stored_files),
        classes=[] if is_whole_dataset else sorted(plan.redactor.class_names),
        duplicates=duplicates,
        models=_find_affected_models(snapshot, plan),
    )


def _find_affected_models(snapshot: Snapshot, plan: DeletionPlan) -> list[AffectedModel]:
    """Undone runs are included, because their weights are still in the lake."""
    short_hashes = snapshot.query_frame(SHORT_HASHES_QUERY, deleted=plan.targets.samples.select("id"))["short_hash"]
    is_deleted = pl.col("short_hash").is_in(short_hashes.implode()) & (pl.col("dataset") == plan.targets.dataset)
    models = []
    for run in snapshot.runs:
        if "models" in run.outputs and run.verb != DELETE_VERB:
            kind, images = "model", load_model_images(snapshot, run.id)
        elif run.verb == "pretrain" and run.outcome.get("folder"):
            kind, images = "encoder", load_encoder_images(snapshot, run.id)
        else:
            continue
        if image_count := images.filter(is_deleted)["short_hash"].n_unique():
            models.append(AffectedModel(run.id, kind, image_count, run.id in plan.deleted_run_ids))
    return models
