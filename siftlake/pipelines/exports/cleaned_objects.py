"""Applies the verdicts of `clean` on boxes and mask regions to an export."""

from collections import Counter
from typing import NamedTuple

import polars as pl

from siftlake.commands.data import ExportOptions
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.formats.export_formats import FORMATS
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.object_corrections import apply_verdicts, load_object_verdicts
from siftlake.tasks import DETECT, TASK_SPECS


class CleanedItems(NamedTuple):
    items: list[ImageAnnotation]
    excluded: dict[str, int]  # as in ExportResult
    lost: Counter[str]


def clean_exported_objects(
    snapshot: Snapshot, items: list[ImageAnnotation], options: ExportOptions, can_omit: bool
) -> CleanedItems:
    """Correct the objects of `items` in place, and mark the withheld boxes as crowd boxes.

    If the format cannot mark a withheld object, its image is omitted; without `can_omit` it is left unchanged.
    Labelling tools and Parquet get the annotators' objects.
    """
    export_format = FORMATS[options.format]
    is_verbatim = options.include_excluded or options.format == "parquet" or export_format.is_labelling_tool
    verdicts = load_object_verdicts(snapshot, options.label_set)
    if is_verbatim or verdicts.is_empty() or not any(TASK_SPECS[task].is_spatial for task in export_format.tasks):
        return CleanedItems(items, {}, Counter())
    verdicts = verdicts.filter(pl.col("sample_id").is_in([item.sample_id for item in items]))
    is_ignored = (pl.col("action") == "withhold") & (pl.col("kind") != "duplicate_box")
    is_unmarkable = is_ignored & ~((pl.col("task") == DETECT) & ("iscrowd" in export_format.preserved_features))
    omitted_ids = set(verdicts.filter(is_unmarkable)["sample_id"] if can_omit else ())
    items = [item for item in items if item.sample_id not in omitted_ids]
    if not items:
        raise SiftlakeError("Every selected sample has an object that `clean` withholds. Pass --include-excluded.")
    verdicts = verdicts.remove(pl.col("sample_id").is_in(omitted_ids))
    apply_verdicts(items, verdicts.remove(is_unmarkable))
    conditions = {
        "objects are `clean`'s corrections, and are not marked as such": ~is_ignored,
        "objects that `clean` withholds were written as crowd regions": is_ignored & ~is_unmarkable,
        "objects that `clean` withholds are included, and are not marked": is_unmarkable,
    }
    lost = Counter({description: len(verdicts.filter(condition)) for description, condition in conditions.items()})
    return CleanedItems(items, {"withheld_object": len(omitted_ids)} if omitted_ids else {}, lost)
