"""Undo of a run, with a report of its real effect."""

import siftlake
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.run_descriptions import describe_runs
from siftlake.dashboards.writes.schema import WriteResult, format_count
from siftlake.lake.runs import RunRecord, find_run

# The tables in which a later row for a sample can supersede an earlier one, with the columns that must be equal.
SUPERSEDING_KEYS = {"labels": ("label_set",), "annotations": ("label_set", "task"), "skips": ("label_set",)}


def undo_run(reader: CachedReader, run_id: str, summary: str | None) -> WriteResult:
    """Undo the run `run_id`, unless it is undone already. `summary` describes it, if the dashboard wrote it."""
    runs = reader.refresh()
    run = find_run(runs, run_id)
    if run.undoes or not summary:
        summary = describe_runs(reader, runs)[run.undoes or run.id].removesuffix(".") + "."
    participle = "restored" if run.undoes else "undone"
    if run.status == "undone":
        return WriteResult(message=f"Already {participle}: {summary}")
    superseded_ids = _find_superseded_samples(reader, run)
    result = WriteResult(run=siftlake.undo(reader.lake, run_id).run, summary=f"{participle.capitalize()}: {summary}")
    if superseded_ids:
        result.unchanged = superseded_ids
        result.message = f"For {format_count(len(superseded_ids))}, a later change still applies."
    elif run.verb == "classes" and run.settings.get("add"):
        reader.refresh()
        view = DatasetView(reader, str(run.dataset), run.settings["label_set"])
        if run.settings["class"] in view.list_classes(run.settings["task"]):
            result.message = "The class stays, because it has been used since."
    return result


def _find_superseded_samples(reader: CachedReader, run: RunRecord) -> list[str]:
    """Return the ids of the samples that `run` changed and that a later, visible run changed again."""
    queries = [
        f"""SELECT own.sample_id FROM (FROM _{table} WHERE run = $1) own SEMI JOIN _{table} later
            ON later.sample_id = own.sample_id AND later.seq > own.seq
            {" ".join(f"AND later.{column} IS NOT DISTINCT FROM own.{column}" for column in columns)}"""
        for table, columns in SUPERSEDING_KEYS.items()
        if table in run.outputs
    ]
    if not queries:
        return []
    query = f"SELECT DISTINCT sample_id FROM ({' UNION ALL '.join(queries)})"
    return reader.read_snapshot(run.dataset, lambda snapshot: snapshot.query_frame(query, run.id))[
        "sample_id"
    ].to_list()
