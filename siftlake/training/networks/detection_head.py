"""An anchor-free detection head and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from siftlake.engine.devices import get_constant
from siftlake.training.networks.decoder import DECODERS
from siftlake.training.networks.heads import Head, InputSizes, compute_class_weights
from siftlake.training.runtime import Size

STRIDE = 8
# The semi-axes of the ellipse of positive cells around a box's centre. The minimum always includes the nearest cell.
CENTRE_RADIUS = 0.22  # as a fraction of the box's side
MIN_CENTRE_RADIUS = 0.75  # in cells
MIN_TARGET_IOU = 0.2
MIN_LOSS_NORMALISER = 8
BOX_LOSS_WEIGHT = 3
CLASS_LOSS_WEIGHT = 1


class DetectionHead(Head):
    """A detector with one level of cells, whose first four output channels encode a box.

    Each cell near an object's centre regresses the distances to the object's sides, as in FCOS. Its confidence is the
    square root of that box's predicted IoU, learned by the quality focal loss (arXiv 2006.04388).
    """

    def __init__(self, channel_counts: list[int], class_count: int, decoder: str) -> None:
        super().__init__()
        self.decoder = DECODERS[decoder](channel_counts, 96, downsample_count=3)
        self.last = nn.Conv2d(self.decoder.out_channels, 4 + class_count, 1)
        nn.init.normal_(self.last.weight, std=0.01)
        self.last.bias = nn.Parameter(torch.tensor([0.0] * 4 + [-4.0] * class_count))

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        logits: Tensor = self.last(self.decoder(feature_maps, images))
        return logits

    def compute_loss(
        self, logits: Tensor, targets: Tensor, sizes: InputSizes, class_frequencies: Tensor, loss_name: str
    ) -> Tensor:
        """Return the sum of the quality focal loss, the GIoU loss, and cross entropy between the classes of objects.

        The focal loss alone separates similar classes slowly. A crowd box's class is ignored in the cells inside it.
        """
        centres, boxes, class_logits = decode_cells(logits, sizes)
        true_boxes, labels, is_crowd = targets[..., :4], targets[..., 4].long(), targets[..., 5] > 0
        is_class = labels[..., None] == torch.arange(class_logits.shape[2], device=logits.device)
        box_indices, is_positive = assign_cells(centres, targets)

        # Each box weighs the square root of its cell count, so that large objects do not drown small ones.
        cell_counts = torch.zeros_like(targets[..., 0]).scatter_add_(1, box_indices, is_positive.float())
        box_weights = compute_class_weights(class_frequencies, 0.25)[labels.clamp(min=0)]
        box_weights = (
            box_weights * (cell_counts.sum() / (cell_counts > 0).sum().clamp(min=1) / cell_counts.clamp(min=1)).sqrt()
        )
        weights = box_weights.gather(1, box_indices) * is_positive

        giou = _compute_giou(boxes, true_boxes.take_along_dim(box_indices[..., None], 1))
        is_target = is_class.take_along_dim(box_indices[..., None], 1) & is_positive[..., None]
        target_scores = is_target * giou.detach().clamp(min=MIN_TARGET_IOU).sqrt()[..., None]
        is_inside = ((centres >= true_boxes[:, :, None, :2]) & (centres <= true_boxes[:, :, None, 2:])).all(dim=3)
        crowd_counts = (is_inside & is_crowd[..., None]).float().mT @ is_class.float()
        score_weights = torch.where(is_target, weights[..., None], crowd_counts == 0)
        cross_entropies = functional.binary_cross_entropy_with_logits(
            class_logits, target_scores, score_weights, reduction="none"
        )
        focal_loss = (cross_entropies * (class_logits.sigmoid() - target_scores) ** 2).sum()
        box_loss = (weights * (1 - giou)).sum()
        class_loss = -(weights[..., None] * is_target * class_logits.log_softmax(dim=2)).sum()
        return (focal_loss + BOX_LOSS_WEIGHT * box_loss + CLASS_LOSS_WEIGHT * class_loss) / weights.sum().clamp(
            min=MIN_LOSS_NORMALISER
        )

    def compute_outputs(self, logits: Tensor, tile_size: Size) -> tuple[Tensor, ...]:
        """Return (n, cells, classes) scores that are 0 except at local maxima, and (n, cells, 4) boxes from 0 to 1."""
        _, boxes, class_logits = decode_cells(logits, InputSizes((1, 1), (1, 1)))
        is_peak = logits[:, 4:] == functional.max_pool2d(logits[:, 4:], 3, stride=1, padding=1)
        return class_logits.sigmoid() * is_peak.flatten(2).mT, boxes


def decode_cells(logits: Tensor, sizes: InputSizes) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cells' xy centres, their xyxy boxes and their class logits, in the unit of `sizes`.

    A distance with a logit of 0 is a sixteenth of the tile's side, whatever the size of the view.
    """
    y, x = (
        (torch.arange(cell_count, device=logits.device) + 0.5) * (side / cell_count)
        for cell_count, side in zip(logits.shape[2:], sizes.view, strict=True)
    )
    centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).flatten(0, 1)
    cells = logits.flatten(2).mT
    distances = cells[..., :4].clamp(max=4).exp() * get_constant(sizes.tile[::-1] * 2, logits.device) / 16
    boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=2)
    return centres, boxes, cells[..., 4:]


def assign_cells(centres: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return for (n, cells) the box with the relatively nearest centre, and whether that is near enough."""
    is_object = (targets[..., 4] >= 0) & (targets[..., 5] == 0)
    starts, stops = targets[:, :, None, :2], targets[:, :, None, 2:4]
    radii = (CENTRE_RADIUS * (stops - starts)).clamp(min=MIN_CENTRE_RADIUS * STRIDE)
    x_offsets, y_offsets = ((centres - (starts + stops) / 2) / radii).unbind(3)
    distances, box_indices = torch.where(is_object[..., None], x_offsets**2 + y_offsets**2, 2).min(dim=1)
    return box_indices, distances < 1


def _compute_giou(first_xyxy: Tensor, second_xyxy: Tensor) -> Tensor:
    """Return the generalised IoU of corresponding boxes. Unlike torchvision's, it does not synchronise."""

    def compute_areas(starts: Tensor, stops: Tensor) -> Tensor:
        widths, heights = (stops - starts).clamp(min=0).unbind(-1)
        return widths * heights

    (first_starts, first_stops), (second_starts, second_stops) = first_xyxy.chunk(2, -1), second_xyxy.chunk(2, -1)
    intersections = compute_areas(first_starts.maximum(second_starts), first_stops.minimum(second_stops))
    hulls = compute_areas(first_starts.minimum(second_starts), first_stops.maximum(second_stops)) + 1e-6
    unions = (
        compute_areas(first_starts, first_stops) + compute_areas(second_starts, second_stops) - intersections + 1e-6
    )
    return intersections / unions + unions / hulls - 1
