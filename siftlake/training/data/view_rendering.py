"""Resampling the pixels and masks of a batch of views from the whole data set, on the device that holds it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from siftlake.training.runtime import Size

PADDING_VALUE = 114  # outside the image
MASK_STRIDE = 2  # in view pixels


def render_images(images: Tensor, views: Sequence[Tensor], view_size: Size) -> Tensor:
    """Return (n, 3, height, width) values from 0 to 1, interpolated in uint8 (count, rows, columns, 3) `images`.

    `views` holds the fields of `Views`.
    """
    _, height, width, _ = images.shape
    image_indices, y, x, is_inside = _map_to_images(views, view_size, (height, width), stride=1)
    y, x = (y - 0.5).clamp_(0, height - 1), (x - 0.5).clamp_(0, width - 1)
    top, left = y.floor().clamp_(max=height - 2), x.floor().clamp_(max=width - 2)
    indices = ((image_indices * height + top.long()) * width + left.long()).flatten()
    pixel_pairs = images.flatten().unfold(0, 6, 3)  # each pixel with its right neighbour
    upper, lower = (pixel_pairs.index_select(0, indices + offset).T.float() for offset in (0, width))
    pairs = upper.lerp_(lower, (y - top).flatten())
    pixels = torch.where(is_inside.flatten(), pairs[:3].lerp(pairs[3:], (x - left).flatten()), PADDING_VALUE)
    return (pixels.view(3, *y.shape).transpose(0, 1) / 255).contiguous()


def render_masks(masks: Tensor, views: Sequence[Tensor], view_size: Size) -> Tensor:
    """Return the nearest labels of (count, rows, columns) `masks` at a stride of MASK_STRIDE, and -1 outside them."""
    _, height, width = masks.shape
    image_indices, y, x, is_inside = _map_to_images(views, view_size, (height, width), MASK_STRIDE)
    # In an unscaled view each position lies between two pixels. Alternating between them avoids a systematic shift.
    dither = (torch.arange(y[0].numel(), device=y.device).view_as(y[0]) % 2 - 0.5) / 100
    rows, columns = (y + dither).clamp_(0, height - 1).long(), (x + dither).clamp_(0, width - 1).long()
    labels = masks.flatten().index_select(0, ((image_indices * height + rows) * width + columns).flatten())
    return torch.where(is_inside, labels.view_as(y), -1)


def _map_to_images(
    views: Sequence[Tensor], view_size: Size, image_size: Size, stride: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the (n, height, width) image index, y and x of each cell's centre, and whether it is inside the image."""
    image_indices, scales, offsets, splits = views
    view_y, view_x = (
        (torch.arange(side // stride, device=scales.device) + 0.5) * (side / (side // stride)) for side in view_size
    )
    is_lower, is_right = (view_y > splits[:, :1])[:, :, None], (view_x > splits[:, 1:])[:, None]

    def select_parts(values: Tensor) -> Tensor:
        """Merge (n, 4, height or 1, width or 1) `values`."""
        left = torch.where(is_lower, values[:, 2], values[:, 0])
        return torch.where(is_right, torch.where(is_lower, values[:, 3], values[:, 1]), left)

    y = select_parts((scales[..., :1] * view_y + offsets[..., :1])[..., None])
    x = select_parts((scales[..., 1:] * view_x + offsets[..., 1:])[:, :, None])
    is_inside = (y >= 0) & (y <= image_size[0]) & (x >= 0) & (x <= image_size[1])
    return select_parts(image_indices[..., None, None]), y, x, is_inside
