"""The groups that the label check keeps within one fold."""

import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.duplicate_graph import DuplicateGraph
from siftlake.pipelines.splits.grouping import load_grouping


def compute_fold_groups(snapshot: Snapshot, samples: pl.DataFrame, duplicates: DuplicateGraph) -> pl.Series:
    """Return the `group_id` of each row of `samples` and `duplicates`, with blocks of numbered frames subdivided.

    A block can hold every image of one scene. If it were held out whole, the model would never have seen that scene,
    and would flag its correct labels. Duplicates, videos and the values of group columns still stay whole.
    """
    from siftlake.curation.splits import form_groups, get_related_group_limit

    is_large = pl.len().over("group_id") > get_related_group_limit(len(samples))
    if not samples.select(is_large.any()).item():
        return samples["group_id"]
    has_entity = pl.col("id").is_in(load_grouping(snapshot).entities["id"].implode()).any().over("group_id")
    is_in_block = samples.select(is_large & ~has_entity).to_series().to_numpy()
    links = duplicates.links
    subgroups = form_groups(links.filter(is_in_block[links.first] & is_in_block[links.second]), len(samples))
    subgroup_id = pl.format("{}/{}", "group_id", pl.Series(subgroups))
    return samples.select(group_id=pl.when(pl.Series(is_in_block)).then(subgroup_id).otherwise("group_id")).to_series()
