import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightly.transforms import SimCLRTransform, SwaVTransform
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from siftlake.engine.augmentation import AugmentationPreset, generate_views, sample_crop_boxes
from siftlake.engine.augmentation_presets import PRESETS, choose_preset
from siftlake.engine.trainable_module import convert_to_float_images
from tests.support.basics import create_image

SAMPLE_COUNT = 1500
IMAGE_SIDE = 96
VIEW_SIZE = 56
MAX_KS_STATISTIC = 0.075  # samples from one distribution reach up to 0.06
# lightly's default augmentation, except for the hue.
LIGHTLY_PRESET = AugmentationPreset(
    min_crop_area=0.08,
    brightness_contrast=0.8,
    saturation=0.8,
    hue=0.03,
    greyscale_probability=0.2,
    blur_probability=0.5,
)


def create_test_image():
    """Return an image with colour, gradients along both axes and texture, so each augmentation changes a statistic."""
    y, x = np.mgrid[:IMAGE_SIDE, :IMAGE_SIDE] / IMAGE_SIDE
    detail = np.kron(np.random.default_rng(0).uniform(-25, 25, (IMAGE_SIDE // 4, IMAGE_SIDE // 4)), np.ones((4, 4)))
    return (np.dstack([70 + 140 * x, 60 + 90 * y, 120 - 50 * x]) + detail[..., None]).astype(np.uint8)


def compute_statistics(batch):
    grey, half = batch.mean(dim=1), batch.shape[2] // 2
    return {
        "brightness": grey.mean(dim=(1, 2)),
        "contrast": grey.std(dim=(1, 2)),
        "colourfulness": (batch.amax(dim=1) - batch.amin(dim=1)).mean(dim=(1, 2)),
        "red minus blue": (batch[:, 0] - batch[:, 2]).mean(dim=(1, 2)),
        "left minus right": (grey[..., :half] - grey[..., half:]).mean(dim=(1, 2)),
        "top minus bottom": (grey[:, :half] - grey[:, half:]).mean(dim=(1, 2)),
        "detail": grey.diff(dim=2).abs().mean(dim=(1, 2)),
    }


def compute_ks_statistics(views, reference_transform):
    np.random.seed(0)
    image = Image.fromarray(create_test_image())
    expected = compute_statistics(torch.stack([reference_transform(image)[0] for _ in range(SAMPLE_COUNT)]))
    return {
        name: ks_2samp(values.round(decimals=3), expected[name].round(decimals=3)).statistic
        for name, values in compute_statistics(views).items()
    }


def sample_views(preset: AugmentationPreset, size=VIEW_SIZE, area_range=None):
    torch.manual_seed(0)
    return generate_views(
        convert_to_float_images(torch.from_numpy(create_test_image())[None].expand(SAMPLE_COUNT, -1, -1, -1)),
        preset,
        size,
        area_range or (preset.min_crop_area, 1),
    )


def get_lightly_options(preset: AugmentationPreset, size=VIEW_SIZE):
    return {
        "cj_bright": preset.brightness_contrast,
        "cj_contrast": preset.brightness_contrast,
        "cj_sat": preset.saturation,
        "cj_hue": preset.hue,
        "random_gray_scale": preset.greyscale_probability,
        "gaussian_blur": preset.blur_probability,
        "sigmas": (0.1 * size / 224, 2 * size / 224),
        "normalize": None,
    } | ({} if "vertical" not in preset.flips else {"vf_prob": 0.5, "rr_prob": 0.5})


@pytest.mark.parametrize("preset", [LIGHTLY_PRESET, PRESETS["photo"], PRESETS["overhead"]])
@pytest.mark.long
def test_view_distribution_matches_lightly(preset: AugmentationPreset):
    statistics = compute_ks_statistics(
        sample_views(preset), SimCLRTransform(VIEW_SIZE, min_scale=preset.min_crop_area, **get_lightly_options(preset))
    )
    assert max(statistics.values()) < MAX_KS_STATISTIC, statistics


def test_local_crop_distribution_matches_swav():
    reference = SwaVTransform(
        (VIEW_SIZE, 24), (0, 1), (0.14, 0.05), (1, 0.14), **get_lightly_options(LIGHTLY_PRESET, 24)
    )
    statistics = compute_ks_statistics(sample_views(LIGHTLY_PRESET, 24, (0.05, 0.14)), reference)
    assert max(statistics.values()) < MAX_KS_STATISTIC, statistics


@pytest.mark.long
def test_distribution_comparison_detects_different_preset():
    statistics = compute_ks_statistics(
        sample_views(PRESETS["photo"]), SimCLRTransform(VIEW_SIZE, **get_lightly_options(LIGHTLY_PRESET))
    )
    assert min(statistics["brightness"], statistics["colourfulness"]) > 2 * MAX_KS_STATISTIC


def test_crop_distribution_matches_torchvision():
    torch.manual_seed(0)
    blank = torch.empty(1, 1000, 1000)
    expected = (
        np.array([RandomResizedCrop.get_params(blank, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(SAMPLE_COUNT)]) / 1000
    )
    actual = sample_crop_boxes(SAMPLE_COUNT, (0.08, 1), torch.device("cpu")).numpy()[:, [1, 0, 3, 2]]
    assert ks_2samp(actual, expected).statistic.max() < MAX_KS_STATISTIC


@given(st.sampled_from(sorted(PRESETS)), st.sampled_from([1, 3]), st.integers(8, 40), st.integers(8, 40))
def test_views_are_distinct_and_in_range(name, channels, side, size):
    torch.manual_seed(side)
    batch = generate_views(
        torch.rand(1, channels, side, side).expand(3, -1, -1, -1), PRESETS[name], size, (0.2, 0.9), view_count=2
    )
    assert batch.shape == (6, 3, size, size)
    assert 0 <= batch.min() <= batch.max() <= 1 + 1e-6
    assert len(batch.flatten(1).unique(dim=0)) == 6


def test_preset_is_chosen_by_image_domain():
    images = [np.asarray(create_image(seed)) for seed in range(20)]
    images_with_sky = [np.vstack([np.full((30, 96, 3), (150, 190, 250), np.uint8), image]) for image in images]
    assert choose_preset([image[..., :1].repeat(3, axis=2) for image in images]) == "sensor"
    assert choose_preset(images) == "overhead"
    assert choose_preset(images_with_sky) == "photo"
