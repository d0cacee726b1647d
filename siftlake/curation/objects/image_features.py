"""The inputs of the heads: principal components of a feature map, and colour and gradient channels of the pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from siftlake.arrays import Floats, Pixels, get_evenly_spaced_indices
from siftlake.curation.objects.schema import AnnotatedImage

COMPONENT_COUNT = 160
CONTEXT_COMPONENT_COUNT = 16  # of each of a cell's eight neighbours, and of the image's mean
MAX_PROJECTION_IMAGES = 64
SUBCELL_COUNT = 3  # per side of a cell


class SummedAreaTable:
    """Averages a (height, width, channels) map over rectangles. The map is 0 outside the image."""

    def __init__(self, values: Floats) -> None:
        self._sums = cv2.integral(np.ascontiguousarray(values), sdepth=cv2.CV_32F)
        self._size = np.array(values.shape[1::-1], np.float32)
        self._channel_count = values.shape[2]

    def pool_boxes(self, boxes_xyxy: Floats, bin_count: int, margin: float = 0) -> Floats:
        """Return the means over a grid on each box, (n, bin_count, bin_count, channels).

        Each side of a box is first extended by `margin` times its length at both ends.
        """
        if not len(boxes_xyxy):
            return np.zeros((0, bin_count, bin_count, self._channel_count), np.float32)
        starts, sizes = boxes_xyxy[:, :2] * self._size, (boxes_xyxy[:, 2:4] - boxes_xyxy[:, :2]) * self._size
        steps = np.linspace(-margin, 1 + margin, bin_count + 1, dtype=np.float32)
        grid = np.stack(np.meshgrid(steps, steps), axis=2).reshape(-1, 2)
        xs, ys = (starts[:, axis, None] + sizes[:, axis, None] * grid[:, axis] for axis in (0, 1))
        corners = cv2.remap(self._sums, xs, ys, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        corners = corners.reshape(len(starts), bin_count + 1, bin_count + 1, self._channel_count)
        bin_areas = np.maximum(sizes[:, 0] * sizes[:, 1] * ((1 + 2 * margin) / bin_count) ** 2, 1e-3)
        return np.asarray(np.diff(np.diff(corners, axis=1), axis=2) / bin_areas[:, None, None, None], np.float32)


def compute_pixel_channels(rgb: Pixels) -> Floats:
    """Return (height, width, 8): centred Lab colour, the gradient's magnitude in four directions, and a constant."""
    lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2LAB).astype(np.float32) / 32
    lightness, green_red, blue_yellow = (channel - channel.mean() for channel in cv2.split(lab))
    x_gradient, y_gradient = (cv2.Sobel(lightness, cv2.CV_32F, *orders) for orders in ((1, 0), (0, 1)))
    gradients = [
        np.abs(values) for values in (x_gradient, y_gradient, x_gradient + y_gradient, x_gradient - y_gradient)
    ]
    scale = 1 / (gradients[2].mean() + 0.1)
    edges = [np.sqrt(values * scale) - 0.8 for values in gradients]
    return np.asarray(cv2.merge([lightness, green_red, blue_yellow, *edges, np.ones_like(lightness)]))


@dataclass(frozen=True)
class CellProjection:
    """The principal components of the cells of feature maps. It uses no labels."""

    mean: Floats
    components: Floats  # (channels, components), by descending variance

    @classmethod
    def fit(cls, images: Sequence[AnnotatedImage]) -> "CellProjection":
        indices = get_evenly_spaced_indices(len(images), MAX_PROJECTION_IMAGES)
        feature_maps = np.array([images[index].feature_map for index in indices], np.float32)
        cells = feature_maps.reshape(-1, feature_maps.shape[3])
        mean = cells.mean(axis=0)
        variances, vectors = np.linalg.eigh((cells - mean).T @ (cells - mean) / len(cells))
        components = vectors / np.sqrt(np.maximum(variances, 1e-4 * variances.max() + 1e-12))
        return cls(mean, np.ascontiguousarray(components[:, ::-1][:, :COMPONENT_COUNT], np.float32))


class ImageFeatures:
    """The features of one image, which must have its pixels and its feature map."""

    def __init__(self, image: AnnotatedImage, projection: CellProjection) -> None:
        assert image.rgb is not None
        centred = np.asarray(image.feature_map, np.float32) - projection.mean
        self.grid_shape: tuple[int, int] = centred.shape[0], centred.shape[1]
        self.components = (centred.reshape(-1, centred.shape[2]) @ projection.components).reshape(*self.grid_shape, -1)
        self.pixel_table = SummedAreaTable(compute_pixel_channels(image.rgb))

    def get_cell_centres(self) -> Floats:
        """Return the x and y of each cell, (cells, 2), in row-major order."""
        ys, xs = ((np.arange(count, dtype=np.float32) + 0.5) / count for count in self.grid_shape)
        return np.stack(np.meshgrid(xs, ys), axis=2).reshape(-1, 2)

    def compute_cell_features(self) -> Floats:
        """Return (cells, dim): each cell's components, those of its context, its pixel channels and its position."""
        row_count, column_count = self.grid_shape
        leading = self.components[..., :CONTEXT_COMPONENT_COUNT]
        padded = np.pad(leading, ((1, 1), (1, 1), (0, 0)), mode="edge")
        neighbours = [
            padded[top : top + row_count, left : left + column_count]
            for top, left in np.ndindex(3, 3)
            if (top, left) != (1, 1)
        ]
        image_mean = np.broadcast_to(leading.mean(axis=(0, 1)), leading.shape)
        cell_maps = np.concatenate([self.components, *neighbours, image_mean], axis=2)
        centres = self.get_cell_centres()
        half_size = 0.5 / np.array([column_count, row_count], np.float32)
        subcells = self.pixel_table.pool_boxes(np.hstack([centres - half_size, centres + half_size]), SUBCELL_COUNT)
        return np.hstack([cell_maps.reshape(len(centres), -1), subcells[..., :-1].reshape(len(centres), -1), centres])
