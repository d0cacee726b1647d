"""Mask supervision with fixed shapes: the labels of a grid of points around each of a few objects per view.

The grid is fixed to the object's box, so it needs no resampling for a view. Overlapping objects keep their pixels, and
a small object has as many points as a large one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from siftlake.training.instances import InstanceTarget
from siftlake.training.runtime import MASK_MARGIN

GRID_SIDE = 48  # points
OBJECTS_PER_VIEW = 8  # drawn with replacement


class InstanceBatch(NamedTuple):
    """The targets of n views. All fields but `boxes` describe OBJECTS_PER_VIEW objects of each."""

    boxes: Tensor  # (n, rows, 6), as for a detector
    box_rows: Tensor  # (n, objects): indices into `boxes`
    points: Tensor  # (n, objects, 2, GRID_SIDE): the x of the grid's columns and the y of its rows, in the view
    labels: Tensor  # (n, objects, GRID_SIDE, GRID_SIDE): 1 inside the outline, and 0 outside
    is_known: Tensor  # of the same shape; false outside the object's mosaic part, and if the view has no outline


class OutlinePoints(nn.Module):
    """The point labels of every object of `targets`, in the order of their `BoxTable`."""

    grid_fractions: Tensor
    packed_labels: Tensor
    has_outline: Tensor

    def __init__(self, targets: Sequence[InstanceTarget]) -> None:
        super().__init__()
        fractions = (np.arange(GRID_SIDE) + 0.5) / GRID_SIDE * (1 + 2 * MASK_MARGIN) - MASK_MARGIN
        objects = [(target.size, *pair) for target in targets for pair in zip(target.boxes, target.masks, strict=True)]
        packed_labels = np.zeros((len(objects), GRID_SIDE, GRID_SIDE // 8), np.uint8)
        for index, ((height, width), (x1, y1, x2, y2, *_), mask) in enumerate(objects):
            if mask:
                labels = mask.sample_grid((y1 + fractions * (y2 - y1)) / height, (x1 + fractions * (x2 - x1)) / width)
                packed_labels[index] = np.packbits(labels, axis=1, bitorder="little")
        self.register_buffer("grid_fractions", torch.tensor(fractions, dtype=torch.float32), persistent=False)
        self.register_buffer("packed_labels", torch.from_numpy(packed_labels), persistent=False)
        self.register_buffer("has_outline", torch.from_numpy(packed_labels.any(axis=(1, 2))), persistent=False)

    def sample_objects(self, objects: Tensor) -> InstanceBatch:
        """Draw from the rows of `BoxTable.transform_objects` that have an outline and are not ignored."""
        is_eligible = (objects[..., 4] >= 0) & (objects[..., 5] == 0) & self.has_outline[objects[..., 6].long()]
        box_rows, has_object = sample_true_indices(is_eligible[:, None].expand(-1, OBJECTS_PER_VIEW, -1))
        selected = objects.take_along_dim(box_rows[..., None], 1)
        starts, stops, part_starts, part_stops = selected[..., 7:, None].chunk(4, dim=2)
        points = starts + self.grid_fractions * (stops - starts)
        is_column_known, is_row_known = ((points >= part_starts) & (points <= part_stops)).unbind(2)
        is_known = is_row_known[..., None] & is_column_known[..., None, :] & has_object[..., None, None]
        bit_indices = torch.arange(8, dtype=torch.uint8, device=objects.device)
        labels = (self.packed_labels[selected[..., 6].long()][..., None] >> bit_indices & 1).flatten(3)
        return InstanceBatch(objects[..., :6], box_rows, points, labels.float(), is_known)


def sample_true_indices(is_true: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of a random true element along the last axis, and whether there is one."""
    priorities, indices = torch.where(is_true, torch.rand(is_true.shape, device=is_true.device), -1).max(dim=-1)
    return indices, priorities >= 0
