"""Reads a column of run-length masks in Kaggle's notation: pairs of a start pixel, from 1, and a length."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from siftlake.arrays import Ints, get_evenly_spaced_indices
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.formats.tables.sample_table import SampleTable
from siftlake.media.mask import MaskValues

type PixelOrder = Literal["C", "F"]  # NumPy's names for row-major and column-major

RUN_LENGTH_HEADER = re.compile(r"encodedpixels?|(?:mask|encoded)?rle.*|runlengths?.*")
MASK_HEADER = re.compile(r"masks?|segmentations?|annotations?|encodings?|pixels")  # these need run-length cells too
RUNS_PATTERN = r"^[0-9]{1,10}\s+[0-9]{1,10}(?:\s+[0-9]{1,10}\s+[0-9]{1,10})*$"
EMPTY_CELLS = ("", "-1", "nan", "NaN", "NA")
ORDERS_BY_HEADER_SUFFIX: dict[str, PixelOrder] = {"rowmajor": "C", "columnmajor": "F"}
INSPECTED_MASK_COUNT = 200
MIN_CONTINUITY_RATIO = 1.5  # for one pixel order to be chosen over the other


def find_run_length_column(table: SampleTable) -> int | None:
    """Return the index of the column of run-length masks, if `table` has one. Raise SiftlakeError for a bad cell."""
    for index, name in enumerate(table.normalised_header):
        if not (RUN_LENGTH_HEADER.fullmatch(name) or MASK_HEADER.fullmatch(name)):
            continue
        cells = table.get_column(index)
        has_runs = cells.str.contains(RUNS_PATTERN)
        invalid_indices = (~(has_runs | cells.is_in(EMPTY_CELLS))).arg_true()
        if not (RUN_LENGTH_HEADER.fullmatch(name) or has_runs.sum() > len(invalid_indices)):
            continue
        if len(invalid_indices):
            raise SiftlakeError(
                f"{table.name}, row {table.rows['row'][invalid_indices[0]]}: {cells[invalid_indices[0]][:60]!r} is not "
                "a run-length mask, which is pairs of a start pixel and a length."
            )
        return index
    return None


def parse_runs(cell: str) -> tuple[Ints, Ints]:
    """Return the start pixel, as written, and the length of each run in a validated `cell`."""
    numbers = np.array([] if cell in EMPTY_CELLS else cell.split(), np.int64)
    return numbers[0::2], numbers[1::2]


def find_first_pixel_number(cells: pl.Series) -> int:
    """Return 0 if a run starts at pixel 0, and otherwise Kaggle's 1."""
    return 0 if cells.str.contains(r"^0\s+[1-9]").any() else 1


def detect_pixel_order(table: SampleTable, index: int, image_sizes: Sequence[tuple[int, int] | None]) -> PixelOrder:
    """Return the order in which pixels are numbered, given each row's (width, height). Raise SiftlakeError if unknown.

    In the right order, a run continues in the next column or row. Square images cannot show the order.
    """
    name = table.normalised_header[index]
    cells = table.get_column(index)
    row_indices = (~cells.is_in(EMPTY_CELLS) & table.rows["sample_id"].is_not_null()).arg_true()
    continued_counts = np.zeros(2)  # row-major, column-major
    for row_index in row_indices.gather(get_evenly_spaced_indices(len(row_indices), INSPECTED_MASK_COUNT)):
        starts, lengths = parse_runs(cells[row_index])
        if (np.diff(starts) < 0).any():
            raise SiftlakeError(
                f"{table.name}, row {table.rows['row'][row_index]}: the start pixels of its runs do not ascend. "
                "Each must be counted from the first pixel of the image, not from the previous run."
            )
        continued_counts += [_count_continued_runs(starts, lengths, side) for side in image_sizes[row_index] or (0, 0)]
    for suffix, order in ORDERS_BY_HEADER_SUFFIX.items():
        if name.endswith(suffix):
            return order
    if continued_counts.max() > MIN_CONTINUITY_RATIO * continued_counts.min():
        return "C" if continued_counts.argmax() == 0 else "F"
    if name.startswith("encodedpixel") or row_indices.is_empty():
        return "F"  # as Kaggle defines that column
    raise SiftlakeError(
        f"In {table.name}, the masks in {table.header[index]!r} may number pixels down the columns, as on Kaggle, "
        "or along the rows. Call the column `rle_column_major` or `rle_row_major`."
    )


def _count_continued_runs(starts: Ints, lengths: Ints, stride: int) -> int:
    """Return the number of runs whose middle pixel is `stride` pixels before another foreground pixel."""
    next_pixels = starts + lengths // 2 + stride
    run_indices = np.searchsorted(starts, next_pixels, side="right") - 1
    return int((next_pixels < (starts + lengths)[run_indices]).sum())


def paint_runs(
    cells: Sequence[tuple[str, int]], size: tuple[int, int], order: PixelOrder, first_pixel: int, background: int
) -> MaskValues:
    """Return the mask of `size` (width, height) with each (cell, pixel value). Later cells cover earlier ones."""
    width, height = size
    pixels = np.full(width * height, background, np.uint16)
    for cell, value in cells:
        starts, lengths = parse_runs(cell)
        starts = starts - first_pixel
        if len(starts) and (starts.min() < 0 or (starts + lengths).max() > len(pixels)):
            raise InvalidImageError(f"its runs do not fit an image of {width} x {height} pixels")
        for start, stop in zip(starts.tolist(), (starts + lengths).tolist(), strict=True):
            pixels[start:stop] = value
    return np.ascontiguousarray(pixels.reshape((height, width), order=order))
