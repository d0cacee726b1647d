"""One sentence for each run of the history, which says what the run did."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import polars as pl

from siftlake import defaults
from siftlake.cli.formatting import pluralise
from siftlake.commands.registry import COMMANDS
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.errors import format_names
from siftlake.lake.runs import RunRecord

MAX_LISTED_NAMES = 3
# The stored tables include the rows of undone runs.
RUN_CONTENTS_QUERY = """
    WITH written AS (
        SELECT run, sample_id, 'label' AS kind, label AS name FROM _stored_labels
        UNION ALL SELECT run, sample_id, task, NULL FROM _stored_annotations
        UNION ALL SELECT run, sample_id, action, kind FROM _stored_verdicts
        UNION ALL SELECT run, sample_id, 'skip', NULL FROM _stored_skips
        UNION ALL BY NAME
        SELECT run, 'rename' AS kind, label AS name, becomes FROM _stored_class_maps WHERE label <> becomes
    ), grouped AS (
        SELECT run, kind, count(DISTINCT sample_id) AS count, min(sample_id) AS sample_id,
               coalesce(list(DISTINCT name ORDER BY name) FILTER (name IS NOT NULL), []) AS names,
               coalesce(list(becomes ORDER BY name) FILTER (becomes IS NOT NULL), []) AS new_names
        FROM written GROUP BY run, kind
    )
    SELECT grouped.* EXCLUDE (sample_id), path FROM grouped
    LEFT JOIN (SELECT sample_id, arg_max(path, written_at) AS path FROM _stored_locations GROUP BY 1) USING (sample_id)
    ORDER BY kind"""
CONTENT_TEMPLATES = {
    "label": "Labelled {samples} as {names}",
    "tag": "Saved the tags of {samples}",
    "detect": "Saved the boxes of {samples}",
    "segment": "Saved the mask of {samples}",
    "dismiss": "Dismissed the issue {names} of {samples}",
    "rename": "Renamed {names} to {new_names}",
}

type Contents = Sequence[Mapping[str, Any]]  # one run's rows of RUN_CONTENTS_QUERY


def describe_runs(reader: CachedReader, runs: Sequence[RunRecord]) -> dict[str, str]:
    """Return the description of each of `runs`, which are all the lake's runs, by id."""

    def load_contents() -> pl.DataFrame:
        return reader.read_snapshot(None, lambda snapshot: snapshot.query_frame(RUN_CONTENTS_QUERY))

    contents = reader.get_recent("run contents", reader.get_version(), load_contents).rows_by_key("run", named=True)
    descriptions: dict[str, str] = {}
    undo_targets: dict[str, tuple[str, bool]] = {}  # undo run -> the first run of its chain, and whether that is hidden
    for run in runs:
        if run.undoes:
            target_id, was_hidden = undo_targets.get(run.undoes, (run.undoes, False))
            undo_targets[run.id] = target_id, not was_hidden
            descriptions[run.id] = f"{'Redid' if was_hidden else 'Undid'}: {descriptions.get(target_id, target_id)}"
        else:
            label_set = run.settings.get("label_set") or defaults.LABEL_SET
            suffix = "" if label_set == defaults.LABEL_SET else f" (label set {label_set!r})"
            descriptions[run.id] = _describe_run(run, contents.get(run.id, [])) + suffix
    return descriptions


def _describe_run(run: RunRecord, contents: Contents) -> str:
    if run.verb in DESCRIBERS and run.finished_at:
        with suppress(KeyError):  # an earlier release stored other fields
            if description := DESCRIBERS[run.verb](run, contents):
                return description
    purpose = COMMANDS[run.verb].summary if run.verb in COMMANDS else None
    return f"Ran {run.verb}" + (f": {purpose.splitlines()[0].rstrip('.')}" if purpose else "")


def _name_samples(row: Mapping[str, Any]) -> str:
    return str(row["path"]) if row["count"] == 1 else pluralise(row["count"], "sample")


def _describe_contents(run: RunRecord, contents: Contents) -> str:
    sentences = [
        CONTENT_TEMPLATES[row["kind"]].format(
            samples=_name_samples(row),
            names=format_names(row["names"], MAX_LISTED_NAMES),
            new_names=format_names(row["new_names"], MAX_LISTED_NAMES),
        )
        for row in contents
        if row["kind"] in CONTENT_TEMPLATES
    ]
    is_review = sentences and run.settings.get("review")
    return ". ".join(sentences) + (", as a review" if is_review else "")


def _describe_ingest(run: RunRecord, contents: Contents) -> str:
    sentences = [f"Ingested {pluralise(run.outcome['added'], 'new image')} from {run.settings['source']}"]
    if rejected_count := run.outcome["rejected"]:
        sentences.append(f"Rejected {pluralise(rejected_count, 'file')}")
    return ". ".join(filter(None, [*sentences, _describe_contents(run, contents)]))


def _describe_label_import(run: RunRecord, contents: Contents) -> str:
    file_name = PurePath(run.settings["file"]).name
    return ". ".join(filter(None, [f"Imported {file_name}", _describe_contents(run, contents)]))


def _describe_skip(run: RunRecord, contents: Contents) -> str:
    action = "Restored" if run.settings["restore"] else "Excluded" if run.settings["unusable"] else "Skipped"
    return ". ".join(f"{action} {_name_samples(row)}" for row in contents)


def _describe_class_change(run: RunRecord, contents: Contents) -> str:
    settings = run.settings
    if "class" not in settings:
        return _describe_contents(run, contents) or "Changed the class map"
    if settings["add"]:
        return f"Added the class {settings['class']!r}"
    properties = " and ".join(name for name in ("key", "colour") if settings[name] is not None)
    return f"Changed the {properties} of the class {settings['class']!r}"


def _describe_subset_change(run: RunRecord, contents: Contents) -> str:
    (info,) = run.outcome["subsets"]
    action = "Removed" if run.outcome["action"] == "remove" else "Replaced" if run.outcome["replaced"] else "Saved"
    return f"{action} the {'frozen' if info['frozen'] else 'live'} subset {info['name']!r}"


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count) or "none"


def _count_rows(run: RunRecord, table: str, noun: str) -> str:
    return pluralise(run.outputs.get(table, 0), noun)


def _describe_acceptance(run: RunRecord, _: Contents) -> str:
    if counts := run.outcome.get("proposals"):
        return f"{'Rejected' if counts['rejected'] else 'Accepted'} {pluralise(counts['decided'], 'proposal')}"
    return f"Accepted {_count_rows(run, 'labels', 'prediction')} of {run.outcome['model']} as labels"


DESCRIBERS: dict[str, Callable[[RunRecord, Contents], str]] = {
    "ingest": _describe_ingest,
    "label": _describe_label_import,
    "annotate": _describe_contents,
    "classes": _describe_class_change,
    "skip": _describe_skip,
    "subset": _describe_subset_change,
    "embed": lambda run, _: f"Embedded {_count_rows(run, 'vectors', 'image')} with {run.outcome['encoder']}",
    "search": lambda run, _: f"Embedded {_count_rows(run, 'vectors', 'image')} for search by text",
    "audit": lambda run, _: (
        f"Audited {pluralise(run.outcome['samples'], 'sample')}. Issues: {_format_counts(run.outcome['issues'])}"
    ),
    "clean": lambda run, _: (
        f"Cleaned by the policy {run.outcome['policy']}. Changes: {_format_counts(run.outcome['changes'])}"
    ),
    "split": lambda run, _: f"Assigned {_count_rows(run, 'splits', 'sample')} to train, val and test",
    "select": lambda run, _: f"Queued {_count_rows(run, 'picks', 'sample')} for labelling",
    "propose": lambda run, _: (
        f"Proposed from {run.settings['source']} for "
        + _count_rows(run, "outputs" if run.settings["source"] == "classes" else "proposals", "sample")
    ),
    "accept": _describe_acceptance,
    "train": lambda run, _: (
        f"Trained a model ({run.outcome['task']}, {run.outcome['architecture']}) "
        f"on {pluralise(run.outcome['trained_on'], 'image')}"
    ),
    "predict": lambda run, _: f"Predicted {_count_rows(run, 'outputs', 'sample')} with {run.outcome['model']}",
    "import_predictions": lambda run, _: (
        f"Imported the predictions of {run.settings['model']} for {_count_rows(run, 'outputs', 'sample')}"
    ),
    "fill": lambda run, _: f"Generated {_count_rows(run, 'fills', 'image')}, of which {run.outcome['used']:,} are used",
    "delete": lambda run, _: f"Permanently deleted {pluralise(run.outcome['samples'], 'sample')}",
    "validate": lambda run, _: f"Checked the gates, which {'passed' if run.outcome['ok'] else 'failed'}",
}
