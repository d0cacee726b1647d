"""Keeps each class in train and val when its labels arrive after the split, or its groups are large."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from siftlake.errors import format_names
from siftlake.lake.runs import RunRecord
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.splits.plan import load_split_fractions

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A proposal that was accepted in bulk does not count, because val and test ignore it.
_CLASS_SAMPLES_SQL = """
    SELECT group_id, split, label FROM samples JOIN (
        SELECT DISTINCT sample_id, label FROM _class_uses
        ANTI JOIN (FROM _annotated WHERE manual_run IS NULL) USING (sample_id, label_set, task) WHERE label_set = ?
    ) ON id = sample_id
    WHERE split IN ('train', 'val', 'test') AND NOT synthetic"""
_OTHER_CLASS_SAMPLES_SQL = """
    SELECT group_id, split, to_json([label_set, label])::VARCHAR AS label FROM samples
    JOIN (SELECT DISTINCT sample_id, label_set, label FROM _class_uses WHERE label_set <> ?) ON id = sample_id
    WHERE split IN ('train', 'val', 'test') AND NOT synthetic"""


def cover_missing_classes(run: Run, label_set: str, seed: int) -> list[str]:
    """Move groups into a split that lacks one of their classes, and return a note for each such split.

    Groups that `run` assigned can always move. Earlier groups move only to train or val, only before the first model,
    and not out of train once an encoder is pretrained on it, or if `select` asked for one of their class labels: those
    are the most valuable in train, and would bias val. Groups with a declared or held-out sample never move.
    """
    dataset_runs = (record for record in run.history if record.affects_dataset(run.record.dataset))
    training_commands = {record.verb for record in dataset_runs if _has_fitted(record)}
    has_model = bool(training_commands - {"pretrain"})
    if has_model and not run.written_row_counts["splits"]:
        return []
    snapshot = run.get_snapshot()
    if not (fractions := load_split_fractions(snapshot)):
        return []
    fractions = {"train": 1 - sum(fractions.values()), "val": fractions["val"], "test": fractions["test"]}
    sizes = snapshot.query_frame(
        f"SELECT split, label, count(*) AS size FROM ({_CLASS_SAMPLES_SQL}) GROUP BY ALL", label_set
    )
    destinations = fractions if run.written_row_counts["splits"] else ("train", "val")
    if not any(_find_missing_classes(sizes, split, fractions[split]) for split in destinations):
        return []
    from siftlake.curation.class_coverage import SPLIT_NAMES, cover_classes

    members = snapshot.query_frame(
        """
        SELECT id AS sample_id, group_id, c.split, c.run = ? AS is_new, declared OR held_out AS is_fixed,
               id IN (SELECT sample_id FROM _last_picks SEMI JOIN _labels USING (sample_id, label_set)) AS is_picked
        FROM samples JOIN _current_splits c ON id = sample_id JOIN _group_keys USING (id)
        WHERE c.split IN ('train', 'val', 'test') AND NOT synthetic""",
        run.record.id,
    )
    is_free = ~pl.col("is_fixed").any() & (pl.col("split").n_unique() == 1)
    groups = members.group_by("group_id", "split").agg(pl.col("is_new").all(), pl.col("is_picked").any())
    groups = groups.join(members.group_by("group_id").agg(is_free=is_free), on="group_id").sort("group_id", "split")
    class_samples = snapshot.query_frame(_CLASS_SAMPLES_SQL, label_set)
    counts = _count_by_group(class_samples, groups)
    other_counts = _count_by_group(snapshot.query_frame(_OTHER_CLASS_SAMPLES_SQL, label_set), groups)
    can_leave_train = ~pl.col("is_picked") & ("pretrain" not in training_commands)
    can_move_existing = pl.lit(not has_model) & ((pl.col("split") != "train") | can_leave_train)
    is_movable = {
        code: groups.select(pl.col("is_free") & (pl.col("is_new") | (can_move_existing & (split != "test"))))
        .to_series()
        .to_numpy()
        for code, split in enumerate(SPLIT_NAMES)
    }
    old_codes = groups["split"].replace_strict(SPLIT_NAMES, range(len(SPLIT_NAMES))).to_numpy()
    new_codes = cover_classes(counts, other_counts, old_codes, dict(enumerate(fractions.values())), is_movable, seed)
    moved = groups.select("group_id", "is_new", split=pl.Series(SPLIT_NAMES)[new_codes]).filter(new_codes != old_codes)
    rows = members.select("sample_id", "group_id").join(moved, on="group_id")
    run.write("splits", rows.with_columns(declared=False))
    moved_labels = class_samples.select("group_id", "label").join(moved.filter(~pl.col("is_new")), on="group_id")
    notes = []
    for split in ("train", "val"):
        missing_classes = _find_missing_classes(sizes, split, fractions[split])
        if added_classes := sorted(missing_classes & set(moved_labels.filter(split=split)["label"])):
            moved_count = len(rows.filter(split=split, is_new=False))
            notes.append(f"{moved_count:,} samples moved to {split}, which had no {format_names(added_classes)}.")
    return notes


def _count_by_group(class_samples: pl.DataFrame, groups: pl.DataFrame) -> "csr_array":
    """Return the number of `class_samples` for each row of `groups` and each label, (groups, classes)."""
    from scipy.sparse import csr_array

    entries = class_samples.join(groups.with_row_index("row"), on=["group_id", "split"])
    labels = encode_categories(entries["label"])
    shape = (len(groups), labels.max(initial=0) + 1)
    return csr_array((np.ones(len(entries), np.int64), (entries["row"].to_numpy(), labels)), shape)


def _has_fitted(record: RunRecord) -> bool:
    has_encoder = record.verb == "pretrain" and "judge" not in record.settings
    return record.status == "done" and (bool(record.outputs.get("models")) or has_encoder)


def _find_missing_classes(sizes: pl.DataFrame, split: str, fraction: float) -> set[str]:
    """Return the classes that `split` lacks although its `fraction` of them is more than half a sample."""
    classes = sizes.group_by("label").agg(pl.col("size").sum(), is_present=(pl.col("split") == split).any())
    return set(classes.filter(~pl.col("is_present") & (pl.col("size") * fraction > 0.5))["label"])
