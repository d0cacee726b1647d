"""Views transform pixels, masks and boxes consistently, from device memory and from files."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from siftlake.training.data.view_loader import ViewLoader
from siftlake.training.data.view_rendering import render_images, render_masks
from siftlake.training.data.views import BoxTable, create_tile_views, sample_views
from siftlake.training.runtime import ModelConfig
from siftlake.training.tasks import ViewPolicy
from tests.support.training_datasets import create_scene_dataset

CANVAS, VIEW_SIZE = (90, 120), (64, 80)
BOXES = np.array(
    [[45, 35, 65, 60, 0, 0], [10, 5, 50, 30, 1, 0], [70, 40, 118, 88, 2, 0], [0, 60, 30, 90, 3, 0]], np.float32
)


def convert_to_tensors(views):
    return [torch.from_numpy(array) for array in views]


@given(st.integers(0, 10**6), st.sampled_from([0, 1]))
def test_boxes_enclose_their_objects_in_rendered_pixels_and_masks(seed, mosaic_probability):
    masks = np.zeros((4, *CANVAS), np.int16)
    for mask, (x1, y1, x2, y2, label, _) in zip(masks, BOXES.astype(int), strict=True):
        mask[y1:y2, x1:x2] = label + 1
    images = torch.from_numpy((masks[..., None] == [1, 2, 3]).astype(np.uint8) * 255)
    anchors = (BOXES[:, None, [1, 0]] + BOXES[:, None, [3, 2]]) / 2
    policy, rng = ViewPolicy(0.5, mosaic_probability, 0.5), np.random.default_rng(seed)
    views = sample_views(rng.permutation(4)[None], anchors, CANVAS, VIEW_SIZE, policy, (True, True), rng)
    boxes = BoxTable(BOXES[:, None]).transform_boxes(views, VIEW_SIZE, 4)[0]
    pixels = render_images(images, convert_to_tensors(views), VIEW_SIZE)[0].numpy()
    mask = render_masks(torch.from_numpy(masks), convert_to_tensors(views), VIEW_SIZE)[0].numpy()
    for label in range(3):
        box = boxes[boxes[:, 4] == label, :4]
        for is_object, stride in ((pixels[label] > 0.6, 1), (mask == label + 1, 2)):
            y, x = np.nonzero(is_object)
            if len(y) > 8:
                extent = stride * np.array([x.min(), y.min(), x.max() + 1, y.max() + 1])
                assert box[0] == pytest.approx(extent, abs=1.3)
            elif len(box):
                assert (box[0, 2:] - box[0, :2]).min() < 8


def test_tile_views_reproduce_the_inference_tiles():
    config = ModelConfig("detect", ["a"], CANVAS, VIEW_SIZE)
    images = np.random.default_rng(0).integers(0, 256, (2, *CANVAS, 3), np.uint8)
    rendered = render_images(torch.from_numpy(images), convert_to_tensors(create_tile_views(config, 2)), VIEW_SIZE)
    expected = np.concatenate([config.cut_tiles(image) for image in images])
    assert np.array_equal((255 * rendered).round().permute(0, 2, 3, 1), expected)


def test_mostly_cropped_box_is_ignored_and_dropped_first():
    views = create_tile_views(ModelConfig("detect", ["a"], CANVAS, VIEW_SIZE), 1).select_rows(slice(1))
    table = BoxTable([np.array([[76, 10, 110, 30, 0, 0], [5, 5, 20, 20, 1, 0], [100, 70, 110, 80, 2, 0]], np.float32)])
    assert table.transform_boxes(views, VIEW_SIZE, 3)[0, :, 4:].tolist() == [[1, 0], [0, 1], [-1, 0]]
    assert table.transform_boxes(views, VIEW_SIZE, 1)[0, :, 4].tolist() == [1]


@pytest.mark.parametrize("task", ["classify", "detect", "segment"])
def test_batches_from_files_equal_those_from_device_memory(task, tmp_path):
    loader = ViewLoader(create_scene_dataset(task, tmp_path).select_images(np.arange(3, 9)), (48, 64))
    views = loader.sample_views(np.arange(4), np.random.default_rng(0))
    from_files = loader.render_views(loader.load_views(views))
    loader.upload_data(torch.device("cpu"))
    assert loader.images is not None
    assert all(map(torch.equal, from_files, loader.render_views(loader.load_views(views))))
