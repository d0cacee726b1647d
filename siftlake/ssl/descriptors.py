"""Image descriptors that are pooled from feature maps, with statistics of one data set.

The maps are a base encoder's, and those of the middle stages of a CNN. A CNN's last stage is specific to the classes
that it was trained on, and transfers worst to sensor images.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from siftlake.engine.augmentation import compute_resize_weights
from siftlake.engine.trainable_module import normalise_images
from siftlake.ssl.backbone import Backbone

BASE_INPUT_NAMES = ("base", "patches", "novelty")
DESCRIPTOR_NAMES = ("texture", "layout", "anomaly")
STAGE_INDICES = [2, 3]  # of timm's feature maps: strides 8 and 16
# Positions and spreads are fractions of the image's side, from its centre.
DEFAULT_SPREAD = 0.17  # the standard deviation of the central window, unless the foreground is smaller
LAYOUT_OFFSET, LAYOUT_SPREAD = 0.9, 0.4  # of the 3 x 3 layout windows, relative to the foreground's spread
MIN_FOREGROUND_VARIANCE = 1.5  # of a cell across images, relative to the median cell's
MIN_FOREGROUND_CELLS = 4
ANOMALY_EXPONENT = 3  # a cell's weight is its squared Mahalanobis distance to this power
CELL_SHRINKAGE = 0.1


def compute_whitening(deviations: Tensor, shrinkage: float) -> Tensor:
    """Return the (dim, dim) matrix that whitens (n, dim) `deviations`, with `shrinkage` times their mean variance."""
    variances, directions = torch.linalg.eigh(deviations.T @ deviations / len(deviations))
    whitening: Tensor = directions * (variances.clamp(min=0) + shrinkage * variances.mean() + 1e-12).rsqrt()
    return whitening


class PooledCells(NamedTuple):
    means: Tensor  # (n, 11, channels): one for each of `StagePooling.windows`
    anomaly: Tensor  # (n, channels): the deviation of the cells that are most unusual for their position
    novelty: Tensor  # (n, 1): the logarithm of how unusual those cells are


class StagePooling(nn.Module):
    """Pools the (n, cells, channels) feature map of one stage."""

    windows: Tensor  # (11, cells): the whole image, the foreground, and a 3 x 3 grid over the foreground
    cell_means: Tensor  # (cells, channels)
    whitening: Tensor  # (channels, channels), for the deviations from `cell_means`

    def __init__(self, windows: Tensor, cell_means: Tensor, whitening: Tensor) -> None:
        super().__init__()
        self.register_buffer("windows", windows)
        self.register_buffer("cell_means", cell_means)
        self.register_buffer("whitening", whitening)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> Self:
        """`tensors` is a state dict in which this module's keys start with `prefix`."""
        return cls(*(tensors[prefix + name] for name in ("windows", "cell_means", "whitening")))

    def forward(self, cells: Tensor) -> PooledCells:
        deviations = cells - self.cell_means
        logits = ANOMALY_EXPONENT * ((deviations @ self.whitening).square().sum(dim=2) + 1e-12).log()
        stage_scale = self.cell_means.square().sum(dim=1).mean().sqrt() + 1e-12
        anomaly = (logits.softmax(dim=1)[:, :, None] * deviations).sum(dim=1) / stage_scale
        return PooledCells(self.windows @ cells, anomaly, logits.logsumexp(dim=1, keepdim=True))


def compute_base_inputs(pooling: StagePooling, vectors: Tensor, feature_maps: Tensor) -> dict[str, Tensor]:
    """Return each of `BASE_INPUT_NAMES` for a base encoder's unit `vectors` and (n, rows, columns, channels) maps.

    `patches` is the mean feature of the foreground. `novelty` is high for an image with a defect of any kind.
    """
    pooled = pooling(feature_maps.flatten(1, 2))
    return {"base": vectors, "patches": pooled.means[:, 1], "novelty": pooled.novelty}


class DescriptorExtractor(nn.Module):
    """Maps square (n, 3, side, side) images from 0 to 1 to one (n, dim) tensor for each of `DESCRIPTOR_NAMES`.

    `texture` is the mean feature of the image and of its foreground, `layout` that of each part of the foreground,
    and `anomaly` the deviation of the cells that are most unusual for their position, such as a defect.
    """

    def __init__(self, backbone: Backbone, stages: Iterable[StagePooling]) -> None:
        super().__init__()
        self.backbone = backbone
        self.stages = nn.ModuleList(stages)

    @classmethod
    def from_tensors(cls, backbone: Backbone, tensors: Mapping[str, Tensor]) -> Self:
        """`tensors` is the state dict of `stages`."""
        indices = range(len(STAGE_INDICES))
        return cls(backbone, (StagePooling.from_tensors(tensors, f"{index}.") for index in indices))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = [stage(cells) for stage, cells in zip(self.stages, extract_cells(self.backbone, images), strict=True)]
        means = [normalize(output.means.clamp(min=0).sqrt(), dim=2) for output in outputs]
        return {
            "texture": torch.cat([stage_means[:, :2].flatten(1) for stage_means in means], dim=1),
            "layout": means[0][:, 2:].flatten(1),  # a later stage's cells see the whole foreground
            "anomaly": torch.cat([output.anomaly for output in outputs], dim=1),
        }


def extract_cells(backbone: Backbone, images: Tensor) -> list[Tensor]:
    """Return the (n, cells, channels) features of each of `STAGE_INDICES` for square `images` from 0 to 1."""
    spec = backbone.spec
    inputs = normalise_images(resize_images(images, spec.size), spec.mean, spec.std)
    feature_maps = backbone.model.forward_intermediates(
        inputs, indices=STAGE_INDICES, stop_early=True, intermediates_only=True
    )
    return [feature_map.flatten(2).mT for feature_map in feature_maps]


def fit_stage_poolings(stage_cells: Sequence[Tensor]) -> tuple[list[StagePooling], bool]:
    """Return the pooling of each stage from a sample's `extract_cells`, and whether it has a small foreground."""
    foreground = locate_foreground(stage_cells[0])
    x, y, spread = foreground or (0.0, 0.0, DEFAULT_SPREAD)
    offsets = -LAYOUT_OFFSET * spread, 0, LAYOUT_OFFSET * spread
    grid = [(x + x_offset, y + y_offset, LAYOUT_SPREAD * spread) for y_offset in offsets for x_offset in offsets]
    windows = torch.tensor([(0, 0, torch.inf), (x, y, spread), *grid], device=stage_cells[0].device)
    stages = []
    for cells in stage_cells:
        squared_distances = (_get_cell_positions(cells) - windows[:, None, :2]).square().sum(dim=2)
        cell_means = cells.mean(dim=0)
        whitening = compute_whitening((cells - cell_means).flatten(0, 1), CELL_SHRINKAGE)
        weights = (-squared_distances / (2 * windows[:, 2:] ** 2)).clamp(min=-40).softmax(dim=1)
        stages.append(StagePooling(weights, cell_means, whitening))
    return stages, foreground is not None


def locate_foreground(cells: Tensor) -> tuple[float, float, float] | None:
    """Return the x, y and spread of a small region in which the images differ most, as a radar chip's target does."""
    positions, variances = _get_cell_positions(cells), cells.var(dim=0).sum(dim=1)
    is_interior = positions.abs().amax(dim=1) < positions.max()  # zero padding raises the variance of the outer cells
    region = positions[is_interior & (variances > MIN_FOREGROUND_VARIANCE * variances.median())]
    if len(region) < MIN_FOREGROUND_CELLS:
        return None
    (x, y), spread = region.mean(dim=0).tolist(), float(region.var(dim=0).mean().sqrt())
    return (x, y, spread) if spread < DEFAULT_SPREAD else None


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resize square `images` with antialiasing. Unlike `interpolate`, the matrix products can be exported to ONNX."""
    if images.shape[-1] == size:
        return images
    start, length = images.new_zeros(1), images.new_ones(1)
    weights = compute_resize_weights(start, length, images.shape[-1], size, is_flipped=start.bool())[0]
    return weights @ images @ weights.T


def _get_cell_positions(cells: Tensor) -> Tensor:
    """Return the (cells, 2) x and y of the centres of a square feature map's cells."""
    side = round(cells.shape[1] ** 0.5)
    centres = (torch.arange(side, device=cells.device) + 0.5) / side - 0.5
    return torch.cartesian_prod(centres, centres).flip(1)
