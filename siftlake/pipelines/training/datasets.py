"""Decoding a split's samples into the dataset that a network is trained on, for one label set or several."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from siftlake.budget import TimeBudget
from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.image_loading import attach_uris, create_unreadable_error, decode_samples
from siftlake.pipelines.datasets.object_corrections import apply_verdicts, load_object_verdicts
from siftlake.pipelines.models.base import read_canvas
from siftlake.pipelines.models.targets import Targets
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.progress import Progress, track_progress
from siftlake.tasks import TASK_SPECS
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.networks.base import Network
from siftlake.training.runtime import ModelConfig
from siftlake.training.trainers.fine_tuning_module import FineTuningModule
from siftlake.training.trainers.multi_task import (
    MultiTaskFineTuningModule,
    attach_multi_task_head,
    extract_task_network,
)

DECODING_TIME_FRACTION = 0.1
MIN_DECODED_IMAGES = 200  # decoded even if that exceeds the time limit


class LabelSetNetwork(NamedTuple):
    """A trained network for one label set, with the datasets that have its labels."""

    network: Network
    train_dataset: ResizedImageDataset
    val_dataset: ResizedImageDataset | None


class SplitData:
    """The `samples` of one split of `data`, with their targets. `name` is used in file names and progress messages.

    Samples whose class label does not occur in training are dropped, because no stage can learn them.
    """

    def __init__(self, snapshot: Snapshot, data: TrainingData, samples: pl.DataFrame, name: str) -> None:
        self.name = name
        self.task = data.task
        self.classes = data.classes
        if TASK_SPECS[data.task].has_class_label:
            samples = samples.filter(pl.col("label").is_in(data.classes))
        self.samples = attach_uris(snapshot, samples)
        self.targets = Targets.load(snapshot, self.samples, data.task, data.label_set, data.classes, data.background)
        verdicts = load_object_verdicts(snapshot, data.label_set)
        apply_verdicts(self.targets.annotations, verdicts, as_mask=TASK_SPECS[data.task].has_mask)

    def get_target(self, row: int, config: ModelConfig) -> Any:
        """Return the target of `row`, scaled to `config.canvas`."""
        return self.targets.get_target(row, config.canvas)

    def prepare_network(self, network: Network) -> type[FineTuningModule]:
        """Adapt `network` in place to this split's targets, and return the class of the module that trains it."""
        return FineTuningModule

    def split_by_label_set(
        self, network: Network, train_dataset: ResizedImageDataset, val_dataset: ResizedImageDataset | None
    ) -> Iterator[LabelSetNetwork]:
        """Yield the part of the trained `network`, and of the datasets, that belongs to each label set."""
        yield LabelSetNetwork(network, train_dataset, val_dataset)

    def compute_relative_box_sizes(self) -> list[float]:
        """Return the square root of each box's area as a fraction of its image's area."""
        return [
            math.sqrt((box.x2 - box.x1) * (box.y2 - box.y1) / (annotation.width * annotation.height))
            for annotation in self.targets.annotations
            for box in annotation.shapes or ()
        ]

    def build_dataset(
        self, config: ModelConfig, cache_directory: Path, budget: TimeBudget, progress: Progress
    ) -> ResizedImageDataset:
        """Decode as many images as `budget` allows into files in `cache_directory`, or reuse the files there."""
        skipped: dict[str, str] = {}
        images = decode_samples(self.samples, lambda data: read_canvas(config, data)[0], skipped)
        images = track_progress(images, f"Decoding the {self.name} images", len(self.samples), progress)
        images = budget.iterate_within(DECODING_TIME_FRACTION, images, MIN_DECODED_IMAGES)
        canvases = load_or_write_rows(cache_directory / f"{self.name}-images.raw", images)
        if not canvases:
            raise create_unreadable_error(f"No {self.name} image could be read", skipped)
        indexed_targets = ((row, self.get_target(row, config)) for row in canvases.source_indices)
        targets = (
            load_or_write_rows(cache_directory / f"{self.name}-masks.raw", indexed_targets)
            if TASK_SPECS[self.task].has_mask
            else [target for _, target in indexed_targets]
        )
        groups = encode_categories(self.samples["group_id"][canvases.source_indices])
        is_synthetic = self.samples["synthetic"][canvases.source_indices].to_numpy()
        return ResizedImageDataset(config, canvases, targets, groups, is_synthetic=is_synthetic)


class MultiTaskSplitData(SplitData):
    """The samples that have a class label in any of several label sets, in random order.

    `classes` concatenates the classes of all label sets. A target has one index into it per label set, or -1.
    """

    def __init__(self, splits: list[SplitData], seed: int) -> None:
        self.name = splits[0].name
        self.task = splits[0].task
        self.targets = splits[0].targets
        self.classes = [label for split in splits for label in split.classes]
        class_offsets = accumulate((len(split.classes) for split in splits), initial=0)
        self._class_slices = [slice(start, stop) for start, stop in pairwise(class_offsets)]
        samples = pl.concat(split.samples for split in splits).unique("id", keep="first", maintain_order=True)
        self.samples = samples.sample(fraction=1, shuffle=True, seed=seed)
        self._class_indices_by_label_set = [
            {
                sample_id: class_slice.start + split.targets.get_target(row)
                for row, sample_id in enumerate(split.samples["id"])
            }
            for split, class_slice in zip(splits, self._class_slices, strict=True)
        ]

    def get_target(self, row: int, config: ModelConfig) -> Any:
        sample_id = self.samples["id"][row]
        return np.array([class_indices.get(sample_id, -1) for class_indices in self._class_indices_by_label_set])

    def prepare_network(self, network: Network) -> type[FineTuningModule]:
        attach_multi_task_head(network, self._class_slices)
        return MultiTaskFineTuningModule

    def split_by_label_set(
        self, network: Network, train_dataset: ResizedImageDataset, val_dataset: ResizedImageDataset | None
    ) -> Iterator[LabelSetNetwork]:
        for index, class_slice in enumerate(self._class_slices):
            yield LabelSetNetwork(
                extract_task_network(network, class_slice),
                _select_label_set(train_dataset, index, class_slice) or train_dataset,
                _select_label_set(val_dataset, index, class_slice),
            )


def _select_label_set(
    dataset: ResizedImageDataset | None, index: int, class_slice: slice
) -> ResizedImageDataset | None:
    """Return the rows of a multi-task `dataset` that have a label in label set `index`, with that set's classes."""
    if not dataset:
        return None
    class_indices = np.array(dataset.targets)[:, index]
    rows = np.flatnonzero(class_indices >= 0)
    if not len(rows):
        return None
    config = replace(dataset.config, classes=dataset.config.classes[class_slice])
    targets = (class_indices[rows] - class_slice.start).tolist()
    return ResizedImageDataset(config, dataset.images.select_rows(rows), targets, dataset.groups[rows])
