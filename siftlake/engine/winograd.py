"""3 x 3 convolutions by Winograd's minimal filtering (Lavin and Gray, arXiv 1509.09308), for fp32 training on a CPU.

A tile of 4 x 4 outputs takes 36 multiplications per pair of channels instead of 144, in the forward pass and in both
gradients. PyTorch's own CPU kernels compute the direct sum, at close to the peak rate of the processor.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

INTERPOLATION_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}  # by the side of an output tile; infinity is implied
MIN_CHANNELS = 48  # with fewer, transforming the tiles costs more than it saves
BLOCK_TILES = 256  # are processed together, so that their intermediate results stay in the cache
# The cost of transforming a kernel, and of transforming a tile for one channel, in multiplications at one point.
KERNEL_COST, TILE_COST = 40, 100


class Transforms(NamedTuple):
    """Matrices from a flattened tile or kernel to its (tile side + 2) ** 2 values at the interpolation points."""

    input: Tensor
    kernel: Tensor
    output: Tensor  # its transpose gives the outputs


@contextmanager
def use_winograd(layers: list[nn.Conv2d]) -> Iterator[None]:
    """Make `layers`, from `find_winograd_layers`, use Winograd's algorithm within the context where that is faster."""
    for layer in layers:
        vars(layer)["forward"] = partial(_run_layer, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def find_winograd_layers(module: nn.Module) -> list[nn.Conv2d]:
    """Return the dense 3 x 3 convolutions of `module` that preserve the size of their input."""
    return [
        layer
        for layer in module.modules()
        if type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and "forward" not in vars(layer)  # another library has replaced it
        and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS
    ]


def _run_layer(layer: nn.Conv2d, images: Tensor) -> Tensor:
    if images.shape[2:] == (1, 1):  # all taps but the central one read padding
        return nn.functional.linear(images.flatten(1), layer.weight[:, :, 1, 1], layer.bias)[..., None, None]
    side = _choose_tile_side(images, layer.out_channels)
    if side is None:
        return nn.Conv2d.forward(layer, images)
    outputs: Tensor = WinogradConvolution.apply(images, layer.weight, side)
    return outputs if layer.bias is None else outputs + layer.bias[:, None, None]


def _choose_tile_side(images: Tensor, output_channel_count: int) -> int | None:
    """Return the side with the lowest estimated cost, or None if that is the direct sum's."""
    count, channel_count, height, width = images.shape
    tile_cost = 1 + TILE_COST * (1 / channel_count + 1 / output_channel_count) / 2
    costs: dict[int | None, float] = {None: 9 * count * height * width}
    for side in INTERPOLATION_POINTS:
        costs[side] = (side + 2) ** 2 * (count * _count_tiles(images, side) * tile_cost + KERNEL_COST)
    return min(costs, key=costs.__getitem__)


def _count_tiles(images: Tensor, side: int) -> int:
    return math.ceil(images.shape[2] / side) * math.ceil(images.shape[3] / side)


class WinogradConvolution(torch.autograd.Function):
    """`conv2d(images, weight, padding=1)` in output tiles of `side` pixels. The result is in channels-last layout."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, side: int) -> Tensor:
        transforms = _get_transforms(side)
        count, _, height, width = images.shape
        kernels = _transform(transforms.kernel, weight.permute(2, 3, 0, 1).flatten(0, 1))  # (points, out, in)
        outputs = torch.empty(count, len(weight), height, width, memory_format=torch.channels_last)
        context.side, context.block_length, tile_blocks = side, max(1, BLOCK_TILES // _count_tiles(images, side)), []
        for block, output_block in zip(
            torch.split(images, context.block_length), torch.split(outputs, context.block_length), strict=True
        ):
            tiles = _transform(transforms.input, _extract_tiles(block, side, margin=1))  # (points, tiles, in)
            _join_tiles(_transform(transforms.output.T, tiles @ kernels.mT), output_block, side)
            if context.needs_input_grad[1]:
                tile_blocks.append(tiles)
        context.save_for_backward(kernels, *tile_blocks)
        return outputs

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        kernels, *tile_blocks = context.saved_tensors
        side, transforms = context.side, _get_transforms(context.side)
        count, _, height, width = output_gradient.shape
        image_gradient = torch.empty(count, kernels.shape[2], height, width, memory_format=torch.channels_last)
        kernel_gradient = torch.empty_like(kernels)
        for index, start in enumerate(range(0, count, context.block_length)):
            rows = slice(start, start + context.block_length)
            tiles = _transform(transforms.output, _extract_tiles(output_gradient[rows], side, margin=0))
            if context.needs_input_grad[0]:
                _add_overlapping_tiles(_transform(transforms.input.T, tiles @ kernels), image_gradient[rows], side)
            if tile_blocks:
                kernel_gradient.baddbmm_(tiles.mT, tile_blocks[index], beta=min(index, 1))
        weight_gradient = None
        if tile_blocks:
            weight_gradient = _transform(transforms.kernel.T, kernel_gradient).permute(1, 2, 0)
            weight_gradient = torch.unflatten(weight_gradient, 2, (3, 3))
        return image_gradient if context.needs_input_grad[0] else None, weight_gradient, None


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    return (matrix @ tiles.flatten(1)).view(-1, *tiles.shape[1:])


def _extract_tiles(images: Tensor, side: int, margin: int) -> Tensor:
    """Return (pixels of a tile, tiles, channels) for tiles at a stride of `side`, each extended by `margin` pixels."""
    height, width = images.shape[2:]
    pixels = images.permute(0, 2, 3, 1)
    if any(padding := (0, 0, margin, margin + -width % side, margin, margin + -height % side)):
        pixels = nn.functional.pad(pixels, padding)
    tiles = pixels.unfold(1, side + 2 * margin, side).unfold(2, side + 2 * margin, side)
    return tiles.permute(4, 5, 0, 1, 2, 3).contiguous().flatten(0, 1).flatten(1, 3)


def _arrange_tiles(tiles: Tensor, images: Tensor, side: int) -> Tensor:
    """View (pixels of a tile, tiles, channels) as (images, tile row, y, tile column, x, channels)."""
    count, channel_count, height, _ = images.shape
    tile_side = math.isqrt(len(tiles))
    return tiles.view(tile_side, tile_side, count, math.ceil(height / side), -1, channel_count).permute(
        2, 3, 0, 4, 1, 5
    )


def _join_tiles(tiles: Tensor, images: Tensor, side: int) -> None:
    """Write the adjacent `tiles` to the channels-last `images`."""
    grid, pixels = _arrange_tiles(tiles, images, side), images.permute(0, 2, 3, 1)
    if grid.numel() == pixels.numel():
        pixels.view(grid.shape).copy_(grid)
    else:
        pixels.copy_(grid.flatten(3, 4).flatten(1, 2)[:, : pixels.shape[1], : pixels.shape[2]])


def _add_overlapping_tiles(tiles: Tensor, images: Tensor, side: int) -> None:
    """Write the sum of `tiles`, which have a margin of one pixel, to the channels-last `images`."""
    grid = _arrange_tiles(tiles, images, side)
    count, row_count, _, column_count, _, channel_count = grid.shape
    sums = tiles.new_zeros(count, row_count + 1, side, column_count + 1, side, channel_count)
    sums[:, :-1, :, :-1] = grid[:, :, :side, :, :side]
    sums[:, 1:, :2, :-1].add_(grid[:, :, side:, :, :side])
    sums[:, :-1, :, 1:, :2].add_(grid[:, :, :side, :, side:])
    sums[:, 1:, :2, 1:, :2].add_(grid[:, :, side:, :, side:])
    height, width = images.shape[2:]
    images.permute(0, 2, 3, 1).copy_(sums.flatten(3, 4).flatten(1, 2)[:, 1 : height + 1, 1 : width + 1])


@cache
def _get_transforms(side: int) -> Transforms:
    """Derive the matrices from Toom-Cook multiplication, of which the correlation is the transpose."""

    def evaluate_polynomial(coefficient_count: int) -> Any:
        at_points = np.vander(INTERPOLATION_POINTS[side], coefficient_count, increasing=True)
        return np.vstack([at_points, np.eye(coefficient_count)[-1]])

    matrices = np.linalg.inv(evaluate_polynomial(side + 2)).T, evaluate_polynomial(3), evaluate_polynomial(side)
    return Transforms(*(torch.from_numpy(np.kron(matrix, matrix).round(12)).float() for matrix in matrices))
