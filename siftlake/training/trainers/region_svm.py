"""Training of the region-based segmentation head, which needs no gradient descent."""

import time
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import torch

from siftlake.arrays import Floats, Ints, Pixels
from siftlake.budget import TimeBudget
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.trainable_module import convert_to_float_images
from siftlake.errors import NotEnoughLabelsError
from siftlake.progress import Progress, track_progress
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.metrics.base import divide_or_zero
from siftlake.training.networks.base import Network, get_inference_batch_size
from siftlake.training.networks.region_head import (
    MERGE_THRESHOLDS,
    RegionHead,
    RegionProposals,
    get_local_features,
    sample_training_regions,
)
from siftlake.training.trainers.stage_result import StageResult

FEATURE_MODEL_TILE_COUNT = 100  # the PCA and the Gaussian mixture are fitted on the first tiles
PROPOSAL_TIME_FRACTION = 0.5  # of the time budget
MAX_TRAINING_REGIONS = 30_000

type EncodedTile = tuple[Pixels, Floats, Any]  # pixels, feature map and ground-truth mask


def fit_regions(
    network: Any,
    train_dataset: ResizedImageDataset,
    val_dataset: ResizedImageDataset | None,
    budget: TimeBudget,
    seed: int,
    progress: Progress,
) -> list[StageResult]:
    """Fit the `RegionHead` of `network` in place. `val_dataset` selects the number of hierarchy levels to use."""
    start_time = time.monotonic()
    head: RegionHead = network.head
    class_count, tile_count = len(train_dataset.config.classes), train_dataset.tile_count
    tiles = track_progress(_encode_tiles(network, train_dataset), "Proposing regions", tile_count, progress)
    tiles = budget.iterate_within(PROPOSAL_TIME_FRACTION, tiles, min_count=20)
    first_tiles = list(islice(tiles, FEATURE_MODEL_TILE_COUNT))
    head.fit_feature_model([feature_map for _, feature_map, _ in first_tiles], seed)
    regions_by_tile = [
        sample_training_regions(proposals, pixel_counts, max(20, MAX_TRAINING_REGIONS // tile_count), seed)
        for proposals, pixel_counts in _propose_labelled_regions(head, chain(first_tiles, tiles), class_count)
    ]
    vectors, labels, weights = map(np.concatenate, zip(*regions_by_tile, strict=True))
    if len(np.unique(labels)) < 2:
        raise NotEnoughLabelsError("Fewer than two classes dominate a region in these masks. Omit --architecture.")
    progress("Fitting the SVMs", 0, 0)
    head.fit_classifiers(vectors, labels, weights / weights.mean(), seed)
    val_score = None
    if val_dataset:
        scores = _compute_miou_by_level_count(head, _encode_tiles(network, val_dataset), class_count)
        head["depth"] = scores.argmax() + 1
        val_score = float(scores.max())
    name = f"SVMs on {len(labels):,} regions, up to the threshold {MERGE_THRESHOLDS[int(head['depth']) - 1]}"
    epochs = len(regions_by_tile) / tile_count
    return [StageResult(name, val_score, kept=True, epochs=epochs, seconds=time.monotonic() - start_time)]


def _encode_tiles(network: Network, dataset: ResizedImageDataset) -> Iterator[EncodedTile]:
    tile_masks = (
        tile for index in range(len(dataset.images)) for tile in dataset.config.cut_tiles(dataset.targets[index])
    )
    tiles = zip(dataset.iterate_tiles(), tile_masks, strict=True)
    for batch in batched(tiles, get_inference_batch_size(network, dataset.config)):
        pixels, masks = zip(*batch, strict=True)
        with enter_inference_mode(network) as device:
            images = convert_to_float_images(torch.from_numpy(np.stack(pixels)).to(device))
            feature_maps = get_local_features(network.extract_feature_maps(images))
        yield from zip(pixels, feature_maps, masks, strict=True)


def _propose_labelled_regions(
    head: RegionHead, tiles: Iterable[EncodedTile], class_count: int
) -> Iterator[tuple[RegionProposals, Ints]]:
    """Yield each tile's proposals, with the (superpixels, classes) pixel counts of its mask."""
    for rgb, feature_map, mask in tiles:
        proposals = head.propose_regions(rgb, feature_map)
        superpixel_count = proposals.superpixels.max() + 1
        pair_indices = (proposals.superpixels * class_count + mask)[mask >= 0]
        yield proposals, np.bincount(pair_indices, minlength=superpixel_count * class_count).reshape(-1, class_count)


def _compute_miou_by_level_count(head: RegionHead, tiles: Iterable[EncodedTile], class_count: int) -> Floats:
    """Return the mIoU on `tiles` when the head uses 1, 2, ... hierarchy levels."""
    confusions = np.zeros((len(MERGE_THRESHOLDS), class_count, class_count))
    for proposals, pixel_counts in _propose_labelled_regions(head, tiles, class_count):
        for level_count, confusion in enumerate(confusions, 1):
            np.add.at(confusion, head.compute_margins(proposals, level_count).argmax(axis=1), pixel_counts)
    intersections = confusions.diagonal(axis1=1, axis2=2)
    unions = confusions.sum(axis=1) + confusions.sum(axis=2) - intersections
    return np.asarray(divide_or_zero(divide_or_zero(intersections, unions).sum(axis=1), (unions > 0).sum(axis=1)))
