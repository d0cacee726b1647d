"""Describing a lake's training images with a network, and fitting an adapter to the descriptors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import polars as pl
import torch
from torch import Tensor

from siftlake.arrays import Floats, Pixels
from siftlake.budget import TimeBudget
from siftlake.engine.augmentation import AugmentationPreset, generate_views
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.trainable_module import convert_to_float_images
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.image_loading import create_unreadable_error, decode_samples
from siftlake.pipelines.pretraining.anchors import Anchors
from siftlake.progress import Progress, track_progress
from siftlake.ssl.adapter import BATCH_SIZES, Adapter
from siftlake.ssl.backbone import Backbone
from siftlake.ssl.descriptors import DESCRIPTOR_NAMES, DescriptorExtractor, extract_cells, fit_stage_poolings
from siftlake.ssl.encoder_kinds import AdapterConfig
from siftlake.training.adapter_fitting import (
    InputWeights,
    SelectionLabels,
    fit_adapter_head,
    select_candidate,
    select_default_weights,
)
from siftlake.training.planning.pretraining_plan import AUGMENTED_IMAGE_COUNT, MIN_SELECTION_LABELS, POOLING_IMAGE_COUNT

DESCRIPTOR_TIME_FRACTION = 0.35  # of the budget; images that are not described by then are omitted


@dataclass(frozen=True)
class FittedAdapter:
    adapter: Adapter  # on the CPU
    weights: InputWeights
    anchor_rows: list[int]  # of the anchors that it was fitted on
    vectors: Floats  # the adapted embeddings of those images


@dataclass(frozen=True)
class AdapterFitter:
    anchors: Anchors
    preset: str
    augmentation: AugmentationPreset
    budget: TimeBudget
    progress: Progress
    skipped: dict[str, str]  # receives the reason for each file that cannot be read

    def fit_best_adapter(self, backbones: Sequence[Backbone]) -> FittedAdapter:
        """Fit an adapter with each of `backbones`. Return the first, unless the labels favour another."""
        candidates = [self._fit_adapter(backbone) for backbone in backbones]
        row_count = min(len(candidate.anchor_rows) for candidate in candidates)
        labels = self._get_labels(candidates[0].anchor_rows[:row_count])
        vectors = [torch.from_numpy(candidate.vectors[labels.rows]) for candidate in candidates]
        return candidates[select_candidate(vectors, labels)]

    def _fit_adapter(self, backbone: Backbone) -> FittedAdapter:
        anchors = self.anchors
        with enter_inference_mode(backbone, half=False) as device:
            extractor, has_foreground = self._fit_extractor(backbone, device)
            default_weights = select_default_weights(self.preset, has_foreground, anchors.inputs["base"].numpy())
            has_labels = anchors.samples["is_selection_label"].sum() >= MIN_SELECTION_LABELS
            if has_labels or default_weights.keys() & DESCRIPTOR_NAMES:
                anchor_rows, descriptors, view_differences = self._describe_images(extractor, device)
            else:  # no descriptor could be selected
                anchor_rows, descriptors, view_differences = list(range(len(anchors.samples))), {}, torch.empty(0)
        self.progress("Fitting the adapter", 0, 0)
        inputs = {name: values[anchor_rows] for name, values in anchors.inputs.items()} | descriptors
        head, weights = fit_adapter_head(inputs, view_differences, default_weights, self._get_labels(anchor_rows))
        config = AdapterConfig(anchors.base_encoder, anchors.base_spec.key, list(weights))
        adapter = Adapter(config, anchors.base_pooling, extractor.cpu(), head)
        return FittedAdapter(adapter, weights, anchor_rows, adapter.combine_inputs(inputs).numpy())

    def _fit_extractor(self, backbone: Backbone, device: torch.device) -> tuple[DescriptorExtractor, bool]:
        """Return the extractor for `backbone`, and whether the images have a small foreground."""
        samples = self.anchors.samples.head(POOLING_IMAGE_COUNT)
        batches = [extract_cells(backbone, images) for _, images in _batch_images(self._decode(samples), device)]
        if not batches:
            raise create_unreadable_error("No image could be read", self.skipped)
        stages, has_foreground = fit_stage_poolings([torch.cat(cells) for cells in zip(*batches, strict=True)])
        return DescriptorExtractor(backbone, stages), has_foreground

    def _describe_images(
        self, extractor: DescriptorExtractor, device: torch.device
    ) -> tuple[list[int], dict[str, Tensor], Tensor]:
        """Return the rows of the described images, their descriptors, and `texture`'s changes under augmentation."""
        samples, size = self.anchors.samples, extractor.backbone.spec.size
        decoded = track_progress(self._decode(samples), "Describing images", len(samples), self.progress)
        decoded = self.budget.iterate_within(DESCRIPTOR_TIME_FRACTION, decoded, POOLING_IMAGE_COUNT)
        anchor_rows: list[int] = []
        outputs, differences = [], []
        for rows, images in _batch_images(decoded, device):
            outputs.append(extractor(images))
            if len(anchor_rows) < AUGMENTED_IMAGE_COUNT:
                views = generate_views(images, self.augmentation, size, (self.augmentation.min_crop_area, 1.0))
                differences.append(extractor(views)["texture"] - outputs[-1]["texture"])
            anchor_rows += rows
        descriptors = {name: torch.cat([output[name] for output in outputs]).cpu() for name in DESCRIPTOR_NAMES}
        view_differences = torch.cat(differences).cpu()
        return anchor_rows, descriptors, view_differences - view_differences.mean(dim=0)

    def _decode(self, samples: pl.DataFrame) -> Iterator[tuple[int, Pixels]]:
        return decode_samples(samples, self.anchors.base_spec.prepare, self.skipped)

    def _get_labels(self, anchor_rows: list[int]) -> SelectionLabels:
        labelled = self.anchors.samples[anchor_rows].with_row_index("row").filter("is_selection_label")
        rows = labelled["row"].to_numpy().astype(np.int64)
        return SelectionLabels(rows, encode_categories(labelled["label"]), encode_categories(labelled["group_id"]))


def _batch_images(
    decoded: Iterable[tuple[int, Pixels]], device: torch.device
) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Yield the row indices of each batch of `decoded`, and its images from 0 to 1 on `device`."""
    for batch in batched(decoded, BATCH_SIZES[device.type]):
        rows, images = zip(*batch, strict=True)
        yield rows, convert_to_float_images(torch.from_numpy(np.stack(images)).to(device))
