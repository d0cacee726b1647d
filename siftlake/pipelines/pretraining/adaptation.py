"""Adapting a base encoder to a lake's training images, and writing the result."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from siftlake.budget import TimeBudget
from siftlake.commands.models import PretrainOptions
from siftlake.devices import resolve_device
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.embedding_store import find_unembedded_images, store_embeddings
from siftlake.pipelines.pretraining.trainer import PretrainingConfig, PretrainingSetup

if TYPE_CHECKING:
    from siftlake.pipelines.pretraining.adapter_fitter import FittedAdapter
    from siftlake.pipelines.pretraining.anchors import Anchors
    from siftlake.ssl.backbone import Backbone


@dataclass(frozen=True)
class AdapterSummary:
    """What an adapted encoder consists of."""

    base_encoder: str  # the encoder that was adapted
    images: int  # the number of images in the neighbour graph
    weights: dict[str, float]  # of each input that is used
    uses_trained_network: bool  # False if the network was not trained, or if its initial weights scored better
    skipped: dict[str, str]  # the reason for each file that could not be read


def write_adapted_encoder(
    run: Run,
    config: PretrainingConfig,
    setup: PretrainingSetup,
    backbones: list["Backbone"],
    anchors: "Anchors",
    output_directory: Path,
    budget: TimeBudget,
    options: PretrainOptions,
) -> AdapterSummary:
    """Adapt the base encoder to `anchors` with the best of `backbones`, of which a trained one is first."""
    from siftlake.engine.devices import translate_memory_errors, use_seed
    from siftlake.engine.training_step import move_module
    from siftlake.pipelines.pretraining.adapter_fitter import AdapterFitter
    from siftlake.ssl.adapted_engine import create_adapted_spec

    skipped = dict(anchors.skipped)
    fitter = AdapterFitter(anchors, setup.summary.preset, setup.augmentation, budget, options.progress, skipped)
    with use_seed(options.seed), translate_memory_errors():
        for backbone in backbones:
            move_module(backbone, resolve_device(options.device))
        # The trained network is the default only if the user asked for training.
        fitted = fitter.fit_best_adapter(backbones if config.always_trains else backbones[::-1])
    adapter = fitted.adapter
    adapter.save(output_directory)
    _store_anchor_vectors(run, create_adapted_spec(adapter, anchors.base_spec).key, anchors.samples, fitted)
    has_trained_backbone = setup.plan.trains_network and adapter.extractor.backbone is backbones[0]
    uses_trained_network = has_trained_backbone and adapter.uses_network
    return AdapterSummary(anchors.base_encoder, len(fitted.anchor_rows), fitted.weights, uses_trained_network, skipped)


def _store_anchor_vectors(run: Run, encoder_key: str, anchor_samples: pl.DataFrame, fitted: "FittedAdapter") -> None:
    """Store the embeddings that fitting has computed, unless an identical earlier run did."""
    hashes = anchor_samples["content_hash"][fitted.anchor_rows]
    is_new = hashes.is_in(find_unembedded_images(run.get_snapshot(), encoder_key)["content_hash"].implode())
    if is_new.any():
        store_embeddings(run, encoder_key, hashes.filter(is_new).to_list(), fitted.vectors[is_new.to_numpy()])
