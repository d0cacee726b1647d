"""Comparing a new encoder with a data set's active one on val labels, and activating it if it is better."""

from dataclasses import dataclass

import polars as pl

from siftlake import defaults
from siftlake.arrays import Mask
from siftlake.lake.queries import require_active_encoder
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.embedding_pool import load_pool, require_pool
from siftlake.pipelines.datasets.embedding_store import activate_encoder, compute_embeddings, find_unembedded_images
from siftlake.pipelines.models.exposure import exclude_exposed, find_exposed_held_out
from siftlake.pipelines.models.fitted_images import load_encoder_images, merge_images
from siftlake.pipelines.training.linear_probe import TRAINING_LABEL
from siftlake.progress import Progress
from siftlake.ssl.precision import Engine
from siftlake.training.encoder_comparison import EncoderComparison, compare_encoders

MIN_VAL_LABELS = 20
MAX_LABELS_PER_SPLIT = 4000
IS_VAL = pl.col("split") == "val"


@dataclass(frozen=True)
class EncoderTrial:
    """The outcome of comparing a new encoder with the active one on one data set."""

    against: str  # the key of the encoder that was active
    proof: EncoderComparison | None  # the scores of both encoders; None without enough labels
    activated: bool  # whether the new encoder became the active one
    exposed: int = 0  # val samples that were excluded, as an encoder or its probe was fitted on their group
    replaces_leaky_encoder: bool = False  # activated without a win, as the active one was fitted on held-out groups


def select_comparison_samples(samples: pl.DataFrame, seed: int, max_per_split: int = MAX_LABELS_PER_SPLIT) -> Mask:
    """Return a mask over `samples` of the labelled train and val rows that an encoder is scored with.

    `samples` has the column `trainable`. Up to `max_per_split` rows of each split are drawn round-robin from the
    classes. The mask is all False with fewer than two classes or MIN_VAL_LABELS val rows.
    """
    classes = samples.filter(TRAINING_LABEL)["label"].unique()
    eligible = samples.filter(
        TRAINING_LABEL | (IS_VAL & ~pl.col("synthetic")), pl.col("label").is_in(classes.implode())
    )
    rank = pl.int_range(pl.len())
    interleaved = eligible.sample(fraction=1, shuffle=True, seed=seed).sort(rank.over("split", "label"))
    selected = interleaved.filter(rank.over("split") < max_per_split)
    has_enough_labels = len(classes) > 1 and len(selected.filter(IS_VAL)) >= MIN_VAL_LABELS
    return (samples["id"].is_in(selected["id"].implode()) & has_enough_labels).to_numpy()


def run_encoder_trial(
    run: Run, dataset: str, samples: pl.DataFrame, engine: Engine, name: str, seed: int, progress: Progress
) -> EncoderTrial:
    """Compare the encoder `engine`, called `name`, with the active one of `dataset`, and activate it if it wins.

    It is also activated if it is not significantly worse and only the active one was fitted on held-out groups.
    `samples` are those of `dataset`, with the column `trainable`.
    """
    snapshot = run.get_snapshot(dataset)
    key = engine.spec.key
    active_key = require_active_encoder(snapshot).key
    unembedded = find_unembedded_images(snapshot, key)
    # An encoder from this run is fitted on no held-out group, apart from those of its initial weights.
    weight_sources = [key, name]
    if not run.record.settings.get("scratch", True):
        weight_sources.append(run.record.settings["backbone"])
    unexposed = exclude_exposed(snapshot, samples, TRAINING_LABEL, active_key, *weight_sources)
    exposed_count = _count_val_labels(samples) - _count_val_labels(unexposed)
    removes_leak = _is_leaky(snapshot, [active_key]) and not _is_leaky(snapshot, weight_sources)

    compared_samples = unexposed.filter(select_comparison_samples(unexposed, seed))
    is_compared = pl.col("content_hash").is_in(compared_samples["content_hash"].implode())
    if len(compared_samples):
        compute_embeddings(run, engine, unembedded.filter(is_compared), defaults.PRECISION, progress)
    comparison = _compare_with_active(run.get_snapshot(dataset), compared_samples, key, seed, progress)
    has_won = bool(comparison and comparison.won)
    is_significantly_worse = bool(comparison and comparison.high < 0)
    replaces_leaky_encoder = removes_leak and not has_won and not is_significantly_worse
    is_activated = has_won or replaces_leaky_encoder
    if is_activated:
        remaining = compute_embeddings(run, engine, unembedded.filter(~is_compared), defaults.PRECISION, progress)
        activate_encoder(run, dataset, key, name, remaining.skipped)
    return EncoderTrial(active_key, comparison, is_activated, exposed_count, replaces_leaky_encoder)


def _count_val_labels(samples: pl.DataFrame) -> int:
    return samples.filter(IS_VAL)["label"].count()


def _is_leaky(snapshot: Snapshot, encoders: list[str]) -> bool:
    """Return whether any of `encoders` was fitted on a group that is now in val or test."""
    fitted_images = merge_images(load_encoder_images(snapshot, encoder) for encoder in encoders)
    return not find_exposed_held_out(snapshot, fitted_images).is_empty()


def _compare_with_active(
    snapshot: Snapshot, samples: pl.DataFrame, key: str, seed: int, progress: Progress
) -> EncoderComparison | None:
    new_pool = load_pool(snapshot, samples, key)
    if new_pool is None:
        return None
    is_selected = select_comparison_samples(new_pool.samples, seed)
    if not is_selected.any():
        return None
    progress("Comparing the encoders", 0, 0)
    new_pool = new_pool.filter(is_selected)
    active_pool = require_pool(snapshot, new_pool.samples)
    return compare_encoders(
        active_pool.vectors,
        new_pool.vectors,
        encode_categories(new_pool.samples["label"]),
        encode_categories(new_pool.samples["group_id"]),
        new_pool.compute_mask(IS_VAL),
        seed,
    )
