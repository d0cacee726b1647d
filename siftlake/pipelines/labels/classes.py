"""`classes`: list a data set's classes, and merge or rename them through a class map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from siftlake.commands.data import ClassesOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.tables.class_map import compose_renames, parse_rename, read_class_map, validate_renames
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome, Run, begin_run
from siftlake.pipelines.datasets.annotation_loading import load_class_map
from siftlake.pipelines.datasets.dataset_scope import open_dataset


@dataclass(frozen=True)
class ClassCount:
    """One class of a label set."""

    task: str  # classify, tag, detect or segment
    class_id: int  # its id within the task
    label: str  # its name after the class map
    samples: int  # samples that have this class
    also: list[str]  # the names that the class map converts to this one


@dataclass(frozen=True, kw_only=True)
class ClassesResult(DatasetOutcome):
    classes: list[ClassCount]  # ordered by task and id
    unknown: list[str]  # old names that match no class yet; the map will apply to future labels with them


def _validate_options(options: ClassesOptions) -> None:
    validate_renames(_parse_renames(options.rename))


@define_command(ClassesOptions, _validate_options)
def classes(lake: LakeLike, options: ClassesOptions) -> ClassesResult:
    """List the classes, after applying the table `map` and each `OLD=NEW` in `rename`.

    A rename applies to existing and future labels, boxes and masks. Stored rows keep their original class names, so
    `undo` can revert it.
    """
    lake, dataset = open_dataset(lake, options.dataset)
    table_pairs = read_class_map(Path(options.map).expanduser()) if options.map else []
    renames = validate_renames(table_pairs + _parse_renames(options.rename))
    settings = {"label_set": options.label_set, "renames": renames}
    with begin_run(lake, "classes", dataset, settings, ("class_maps",)) as run:
        unknown_names = _apply_renames(run, renames, options.label_set) if renames else []
        class_counts = _count_classes(run.get_snapshot(), options.label_set)
        return run.finish(ClassesResult(dataset=dataset, classes=class_counts, unknown=unknown_names))


def _parse_renames(rename: Sequence[str] | Mapping[str, str] | None) -> list[tuple[str, str]]:
    if isinstance(rename, Mapping):
        return list(rename.items())
    return [parse_rename(text) for text in ([rename] if isinstance(rename, str) else rename or ())]


def _count_classes(snapshot: Snapshot, label_set: str) -> list[ClassCount]:
    rows = snapshot.query_frame(
        """
        SELECT task, class_id, label, coalesce(sample_count, 0), coalesce(old_names, []) FROM _classes
        LEFT JOIN (
            SELECT label_set, task, label, count(DISTINCT sample_id) AS sample_count FROM _class_uses GROUP BY ALL
        ) USING (label_set, task, label)
        LEFT JOIN (
            SELECT label_set, becomes AS label, list(_renames.label ORDER BY _renames.label) AS old_names
            FROM _renames WHERE _renames.label <> becomes GROUP BY ALL
        ) USING (label_set, label)
        WHERE live AND label_set = ? ORDER BY task, class_id""",
        label_set,
    )
    return [ClassCount(*row) for row in rows.iter_rows()]


def _apply_renames(run: Run, renames: dict[str, str], label_set: str) -> list[str]:
    """Extend the class map of `label_set` with `renames`. Return the old names that match no class."""
    snapshot = run.get_snapshot()
    old_map = load_class_map(snapshot, label_set)
    query = "SELECT label, stored_as FROM _classes WHERE live AND label_set = ? ORDER BY class_id"
    stored_names = dict(snapshot.query_frame(query, label_set).iter_rows())  # by current name
    renames = {old: new for old, new in renames.items() if old_map.get(old) != new}
    for name in renames:
        if old_map.get(name, name) != name:
            raise SiftlakeError(f"{name!r} is already mapped to {old_map[name]!r}. Undo that run first.")
    # An imported model may predict classes that no label has.
    model_classes = set(snapshot.query_frame("SELECT unnest(classes) FROM models WHERE label_set = ?", label_set)[:, 0])
    unknown_names = [name for name in renames if name not in stored_names and name not in model_classes]
    if unknown_names and len(unknown_names) == len(renames) and not old_map:
        raise SiftlakeError(
            f"There is no class called {format_names(unknown_names)}. The classes are {format_names(stored_names)}."
        )
    # For each resulting class, the stored name whose id it keeps: a merge target's, or else the renamed class's own.
    id_owners: dict[str, str] = {}
    for name in sorted(stored_names, key=lambda name: name in renames):
        id_owners.setdefault(renames.get(name, name), stored_names[name])
    new_map = compose_renames(old_map, renames)
    new_map |= {id_owners[new]: new for new in renames.values() if new in id_owners}
    changes = [(old, new, id_owners.get(new) == old) for old, new in new_map.items() if new in renames.values()]
    if any(old_map.get(old) != new for old, new, _ in changes):
        rows = pl.DataFrame(changes, {"label": pl.String, "becomes": pl.String, "keeper": pl.Boolean}, orient="row")
        run.write("class_maps", rows.with_columns(dataset=pl.lit(snapshot.dataset), label_set=pl.lit(label_set)))
    return unknown_names
