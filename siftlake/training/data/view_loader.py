"""Batches of augmented views with fixed shapes, from a data set that stays on the device if it fits there."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from siftlake.arrays import Ints
from siftlake.engine.device_data import upload_arrays
from siftlake.engine.memmap_array import MemmapArray
from siftlake.tasks import TASK_SPECS
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.data.outline_points import OutlinePoints
from siftlake.training.data.target_statistics import compute_target_statistics
from siftlake.training.data.view_rendering import render_images, render_masks
from siftlake.training.data.views import BoxTable, Views, create_tile_views, sample_views
from siftlake.training.instances import get_boxes
from siftlake.training.runtime import Size
from siftlake.training.tasks import TASK_ALGORITHMS

BOX_COUNT_SAMPLE_SIZE = 256  # the views from which the number of box rows is estimated
BOX_COUNT_HEADROOM = 1.25


class ViewLoader(nn.Module):
    """Samples and renders views of `view_size`, with the fraction `jitter` of the task's scale jitter.

    After a successful `upload_data`, `load_views` returns only their geometry, and `render_views` resamples them on the
    device. Otherwise `load_views` resamples them from the files.
    """

    images: Tensor | None
    masks: Tensor | None
    class_frequencies: Tensor

    def __init__(self, dataset: ResizedImageDataset, view_size: Size, jitter: float = 1) -> None:
        super().__init__()
        self.dataset = dataset
        self.view_size = view_size
        config, task_spec = dataset.config, TASK_SPECS[dataset.config.task]
        policy = TASK_ALGORITHMS[config.task].view_policy
        self.policy = replace(policy, scale_jitter=jitter * policy.scale_jitter)
        self.has_masks = task_spec.has_mask
        statistics = compute_target_statistics(dataset)
        self.anchors = statistics.anchors
        views_per_image = max(1, math.prod(config.canvas) / math.prod(view_size))
        self.views_per_epoch = views_per_image * len(dataset.images)
        # The image of each row that the training loop samples from.
        self.row_images = np.arange(len(dataset.images)).repeat(
            round(views_per_image) * statistics.repeat_factors.astype(int)
        )
        self.register_buffer("class_frequencies", torch.from_numpy(statistics.class_frequencies), persistent=False)
        self.register_buffer("images", None, persistent=False)
        self.register_buffer("masks", None, persistent=False)

        self.labels = None if task_spec.is_spatial else np.array(dataset.targets)
        self.outline_points = OutlinePoints(dataset.targets) if task_spec.has_outlines else None
        self.box_table = BoxTable(list(map(get_boxes, dataset.targets))) if task_spec.has_boxes else None
        if self.box_table:
            rng = np.random.default_rng(0)
            views = self.sample_views(rng.integers(len(self.row_images), size=BOX_COUNT_SAMPLE_SIZE), rng)
            view_sets = [views, create_tile_views(config, len(dataset.images))] if view_size == config.tile else [views]
            max_count = max(self.box_table.transform_boxes(views, view_size).shape[1] for views in view_sets)
            self.box_row_count = math.ceil(BOX_COUNT_HEADROOM * max_count)

    def upload_data(self, device: torch.device) -> None:
        """Copy the images and masks to `device` if they fit there."""
        if self.images is None and (tensors := upload_arrays(self._get_arrays(), device)):
            self.images, self.masks = tensors[0], tensors[1] if self.has_masks else None

    def sample_views(self, rows: Ints, rng: np.random.Generator) -> Views:
        """Return a random view for each of `rows`, which are indices into `row_images`."""
        mosaic_images = rng.choice(self.row_images, (len(rows), 3))
        image_indices = np.column_stack([self.row_images[rows], mosaic_images])
        dataset = self.dataset
        return sample_views(
            image_indices, self.anchors, dataset.config.canvas, self.view_size, self.policy, dataset.flips, rng
        )

    def load_views(self, views: Views) -> list[Tensor]:
        """Return the tensors that `render_views` needs on the device."""
        targets = []
        if self.labels is not None:
            targets.append(torch.from_numpy(self.labels[views.image_indices[:, 0]]))
        elif self.box_table:
            transform = self.box_table.transform_objects if self.outline_points else self.box_table.transform_boxes
            targets.append(torch.from_numpy(transform(views, self.view_size, self.box_row_count)))
        if self.images is not None:
            return [*map(torch.from_numpy, views), *targets]
        rendered = []
        for array, render in zip(self._get_arrays(), (render_images, render_masks), strict=False):
            file_views = views._replace(image_indices=array.get_file_rows(views.image_indices))
            rendered.append(render(from_dlpack(array.map_file()), [*map(torch.from_numpy, file_views)], self.view_size))
        return [*rendered, *targets]

    def render_views(self, batch: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """Return the (n, 3, height, width) images from 0 to 1 and the targets for a result of `load_views`.

        The targets are class indices, tags, masks from `render_masks`, boxes from `BoxTable.transform_boxes`, or an
        `InstanceBatch`.
        """
        targets = self.outline_points.sample_objects(batch[-1]) if self.outline_points else batch[-1]
        if self.images is None:
            return batch[0], targets
        views = batch[: len(Views._fields)]
        if self.masks is not None:
            targets = render_masks(self.masks, views, self.view_size)
        return render_images(self.images, views, self.view_size), targets

    def _get_arrays(self) -> list[MemmapArray]:
        return [self.dataset.images, self.dataset.targets] if self.has_masks else [self.dataset.images]
