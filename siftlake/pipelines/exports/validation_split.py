"""A validation split for the export formats whose trainers refuse a data set without one."""

import random

from siftlake import defaults
from siftlake.commands.data import ExportOptions
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.curation.split import split
from siftlake.pipelines.models.loading import open_model_dataset

# Proposals that were accepted in bulk are no ground truth, so their groups stay in train.
ACCEPTED_GROUPS_QUERY = """
    SELECT group_id FROM samples SEMI JOIN (FROM _annotated WHERE run IS DISTINCT FROM manual_run) ON id = sample_id"""


def preview_splits(snapshot: Snapshot, options: ExportOptions) -> Snapshot | None:
    """Return the data set with the groups and splits that `split` would assign, or None if it needs none for val.

    The lake is not modified.
    """
    query = "SELECT count(split), count(*) FILTER (split = 'val'), (SELECT count(*) FROM _groups) FROM samples"
    split_count, val_count, grouped_count = snapshot.query_frame(query).row(0)
    if val_count or (split_count and grouped_count):
        return None
    lake, test_fraction = snapshot.lake.for_dry_run(), None if split_count else 0
    assert lake.overlay
    lake.overlay.restrict_history(run.id for run in snapshot.runs)
    split(lake, dataset=snapshot.dataset, test=test_fraction, label_set=options.label_set, progress=options.progress)
    return open_model_dataset(lake, snapshot.dataset, None, None)


def ensure_validation_split(snapshot: Snapshot, items: list[ImageAnnotation], is_preview: bool) -> list[str]:
    """If none of `items` is in val, move a tenth of their training groups there. Return notes for the summary."""
    if not any(item.split == "val" for item in items):
        is_preview = True
        train_items = [item for item in items if (item.split or "train") == "train"]
        group_ids = dict(snapshot.query_frame("SELECT id, group_id FROM samples").iter_rows())
        groups_with_proposals = snapshot.query_frame(ACCEPTED_GROUPS_QUERY)["group_id"]
        groups = sorted({group_ids[item.sample_id] for item in train_items}.difference(groups_with_proposals))
        val_groups = set(random.Random(defaults.SEED).sample(groups, int(defaults.HOLDOUT_FRACTION * len(groups))))
        for item in train_items:
            item.split = "val" if group_ids[item.sample_id] in val_groups else item.split
    splits = [item.split or "train" for item in items]
    notes = []
    if is_preview and "val" in splits:
        counts = ", ".join(f"{splits.count(name):,} {name}" for name in ("train", "val"))
        notes.append(f"No selected sample is in val, so the export has its own split: {counts}. The lake is unchanged.")
    return notes + describe_missing_splits(items)


def describe_missing_splits(items: list[ImageAnnotation]) -> list[str]:
    """Return a note for each of train and val that none of `items` is in."""
    splits = {item.split or "train" for item in items}
    return [
        f"The export has no {name} image, and Ultralytics cannot train without one. Select samples of that split, "
        "or create it with `siftlake split`; add --redraw if your files declare the splits."
        for name in ("train", "val")
        if name not in splits
    ]
