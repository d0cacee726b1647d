"""The choice between a linear probe and a fine-tuned network, which must outperform the probe on val."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from siftlake.arrays import Floats
from siftlake.budget import TimeBudget
from siftlake.errors import BudgetTooShortError
from siftlake.lake.queries import get_active_encoder_model
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.embedding_store import embed_sample_subset
from siftlake.pipelines.datasets.tag_loading import attach_tags
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.models.architectures import get_architecture
from siftlake.pipelines.models.base import SHORT_HASH, Model
from siftlake.pipelines.models.evaluator import Evaluation, Evaluator
from siftlake.pipelines.models.network_model import NetworkModel
from siftlake.pipelines.models.probe_model import ProbeModel, create_probe_config, create_probe_model
from siftlake.pipelines.training.candidate import Candidate
from siftlake.pipelines.training.config import TrainSettings, get_trainable_encoder
from siftlake.pipelines.training.linear_probe import TRAINING_LABEL, fit_final_probe
from siftlake.pipelines.training.tag_probe import TRAINING_TAGS, fit_pool_tag_probe
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.progress import Progress
from siftlake.ssl.encoder_kinds import detect_encoder_kind
from siftlake.ssl.encoders import load_encoder
from siftlake.tasks import CLASSIFY, TAG, TASK_SPECS
from siftlake.training.metrics.classification import fit_temperature
from siftlake.training.runtime import ModelConfig, Prediction
from siftlake.training.tasks import TASK_ALGORITHMS
from siftlake.training.trainers.stage_result import StageResult

# A network is tried if the probe makes this many errors on val, or the smaller number at no less than the error rate.
MIN_PROBE_ERRORS, MIN_FREQUENT_PROBE_ERRORS, MIN_PROBE_ERROR_RATE = 12, 4, 0.03
MIN_GAIN_PROBABILITY = 0.8  # that the network's gain on val holds on other samples

type FittedProbe = tuple[ModelConfig, Floats, pl.DataFrame]  # its config, its weights, and its training samples


def fit_probe_candidate(
    run: Run, data: TrainingData, settings: TrainSettings, progress: Progress
) -> Candidate[ProbeModel]:
    """Fit a linear probe on `data`. That of a classifier has its temperature calibrated on val.

    It uses the embeddings of `settings.encoder`, without activating that encoder, or else those of the active one.
    """
    pool = data.pool
    encoder_name = settings.encoder or get_active_encoder_model(run.get_snapshot())
    if settings.encoder:
        engine = load_encoder(resolve_encoder_source(run.lake, settings.encoder), settings.device)
        if engine.spec.key != pool.encoder:
            pool = embed_sample_subset(run, None, pool.samples, engine, 1, progress)
    progress("Fitting a linear probe", 0, 0)
    snapshot = run.get_snapshot()
    config, weights, fitted_samples = PROBE_FITTERS[data.task](snapshot, data, pool, run.record.seed or 0)
    model = create_probe_model(
        run,
        pool,
        config,
        weights,
        label_set=data.label_set,
        encoder_name=encoder_name,
        training_hashes=fitted_samples.select(SHORT_HASH).to_series(),
        device=settings.device,
    )
    evaluation = _evaluate_on_val(snapshot, data, model, model.predict_samples(snapshot, data.val_samples, {}))
    has_temperature = TASK_SPECS[data.task].has_class_label
    temperature = fit_temperature(evaluation.records, len(config.classes)) if evaluation and has_temperature else 1
    stage = StageResult("a linear probe", val=evaluation.compute_selection_metric() if evaluation else None, kept=True)
    calibrated_model = replace(model, weights=weights / np.float32(temperature))
    return Candidate(calibrated_model, [stage], val_evaluation=evaluation)


def _fit_class_probe(snapshot: Snapshot, data: TrainingData, pool: EmbeddingPool, seed: int) -> FittedProbe:
    probe, classes = fit_final_probe(pool, seed)
    return create_probe_config(classes.to_list()), probe.weights, pool.samples.filter(TRAINING_LABEL)


def _fit_tag_probe(snapshot: Snapshot, data: TrainingData, pool: EmbeddingPool, seed: int) -> FittedProbe:
    pool = replace(pool, samples=attach_tags(snapshot, pool.samples, data.label_set))
    probe = fit_pool_tag_probe(pool, data.classes, seed)
    config = replace(create_probe_config(data.classes, TAG), thresholds=probe.thresholds)
    return config, probe.weights, pool.samples.filter(TRAINING_TAGS)


PROBE_FITTERS = {CLASSIFY: _fit_class_probe, TAG: _fit_tag_probe}


def try_accept_probe(probe: Candidate[ProbeModel], settings: TrainSettings) -> Candidate[ProbeModel] | None:
    """Return `probe`, with a note on why fine-tuning is skipped, or None if a network should be trained."""
    if settings.requires_network:
        return None
    if settings.minutes == 0 or not probe.val_evaluation:
        return probe
    if not probe.model.encoder_name:
        return replace(probe, notes=["Vectors from a file cannot be fine-tuned. Pass --encoder to try a network."])
    if settings.encoder and detect_encoder_kind(settings.encoder) != "timm":
        return replace(probe, notes=["Only a timm model can be fine-tuned. Omit --encoder to try a network."])
    error_count = sum(record.error > 0 for record in probe.val_evaluation.records)
    frequent_count = max(MIN_FREQUENT_PROBE_ERRORS, math.ceil(MIN_PROBE_ERROR_RATE * len(probe.val_evaluation.records)))
    required_count = min(MIN_PROBE_ERRORS, frequent_count)
    if error_count >= required_count:
        return None
    note = (
        f"Fine-tuning was not tried: the probe makes {error_count} errors on val, and it takes {required_count} "
        "to show that a network is better."
    )
    return replace(probe, notes=[note])


def fit_and_select_networks(
    run: Run,
    all_data: list[TrainingData],
    settings: TrainSettings,
    probes: list[Candidate[ProbeModel] | None],
    checkpoint_directory: Path,
    budget: TimeBudget,
    progress: Progress,
) -> list[Candidate[Model]]:
    """Train a network, and return it for each label set of `all_data`, or that set's probe if it is no better."""
    from siftlake.pipelines.training.fine_tuning import fit_network
    from siftlake.pipelines.training.temporal_training import fit_temporal_model

    networks: list[Candidate[NetworkModel]]
    if get_architecture(settings.architecture).is_temporal and probes[0]:
        networks = [
            fit_temporal_model(run, all_data[0], settings, probes[0].model, checkpoint_directory, budget, progress)
        ]
    else:
        encoder = settings.encoder or get_trainable_encoder(run.get_snapshot())
        try:
            networks = fit_network(run, all_data, settings, encoder, checkpoint_directory, budget, progress)
        except BudgetTooShortError as error:
            if not probes[0] or settings.requires_network:
                raise
            return [replace(probes[0], notes=[f"Fine-tuning was not tried: {error}"])]
    return [
        _select_candidate(run.get_snapshot(), data, settings, network, probe, checkpoint_directory / f"model-{index}")
        for index, (data, network, probe) in enumerate(zip(all_data, networks, probes, strict=True))
    ]


def _select_candidate(
    snapshot: Snapshot,
    data: TrainingData,
    settings: TrainSettings,
    network: Candidate[NetworkModel],
    probe: Candidate[ProbeModel] | None,
    staging_directory: Path,
) -> Candidate[Model]:
    """Return `probe` if it may replace `network` and is not clearly worse; otherwise store and return the network."""
    val_predictions: dict[str, Prediction] = {}
    if probe is None or settings.requires_network:
        probe_stages = _mark_discarded(probe.stages) if probe else []
    else:
        val_samples = data.val_samples
        predictions = list(network.model.predict_samples(snapshot, val_samples, {}))
        evaluation = _evaluate_on_val(snapshot, data, network.model, predictions)
        assert evaluation and probe.val_evaluation
        if not _is_clearly_better(evaluation, probe.val_evaluation):
            notes = [*network.notes, "Fine-tuning was not clearly better on val, so the probe is kept."]
            return replace(
                probe, stages=[*probe.stages, *_mark_discarded(network.stages)], notes=notes, plan=network.plan
            )
        probe_stages = probe.stages
        val_predictions = {val_samples["id"][row]: prediction for row, prediction in predictions}
    notes = [*network.notes]
    unused_count = len(data.train_samples) - len(network.model.training_hashes)
    if unused_count > 0:
        notes.append(
            f"{unused_count:,} training images could not be read, or not in time. See `check`, or raise --minutes."
        )
    return replace(
        network,
        model=network.model.save_weights(staging_directory),
        stages=[*probe_stages, *network.stages],
        notes=notes,
        val_predictions=val_predictions,
    )


def _mark_discarded(stages: list[StageResult]) -> list[StageResult]:
    return [replace(stage, kept=False) for stage in stages]


def _is_clearly_better(network: Evaluation, probe: Evaluation) -> bool:
    probe = probe.intersect(network)
    network = network.intersect(probe)
    groups = encode_categories(network.samples["group_id"])
    estimate_gain_probability = TASK_ALGORITHMS[network.evaluator.config.task].estimate_gain_probability
    assert estimate_gain_probability
    return estimate_gain_probability(probe.records, network.records, groups) >= MIN_GAIN_PROBABILITY


def _evaluate_on_val(
    snapshot: Snapshot, data: TrainingData, model: Model, predictions: Iterable[tuple[int, Prediction]]
) -> Evaluation | None:
    evaluation = Evaluator(snapshot, model, data.val_samples, data.label_set).evaluate_predictions(predictions)
    return evaluation if len(evaluation.samples) else None
