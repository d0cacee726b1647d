"""Decoded data sets for testing the trainers without a lake."""

import numpy as np

from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.instances import InstanceTarget, RunLengthMask
from siftlake.training.runtime import ModelConfig
from tests.support.learnable_sets import OBJECT_COLOURS, SCENE_SHAPE, create_mask, create_scene


def attach_rectangular_masks(boxes):
    y, x = np.indices(SCENE_SHAPE)
    masks = [RunLengthMask.from_pixels((x >= x1) & (x < x2) & (y >= y1) & (y < y2)) for x1, y1, x2, y2 in boxes[:, :4]]
    return InstanceTarget(boxes, SCENE_SHAPE, masks)


def create_scene_dataset(task, directory, image_count=12):
    """Return scenes with their boxes or masks, or with a class label that says whether they are empty."""
    scenes = [create_scene(index) for index in range(image_count)]
    colours = list(OBJECT_COLOURS)
    if task == "segment":
        masks = (create_mask(index).view(np.int8).astype(np.int16) for index in range(image_count))
        classes, targets = ["floor", *colours], load_or_write_rows(directory / "masks.raw", enumerate(masks))
    elif task in ("detect", "instance"):
        rows = ([[*xyxy, colours.index(label), 0] for label, *xyxy in boxes] for _, boxes in scenes)
        classes, targets = colours, [np.array(boxes, np.float32).reshape(-1, 6) for boxes in rows]
        if task == "instance":
            targets = list(map(attach_rectangular_masks, targets))
    else:
        classes, targets = ["empty", "occupied"], [int(bool(boxes)) for _, boxes in scenes]
    images = load_or_write_rows(directory / "images.raw", enumerate(pixels for pixels, _ in scenes))
    config = ModelConfig(task, classes, SCENE_SHAPE, SCENE_SHAPE)
    return ResizedImageDataset(config, images, targets, np.arange(image_count), (True, True))
