"""The connected regions of a segmentation mask."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from siftlake.arrays import Ints
from siftlake.formats.annotations.geometry import encode_regions
from siftlake.media.mask import MaskValues

MIN_REGION_PIXELS = 16


class Region(NamedTuple):
    """The fields, in this order, are the stored struct of the `regions` column."""

    value: int  # its pixel value in the mask
    x1: float
    y1: float
    x2: float
    y2: float
    outline: str  # its pixels, as the JSON of a COCO RLE


def find_regions(values: MaskValues) -> list[Region]:
    """Return the 8-connected components of each value of `values` (height, width) with at least MIN_REGION_PIXELS.

    The components are found on vertical runs of equal pixels, so the time does not grow with the number of classes.
    """
    height, width = values.shape
    pixels = values.T.ravel()
    is_start = np.append(True, pixels[1:] != pixels[:-1])
    is_start[::height] = True
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(pixels))
    components = _label_runs(pixels, starts, height)
    is_kept = np.bincount(components, lengths) >= MIN_REGION_PIXELS
    numbers = (is_kept * is_kept.cumsum()).astype(np.int32)[components]  # from 1; 0 marks the smaller components
    outlines = encode_regions(np.repeat(numbers, lengths).reshape(width, height).T)

    x, y = np.divmod(starts, height)
    order = np.argsort(numbers, kind="stable")
    first_runs = np.searchsorted(numbers[order], np.arange(1, is_kept.sum() + 1))
    minima = np.minimum.reduceat(np.column_stack([pixels[starts], x, y])[order], first_runs).tolist()
    maxima = np.maximum.reduceat(np.column_stack([x + 1, y + lengths])[order], first_runs).tolist()
    return [
        Region(value, x1, y1, x2, y2, outlines[number])
        for number, ((value, x1, y1), (x2, y2)) in enumerate(zip(minima, maxima, strict=True), 1)
    ]


def _label_runs(pixels: MaskValues, starts: Ints, height: int) -> Ints:
    """Return the component index of each run. `starts` are their first indices in the column-major `pixels`.

    If runs in adjacent columns touch, the one that starts lower does so at its first pixel or diagonally above it.
    """
    neighbours = starts[:, None] + np.array([-height, height, -height - 1, height - 1])
    is_inside = (neighbours >= 0) & (neighbours < len(pixels))
    is_inside[starts % height == 0, 2:] = False
    runs, _ = np.nonzero(is_inside)
    neighbours = neighbours[is_inside]
    is_equal = pixels[neighbours] == pixels[starts[runs]]
    edges = runs[is_equal], np.searchsorted(starts, neighbours[is_equal], "right") - 1
    graph = coo_array((np.ones(len(edges[0]), np.int8), edges), shape=(len(starts), len(starts)))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)
