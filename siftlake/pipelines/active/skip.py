"""`skip`: remove samples from the labelling queue permanently, and optionally from training and evaluation."""

from dataclasses import dataclass

import polars as pl

from siftlake.commands.active import SkipOptions
from siftlake.commands.definition import define_command
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome, begin_run
from siftlake.pipelines.datasets.dataset_scope import open_dataset
from siftlake.pipelines.datasets.sample_ids import resolve_sample_selection

STORED_SETTINGS = ("where", "unusable", "restore", "annotator", "label_set")


@dataclass(frozen=True, kw_only=True)
class SkipResult(DatasetOutcome):
    changed: int  # samples that this run skipped or restored
    unusable: bool  # whether they were also excluded from training and evaluation
    restored: bool  # whether earlier skips were reverted


@define_command(SkipOptions)
def skip(lake: LakeLike, options: SkipOptions) -> SkipResult:
    """Stop `select` from picking `samples`, given by id or path, or their duplicates for the label set.

    With `unusable`, they also move to the split `excluded`, on which no model is trained or evaluated. `restore`
    reverts either.
    """
    lake, dataset = open_dataset(lake, options.dataset)
    settings = {name: getattr(options, name) for name in STORED_SETTINGS}
    with begin_run(lake, "skip", dataset, settings, ("samples", "skips")) as run:
        snapshot = run.get_snapshot()
        requested_ids = resolve_sample_selection(snapshot, options.samples, options.where).to_frame("sample_id")
        query = "SELECT sample_id, label_set FROM skips WHERE coalesce(label_set = ?, true)"
        existing_skips = snapshot.query_frame(query, options.label_set)
        if options.restore:
            rows = existing_skips.join(requested_ids, on="sample_id", how="semi")
        else:
            label_set = None if options.unusable else options.label_set  # null applies to every label set
            rows = requested_ids.with_columns(label_set=pl.lit(label_set, pl.String))
            rows = rows.join(existing_skips, on=rows.columns, how="anti", nulls_equal=True)
        annotator = pl.lit(options.annotator, pl.String)
        run.write("skips", rows.with_columns(skipped=not options.restore, annotator=annotator))
        changed_count = rows["sample_id"].n_unique()
        return run.finish(
            SkipResult(dataset=dataset, changed=changed_count, unusable=options.unusable, restored=options.restore)
        )
