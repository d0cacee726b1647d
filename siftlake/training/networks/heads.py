"""The interface of task heads, and the classification, tag and segmentation heads with their losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.segmentation import deeplabv3

from siftlake.training.networks.decoder import DECODERS, FeatureFusion, resize_feature_map
from siftlake.training.runtime import Size

FOCAL_GAMMAS = {"weighted": 0.0, "focal": 2.0}  # loss name -> the exponent that down-weights easy samples
INITIAL_TAG_LOGIT = -2  # most tags are absent from most images


class InputSizes(NamedTuple):
    view: Size  # of the training batch
    tile: Size  # at inference


class Head(nn.Module):
    """A task head. `forward(feature_maps, images)` returns the `logits` that the other methods take.

    The losses have fixed shapes and never read a value on the host, so that a CUDA graph can capture them.
    """

    def compute_loss(
        self, logits: Tensor, targets: Tensor, sizes: InputSizes, class_frequencies: Tensor, loss_name: str
    ) -> Tensor:
        """Return the loss for the `targets` of `ViewLoader`. `class_frequencies` is their class distribution."""
        raise NotImplementedError

    def compute_outputs(self, logits: Tensor, tile_size: Size) -> tuple[Tensor, ...]:
        """Return the outputs that `ModelConfig.decode_outputs` reads."""
        raise NotImplementedError


def get_deepest_spatial_map(feature_maps: list[Tensor]) -> Tensor:
    """Return the last feature map that is not a 1 x 1 class token, or the first if all are 1 x 1."""
    return next((candidate for candidate in reversed(feature_maps) if candidate.shape[2] > 1), feature_maps[0])


def _compute_cross_entropy(log_probabilities: Tensor, targets: Tensor, class_weights: Tensor, loss_name: str) -> Tensor:
    """Targets of -1 are ignored. The focal loss replaces `class_weights` with its own weights."""
    is_labelled = targets >= 0
    labels = targets.clamp(min=0)
    log_likelihoods = log_probabilities.gather(1, labels[:, None])[:, 0]
    gamma = FOCAL_GAMMAS[loss_name]
    weights = is_labelled * ((1 - log_likelihoods.exp()) ** gamma if gamma else class_weights[labels])
    return -(weights * log_likelihoods).sum() / is_labelled.sum().clamp(min=1)


def compute_class_weights(class_frequencies: Tensor, exponent: float) -> Tensor:
    """Return inverse-frequency weights to the power `exponent`, with a mean of 1 over the training set."""
    weights = class_frequencies.clamp(min=1e-4) ** -exponent
    return weights / (weights * class_frequencies).sum()


class ClassificationHead(Head):
    """Uses max pooling as well as mean pooling, so that one small defect can determine the class."""

    temperature: Tensor

    def __init__(self, channel_counts: list[int], class_count: int, decoder: str) -> None:
        super().__init__()
        self.merged = FeatureFusion(channel_counts, 256)
        self.linear = nn.Sequential(nn.Dropout(0.2), nn.Linear(512, class_count))
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        fused = self.merged(feature_maps, images)
        logits: Tensor = self.linear(torch.cat([fused.mean(dim=(2, 3)), fused.amax(dim=(2, 3))], dim=1))
        return logits

    def compute_loss(
        self, logits: Tensor, targets: Tensor, sizes: InputSizes, class_frequencies: Tensor, loss_name: str
    ) -> Tensor:
        class_weights = compute_class_weights(class_frequencies, 1)
        return _compute_cross_entropy(logits.log_softmax(dim=1), targets, class_weights, loss_name)

    def compute_outputs(self, logits: Tensor, tile_size: Size) -> tuple[Tensor, ...]:
        return ((logits / self.temperature).softmax(dim=1),)


class TagHead(ClassificationHead):
    """An independent probability for each tag."""

    def __init__(self, channel_counts: list[int], class_count: int, decoder: str) -> None:
        super().__init__(channel_counts, class_count, decoder)
        nn.init.constant_(self.get_parameter("linear.1.bias"), INITIAL_TAG_LOGIT)

    def compute_loss(
        self, logits: Tensor, targets: Tensor, sizes: InputSizes, class_frequencies: Tensor, loss_name: str
    ) -> Tensor:
        """Return binary cross entropy. The focal loss replaces the weights of positives with its own weights."""
        log_likelihoods = nn.functional.logsigmoid(torch.where(targets > 0, logits, -logits))
        if gamma := FOCAL_GAMMAS[loss_name]:
            weights = (1 - log_likelihoods.exp()) ** gamma
        else:
            weights = torch.where(targets > 0, compute_class_weights(class_frequencies, 0.5), 1)
        return -(weights * log_likelihoods * (targets >= 0)).sum() / len(targets)

    def compute_outputs(self, logits: Tensor, tile_size: Size) -> tuple[Tensor, ...]:
        return (logits.sigmoid(),)


class SegmentationHead(Head):
    """Per-pixel logits from the lightweight decoder, at a stride of 4."""

    def __init__(self, channel_counts: list[int], class_count: int, decoder: str) -> None:
        super().__init__()
        self.decoder = DECODERS[decoder](channel_counts, 48, downsample_count=2)
        self.last = nn.Conv2d(self.decoder.out_channels, class_count, 1)

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        logits: Tensor = self.last(self.decoder(feature_maps, images))
        return logits

    def compute_loss(
        self, logits: Tensor, targets: Tensor, sizes: InputSizes, class_frequencies: Tensor, loss_name: str
    ) -> Tensor:
        """Return cross entropy plus soft IoU loss."""
        masks = targets.long()
        log_probabilities = resize_feature_map(logits.contiguous(), masks.shape[1:]).log_softmax(dim=1)
        iou_loss = _compute_soft_iou_loss(log_probabilities.exp(), masks)
        class_weights = compute_class_weights(class_frequencies, 0.25)
        return _compute_cross_entropy(log_probabilities, masks, class_weights, loss_name) + iou_loss

    def compute_outputs(self, logits: Tensor, tile_size: Size) -> tuple[Tensor, ...]:
        return (resize_feature_map(logits.contiguous(), tile_size).softmax(dim=1),)


def _compute_soft_iou_loss(probabilities: Tensor, masks: Tensor) -> Tensor:
    """Return the mean of 1 - soft IoU over the classes in `masks`. `probabilities` is (n, classes, height, width)."""
    labels = masks.flatten(1)[:, None]
    is_target = labels == torch.arange(probabilities.shape[1], device=masks.device)[:, None]
    probabilities = probabilities.flatten(2)
    intersections = (probabilities * is_target).sum(dim=(0, 2))
    true_areas = is_target.sum(dim=(0, 2))
    predicted_areas = (probabilities * (labels >= 0)).sum(dim=(0, 2))
    unions = true_areas + predicted_areas - intersections
    is_present = true_areas > 0
    return ((1 - intersections / (unions + 1)) * is_present).sum() / is_present.sum().clamp(min=1)


class DeepLabHead(SegmentationHead):
    """torchvision's DeepLabv3 head on the fused feature maps."""

    def __init__(self, channel_counts: list[int], class_count: int, decoder: str) -> None:
        Head.__init__(self)
        self.merged = FeatureFusion(channel_counts, 256)
        self.pyramid = deeplabv3.DeepLabHead(256, class_count, (6, 12, 18))

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        logits: Tensor = self.pyramid(self.merged(feature_maps, images))
        return logits
