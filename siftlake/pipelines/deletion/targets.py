"""The samples and videos that a deletion removes, including those that no view shows."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.runs import RunRecord
from siftlake.lake.schema import TABLES
from siftlake.lake.snapshot import Snapshot, list_datasets, resolve_dataset
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets.user_sql import find_matching_ids

# The last known location of each of `ids`, whether or not its run is visible.
SAMPLES_QUERY = """
    SELECT id, path, video, id NOT IN (SELECT id FROM _present) AS is_hidden,
           id IN (SELECT sample_id FROM _stored_fills WHERE sample_id IS NOT NULL) AS is_generated
    FROM ids LEFT JOIN (SELECT DISTINCT id, video FROM _stored_samples SEMI JOIN ids USING (id)) USING (id)
    LEFT JOIN (
        SELECT sample_id AS id, arg_max(path, written_at) AS path FROM _stored_locations
        WHERE sample_id IN (FROM ids) GROUP BY 1
    ) USING (id) ORDER BY is_generated, path"""
VIDEOS_QUERY = """
    SELECT id, id IN (SELECT video FROM _stored_samples WHERE video IS NOT NULL AND id NOT IN (SELECT id FROM deleted))
               AS keeps_frames,
           arg_max(origin, written_at) AS origin, count(copy) > 0 AS has_copy
    FROM _stored_videos WHERE id IN (SELECT video FROM deleted) GROUP BY id"""
DERIVED_QUERY = """
    SELECT DISTINCT sample_id AS id FROM (SELECT sample_id, unnest(sources) AS parent FROM _stored_fills)
    WHERE parent IN (FROM ids) AND sample_id IS NOT NULL AND sample_id NOT IN (FROM ids)"""
HIDDEN_QUERY = (
    "SELECT DISTINCT id FROM _stored_samples WHERE _in_scope(dataset) AND id NOT IN (SELECT id FROM _present)"
)


class NothingToDeleteError(SiftlakeError):
    """No sample matches the condition, or the data set does not exist."""


@dataclass(frozen=True)
class DeletionTargets:
    dataset: str
    where: str | None  # None deletes the whole data set
    samples: pl.DataFrame  # the columns of SAMPLES_QUERY
    videos: pl.DataFrame  # the columns of VIDEOS_QUERY, for each video that loses a frame

    @property
    def owner_ids(self) -> pl.Series:
        """The ids of the samples, and of the videos that lose all their frames."""
        return pl.concat([self.samples["id"], self.videos.filter(keeps_frames=False)["id"]])


def find_targets(lake: Lake, runs: list[RunRecord], dataset: str | None, where: str | None) -> DeletionTargets:
    """Return the samples of `dataset` that match `where`, or all of them, and the images generated from them."""
    dataset = _resolve_stored_dataset(runs, dataset)
    snapshot = Snapshot(lake, runs, dataset)
    if where is None:
        ids = snapshot.query_frame("SELECT DISTINCT id FROM _stored_samples WHERE _in_scope(dataset)")["id"]
    else:
        ids = pl.concat([find_matching_ids(snapshot, where), _match_hidden_samples(snapshot, where)])
        if ids.is_empty():
            raise NothingToDeleteError(f"No sample of {dataset!r} matches {where!r}, so nothing was deleted.")
    while len(derived_ids := snapshot.query_frame(DERIVED_QUERY, ids=ids.to_frame("id"))["id"]):
        ids = pl.concat([ids, derived_ids])
    samples = snapshot.query_frame(SAMPLES_QUERY, ids=ids.to_frame("id"))
    videos = snapshot.query_frame(VIDEOS_QUERY, deleted=samples.select("id", "video"))
    return DeletionTargets(dataset, where, samples, videos)


def _resolve_stored_dataset(runs: list[RunRecord], name: str | None) -> str:
    """Like `resolve_dataset`, but a `name` also resolves if all its samples are undone or deleted."""
    stored_names = sorted({run.dataset for run in runs if run.dataset})
    if name is None:
        if not list_datasets(runs):
            raise NothingToDeleteError("The lake shows no samples. Pass --dataset to delete those of an undone ingest.")
        return resolve_dataset(runs, None)
    if name not in stored_names:
        raise NothingToDeleteError(f"The lake has no data set {name!r}. It has {format_names(stored_names) or 'none'}.")
    return name


def _match_hidden_samples(snapshot: Snapshot, where: str) -> pl.Series:
    """Return the ids of the pruned, overwritten and undone samples that match `where`.

    They are evaluated in a dry run that shows every run's rows and marks every file as present.
    """
    hidden = snapshot.query_frame(HIDDEN_QUERY)
    if hidden.is_empty():
        return hidden["id"]
    locations = snapshot.query_frame(
        """
        SELECT * REPLACE (false AS gone) FROM _stored_locations WHERE sample_id IN (FROM hidden)
        QUALIFY row_number() OVER (PARTITION BY sample_id ORDER BY written_at DESC) = 1""",
        hidden=hidden,
    )
    now = datetime.now(UTC)
    # It counts as a writer of every table, so that no cached view of the real lake is used for it.
    dry_run = replace(
        snapshot.runs[-1],
        id=f"preview-{now.timestamp()}",
        verb="preview",
        dataset=snapshot.dataset,
        status="done",
        undoes=None,
        outputs=dict.fromkeys(TABLES, 0),
    )
    lake = snapshot.lake.for_dry_run()
    lake.append("locations", locations.with_columns(run=pl.lit(dry_run.id), written_at=now))
    runs = [run if "subsets" in run.outputs else replace(run, status="done") for run in snapshot.runs]
    ids = find_matching_ids(Snapshot(lake, [*runs, dry_run], snapshot.dataset), where)
    return ids.filter(ids.is_in(hidden["id"].implode()))
