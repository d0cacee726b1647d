"""Resizes images of different sizes on a device as Pillow does, without launching a kernel for each image.

Antialiased resampling is a matrix product along each axis. The images are gathered into one padded tensor, and each
image's matrices have zero weights for the padding.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

PADDING_MULTIPLE = 8  # tensor cores need aligned rows


def _evaluate_bilinear(distances: Tensor) -> Tensor:
    return (1 - distances).clamp_(min=0)


def _evaluate_bicubic(distances: Tensor) -> Tensor:
    """Keys' cubic convolution kernel with a = -0.5, in factored form."""
    inner = (distances - 1) * ((1.5 * distances - 1) * distances - 1)
    outer = 0.5 * (1 - distances) * (2 - distances).clamp_(min=0).square()
    return torch.where(distances < 1, inner, outer)


# name -> (radius, weight as a function of distance)
FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, _evaluate_bilinear),
    "bicubic": (2, _evaluate_bicubic),
}


def resize_images(images: Sequence[Tensor], size: int, interpolation: str) -> Tensor:
    """Return the uint8 (3, height, width) `images` as one uint8 (n, 3, size, size) tensor on the same device."""
    device = images[0].device
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    shapes = np.array([image.shape[1:] for image in images])
    padded_height, padded_width = (-(-shapes.max(axis=0) // PADDING_MULTIPLE) * PADDING_MULTIPLE).tolist()
    heights, widths = torch.from_numpy(shapes).to(device, non_blocking=True).T
    pixels = _gather_padded(images, heights, widths, padded_height, padded_width).to(dtype)
    horizontal = _build_resampling_matrices(widths, padded_width, size, interpolation, dtype)
    vertical = _build_resampling_matrices(heights, padded_height, size, interpolation, dtype)
    # Pillow rounds to 8 bits after each pass.
    pixels = (pixels.flatten(1, 2) @ horizontal.mT).round_().clamp_(0, 255)
    pixels = (vertical @ pixels.view(len(images), padded_height, 3 * size)).round_().clamp_(0, 255)
    return pixels.to(torch.uint8).view(len(images), size, 3, size).transpose(1, 2)


def _gather_padded(
    images: Sequence[Tensor], heights: Tensor, widths: Tensor, padded_height: int, padded_width: int
) -> Tensor:
    """Return the (n, padded_height, 3, padded_width) pixels of `images`. The padding has arbitrary values."""
    pixels: Tensor = torch.ops.aten.flatten_dense_tensors([*images, images[0].new_zeros(padded_width)])
    plane_sizes = heights * widths
    image_offsets = 3 * (plane_sizes.cumsum(0) - plane_sizes)
    plane_offsets = image_offsets[:, None] + plane_sizes[:, None] * torch.arange(3, device=pixels.device)
    row_indices = torch.arange(padded_height, device=pixels.device).minimum(heights[:, None] - 1)
    row_offsets = (row_indices * widths[:, None])[:, :, None] + plane_offsets[:, None]
    return pixels.unfold(0, padded_width, 1)[row_offsets]


def _build_resampling_matrices(
    lengths: Tensor, padded_length: int, size: int, interpolation: str, dtype: torch.dtype
) -> Tensor:
    """Return (n, size, padded_length) matrices, each of which resamples the first `lengths[i]` pixels to `size`."""
    radius, evaluate_filter = FILTERS[interpolation.lower()]
    lengths = lengths[:, None, None]
    scales = lengths / size
    filter_scales = scales.clamp(min=1)
    centres = (torch.arange(size, device=lengths.device)[:, None] + 0.5) * scales - 0.5
    tap_count = math.ceil(2 * radius * max(1, padded_length / size)) + 1
    first_taps = (centres - radius * filter_scales).ceil().long()
    taps = first_taps + torch.arange(tap_count, device=lengths.device)
    weights = evaluate_filter((taps - centres).abs() / filter_scales) * ((taps >= 0) & (taps < lengths))
    weights /= weights.sum(dim=2, keepdim=True)
    matrices = torch.zeros((len(lengths), size, padded_length), dtype=dtype, device=lengths.device)
    return matrices.scatter_add_(2, taps.clamp(0, padded_length - 1), weights.to(dtype))
