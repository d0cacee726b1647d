"""Training with several fractions of the synthetic samples, and scoring each on held-out real samples."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

from siftlake.arrays import FOLD_COUNT, Floats, Ints
from siftlake.budget import load_or_compute_json
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.training.head_retraining import create_head_retrainer
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.progress import Progress, track_progress
from siftlake.synthetic.mixing_ratios import (
    CROSS_VALIDATION_REPEATS,
    MIXING_RATIOS,
    MixingRatioScore,
    cross_validate_ratios,
    generate_folds,
    sample_mean_gains,
    summarise_ratios,
)
from siftlake.tasks import TASK_SPECS
from siftlake.training.metrics.base import BOOTSTRAP_RESAMPLE_COUNT
from siftlake.training.metrics.classification import bootstrap_macro_f1

# Limits on the real samples: for a linear probe, then for a detection or segmentation head.
MAX_SAMPLES_PER_CLASS = 1000
MAX_TRAIN_IMAGES = 300
MAX_VAL_IMAGES = 100
SEED_COUNT = 3
PROGRESS_STEP = "Evaluating mixing ratios"


@dataclass(frozen=True)
class SyntheticCandidates:
    pool: EmbeddingPool  # with `label` or `classes`, like the samples of TrainingData
    inclusion_thresholds: Floats  # the smallest mixing ratio that includes each sample
    source_ids: Sequence[Sequence[str]]  # the samples that each was generated from
    train_only_ids: Sequence[str] = ()  # real samples that the generator was trained on with their labels


def evaluate_mixing_ratios(
    run: Run,
    data: TrainingData,
    candidates: SyntheticCandidates,
    device: str,
    checkpoint_directory: Path,
    progress: Progress,
) -> list[MixingRatioScore]:
    """Return a score for each mixing ratio, or none if no real sample can be held out. The test split is not used."""
    real_samples = data.train_samples.filter(~pl.col("synthetic"))
    real_samples = real_samples.sample(fraction=1, shuffle=True, seed=run.record.seed)
    if TASK_SPECS[data.task].has_class_label:
        real_samples = real_samples.filter(pl.int_range(pl.len()).over("label") < MAX_SAMPLES_PER_CLASS)
        train_pool = data.pool.select_samples(real_samples)
        return _evaluate_with_probes(data, train_pool, candidates, run.record.seed or 0, progress)
    train_samples = real_samples.head(MAX_TRAIN_IMAGES)
    return _evaluate_with_heads(run, data, train_samples, candidates, device, checkpoint_directory, progress)


def _evaluate_with_probes(
    data: TrainingData, train_pool: EmbeddingPool, candidates: SyntheticCandidates, seed: int, progress: Progress
) -> list[MixingRatioScore]:
    """Cross-validate over the real training samples, since val has too few of a rare class. Val is scored too."""
    from siftlake.training.trainers.long_tail import fit_long_tail_probe

    val_pool = data.pool.select_samples(data.val_samples.filter(pl.col("label").is_in(data.classes)))
    pools = (train_pool, val_pool, candidates.pool)
    labels = encode_categories(pl.concat([pool.samples["label"] for pool in pools]))
    embeddings = np.concatenate([pool.vectors for pool in pools])
    groups = encode_categories(pl.concat([train_pool.samples["group_id"], val_pool.samples["group_id"]]))
    class_count = int(labels.max()) + 1
    train_count = len(train_pool.vectors)
    train_labels, train_groups = labels[:train_count], groups[:train_count]
    is_synthetic = np.arange(len(labels)) >= len(groups)

    def fit_and_predict(train_rows: Ints, test_rows: Ints) -> Ints:
        probe = fit_long_tail_probe(embeddings[train_rows], labels[train_rows], is_synthetic[train_rows], class_count)
        return np.asarray(probe.predict_probabilities(embeddings[test_rows]).argmax(axis=1))

    row_by_id = {sample_id: row for row, sample_id in enumerate(train_pool.samples["id"])}
    source_rows = [
        np.array([row_by_id[source_id] for source_id in source_ids if source_id in row_by_id], int)
        for source_ids in candidates.source_ids
    ]
    train_only = train_pool.compute_mask(pl.col("id").is_in(list(candidates.train_only_ids)))
    folds = generate_folds(train_labels, train_groups, train_only, source_rows, seed)
    folds = track_progress(folds, PROGRESS_STEP, CROSS_VALIDATION_REPEATS * FOLD_COUNT, progress)
    held_out = cross_validate_ratios(folds, len(val_pool.vectors), candidates.inclusion_thresholds, fit_and_predict)
    if held_out is None:
        return []
    scores, score_draws = bootstrap_macro_f1(
        labels[held_out.rows], held_out.predictions, groups[held_out.rows], held_out.weights
    )
    return summarise_ratios(scores, score_draws, candidates.inclusion_thresholds)


def _evaluate_with_heads(
    run: Run,
    data: TrainingData,
    train_samples: pl.DataFrame,
    candidates: SyntheticCandidates,
    device: str,
    checkpoint_directory: Path,
    progress: Progress,
) -> list[MixingRatioScore]:
    """Retrain a network's head for each mixing ratio and each of SEED_COUNT seeds, and score it on val."""
    if data.val_samples.is_empty():
        return []
    val_samples = data.val_samples.head(MAX_VAL_IMAGES)
    samples = pl.concat([train_samples, val_samples, candidates.pool.samples], how="diagonal")
    directory = checkpoint_directory / hashlib.sha256(samples["id"].str.join().item().encode()).hexdigest()[:16]
    retrainer = create_head_retrainer(run, data, samples, device, directory, progress)
    # Every ratio includes the real training samples, and none includes the val samples.
    sample_thresholds = np.concatenate(
        [np.zeros(len(train_samples)), np.full(len(val_samples), np.inf), candidates.inclusion_thresholds]
    )
    thresholds = sample_thresholds[retrainer.dataset.images.source_indices]
    val_rows = np.flatnonzero(np.isinf(thresholds))

    def compute_score(ratio: float, seed: int) -> float:
        train_rows = np.flatnonzero(thresholds <= ratio)
        score_path = directory / f"{ratio}-{seed}.json"
        return float(load_or_compute_json(score_path, lambda: retrainer.train_and_evaluate(train_rows, val_rows, seed)))

    first_seed = run.record.seed or 0
    trials = list(product(MIXING_RATIOS, range(first_seed, first_seed + SEED_COUNT)))
    trial_scores = [compute_score(*trial) for trial in track_progress(trials, PROGRESS_STEP, len(trials), progress)]
    scores = np.reshape(trial_scores, (-1, SEED_COUNT))
    gain_draws = sample_mean_gains(scores, BOOTSTRAP_RESAMPLE_COUNT)
    return summarise_ratios(scores.mean(axis=1).tolist(), gain_draws, candidates.inclusion_thresholds)
