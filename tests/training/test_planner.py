"""The planner's choices for given throughputs."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from siftlake.training.planning.plan import DataProfile, EncoderProfile
from siftlake.training.planning.planner import Planner

CPU_SECONDS_PER_IMAGE = {"vit": 0.08, "cnn": 0.007}  # at 224 px
GPU_SPEEDUP = 1000


def create_data(task="detect", train_count=500, size=(640, 640), box_side=0.05, is_colour=True):
    return DataProfile(
        task=task,
        classes=["a", "b"],
        train_count=train_count,
        holdout_count=train_count // 4,
        typical_size=size,
        is_colour=is_colour,
        box_sides=[box_side],
    )


def list_plans(data, seconds, device="cpu", fallback="cnn", **options):
    def profile(name):
        stride = 14 if name == "vit" else 16
        return EncoderProfile(
            name=name,
            seconds_per_pixel=CPU_SECONDS_PER_IMAGE[name] / 224**2 / (GPU_SPEEDUP if device == "cuda" else 1),
            is_transformer=name == "vit",
            default_side=224,
            round_input_side=lambda pixels: stride * max(2, round(pixels / stride)),
            supports_feature_cache=True,
            supports_any_size=True,
        )

    return Planner(data=data, seconds=seconds, device=device, **options).list_plans(["vit", "large"], fallback, profile)


def summarise(plans):
    return [(plan.encoder, plan.frozen) for plan in plans]


def test_many_small_defect_images_on_a_cpu_train_a_cnn_at_low_resolution():
    (plan,) = list_plans(create_data(train_count=1100, size=(200, 200), box_side=0.25), 130)
    assert (plan.encoder, plan.frozen) == ("cnn", False)
    assert 128 <= max(plan.canvas) <= 160


def test_few_photographs_use_the_frozen_transformer_and_sensor_images_race_it():
    options = {"train_count": 100, "size": (400, 500), "box_side": 0.3}
    assert summarise(list_plans(create_data(**options), 250)) == [("vit", True)]
    assert summarise(list_plans(create_data(**options, is_colour=False), 250)) == [("cnn", False), ("vit", True)]


@pytest.mark.parametrize(("seconds", "expected"), [(60, "vit"), (1200, "large")])
def test_gpu_fine_tunes_the_largest_affordable_transformer(seconds, expected):
    assert summarise(list_plans(create_data(), seconds, "cuda")) == [(expected, False)]


def test_requested_encoder_size_and_batch_are_kept():
    (plan,) = list_plans(create_data(train_count=5000), 60, fallback=None, size=280, batch=3)
    assert (plan.encoder, plan.canvas, plan.batch) == ("vit", (280, 280), 3)


@given(
    st.sampled_from(["classify", "detect", "segment"]),
    st.integers(4, 10**5),
    st.tuples(st.integers(16, 6000), st.integers(16, 6000)),
    st.floats(0.002, 1),
    st.floats(5, 3000),
)
def test_longer_budget_never_lowers_the_cnn_resolution(task, train_count, size, box_side, seconds):
    data = create_data(task, train_count, size, box_side)
    plans = [plan for factor in (1, 4) for plan in list_plans(data, factor * seconds)]
    for plan in plans:
        assert all(0 < view <= tile <= side for view, tile, side in zip(plan.view, plan.tile, plan.canvas, strict=True))
        assert plan.batch >= 2
    areas = [math.prod(plan.canvas) for plan in plans if plan.encoder == "cnn"]
    assert areas == sorted(areas)
