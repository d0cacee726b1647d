"""The closed-form parts of an adapter, and the plan of `pretrain`, on arrays."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from siftlake.ssl.descriptors import (
    DESCRIPTOR_NAMES,
    compute_base_inputs,
    fit_stage_poolings,
    locate_foreground,
    resize_images,
)
from siftlake.training.adapter_fitting import (
    SelectionLabels,
    compute_average_precisions,
    fit_adapter_head,
    select_default_weights,
)
from siftlake.training.planning.pretraining_plan import PretrainingPlanner

NO_LABELS = SelectionLabels(*[np.zeros(0, np.int64)] * 3)


def create_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def create_inputs(row_count, **named_inputs):
    names = ("base", "patches", *DESCRIPTOR_NAMES)
    return {name: create_noise(row_count, 6, seed=seed) for seed, name in enumerate(names)} | named_inputs


def test_one_label_each_classifies_new_points_of_two_parallel_curves():
    positions, labels = torch.linspace(0, 3, 200), torch.arange(200) % 2
    angles = torch.arange(1, 4) * positions[:, None]
    points = torch.cat([angles.cos(), angles.sin(), 1.5 * labels[:, None]], dim=1)
    is_new = torch.arange(200) % 5 == 2
    head, _ = fit_adapter_head({"base": points[~is_new]}, torch.empty(0), {"base": 1.0}, NO_LABELS)

    def compute_accuracy(vectors):
        predictions = torch.cdist(vectors[is_new], vectors[[50, 151]]).argmin(dim=1)
        return (predictions == labels[is_new]).float().mean()

    assert compute_accuracy(points) < 0.8
    assert compute_accuracy(head(points)[:, points.shape[1] :]) > 0.9


@pytest.mark.parametrize("informative_name", ["patches", *DESCRIPTOR_NAMES])
def test_labels_select_the_informative_descriptor(informative_name):
    labels = np.arange(90) % 3
    inputs = create_inputs(90, **{informative_name: torch.eye(6)[labels] + 0.3 * create_noise(90, 6, seed=9)})
    selection_labels = SelectionLabels(np.arange(90), labels, np.arange(90))
    _, weights = fit_adapter_head(inputs, create_noise(50, 6), {"base": 1.0}, selection_labels)
    assert weights[informative_name] > sum(weights.values()) / 2


def test_grey_images_rely_on_the_base_encoder_only_if_it_finds_them_diverse():
    diverse_vectors, similar_vectors = (torch.nn.functional.normalize(create_noise(50, 8) + mean) for mean in (0, 3))
    diverse_weights = select_default_weights("sensor", False, diverse_vectors.numpy())
    similar_weights = select_default_weights("sensor", False, similar_vectors.numpy())
    assert diverse_weights["base"] > diverse_weights["texture"]
    assert similar_weights["base"] < similar_weights["texture"]


def test_identical_images_give_finite_vectors():
    inputs = {name: torch.ones(16, 6) for name in ("base", *DESCRIPTOR_NAMES)}
    head, _ = fit_adapter_head(inputs, torch.zeros(16, 6), {"base": 1.0, "texture": 1.0}, NO_LABELS)
    assert head(torch.cat([torch.ones(1, 12), create_noise(1, 12)])).isfinite().all()


def test_average_precision_matches_scikit_learn_outside_the_own_group():
    vectors, labels, groups = torch.nn.functional.normalize(create_noise(30, 4)), np.arange(30) % 3, np.arange(30) // 5
    precisions = compute_average_precisions(vectors, SelectionLabels(np.arange(30), labels, groups))
    for row, precision in enumerate(precisions):
        others = groups != groups[row]
        expected = average_precision_score(labels[others] == labels[row], vectors[others] @ vectors[row])
        assert precision == pytest.approx(expected, abs=1e-5)


def test_foreground_is_found_only_where_the_variance_is_concentrated():
    cells = create_noise(64, 16, 16, 8)
    assert locate_foreground(cells.flatten(1, 2)) is None
    cells[:, 2:6, 8:12] *= 2
    assert locate_foreground(cells.flatten(1, 2)) == pytest.approx((0.125, -0.25, 0.07), abs=0.01)


def test_anomaly_describes_a_single_unusual_cell_at_any_position():
    (stage,), _ = fit_stage_poolings([1 + 0.1 * create_noise(64, 100, 16)])
    cells = 1 + 0.1 * create_noise(3, 100, 16, seed=1)
    cells[0, 5, 0] = cells[1, 77, 0] = cells[2, 5, 1] = 2
    anomalies = torch.nn.functional.normalize(stage(cells).anomaly)
    assert anomalies[0] @ anomalies[1] > 0.7 > 0.3 > anomalies[0] @ anomalies[2]


def test_novelty_ranks_images_with_a_defect_of_any_kind_first():
    (pooling,), _ = fit_stage_poolings([1 + 0.1 * create_noise(64, 100, 16)])
    feature_maps = 1 + 0.1 * create_noise(20, 10, 10, 16, seed=1)
    for index in range(5):
        feature_maps[index, index, 2 * index, 3 * index] = 2
    novelty = compute_base_inputs(pooling, torch.empty(20, 0), feature_maps)["novelty"]
    assert novelty[:5].min() > novelty[5:].max()


def test_resizing_matches_antialiased_interpolation():
    images = create_noise(2, 3, 28, 28)
    expected = torch.nn.functional.interpolate(images, 12, mode="bilinear", antialias=True)
    torch.testing.assert_close(resize_images(images, 12), expected, atol=1e-4, rtol=0)


def test_plan_follows_the_budget_and_its_missing_seconds_are_enough():
    def create_planner(seconds):
        return PretrainingPlanner(seconds, seconds_per_pixel=1e-6, views_per_epoch=4000, adapter_pass_count=2600)

    sizes = (64, 96, 128)
    short_plan = create_planner(300).plan_adaptation(sizes)
    assert (short_plan.size, short_plan.trains_network) == (128, False)
    assert create_planner(300.001 + short_plan.missing_seconds).plan_adaptation(sizes).trains_network
    assert create_planner(45).plan_adaptation(sizes).size == 96
    assert [create_planner(seconds).plan_training(sizes).size for seconds in (60, 1200, math.inf)] == [64, 96, 128]
