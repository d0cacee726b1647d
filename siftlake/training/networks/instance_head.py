"""A detection head with a mask branch, and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from siftlake.engine.devices import get_constant
from siftlake.training.data.outline_points import InstanceBatch, sample_true_indices
from siftlake.training.networks.decoder import create_conv_block, resize_feature_map
from siftlake.training.networks.detection_head import DetectionHead, assign_cells, decode_cells
from siftlake.training.networks.heads import InputSizes
from siftlake.training.runtime import MASK_MARGIN, Size

PROTOTYPE_COUNT = 8  # the last is constant, so that its coefficients are a shape prior
COEFFICIENT_SHAPE = PROTOTYPE_COUNT, 6, 6  # a grid over the box and its margin for each prototype
MASK_CHANNELS = 32
MASK_LOSS_WEIGHT = 2


class InstanceHead(DetectionHead):
    """A detector whose cells also predict masks, as weighted sums of prototype maps at a stride of 4.

    The weights vary across the predicted box, as in BlendMask (arXiv 2001.00309), which separates touching objects.
    The logits are the detector's, then the coefficients, then the prototypes with each 2 x 2 block as channels.
    """

    def __init__(self, channel_counts: list[int], class_count: int, decoder: str) -> None:
        super().__init__(channel_counts, class_count, decoder)
        initial_coefficients = torch.zeros(COEFFICIENT_SHAPE)
        initial_coefficients[0] = 1  # the first prototype starts as the foreground of all objects
        self.coefficients = nn.Conv2d(self.decoder.out_channels, initial_coefficients.numel(), 1)
        nn.init.normal_(self.coefficients.weight, std=0.01)
        self.coefficients.bias = nn.Parameter(initial_coefficients.flatten())
        self.context = create_conv_block(self.decoder.out_channels, MASK_CHANNELS, 1)
        self.detail = nn.Sequential(create_conv_block(3, 16, stride=2), create_conv_block(16, MASK_CHANNELS, stride=2))
        self.prototypes = nn.Sequential(
            create_conv_block(MASK_CHANNELS, MASK_CHANNELS), nn.Conv2d(MASK_CHANNELS, PROTOTYPE_COUNT - 1, 1)
        )
        self.channel_counts = [4 + class_count, initial_coefficients.numel(), 4 * (PROTOTYPE_COUNT - 1)]

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        features = self.decoder(feature_maps, images)
        # A side that is not a multiple of the stride would shift the detail against the cells.
        detail = self.detail(resize_feature_map(images, [8 * side for side in features.shape[2:]]))
        prototypes = self.prototypes(detail + resize_feature_map(self.context(features), detail.shape[2:]))
        return torch.cat(
            [self.last(features), self.coefficients(features), functional.pixel_unshuffle(prototypes, 2)], 1
        )

    def compute_loss(  # type: ignore[override]
        self, logits: Tensor, targets: InstanceBatch, sizes: InputSizes, class_frequencies: Tensor, loss_name: str
    ) -> Tensor:
        """Return the detector's loss for all objects, plus cross entropy and Dice loss for those with an outline."""
        box_logits, coefficients, prototypes = self._split_logits(logits)
        centres, boxes, _ = decode_cells(box_logits.detach(), sizes)
        box_indices, is_positive = assign_cells(centres, targets.boxes)
        # Any of an object's cells may have the highest score, so each must predict its mask.
        cells, has_cell = sample_true_indices(
            (box_indices[:, None] == targets.box_rows[..., None]) & is_positive[:, None]
        )
        view_sides = get_constant(sizes.view[::-1], logits.device)
        mask_logits = _compute_mask_logits(
            prototypes,
            torch.unflatten(coefficients.take_along_dim(cells[..., None], 1), 2, COEFFICIENT_SHAPE),
            torch.unflatten(boxes.take_along_dim(cells[..., None], 1), 2, (2, 2)) / view_sides,
            targets.points / view_sides[:, None],
        )
        mask_loss = _compute_mask_loss(mask_logits, targets.labels, targets.is_known & has_cell[..., None, None])
        box_loss = super().compute_loss(box_logits, targets.boxes, sizes, class_frequencies, loss_name)
        return box_loss + MASK_LOSS_WEIGHT * mask_loss

    def compute_outputs(self, logits: Tensor, tile_size: Size) -> tuple[Tensor, ...]:
        """Return the detector's outputs, (n, cells, *COEFFICIENT_SHAPE) coefficients and the prototype maps."""
        box_logits, coefficients, prototypes = self._split_logits(logits)
        coefficients = torch.unflatten(coefficients, 2, COEFFICIENT_SHAPE)
        return *super().compute_outputs(box_logits, tile_size), coefficients, prototypes

    def _split_logits(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        box_logits, coefficients, blocks = torch.split(logits, self.channel_counts, dim=1)
        prototypes = functional.pixel_shuffle(blocks, 2)
        return box_logits, coefficients.flatten(2).mT, torch.cat([prototypes, torch.ones_like(prototypes[:, :1])], 1)


def _compute_mask_logits(prototypes: Tensor, coefficients: Tensor, corners: Tensor, points: Tensor) -> Tensor:
    """Return the (n, objects, y, x) logits at `points`, as `runtime` computes them for a prediction.

    The (n, objects, 2, 2) `corners` of the predicted boxes and the (n, objects, 2, count) `points` are fractions of the
    view, with x first.
    """
    starts, stops = corners[..., None].unbind(2)
    window_fractions = ((points - starts) / (stops - starts).clamp(min=1e-4) + MASK_MARGIN) / (1 + 2 * MASK_MARGIN)
    x_weights, y_weights = map(_compute_linear_weights, points.unbind(2), prototypes.shape[:1:-1])
    values = torch.einsum("nokyw,noxw->nokyx", torch.einsum("noyh,nkhw->nokyw", y_weights, prototypes), x_weights)
    x_weights, y_weights = _compute_linear_weights(window_fractions, coefficients.shape[-1])[:, :, None].unbind(3)
    return (values * (y_weights @ coefficients @ x_weights.mT)).sum(dim=2)


def _compute_linear_weights(fractions: Tensor, cell_count: int) -> Tensor:
    """Return the (..., cell_count) weights that interpolate a row of cells at `fractions` of its length."""
    positions = (fractions * cell_count - 0.5).clamp(0, cell_count - 1)
    return (1 - (positions[..., None] - torch.arange(cell_count, device=fractions.device)).abs()).clamp(min=0)


def _compute_mask_loss(logits: Tensor, labels: Tensor, is_known: Tensor) -> Tensor:
    """Return the mean over the objects with known points. The arguments are (n, objects, y, x)."""
    weights = is_known.float()
    point_counts = weights.sum(dim=(2, 3))
    cross_entropies = functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="none")
    probabilities, labels = logits.sigmoid() * weights, labels * weights
    dice = (2 * (probabilities * labels).sum(dim=(2, 3)) + 1) / ((probabilities + labels).sum(dim=(2, 3)) + 1)
    losses = cross_entropies.sum(dim=(2, 3)) / point_counts.clamp(min=1) + 1 - dice
    return losses.sum() / (point_counts > 0).sum().clamp(min=1)
