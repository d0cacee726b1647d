"""Batched image augmentation on the batch's device, with independent random parameters for each sample.

Cropping, resizing, flipping and blurring are separable, so together they are two matrix products. Each colour jitter
operation is a 3 x 3 matrix and an offset.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from siftlake.engine.devices import disable_autocast, get_constant

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
MAX_ASPECT_RATIO = 4 / 3  # of a crop, in either orientation
CROP_ATTEMPTS = 10
BLUR_SIGMA_RANGE = (0.1, 2.0)  # in pixels, for a view of 224 pixels


@dataclass(frozen=True)
class AugmentationPreset:
    """The strengths and probabilities of the transformations that preserve an image's content."""

    min_crop_area: float  # the minimum area of a global crop, as a fraction of the image
    brightness_contrast: float  # brightness and contrast are scaled by 1 plus or minus at most this value
    saturation: float = 0.0
    hue: float = 0.0  # the maximum rotation, as a fraction of the colour circle
    jitter_probability: float = 0.8
    greyscale_probability: float = 0.0  # the probability of conversion to greyscale
    blur_probability: float = 0.0  # the probability of Gaussian blur
    max_noise_std: float = 0.0  # for pixel values from 0 to 1
    flips: tuple[str, ...] = ("horizontal",)  # with vertical and diagonal too, all eight symmetries of a square occur


def sample_crop_boxes(count: int, area_range: tuple[float, float], device: torch.device) -> Tensor:
    """Return (count, 4) of left, top, width and height from 0 to 1, distributed as in `RandomResizedCrop`."""
    areas = _sample_uniform(*area_range, (count, CROP_ATTEMPTS), device)
    max_log_ratio = math.log(MAX_ASPECT_RATIO)
    aspect_ratios = _sample_uniform(-max_log_ratio, max_log_ratio, (count, CROP_ATTEMPTS), device).exp()
    candidate_sizes = torch.stack([(areas * aspect_ratios).sqrt(), (areas / aspect_ratios).sqrt()], dim=-1)
    first_valid = (candidate_sizes <= 1).all(dim=-1).byte().argmax(dim=1)
    sizes = candidate_sizes[torch.arange(count, device=device), first_valid].clamp(max=1)
    return torch.cat([torch.rand_like(sizes) * (1 - sizes), sizes], dim=1)


def generate_views(
    images: Tensor, preset: AugmentationPreset, size: int, area_range: tuple[float, float], view_count: int = 1
) -> Tensor:
    """Return (view_count * n, 3, size, size) augmented views: the first view of every image, then the second.

    `images` is (n, 1 or 3, height, width), with values from 0 to 1, and the views have its dtype. `area_range` bounds
    a crop's fraction of the image.
    """
    with disable_autocast(images.device):
        crops = torch.cat([_crop_flip_and_blur(images, preset, size, area_range) for _ in range(view_count)])
        return jitter_colours(crops.expand(-1, 3, -1, -1), preset)


def jitter_colours(images: Tensor, preset: AugmentationPreset) -> Tensor:
    """Jitter the brightness, contrast, saturation and hue of (n, 3, height, width) `images` in a random order.

    Values are clipped to [0, 1] after each operation. Greyscale conversion and noise are applied last.
    """
    count, device = len(images), images.device
    with disable_autocast(device):
        identity = torch.eye(3, device=device)
        luma = get_constant(LUMA_WEIGHTS, device)
        strengths = get_constant(
            (preset.brightness_contrast, preset.brightness_contrast, preset.saturation, preset.hue), device
        )
        deltas = _sample_uniform(-1, 1, (count, 4), device) * strengths
        deltas = deltas * _sample_bernoulli(preset.jitter_probability, count, device)[:, None]
        brightness, contrast, saturation, hue = deltas.T[..., None, None]
        operations = [
            (1 + brightness) * identity,
            (1 + contrast) * identity,
            (1 + saturation) * identity - saturation * luma,
            _create_hue_rotation(hue),
        ]
        matrices = torch.stack(operations, dim=1).to(images.dtype)
        pixels = images.flatten(2)
        for operation_indices in torch.rand(count, 4, device=device).argsort(dim=1).T:
            is_contrast = operation_indices == 1
            offsets = -contrast * (is_contrast * (pixels.mean(dim=2).float() @ luma))[:, None, None]
            selected_matrices = matrices[torch.arange(count, device=device), operation_indices]
            pixels = torch.baddbmm(offsets.to(images.dtype), selected_matrices, pixels).clamp_(0, 1)
        if preset.greyscale_probability:
            is_grey = _sample_bernoulli(preset.greyscale_probability, count, device)[:, None, None]
            pixels = torch.where(is_grey, luma, identity).to(images.dtype) @ pixels
        if preset.max_noise_std:
            noise = torch.randn_like(pixels[:, :1]) * _sample_uniform(0, preset.max_noise_std, (count, 1, 1), device)
            pixels = pixels.add_(noise).clamp_(0, 1)
        return pixels.view(images.shape)


def _crop_flip_and_blur(
    images: Tensor, preset: AugmentationPreset, size: int, area_range: tuple[float, float]
) -> Tensor:
    count, device = len(images), images.device

    def sample_flips(flip: str) -> Tensor:
        return _sample_bernoulli(0.5 if flip in preset.flips else 0, count, device)

    left, top, width, height = sample_crop_boxes(count, area_range, device).T
    row_weights = compute_resize_weights(top, height, images.shape[2], size, sample_flips("vertical"))
    column_weights = compute_resize_weights(left, width, images.shape[3], size, sample_flips("horizontal"))
    if preset.blur_probability:
        blur_weights = _sample_blur_weights(preset.blur_probability, count, size, device)
        row_weights, column_weights = blur_weights @ row_weights, blur_weights @ column_weights
    row_weights, column_weights = row_weights.to(images.dtype), column_weights.to(images.dtype)
    crops = (images.flatten(1, 2) @ column_weights.mT).view(*images.shape[:3], size)
    crops = row_weights[:, None] @ crops
    if "diagonal" not in preset.flips:
        return crops
    return torch.where(sample_flips("diagonal")[:, None, None, None], crops.mT, crops)


def _sample_blur_weights(probability: float, count: int, size: int, device: torch.device) -> Tensor:
    """Return (count, size, size) matrices: a 1-D Gaussian blur with `probability`, and otherwise the identity."""
    sigmas = _sample_uniform(*BLUR_SIGMA_RANGE, (count,), device)
    sigmas = sigmas * _sample_bernoulli(probability, count, device) * size / 224
    positions = torch.arange(size, device=device)
    distances = (positions[:, None] - positions) / sigmas.clamp(min=0.01)[:, None, None]
    return (-0.5 * distances**2).clamp(min=-30).softmax(dim=2)


def compute_resize_weights(starts: Tensor, lengths: Tensor, input_size: int, size: int, is_flipped: Tensor) -> Tensor:
    """Return the (n, size, input_size) weights of an antialiased bilinear resize of n intervals within [0, 1]."""
    fractions = (torch.arange(size, device=starts.device) + 0.5) / size
    fractions = torch.where(is_flipped[:, None], 1 - fractions, fractions)
    centres = input_size * (starts[:, None] + lengths[:, None] * fractions)
    kernel_radii = (lengths * input_size / size).clamp(min=1)[:, None, None]
    weights = (centres[..., None] - 0.5 - torch.arange(input_size, device=starts.device)).abs_()
    weights = weights.div_(-kernel_radii).add_(1).clamp_(min=0)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def _create_hue_rotation(hue_shifts: Tensor) -> Tensor:
    """Return RGB rotation matrices about the grey axis, which approximate a shift of the HSV hue."""
    angles = 2 * math.pi * hue_shifts
    identity = torch.eye(3, device=hue_shifts.device)
    cross_product = (identity.roll(1, 0) - identity.roll(-1, 0)) / math.sqrt(3)
    return angles.cos() * identity + (1 - angles.cos()) / 3 + angles.sin() * cross_product


def _sample_uniform(low: float, high: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(low, high)


def _sample_bernoulli(probability: float, count: int, device: torch.device) -> Tensor:
    return torch.rand(count, device=device) < probability
