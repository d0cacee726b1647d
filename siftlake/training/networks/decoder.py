"""Decoders from an encoder's feature maps to one map of a fine stride."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import interpolate

FUSED_CHANNELS = 192
MAX_PYRAMID_CHANNELS = 128
MIN_FUSION_STRIDE = 8  # finer feature maps are downsampled to this stride


def resize_feature_map(feature_map: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (n, channels, height, width) `feature_map` bilinearly to `size`."""
    if tuple(feature_map.shape[2:]) == tuple(size):
        return feature_map
    return interpolate(feature_map, tuple(size), mode="bilinear")


class FeatureFusion(nn.Module):
    """Projects feature maps of any shapes to `out_channels` and sums them top-down, as in a feature pyramid."""

    def __init__(self, channel_counts: list[int], out_channels: int = FUSED_CHANNELS) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(count, out_channels, 1, bias=False) for count in channel_counts)
        self.finish = nn.Sequential(nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True), nn.Dropout2d(0.1))

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        max_size = [math.ceil(side / MIN_FUSION_STRIDE) for side in images.shape[2:]]
        total = None
        for projection, feature_map in zip(reversed(self.projections), reversed(feature_maps), strict=True):
            if feature_map.shape[2] > max_size[0]:
                feature_map = resize_feature_map(feature_map, max_size)
            projected = projection(feature_map)
            if total is None:
                total = projected
            elif total.shape[2:] == (1, 1):  # a class token broadcasts
                total = projected + total
            else:
                total = projected + resize_feature_map(total, projected.shape[2:])
        fused: Tensor = self.finish(total)
        return fused


class PixelBranchDecoder(nn.Module):
    """For an encoder with one coarse stride, such as a ViT. A thin branch on the pixels adds the detail.

    It produces `out_channels` channels at a stride of `2 ** downsample_count`.
    """

    def __init__(self, channel_counts: list[int], out_channels: int, downsample_count: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.merged = FeatureFusion(channel_counts)
        self.context = nn.Sequential(
            create_conv_block(FUSED_CHANNELS, FUSED_CHANNELS), create_conv_block(FUSED_CHANNELS, out_channels, 1)
        )
        detail_channels = [3, *(16 * 2**index for index in range(downsample_count - 1)), out_channels]
        self.detail = nn.Sequential(*(create_conv_block(*pair, stride=2) for pair in pairwise(detail_channels)))
        self.blend = nn.Sequential(*(create_conv_block(out_channels, out_channels) for _ in range(2)))

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        detail = self.detail(images)
        context = resize_feature_map(self.context(self.merged(feature_maps, images)), detail.shape[2:])
        blended: Tensor = context + self.blend(context + detail)
        return blended


class PyramidDecoder(nn.Module):
    """A feature pyramid for an encoder whose maps have strides of 4, 8, 16 and 32, as those of most CNNs do.

    It produces `out_channels` channels at a stride of `2 ** downsample_count`, with more at the coarser levels.
    """

    def __init__(self, channel_counts: list[int], out_channels: int, downsample_count: int) -> None:
        super().__init__()
        self.out_channels = out_channels = out_channels * 2 // 3
        level_counts = channel_counts[downsample_count - 2 :]
        widths = [min(MAX_PYRAMID_CHANNELS, out_channels * 2**level) for level in range(len(level_counts))]
        self.laterals = nn.ModuleList(create_conv_block(*pair, 1) for pair in zip(level_counts, widths, strict=True))
        self.reductions = nn.ModuleList(create_conv_block(coarse, fine) for fine, coarse in pairwise(widths))
        self.blend = nn.Sequential(
            *(create_conv_block(out_channels, out_channels) for _ in range(downsample_count - 1))
        )

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        levels = feature_maps[-len(self.laterals) :]
        total = self.laterals[-1](levels[-1])
        for level in reversed(range(len(self.reductions))):
            fine = self.laterals[level](levels[level])
            total = fine + resize_feature_map(self.reductions[level](total), fine.shape[2:])
        blended: Tensor = total + self.blend(total)
        return blended


# The keys are stored with a head's weights.
DECODERS: dict[str, type[PixelBranchDecoder | PyramidDecoder]] = {
    "pixel_branch": PixelBranchDecoder,
    "pyramid": PyramidDecoder,
}


def create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    """Return a convolution followed by batch normalisation and ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
