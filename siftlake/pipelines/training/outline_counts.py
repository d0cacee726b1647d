"""The checks and notes of `train` on how many objects have an outline."""

import polars as pl

from siftlake.errors import NotEnoughLabelsError
from siftlake.lake.snapshot import Snapshot
from siftlake.tasks import TASK_SPECS

_OUTLINE_REMEDY = "`siftlake propose --from boxes` suggests outlines"


def require_outlines(snapshot: Snapshot, samples: pl.DataFrame, label_set: str, min_image_count: int) -> None:
    """Raise NotEnoughLabelsError unless `min_image_count` of `samples` have an object with an outline."""
    image_count = _load_objects(snapshot, samples, label_set).filter("has_outline")["id"].n_unique()
    if image_count < min_image_count:
        raise NotEnoughLabelsError(
            f"--task instance needs outlines on at least {min_image_count} training images, and "
            f"{image_count} have any. {_OUTLINE_REMEDY}, and --task detect needs only boxes."
        )


def describe_outlines(
    snapshot: Snapshot, task: str, label_set: str, train_samples: pl.DataFrame, holdout_samples: pl.DataFrame
) -> list[str]:
    """Return notes on outlines that a detector does not use, or on those that an instance segmenter lacks."""
    if not TASK_SPECS[task].has_boxes:
        return []
    has_outline = _load_objects(snapshot, train_samples, label_set)["has_outline"]
    if not TASK_SPECS[task].has_outlines:
        is_mostly_outlined = 2 * has_outline.sum() > len(has_outline)
        note = "The objects have outlines, which `siftlake train --task instance` would learn too."
        return [note] if is_mostly_outlined else []
    notes = []
    if box_count := (~has_outline).sum():
        notes.append(
            f"{box_count:,} of {len(has_outline):,} training objects have no outline, so only their boxes were "
            f"learned. {_OUTLINE_REMEDY}."
        )
    has_outline = _load_objects(snapshot, holdout_samples, label_set)["has_outline"]
    if box_count := (~has_outline).sum():
        notes.append(
            f"{box_count:,} of {len(has_outline):,} val and test objects have no outline, so the mask scores ignore "
            "them. A split without any outline is scored by its boxes."
        )
    return notes


def _load_objects(snapshot: Snapshot, samples: pl.DataFrame, label_set: str) -> pl.DataFrame:
    query = """
        SELECT id, outline IS NOT NULL AS has_outline FROM boxes JOIN counted_samples ON id = sample_id
        WHERE label_set = ? AND NOT iscrowd"""
    return snapshot.query_frame(query, label_set, counted_samples=samples.select("id"))
