"""Assigns groups and splits to new samples, and regroups earlier samples by their subject, lot or recording."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.dataset_scope import load_samples
from siftlake.pipelines.splits.grouping import Grouping


@dataclass(frozen=True)
class SplitRequest:
    grouping: Grouping
    fractions: Mapping[str, float]  # holdout split -> fraction; empty if the user's files declare val or test
    new_ids: pl.Series  # samples that need a group, and a split unless one is declared
    regrouped_ids: pl.Series  # samples that need a group, and keep their split unless that group spans several
    fills_empty_splits: bool
    balances_all_samples: bool = False  # `fractions` refers to all samples, not only the new ones


def find_regrouped_ids(snapshot: Snapshot, grouping: Grouping, new_ids: pl.Series) -> pl.Series:
    """Return the samples of each group that holds only part of an entity, or whose entity spans undeclared splits."""
    if grouping.entities.is_empty():
        return new_ids.clear()
    return snapshot.query_frame(
        """
        WITH assigned AS (
            SELECT id, group_id, c.split, declared FROM samples SEMI JOIN _groups g ON id = g.sample_id
            JOIN _current_splits c ON id = c.sample_id ANTI JOIN _parents p ON id = p.sample_id
            ANTI JOIN new_samples USING (id) WHERE c.split <> 'excluded'
        ), fragmented AS (
            SELECT unnest(list(DISTINCT group_id)) AS group_id FROM assigned JOIN entities USING (id) GROUP BY entity
            HAVING count(DISTINCT group_id) > 1
                OR count(DISTINCT split) > greatest(1, count(DISTINCT split) FILTER (declared))
        )
        SELECT id FROM assigned SEMI JOIN fragmented USING (group_id)""",
        entities=grouping.entities,
        new_samples=new_ids.to_frame("id"),
    )["id"]


def assign_splits(run: Run, request: SplitRequest, label_set: str, seed: int) -> list[str]:
    """Write the groups and splits for `request`, and return notes on how samples were grouped and which ones moved.

    A sample without a vector is omitted, unless none has one. An existing sample that duplicates one in a later split,
    in the order train, val, test, is excluded.
    """
    from siftlake.curation.splits import EXCLUDED_SPLIT, assign_group_splits
    from siftlake.pipelines.datasets.duplicate_graph import load_duplicate_graph
    from siftlake.pipelines.splits.frame_order import find_blocks

    samples, duplicates = load_duplicate_graph(run.get_snapshot(), load_samples(run.get_snapshot(), label_set))
    samples = _load_assignment_state(
        run.get_snapshot(), samples.select("id", "path", "group_id", "synthetic"), request, label_set
    )
    leaders, priorities = find_blocks(samples, duplicates, seed)
    row_indices = np.arange(len(samples))
    entities = samples["entity"].fill_null(-1).to_numpy()
    is_regrouping = request.balances_all_samples or len(request.regrouped_ids) > 0
    groups, splits = assign_group_splits(
        samples["id"].to_list(),
        samples.select(pl.when(~pl.col("is_new")).then("group_id")).to_series().to_list(),
        samples["split"].to_list(),
        samples["stratum"].to_list(),
        duplicates.links.add_group_links(np.where(entities < 0, -1 - row_indices, entities)).add_group_links(leaders),
        fractions=request.fractions,
        fill_empty_splits=request.fills_empty_splits or bool(request.grouping.columns),
        seed=seed,
        previous_splits=samples["previous_split"].to_list() if is_regrouping else None,
        priorities=priorities,
    )
    rows = samples.with_columns(sample_id="id", group_id=pl.Series(groups), split=pl.Series(splits, dtype=pl.String))
    splits_in_use = rows.select(pl.when(~pl.col("is_unusable")).then("split")).to_series()
    is_leak = pl.lit(pl.Series(duplicates.find_leaks(splits_in_use))) & pl.col("declared_split").is_null()
    rows = rows.with_columns(split=pl.when(is_leak).then(pl.lit(EXCLUDED_SPLIT)).otherwise("split"), declared=False)
    is_first_assignment = pl.col("is_new") & pl.col("previous_split").is_null()
    has_moved = pl.col("split").ne_missing(pl.col("stored_split"))
    changed = rows.filter(pl.col("declared_split").is_null() & (is_first_assignment | has_moved))
    run.write("groups", rows.filter("is_new"))
    run.write("splits", changed)
    notes = request.grouping.build_notes() if rows["is_new"].any() else []
    is_in_block = np.bincount(leaders)[leaders] > 1
    if frame_count := int(is_in_block[rows["is_new"].to_numpy()].sum()):
        notes.append(
            f"{frame_count:,} numbered files look like consecutive frames, and are split by contiguous blocks."
        )
    if moved_count := changed["previous_split"].count():
        notes.append(
            f"{moved_count:,} samples moved to another split, to keep their group whole. "
            "Train any earlier model again: it may have seen the new val and test."
        )
    return notes


def _load_assignment_state(
    snapshot: Snapshot, samples: pl.DataFrame, request: SplitRequest, label_set: str
) -> pl.DataFrame:
    """Add each sample's `entity`, its rarest class as `stratum`, and the `split` that is fixed in advance.

    An unusable sample is assigned like any other, so that it has a split to return to.
    """
    stored = snapshot.query_frame(
        """
        WITH uses AS (
            SELECT DISTINCT sample_id, label FROM _class_uses ANTI JOIN _parents USING (sample_id) WHERE label_set = ?
        ), rarest AS (
            SELECT sample_id, arg_min(label, (size, label)) AS stratum
            FROM (SELECT *, count(*) OVER (PARTITION BY label) AS size FROM uses) GROUP BY sample_id
        )
        SELECT id, held_out, stratum, if(declared, split, NULL) AS declared_split, split AS stored_split,
               id IN (FROM _unusable) AS is_unusable
        FROM _group_keys LEFT JOIN rarest r ON id = r.sample_id LEFT JOIN _current_splits c ON id = c.sample_id""",
        label_set,
    )
    for columns in (stored, request.grouping.entities):
        samples = samples.join(columns, on="id", how="left", maintain_order="left")
    is_regrouped = pl.col("id").is_in(request.regrouped_ids.implode())
    is_new = pl.col("id").is_in(request.new_ids.implode()) | is_regrouped
    forced_split = pl.when("synthetic").then(pl.lit("train")).when("held_out").then(pl.lit("test"))
    split = pl.when(is_new).then(pl.coalesce("declared_split", forced_split)).otherwise("stored_split")
    return samples.with_columns(
        is_new=is_new,
        split=split,
        previous_split=pl.when(is_regrouped).then("stored_split"),
        entity=pl.when(split.ne_missing("excluded")).then("entity"),  # an excluded sample does not exclude its entity
        may_be_frame=pl.col("entity").is_null() & ~pl.col("synthetic") & (not request.grouping.is_disabled),
    )
