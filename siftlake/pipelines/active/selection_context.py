"""Adds video scenes and model predictions from the lake to a selection strategy's context."""

from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import polars as pl

from siftlake import defaults
from siftlake.active.context import ModelPredictions, SelectionContext, compute_margin_uncertainty
from siftlake.active.scene_detection import detect_scenes
from siftlake.arrays import Floats, Ints, RegionFeatures
from siftlake.commands.active import SelectOptions
from siftlake.lake.queries import load_current_networks
from siftlake.lake.schema import IMPORTED_ARCHITECTURE
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.active.class_predictions import predict_pool_classes
from siftlake.pipelines.active.tag_predictions import predict_pool_tags
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.tag_loading import attach_tags
from siftlake.pipelines.training.linear_probe import TRAINING_LABEL
from siftlake.progress import Progress, track_progress
from siftlake.tasks import CLASSIFY, TAG, TASK_SPECS


def find_pool_scenes(snapshot: Snapshot, pool: EmbeddingPool) -> Ints | None:
    """Return the scene id of each row of `pool`, or None if the data set has no videos."""
    frames = snapshot.query_frame("SELECT id, video FROM _present WHERE video IS NOT NULL ORDER BY video, time_s")
    if frames.is_empty():
        return None
    frames = frames.join(pool.samples.select("id").with_row_index("row"), on="id", maintain_order="left")
    return detect_scenes(pool.vectors, [video["row"].to_numpy() for video in frames.partition_by("video")])


def attach_predictions(
    context: SelectionContext, snapshot: Snapshot, pool: EmbeddingPool, options: SelectOptions
) -> SelectionContext:
    """Return `context` with the predictions of a new probe, a zero-shot model and the current networks, if any."""
    label_set, seed, progress = options.label_set, options.seed, options.progress
    label_counts = dict(pool.samples.filter(TRAINING_LABEL)["label"].value_counts().sort("label").iter_rows())
    class_counts = list(label_counts.values())
    networks = _load_selection_models(snapshot, options).remove(task=TAG)
    uncertainties = [_load_uncertainty(snapshot, pool, model_id) for model_id in networks["id"]]
    predictions = None
    has_probe = len(label_counts) > 1
    if (has_probe or not uncertainties) and (predicted := predict_pool_classes(snapshot, pool, label_set, seed)):
        classes, probabilities = predicted
        if has_probe:
            class_counts = [label_counts.get(name, 1) for name in classes]
            uncertainty = np.mean([*uncertainties, compute_margin_uncertainty(probabilities)], axis=0)
        else:  # zero-shot uncertainty is unverified, so the round only spreads evenly over the predicted classes
            class_counts = (probabilities.sum(axis=0) + 1).astype(int).tolist()
            uncertainty = np.ones(len(probabilities), np.float32)
        predictions = ModelPredictions(uncertainty, classes, probabilities)
    elif uncertainties:
        predictions = ModelPredictions(np.mean(uncertainties, axis=0))
        spatial_model_ids = (
            model_id
            for model_id, task in networks.filter("has_weights").select("id", "task").iter_rows()
            if TASK_SPECS[task].is_spatial
        )
        if spatial_model_id := next(spatial_model_ids, None):
            classes = snapshot.query_value("SELECT classes FROM _all_models WHERE id = ?", spatial_model_id).to_list()
            extract_regions = partial(_extract_regions, snapshot, pool, spatial_model_id, progress)
            predictions = replace(predictions, classes=classes, extract_regions=extract_regions)
    return replace(context, structure=pool.structure, class_counts=class_counts, predictions=predictions)


def attach_tag_predictions(
    context: SelectionContext, snapshot: Snapshot, pool: EmbeddingPool, options: SelectOptions
) -> SelectionContext:
    """Return `context` with the tags that a new probe predicts, and the uncertainty of the current network, if any."""
    predictions, tag_counts = predict_pool_tags(
        replace(pool, samples=attach_tags(snapshot, pool.samples, options.label_set)), options.seed
    )
    model_ids = _load_selection_models(snapshot, options).filter(task=TAG)["id"]
    uncertainties = [_load_uncertainty(snapshot, pool, model_id) for model_id in model_ids]
    if predictions:
        predictions = replace(predictions, uncertainty=np.mean([*uncertainties, predictions.uncertainty], axis=0))
    elif uncertainties:
        predictions = ModelPredictions(uncertainties[0])
    return replace(context, structure=pool.structure, class_counts=tag_counts, predictions=predictions)


def load_imported_suggestions(snapshot: Snapshot, sample_ids: pl.Series, options: SelectOptions) -> pl.DataFrame:
    """Return `id`, `label` and `confidence` for those of `sample_ids` that an imported classifier in use predicted."""
    models = _load_selection_models(snapshot, options).filter(~pl.col("has_weights"), task=CLASSIFY)
    if models.is_empty() or options.task not in (None, CLASSIFY):
        return pl.DataFrame(schema={"id": pl.String, "label": pl.String, "confidence": pl.Float64})
    query = "SELECT id, label, confidence FROM all_predictions JOIN picked ON id = sample_id WHERE model = ?"
    return snapshot.query_frame(query, models["id"].item(), picked=sample_ids.to_frame("id"))


def _load_selection_models(snapshot: Snapshot, options: SelectOptions) -> pl.DataFrame:
    """Return `id`, `task` and `has_weights` of `options.model`, or else of the current networks."""
    model_ids = [options.model] if options.model else load_current_networks(snapshot, options.label_set)["id"].to_list()
    query = """
        SELECT id, task, architecture <> ? AS has_weights FROM _all_models
        WHERE list_contains(?::VARCHAR[], id) ORDER BY task"""
    return snapshot.query_frame(query, IMPORTED_ARCHITECTURE, model_ids)


def _load_uncertainty(snapshot: Snapshot, pool: EmbeddingPool, model_id: str) -> Floats:
    """Return the model's stored uncertainty for each row of `pool`, and the mean for a row with no prediction."""
    stored = snapshot.query_frame(
        "SELECT sample_id AS id, doubt AS uncertainty FROM _model_outputs WHERE model = ?", model_id
    )
    uncertainty = pool.samples.select("id").join(stored, on="id", how="left", maintain_order="left")["uncertainty"]
    return uncertainty.fill_null(strategy="mean").fill_null(1).cast(pl.Float32).to_numpy()


def _extract_regions(
    snapshot: Snapshot, pool: EmbeddingPool, model_id: str, progress: Progress, rows: Ints
) -> RegionFeatures:
    from siftlake.pipelines.datasets.image_loading import attach_uris, create_unreadable_error, decode_samples
    from siftlake.pipelines.models.loading import find_model
    from siftlake.pipelines.models.network_model import NetworkModel
    from siftlake.training.trainers.region_features import extract_region_features

    model = find_model(snapshot, model_id, None, defaults.LABEL_SET, defaults.DEVICE)
    assert isinstance(model, NetworkModel)
    read_errors: dict[str, str] = {}
    images = decode_samples(attach_uris(snapshot, pool.samples[rows]), model.get_image_reader(), read_errors)
    if not (first_image := next(images, None)):
        raise create_unreadable_error("No image could be read", read_errors)
    images = track_progress(chain([first_image], images), "Extracting region features", len(rows), progress)
    tiles = ((row, tile, None) for row, (pixels, _) in images for tile in model.config.cut_tiles(pixels))
    return extract_region_features(model.network, model.config, tiles)
