"""Instance segmentation on arrays: point labels, the mask branch, its decoding and its metrics."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from siftlake.formats.annotations import geometry
from siftlake.training.data.outline_points import OutlinePoints
from siftlake.training.data.view_rendering import render_images
from siftlake.training.data.views import BoxTable, create_tile_views, sample_views
from siftlake.training.instances import InstanceTarget, RunLengthMask
from siftlake.training.metrics import instance
from siftlake.training.networks import instance_head
from siftlake.training.networks.heads import InputSizes
from siftlake.training.runtime import ModelConfig, Prediction, encode_outline
from siftlake.training.tasks import ViewPolicy

SIZE = 64, 96
CONFIG = ModelConfig("instance", ["a"], SIZE, SIZE)
BOX = [20, 10, 70, 50]


def draw_triangle(x1, y1, x2, y2):
    y, x = np.indices(SIZE) + 0.5
    return (x > x1) & (y > y1) & ((x - x1) / (x2 - x1) + (y - y1) / (y2 - y1) < 1)


def create_target(*objects):
    """Each object is its xyxy box, whether it is a crowd, and whether it has a triangle as its outline."""
    boxes = np.array([[*xyxy, 0, is_crowd] for xyxy, is_crowd, _ in objects], np.float32)
    masks = [
        RunLengthMask.from_pixels(draw_triangle(*xyxy)) if has_outline else None for xyxy, _, has_outline in objects
    ]
    return InstanceTarget(boxes, SIZE, masks)


@given(
    arrays(bool, st.tuples(st.integers(0, 5), st.integers(0, 5))),
    st.lists(st.sampled_from([0, 1, 300]), min_size=4, max_size=4),
)
def test_outline_encoding_equals_pycocotools(patch, margins):
    top, bottom, left, right = margins
    pixels = np.pad(patch, [(top, bottom), (left, right)])
    if pixels.size:
        expected = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
        assert json.loads(encode_outline(patch, top, left, pixels.shape)) == expected | {
            "counts": expected["counts"].decode()
        }


def test_point_labels_match_the_pixels_of_flipped_mosaics():
    target, rng = create_target((BOX, False, True)), np.random.default_rng(0)
    anchors = np.full((1, 1, 2), np.nan)
    views = sample_views(np.zeros((16, 4), int), anchors, SIZE, SIZE, ViewPolicy(0.3, 0.7), (True, True), rng)
    pixels = torch.from_numpy(255 * draw_triangle(*BOX)[None, ..., None].repeat(3, axis=3).astype(np.uint8))
    images = render_images(pixels, [*map(torch.from_numpy, views)], SIZE)[:, 0] > 0.5
    batch = OutlinePoints([target]).sample_objects(
        torch.from_numpy(BoxTable([target.boxes]).transform_objects(views, SIZE))
    )
    x, y = batch.points.long().unbind(2)
    expected = images[torch.arange(16)[:, None, None, None], y.clamp(0, 63)[..., None], x.clamp(0, 95)[..., None, :]]
    assert batch.is_known.float().mean() > 0.4
    assert (batch.labels == expected)[batch.is_known].float().mean() > 0.97


@pytest.mark.parametrize(
    ("is_crowd", "has_outline", "trains_boxes", "trains_masks"),
    [(False, True, True, True), (False, False, True, False), (True, True, False, False)],
)
def test_only_outlines_of_single_objects_train_the_mask_branch(is_crowd, has_outline, trains_boxes, trains_masks):
    target = create_target((BOX, is_crowd, has_outline))
    objects = BoxTable([target.boxes]).transform_objects(create_tile_views(CONFIG, 1), SIZE, row_count=3)
    batch = OutlinePoints([target]).sample_objects(torch.from_numpy(objects))
    head = instance_head.InstanceHead([4], 1, "pixel_branch")
    logits = head([torch.randn(1, 4, 4, 6)], torch.rand(1, 3, *SIZE))
    head.compute_loss(logits, batch, InputSizes(SIZE, SIZE), torch.ones(1), "weighted").backward()
    assert head.last.bias.grad[:4].any() == trains_boxes
    assert head.coefficients.bias.grad.any() == head.prototypes[-1].bias.grad.any() == trains_masks


def test_decoded_mask_in_second_tile_equals_the_mask_that_is_trained():
    rng = np.random.default_rng(0)
    prototypes, coefficients = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 3, 4, 6), (2, 1, 3, 2, 2)])
    boxes = np.array([[[0.2, 0.1, 0.7, 0.8]]] * 2, np.float32)
    config = ModelConfig("instance", ["a"], (64, 168), SIZE)
    prediction = config.decode_outputs([np.array([[[0.0]], [[0.9]]]), boxes, coefficients, prototypes], (384, 672))
    tile_mask = geometry.rasterise_outline(geometry.parse_outline(*prediction.outlines), 672, 384)[:, 288:]
    points = ((torch.arange(384) + 0.5) / 384).expand(1, 1, 2, -1)
    tensors = map(torch.from_numpy, (prototypes[1:], coefficients[1:], boxes[1:].reshape(1, 1, 2, 2)))
    expected = instance_head._compute_mask_logits(*tensors, points)[0, 0].numpy() > 0
    window = np.s_[:348, 48:298]
    assert 0.2 < expected[window].mean() < 0.8
    assert (tile_mask == expected)[window].mean() > 0.99
    assert tile_mask.sum() == tile_mask[window].sum()


def score_triangles(target, triangles, scale=1):
    """Score predictions that are triangles in the boxes `triangles`, in an image that is `scale` times as large."""
    size = scale * SIZE[0], scale * SIZE[1]
    outlines = [encode_outline(draw_triangle(*box).repeat(scale, 0).repeat(scale, 1), 0, 0, size) for box in triangles]
    confidences = np.linspace(0.9, 0.6, len(triangles))
    prediction = Prediction(np.zeros(len(triangles), int), confidences, None, scale * np.array(triangles), outlines)
    target = target._replace(boxes=target.boxes * [scale, scale, scale, scale, 1, 1], size=size)
    record = instance.compute_sample_metrics(target, prediction, CONFIG)
    return instance.compute_score([record], np.zeros(1, int), CONFIG, 0)


@pytest.mark.parametrize("scale", [1, 2])
def test_mask_score_ignores_objects_without_an_outline(scale):
    found_box, missed_box = [72, 5, 92, 25], [72, 35, 92, 55]
    target = create_target((BOX, False, True), (found_box, False, False), (missed_box, False, False))
    score = score_triangles(target, [found_box, BOX], scale)
    assert (score.map50_95, score.box_map50, score.outlines) == pytest.approx((1, 2 / 3, 1), abs=0.01)


def test_boxes_are_scored_if_no_object_has_an_outline():
    score = score_triangles(create_target((BOX, False, False)), [BOX])
    assert (score.headline, score.selection_metric) == (("box mAP at 0.5", pytest.approx(1)), pytest.approx(1))
