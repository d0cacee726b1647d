"""Selects the unlabelled samples of a round: from train by a strategy, and a few from val and test at random."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from siftlake.active.context import CandidateSet, ModelPredictions, Pick, SelectionContext
from siftlake.active.holdout_schedule import TARGET_HOLDOUT_SIZE, VAL_PRIORITY_LABELS, count_holdout_picks
from siftlake.active.strategies import STRATEGIES, select_batch
from siftlake.active.strategies.baselines import select_random
from siftlake.active.strategies.rare_class import select_rare_classes
from siftlake.commands.active import SelectOptions
from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.active.class_predictions import predict_pool_classes
from siftlake.pipelines.active.selection_context import (
    attach_predictions,
    attach_tag_predictions,
    find_pool_scenes,
    load_imported_suggestions,
)
from siftlake.pipelines.active.tag_predictions import suggest_tags
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS
from siftlake.pipelines.datasets.duplicate_graph import load_training_pool
from siftlake.tasks import CLASSIFY, TAG


def select_samples(snapshot: Snapshot, samples: pl.DataFrame, count: int, options: SelectOptions) -> pl.DataFrame:
    """Select up to `count` of the `samples` that have `is_candidate` set and `is_covered` unset.

    Returns `id` and `reason`, best first. If a probe or an imported model suggests one, also `label` and `confidence`.
    """
    pool, duplicates = load_training_pool(snapshot, samples)
    is_covered = pool.compute_mask(pl.col("is_covered"))
    is_trainable = pool.compute_mask(pl.col("trainable"))
    full_context = SelectionContext(
        pool.vectors,
        is_covered,
        pool.compute_mask(pl.col("is_candidate")),
        duplicates.links.get_duplicates().find_components(len(is_covered)),
    )
    train_context = replace(
        full_context,
        covered=is_covered & is_trainable,
        candidates=CandidateSet(full_context).mask & is_trainable,
        scenes=find_pool_scenes(snapshot, pool),
    )
    attach = attach_tag_predictions if options.task == TAG else attach_predictions
    train_context = attach(train_context, snapshot, pool, options)
    strategy = STRATEGIES[options.strategy]
    if options.find:
        target_classes = _get_class_indices(options.find, train_context.predictions)
        strategy = partial(select_rare_classes, target_classes=target_classes)

    covered_count = int(is_covered.sum())
    seed = options.seed + covered_count
    has_class_labels = options.task in (None, CLASSIFY) and not samples["annotated"].any()
    count_holdout = partial(count_holdout_picks, has_class_labels=has_class_labels)
    holdout_quota = count_holdout(covered_count + count) - count_holdout(covered_count)
    holdout_picks = _sample_holdout_picks(full_context, pool.samples["split"], count, seed)
    holdout_count = sum(label_count < TARGET_HOLDOUT_SIZE for label_count, _ in holdout_picks[:holdout_quota])
    picks = select_batch(strategy, train_context, count - holdout_count, seed)
    picks += [pick for _, pick in holdout_picks[: count - len(picks)]]
    table = _build_pick_table(pool.samples, picks, train_context.predictions)
    imported = load_imported_suggestions(snapshot, table.filter("trainable")["id"], options)
    if len(imported):  # they replace the probe's
        table = pl.concat([table, imported.clear()], how="diagonal_relaxed").update(imported, on="id")
    return table.drop("trainable")


def suggest_labels(
    snapshot: Snapshot, samples: pl.DataFrame, sample_ids: pl.Series, options: SelectOptions
) -> pl.DataFrame:
    """Return `sample_id`, `label` and `confidence` for the training samples among `sample_ids`.

    The result is empty if `samples` have no embeddings, or if nothing can predict their classes.
    """
    if snapshot.query_frame("FROM encoders").is_empty():
        return pl.DataFrame()
    pool, _ = load_training_pool(snapshot, samples)
    is_requested = pool.compute_mask(pl.col("trainable") & pl.col("id").is_in(sample_ids.implode()))
    imported = load_imported_suggestions(snapshot, pool.samples.filter(is_requested)["id"], options)
    if len(imported):
        return imported.rename({"id": "sample_id"})
    if not is_requested.any() or not (
        predicted := predict_pool_classes(snapshot, pool, options.label_set, options.seed)
    ):
        return pl.DataFrame()
    classes, probabilities = pl.Series(predicted[0]), predicted[1][is_requested]
    return pool.samples.filter(is_requested).select(
        sample_id="id", label=classes[probabilities.argmax(axis=1)], confidence=pl.Series(probabilities.max(axis=1))
    )


def _build_pick_table(samples: pl.DataFrame, picks: list[Pick], predictions: ModelPredictions | None) -> pl.DataFrame:
    """Only training samples get a suggested label, since a suggestion would bias the labels of val and test."""
    rows = [pick.row for pick in picks]
    reasons = pl.Series([pick.reason for pick in picks], dtype=pl.String)
    table = samples[rows].select("id", "trainable", reason=reasons)
    if predictions and predictions.probabilities is not None:
        probabilities = predictions.probabilities[rows]
        labels, confidences = (
            pl.Series(predictions.classes)[probabilities.argmax(axis=1)],
            pl.Series(probabilities.max(axis=1)),
        )
        if predictions.thresholds is not None:
            labels, confidences = suggest_tags(predictions, rows)
        table = table.with_columns(
            label=pl.when("trainable").then(labels), confidence=pl.when("trainable").then(confidences)
        )
    return table


def _get_class_indices(class_names: Sequence[str], predictions: ModelPredictions | None) -> list[int]:
    known_names = predictions.classes if predictions and predictions.probabilities is not None else []
    if unknown_names := [name for name in class_names if name not in known_names]:
        known_hint = f"These have one: {format_names(known_names)}. " if known_names else ""
        raise SiftlakeError(
            f"To find more of {format_names(unknown_names)}, it and one other class need a label in the training "
            f"split. {known_hint}`siftlake search IMAGE` finds images similar to an example."
        )
    return sorted({known_names.index(name) for name in class_names})


def _sample_holdout_picks(
    context: SelectionContext, splits: pl.Series, count: int, seed: int
) -> list[tuple[int, Pick]]:
    """Return random picks from val and test, each with its split's label count before it, the most needed first."""
    split_masks = {split: (splits == split).fill_null(False).to_numpy() for split in HOLDOUT_SPLITS}
    holdout_context = replace(context, candidates=context.candidates & np.any(list(split_masks.values()), axis=0))
    label_counts = {split: int((mask & context.covered).sum()) for split, mask in split_masks.items()}
    counted_picks = []
    for row, _ in select_batch(select_random, holdout_context, 4 * count, seed):
        split = splits[row]
        reason = f"drawn at random from the {split} reserve, to score the model fairly"
        counted_picks.append((label_counts[split], Pick(row, reason)))
        label_counts[split] += 1

    def get_priority(entry: tuple[int, Pick]) -> tuple[bool, int, bool]:
        is_test = splits[entry[1].row] == "test"
        return is_test or entry[0] >= VAL_PRIORITY_LABELS, entry[0], is_test

    return sorted(counted_picks, key=get_priority)
