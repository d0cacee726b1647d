"""The shortcut key and the colour of each class. The defaults follow the class ids, so they never change either."""

import re
from dataclasses import dataclass, replace

import polars as pl

from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.mask_conversion import plan_rasterisation
from siftlake.formats.annotations.schema import ClassInfo
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.lake.views.fragments import select_latest
from siftlake.lake.writing import DatasetOutcome, Run, begin_run
from siftlake.media.mask import get_class_colour
from siftlake.pipelines.datasets.annotation_loading import declare_classes, load_class_map, load_classes
from siftlake.pipelines.labels.annotate import resolve_class_spellings
from siftlake.tasks import SEGMENT, get_task_spec

# In the order of their default assignment. The dashboard's tools use the other letters.
CLASS_KEYS = tuple(
    f"{modifier}{key}" for keys in ("1234567890", "qwryigjkzm") for modifier in ("", "shift+") for key in keys
)
NO_KEY = ""
BACKGROUND_COLOUR = 0x808080  # until a mask uses that class
STYLES_QUERY = f"""
    SELECT task, c.label, stored_as, live, class_id, class_index, s.key, s.colour AS stored_colour,
           c.colour AS declared_colour
    FROM _classes c
    LEFT JOIN (
        SELECT dataset, label_set, task, label AS stored_as, key, colour
        FROM {select_latest("class_styles", "dataset, label_set, task, label")}
    ) s USING (dataset, label_set, task, stored_as)
    WHERE label_set = ? ORDER BY class_index"""


@dataclass(frozen=True)
class ClassStyle:
    task: str
    name: str  # after the class map
    key: str  # one of CLASS_KEYS that no other class of the task has, or NO_KEY
    colour: str  # as #rrggbb; a name has the same colour in every task


def resolve_class_styles(rows: pl.DataFrame) -> list[ClassStyle]:
    """Return the styles of the live classes in `rows`, a result of STYLES_QUERY, ordered by task and class id.

    The mask classes always include the class of unpainted pixels, which is first.
    """
    colours: dict[str, int] = {}
    for row in rows.sort(pl.col("stored_colour").is_null(), "class_index").iter_rows(named=True):
        candidates = row["stored_colour"], row["declared_colour"], get_class_colour(row["class_index"])
        colours.setdefault(row["label"], next(colour for colour in candidates if colour is not None))
    styles = []
    for task in sorted({*rows["task"], SEGMENT}):
        task_rows = rows.filter(task=task).sort("class_id")
        classes = task_rows.filter("live").select("label", "class_id", "key").rows()
        if task == SEGMENT:
            background = plan_rasterisation([ClassInfo(SEGMENT, name) for name, *_ in classes])[1].background_class
            if all(name != background for name, *_ in classes):
                classes.append((background, 0, None))
        keys = _assign_keys(classes)
        names = sorted(keys, key=lambda name: name != background) if task == SEGMENT else list(keys)
        styles += [
            ClassStyle(task, name, keys[name], format_colour(colours.get(name, BACKGROUND_COLOUR))) for name in names
        ]
    return styles


def format_colour(colour: int) -> str:
    return f"#{colour:06x}"


def set_class_style(
    lake: Lake, dataset: str, label_set: str, task: str, name: str, key: str | None, colour: str | None, *, add: bool
) -> DatasetOutcome:
    """Store the `key` and `colour` of the class `name`. None keeps the current value.

    With `add`, the class is declared unless it exists, and takes `key` only if that is free. Otherwise the class must
    exist, and it swaps keys with the class that has `key`.
    """
    get_task_spec(task)
    if key not in (None, NO_KEY, *CLASS_KEYS):
        raise SiftlakeError(f"{key!r} is not a class key. The class keys are {', '.join(CLASS_KEYS)}.")
    if colour is not None and not re.fullmatch("#[0-9a-f]{6}", colour):
        raise SiftlakeError(f"A colour must have the form #rrggbb, not {colour!r}.")
    settings = {"label_set": label_set, "task": task, "class": name, "key": key, "colour": colour, "add": add}
    with begin_run(lake, "classes", dataset, settings, ("class_styles",)) as run:
        snapshot = run.get_snapshot()
        name = resolve_class_spellings(snapshot, [name], label_set)[name]
        name = load_class_map(snapshot, label_set).get(name, name)
        styles = _load_styles(snapshot, label_set)
        target = next((style for style in styles if (style.task, style.name) == (task, name)), None)
        if not (add or target):
            raise SiftlakeError(f"The label set {label_set!r} has no class {name!r}.")
        if not (add and target):
            _declare_class(run, task, name, label_set)
            if not target:
                used_keys = {style.key for style in styles if style.task == task}
                key = next((free for free in (key, *CLASS_KEYS) if free and free not in used_keys), NO_KEY)
                colour = next((style.colour for style in styles if style.name == name), colour)
                default = next(
                    s for s in _load_styles(run.get_snapshot(), label_set) if (s.task, s.name) == (task, name)
                )
                target = replace(default, key=key)
                styles.append(target)
            _write_styles(run, _edit_styles(styles, target, key, colour), label_set)
        return run.finish(DatasetOutcome(dataset=dataset))


def _load_styles(snapshot: Snapshot, label_set: str) -> list[ClassStyle]:
    return resolve_class_styles(snapshot.query_frame(STYLES_QUERY, label_set))


def _assign_keys(classes: list[tuple[str, int, str | None]]) -> dict[str, str]:
    """Return the key of each (name, class id, stored key). The default is the first free key from the class id on."""
    stored_owners = {key: name for name, _, key in reversed(classes) if key}
    used_keys = set(stored_owners)
    keys = {}
    for name, class_id, key in classes:
        if key is None or (key and stored_owners[key] != name):
            key = next((candidate for candidate in CLASS_KEYS[class_id:] if candidate not in used_keys), NO_KEY)
        keys[name] = key
        used_keys.add(key)
    return keys


def _declare_class(run: Run, task: str, name: str, label_set: str) -> None:
    """Declare the class `name` unless it exists. The first mask class is declared after the background class."""
    existing = [entry for entry in load_classes(run.get_snapshot(), label_set) if entry.task == task]
    if any(entry.label == name for entry in existing):
        return
    new_classes = [ClassInfo(task, name)]
    if task == SEGMENT:
        planned_classes, _ = plan_rasterisation([*existing, *new_classes])
        new_classes = [entry for entry in planned_classes if entry.label == name or not existing]
    declare_classes(run, new_classes, label_set)


def _edit_styles(styles: list[ClassStyle], target: ClassStyle, key: str | None, colour: str | None) -> list[ClassStyle]:
    def edit_style(style: ClassStyle) -> ClassStyle:
        if key is not None and style == target:
            style = replace(style, key=key)
        elif key and (style.task, style.key) == (target.task, key):
            style = replace(style, key=target.key)
        return replace(style, colour=colour) if colour and style.name == target.name else style

    return list(map(edit_style, styles))


def _write_styles(run: Run, styles: list[ClassStyle], label_set: str) -> None:
    """Store every style that differs from its stored row, so that the edit cannot shift another class's default."""
    rows = pl.DataFrame(
        [(style.task, style.name, style.key, int(style.colour[1:], 16)) for style in styles],
        {"task": pl.String, "label": pl.String, "key": pl.String, "stored_colour": pl.Int64},
        orient="row",
    )
    stored = run.get_snapshot().query_frame(STYLES_QUERY, label_set)
    rows = rows.join(stored, on=rows.columns, how="anti").join(
        stored.select("task", "label", "stored_as"), on=["task", "label"]
    )
    scope = {"dataset": pl.lit(run.record.dataset), "label_set": pl.lit(label_set)}
    run.write("class_styles", rows.select("task", "key", label="stored_as", colour="stored_colour", **scope))
