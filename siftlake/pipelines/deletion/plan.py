"""The plan of a deletion: every row and stored file that goes, derived from the rules in `lake.deletion_rules`."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl

from siftlake.lake.deletion_rules import DELETE_VERB, EntryRule, list_entries
from siftlake.lake.runs import RunRecord
from siftlake.lake.schema import TABLES, TEXT, conform_rows
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets.tombstones import ALL_DATASETS, build_tombstone_rows, get_video_copy_key
from siftlake.pipelines.datasets.weight_store import WEIGHT_DIRECTORY_PATTERN
from siftlake.pipelines.deletion.private_terms import find_private_classes, redact_remaining_rows
from siftlake.pipelines.deletion.redaction import RUN_ID_PATTERN, Redactor
from siftlake.pipelines.deletion.table_rewrite import TableRewrite, merge_values
from siftlake.pipelines.deletion.targets import DeletionTargets
from siftlake.pipelines.ingestion.dataset_name import path_exists
from siftlake.progress import Progress
from siftlake.tasks import CLASSIFY

# The part of a lake path that identifies a content-addressed file or a directory of weights.
STORED_FILE_KEY = rf"[a-z]+/[0-9a-f]{{2}}/[0-9a-f]{{64}}|{WEIGHT_DIRECTORY_PATTERN.pattern}"

type Rewrites = dict[str, TableRewrite]  # by table


@dataclass(frozen=True)
class DeletionPlan:
    targets: DeletionTargets
    rewrites: Rewrites
    stored_files: list[str]  # lake-relative paths
    redactor: Redactor
    deleted_hashes: pl.Series  # of the deleted samples' and videos' files, pixels and images
    shared_hashes: pl.Series  # those of them that a remaining sample or video has too
    deleted_run_ids: set[str]

    def build_tombstones(self) -> pl.DataFrame:
        """Return the rows of `deletions`: for the data set, and for every data set if no sample shares the content."""
        videos = self.targets.videos.filter("keeps_frames")["id"]
        frame_ids = self.targets.samples.filter(pl.col("video").is_in(videos.implode()))["id"]
        dataset_keys = [*self.deleted_hashes, *frame_ids, *map(get_video_copy_key, videos)]
        unshared_hashes = _subtract_values(self.deleted_hashes, self.shared_hashes)
        return pl.concat(
            [
                build_tombstone_rows(self.targets.dataset, dataset_keys),
                build_tombstone_rows(ALL_DATASETS, unshared_hashes),
            ]
        )


def plan_deletion(
    lake: Lake, runs: list[RunRecord], targets: DeletionTargets, keep_classes: bool, progress: Progress
) -> DeletionPlan:
    """Return the changes that remove `targets`. Nothing is written."""
    progress("Finding the rows to delete", 0, 0)
    rewrites = {table: TableRewrite(lake, table) for table in TABLES}
    deletes_dataset = targets.where is None
    # The runs that were kept from earlier deleted data sets may have lost their last user.
    datasets = {targets.dataset, *(run.dataset for run in runs if run.outcome.get("whole_dataset"))}
    dataset_run_ids = {run.id for run in runs if deletes_dataset and run.dataset in datasets}
    shared_tables = [table for table in rewrites.values() if table.rule.shared_key]
    lasting_tables = [table for table in rewrites.values() if table.rule.outlives_dataset]
    owned_tables = [table for table in rewrites.values() if table not in (*shared_tables, *lasting_tables)]

    for table in owned_tables:
        _delete_owned_rows(table, targets.owner_ids, dataset_run_ids)
    _drop_video_copies(lake, rewrites["videos"], targets.videos.filter("keeps_frames", "has_copy"))
    deleted_hashes, remaining_hashes = (
        merge_values(batch for table in owned_tables for batch in table.iterate_values(table.rule.hashes, deleted=side))
        for side in (True, False)
    )
    file_keys = _collect_file_keys(owned_tables, STORED_FILE_KEY)
    used_keys = pl.concat([remaining_hashes, file_keys]).implode()
    for table in shared_tables:
        key = pl.col(str(table.rule.shared_key))
        table.delete_rows(~pl.coalesce(key.str.extract(STORED_FILE_KEY, 0), key).is_in(used_keys))
    deleted_run_ids = dataset_run_ids - _find_needed_runs(runs, dataset_run_ids, shared_tables, rewrites["encoders"])
    for table in lasting_tables:
        table.delete_rows(pl.col("run").is_in(pl.Series(list(deleted_run_ids), dtype=pl.String).implode()))
    # A run's outcome can quote the path of a sample's image, which must not keep the file.
    weight_keys = _collect_file_keys(lasting_tables, WEIGHT_DIRECTORY_PATTERN.pattern)
    stored_files = _find_unreferenced_files(lake, merge_values([file_keys, weight_keys]))

    progress("Finding the text that mentions them", 0, 0)
    tables = rewrites.values()
    classes = set() if keep_classes else find_private_classes(tables, rewrites["class_maps"], deletes_dataset)
    unshared_hashes = _subtract_values(deleted_hashes, remaining_hashes)
    redactor = redact_remaining_rows(tables, merge_values([targets.owner_ids, unshared_hashes]), classes, targets.where)
    if deletes_dataset:
        _anonymise_dataset(lasting_tables, rewrites["runs"], targets.dataset, redactor)
    else:
        rewrites["class_lists"].new_rows = _pin_class_ids(runs, rewrites["labels"], redactor)
    shared_hashes = _subtract_values(deleted_hashes, unshared_hashes)
    return DeletionPlan(targets, rewrites, stored_files, redactor, deleted_hashes, shared_hashes, deleted_run_ids)


def _subtract_values(values: pl.Series, others: pl.Series) -> pl.Series:
    return values.filter(~values.is_in(others.implode()))


def _delete_owned_rows(table: TableRewrite, owner_ids: pl.Series, run_ids: set[str]) -> None:
    for name in table.rule.owners:
        if TABLES[table.table][name] == pl.List:
            table.delete_rows(pl.col(name).list.eval(pl.element().is_in(owner_ids.implode())).list.any())
        else:
            table.delete_rows(pl.col(name).is_in(owner_ids.implode()))
    if run_ids:
        table.delete_rows(pl.col("run").is_in(list(run_ids)))


def _drop_video_copies(lake: Lake, table: TableRewrite, videos: pl.DataFrame) -> None:
    """Drop the stored copies of `videos`, which hold the deleted frames too. Their other frames have own files."""
    if videos.is_empty():
        return
    origins = videos.select("id", "origin").iter_rows()
    lost_ids = [video_id for video_id, origin in origins if lake.is_cached_file(origin) or not path_exists(origin)]
    table.edits["copy"] = pl.when(~pl.col("id").is_in(videos["id"].implode())).then("copy")
    table.edits["gone"] = pl.col("gone") | pl.col("id").is_in(pl.Series(lost_ids, dtype=pl.String).implode())


def _collect_file_keys(tables: Iterable[TableRewrite], pattern: str) -> pl.Series:
    """Return the keys, matching `pattern`, of the stored files that the remaining rows mention in any text column."""
    return merge_values(
        texts.filter(texts.str.contains("/", literal=True)).str.extract_all(pattern).explode().drop_nulls()
        for table in tables
        for texts in table.iterate_values(
            [name for name, dtype in TABLES[table.table].items() if dtype == TEXT and name not in table.rule.owners],
            deleted=False,
        )
    )


def _find_unreferenced_files(lake: Lake, used_keys: pl.Series) -> list[str]:
    """Return the stored files without one of `used_keys`, including those that killed commands have left."""
    directories = list_entries(EntryRule.DELETE_UNREFERENCED)
    names = merge_values(pl.Series(lake.storage.list_files(directory), dtype=pl.String) for directory in directories)
    is_unreferenced = ~names.str.extract(f"^(?:{STORED_FILE_KEY})", 0).is_in(used_keys.implode())
    return names.filter(is_unreferenced.fill_null(False) | names.str.ends_with(".part")).sort().to_list()


def _find_needed_runs(
    runs: list[RunRecord], candidate_ids: set[str], shared_tables: list[TableRewrite], encoders: TableRewrite
) -> set[str]:
    """Return those of `candidate_ids`, the runs of a deleted data set, on which the rest of the lake depends.

    Such a run wrote shared rows or tombstones, trained a model or an encoder that another data set uses, or undid one
    of those.
    """
    if not candidate_ids:
        return set()
    needed_ids = {run.id for run in runs if run.id not in candidate_ids and run.verb != "job"}
    needed_ids |= {run.id for run in runs if "deletions" in run.outputs or len(run.settings.get("datasets") or ()) > 1}
    needed_ids |= set(
        merge_values(run_ids for table in shared_tables for run_ids in table.iterate_values(["run"], deleted=False))
    )
    encoder_names = encoders.collect_rows(["run", "model"], deleted=False).rows_by_key("run")
    trained_ids = {
        run.id for run in runs if "model_cards" in run.outputs or "models" in run.outputs or run.verb == "pretrain"
    }
    for run in reversed(runs):  # a run refers only to earlier ones
        is_user = run.id not in candidate_ids or run.id in trained_ids
        if run.id in needed_ids and is_user and run.verb != DELETE_VERB:
            text = json.dumps([run.settings, run.outcome.get("model"), encoder_names.get(run.id)])
            needed_ids |= set(RUN_ID_PATTERN.findall(text)) & trained_ids
    for run in runs:
        if run.undoes in needed_ids:
            needed_ids.add(run.id)
    return needed_ids & candidate_ids


def _anonymise_dataset(tables: list[TableRewrite], runs: TableRewrite, dataset: str, redactor: Redactor) -> None:
    """Replace the name of the deleted `dataset` in the rows that outlive it, and erase the text of its runs."""
    is_deleted_dataset = pl.col("dataset") == dataset
    for column in runs.rule.free_text:
        redacted = runs.edits.pop(column, pl.col(column))
        texts = runs.collect_rows(["dataset", column], deleted=False).filter(is_deleted_dataset)[column]
        if erased_texts := {text: redactor.erase_document(text) for text in texts}:
            redacted = pl.when(is_deleted_dataset).then(pl.col(column).replace(erased_texts)).otherwise(redacted)
        runs.edits[column] = redacted
    for table in tables:
        if "dataset" in TABLES[table.table]:
            table.edits["dataset"] = pl.col("dataset").replace(dataset, redactor.get_pseudonym(dataset))


def _pin_class_ids(runs: list[RunRecord], labels: TableRewrite, redactor: Redactor) -> pl.DataFrame:
    """Return the rows of `class_lists` that keep the class ids, which follow the first use of each class.

    A run that loses such a first use declares all the classes that it introduced, in their former order.
    """
    key = ["run", "label_set", "label"]
    history = pl.DataFrame(
        [(run.id, run.dataset) for run in runs if run.finished_at], {"run": TEXT, "dataset": TEXT}, orient="row"
    )
    remaining = labels.collect_rows(key, deleted=False)
    first_uses = (
        pl.concat([remaining, labels.collect_rows(key, deleted=True)])
        .join(history.with_row_index("seq"), on="run")
        .sort("seq", "label")
        .unique(["dataset", "label_set", "label"], keep="first", maintain_order=True)
    )
    affected_runs = first_uses.join(remaining, on=key, how="anti")["run"]
    rows = first_uses.filter(pl.col("run").is_in(affected_runs.implode())).with_columns(
        pl.col("label").replace(redactor.class_renames),
        task=pl.lit(CLASSIFY),
        written_at=pl.lit(datetime.now(UTC)) + pl.duration(microseconds=pl.int_range(pl.len())),
    )
    return conform_rows("class_lists", rows)
