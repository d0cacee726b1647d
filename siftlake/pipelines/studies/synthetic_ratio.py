"""`study synthetic`: apply the mixing-ratio test of `fill` to all the synthetic samples that a data set trains on."""

from dataclasses import asdict
from functools import partial

import polars as pl

from siftlake.arrays import get_evenly_spaced_indices
from siftlake.errors import NotEnoughLabelsError
from siftlake.pipelines.datasets.dataset_scope import encode_categories, infer_synthetic_task
from siftlake.pipelines.studies.trial_store import Study, StudyFindings, TrialOutcome
from siftlake.pipelines.synthetic.ratio_evaluation import SyntheticCandidates, evaluate_mixing_ratios
from siftlake.pipelines.training.training_data import MIN_ANNOTATED_IMAGES, TrainingData, load_training_data
from siftlake.synthetic.mixing_ratios import MixingRatioScore, compute_inclusion_thresholds, select_best_ratio
from siftlake.tasks import TASK_SPECS

MAX_SYNTHETIC_SAMPLES = 50_000
MAX_SPATIAL_SYNTHETIC_SAMPLES = 1000  # for boxes and masks, which train a network instead of a probe


def run_synthetic_study(study: Study) -> StudyFindings:
    """Score a model on held-out real samples with each fraction of the synthetic samples added to its training set."""
    snapshot = study.run.get_snapshot()
    settings = study.settings
    task = infer_synthetic_task(snapshot, settings.label_set)
    training_data = load_training_data(snapshot, task, settings.label_set, settings.where, background=False)
    candidates = _build_candidates(study, training_data)
    ratio_scores = evaluate_mixing_ratios(
        study.run, training_data, candidates, settings.device, study.checkpoint_directory, study.progress
    )
    if not ratio_scores:
        raise NotEnoughLabelsError("No real sample can be held out for scoring. Label some val samples.")
    for ratio_score in ratio_scores:
        study.run_trial({"share": ratio_score.share}, study.seed, partial(_get_trial_outcome, ratio_score))

    if best_ratio := select_best_ratio(ratio_scores):
        conclusion = f"Using {best_ratio:.0%} of the synthetic samples scores best."
    else:
        conclusion = "No fraction of the synthetic samples scores significantly above the real samples alone."
    summary = [asdict(ratio_score) for ratio_score in ratio_scores]
    return StudyFindings(TASK_SPECS[task].selection_metric_name, summary, shares=ratio_scores, notes=[conclusion])


def _get_trial_outcome(ratio_score: MixingRatioScore) -> TrialOutcome:
    return None, {name: value for name, value in asdict(ratio_score).items() if name != "share"}


def _build_candidates(study: Study, training_data: TrainingData) -> SyntheticCandidates:
    """Return a shuffled subset of the synthetic training samples, with the real samples that each depends on."""
    synthetic_samples = training_data.train_samples.filter(synthetic=True)
    real_samples = training_data.train_samples.filter(synthetic=False)
    if synthetic_samples.is_empty() or len(real_samples) < MIN_ANNOTATED_IMAGES:
        raise NotEnoughLabelsError(
            f"This study needs labelled training samples of both kinds, and there are {len(real_samples):,} real and "
            f"{len(synthetic_samples):,} synthetic ones. Add some with `siftlake ingest --synthetic` or "
            "`siftlake fill --share 1`."
        )
    max_count = MAX_SPATIAL_SYNTHETIC_SAMPLES if TASK_SPECS[training_data.task].is_spatial else MAX_SYNTHETIC_SAMPLES
    synthetic_samples = synthetic_samples[get_evenly_spaced_indices(len(synthetic_samples), max_count)]
    synthetic_samples = synthetic_samples.sample(fraction=1, shuffle=True, seed=study.seed)

    fills = study.run.get_snapshot().query_frame(
        "SELECT sample_id AS id, label AS target_label, sources, method FROM fills WHERE status = 'used'"
    )
    fills = synthetic_samples.select("id").join(fills, on="id", how="left", maintain_order="left")
    # A LoRA generator was trained on the real samples of its class, so those cannot be held out.
    lora_labels = fills.filter(method="lora")["target_label"]
    train_only_ids = real_samples.filter(pl.col("label").is_in(lora_labels.implode()))["id"].to_list()
    return SyntheticCandidates(
        training_data.pool.select_samples(synthetic_samples),
        compute_inclusion_thresholds(encode_categories(synthetic_samples["label"].fill_null(""))),
        [source_ids or [] for source_ids in fills["sources"].to_list()],
        train_only_ids,
    )
