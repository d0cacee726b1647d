"""Training a temporal head on the embeddings of labelled video frames."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from siftlake.budget import TimeBudget
from siftlake.devices import resolve_device
from siftlake.engine.devices import DeviceConfig, use_seed
from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.models.base import SHORT_HASH
from siftlake.pipelines.models.probe_model import ProbeModel
from siftlake.pipelines.models.temporal_model import TemporalModel
from siftlake.pipelines.training.candidate import Candidate
from siftlake.pipelines.training.config import TrainSettings
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.progress import Progress, track_progress
from siftlake.training.metrics import classification
from siftlake.training.networks.temporal_heads import TEMPORAL_HEADS, TemporalTrainingModule
from siftlake.training.runtime import create_class_prediction
from siftlake.training.trainers.stage_result import StageResult

DEFAULT_BATCH_SIZE = 64
DEFAULT_EPOCHS = 20
MIN_STEPS = 300  # a small training set gets more epochs, to reach this number of steps
RESERVED_SECONDS = 5  # for calibrating and storing the model


def fit_temporal_model(
    run: Run,
    data: TrainingData,
    settings: TrainSettings,
    probe: ProbeModel,
    checkpoint_directory: Path,
    budget: TimeBudget,
    progress: Progress,
) -> Candidate[TemporalModel]:
    """Train the head `settings.architecture` on the embeddings that `probe` uses, and calibrate it on val."""
    snapshot = run.get_snapshot()
    seed = run.record.seed or 0
    samples = pl.concat([data.train_samples, data.val_samples.filter(pl.col("label").is_in(data.classes))])
    model = _create_model(snapshot, samples, probe, settings.architecture, len(data.classes), seed)
    head = model.head

    sample_rows, clips, flows = model.load_clips(snapshot, samples.with_row_index("sample_row"), {})
    if head.uses_optical_flow:
        flows = track_progress(flows, "Computing optical flow", len(sample_rows), progress)
        clips.flows = load_or_write_rows(checkpoint_directory / "flows.raw", flows)
    samples = samples[sample_rows]
    train_count = sum(row < len(data.train_samples) for row in sample_rows)
    labels = samples["label"].replace_strict(data.classes, range(len(data.classes))).cast(pl.Int64).to_numpy()

    module = TemporalTrainingModule(head, clips, labels, train_count)
    batch_size = settings.batch or DEFAULT_BATCH_SIZE
    epochs = settings.epochs or max(DEFAULT_EPOCHS, MIN_STEPS * min(batch_size, train_count) / train_count)
    schedule = Schedule(epochs, batch_size, budget.get_remaining_seconds(RESERVED_SECONDS, min_fraction=0.2), seed)
    device_config = DeviceConfig(resolve_device(settings.device))
    state = fit_module(module, schedule, device_config, checkpoint_directory / "clips.pt", "Fitting the head", progress)
    if state.failure:
        raise SiftlakeError(f"Training failed: {state.failure}. Try a larger --batch.")

    if len(samples) > train_count:
        val_records = [
            classification.compute_sample_metrics(label, create_class_prediction(probabilities), model.config)
            for label, probabilities in zip(labels[train_count:], module.predict_validation_set(), strict=True)
        ]
        head.temperature.fill_(classification.fit_temperature(val_records, len(data.classes)))
    stage = StageResult("the head", state.best_score, True, state.epochs, state.seconds, state.resumed, state.curve)
    return Candidate(replace(model, training_hashes=samples.head(train_count).select(SHORT_HASH).to_series()), [stage])


def _create_model(
    snapshot: Snapshot, samples: pl.DataFrame, probe: ProbeModel, architecture: str, class_count: int, seed: int
) -> TemporalModel:
    """Return an untrained model with the encoder and classes of `probe`, at the lowest frame rate among `samples`."""
    query = """
        SELECT min(least(fps, (len(times) - 1) / (times[-1] - times[1] + 1e-9))) FILTER (len(times) > 1)
        FROM _video_files WHERE id IN (SELECT video FROM _present SEMI JOIN requested USING (id))"""
    fps = snapshot.query_frame(query, requested=samples.select("id")).item()
    if not fps or not probe.encoder_name:
        raise SiftlakeError(
            f"--architecture {architecture} needs labelled frames of video, with vectors from an encoder. Leave it out."
        )
    embedding_dim = probe.weights.shape[1] - 1
    with use_seed(seed):
        head = TEMPORAL_HEADS[architecture](embedding_dim, class_count)
    return TemporalModel(
        lake=probe.lake,
        id=probe.id,
        dataset=probe.dataset,
        label_set=probe.label_set,
        architecture=architecture,
        encoder=probe.encoder,
        encoder_name=probe.encoder_name,
        config=replace(probe.input_config, fps=round(fps, 4)),
        training_hashes=probe.training_hashes.clear(),
        device=probe.device,
        unsaved_network=head,
    )
