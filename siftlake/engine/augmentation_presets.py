"""The augmentation preset of each image domain, and detection of the domain."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from siftlake.arrays import Pixels
from siftlake.engine.augmentation import AugmentationPreset

PRESETS = {
    "photo": AugmentationPreset(
        min_crop_area=0.2,
        brightness_contrast=0.4,
        saturation=0.2,
        hue=0.02,
        greyscale_probability=0.0,
        blur_probability=0.2,
    ),
    "sensor": AugmentationPreset(min_crop_area=0.35, brightness_contrast=0.5, blur_probability=0.5, max_noise_std=0.05),
    "overhead": AugmentationPreset(
        min_crop_area=0.3,
        brightness_contrast=0.3,
        saturation=0.3,
        hue=0.03,
        blur_probability=0.3,
        flips=("horizontal", "vertical", "diagonal"),
    ),
}
MAX_GREY_CHROMA = 3  # out of 255; JPEG compression leaves this much chroma in a greyscale image
MIN_VERTICAL_ASYMMETRY = 0.04


def is_grey(images: Sequence[Pixels]) -> bool:
    """Return whether all RGB `images` are greyscale, apart from compression artefacts."""
    return all(np.ptp(image, axis=2).mean() < MAX_GREY_CHROMA for image in images)


def choose_preset(images: Sequence[Pixels]) -> str:
    """Return "sensor" for greyscale `images`, "photo" for vertically asymmetric ones, and otherwise "overhead"."""
    if is_grey(images):
        return "sensor"
    return "photo" if measure_vertical_asymmetry(images) > MIN_VERTICAL_ASYMMETRY else "overhead"


def measure_vertical_asymmetry(images: Sequence[Pixels]) -> float:
    """Return the RMS colour difference between the top and bottom thirds, minus that between the left and right."""
    thumbnails = [np.asarray(Image.fromarray(image).resize((3, 3), Image.Resampling.BOX)) for image in images]
    cells = np.stack(thumbnails).astype(np.float32) / 255
    vertical_differences = (cells[:, 0] - cells[:, 2]).mean(axis=1)
    horizontal_differences = (cells[:, :, 0] - cells[:, :, 2]).mean(axis=1)
    return float(np.sqrt((vertical_differences**2).mean()) - np.sqrt((horizontal_differences**2).mean()))
