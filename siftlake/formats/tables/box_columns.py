"""Finds the columns of a table that hold boxes, and converts them to corners."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.fractions import MAX_FRACTION
from siftlake.formats.tables.nested_objects import NESTED_BOX_HEADER
from siftlake.formats.tables.sample_table import SampleTable

type Coordinates = NDArray[np.float64]  # (rows, 4); NaN where a cell is not a number

BOX_PREFIX = re.compile(r"^(?:(?:objects)?b?box|boundingbox|bb|roi|rect|object|obj|region)")
CORNERS, CORNER_AND_SIZE, CENTRE_AND_SIZE = "xyxy", "xywh", "cxcywh"
CONVERSIONS: dict[str, Callable[[Coordinates], Coordinates]] = {
    CORNERS: lambda boxes: boxes,
    CORNER_AND_SIZE: lambda boxes: np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
    CENTRE_AND_SIZE: lambda boxes: np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]),
}
_SIZES = (("w", "h"), ("width", "height"))
_FIRST_CORNERS = (("xmin", "ymin"), ("minx", "miny"), ("left", "top"), ("x0", "y0"), ("x1", "y1"))
_CENTRES = (
    ("xcenter", "ycenter"), ("xcentre", "ycentre"), ("centerx", "centery"), ("centrex", "centrey"), ("cx", "cy"),
    ("xc", "yc"),
)  # fmt: skip
QUADRILATERAL_HEADERS = tuple(f"{axis}{number}" for number in range(1, 5) for axis in "xy")
# Normalised headers without a BOX_PREFIX, in order of preference -> the notations that they can mean.
NOTATIONS_BY_HEADERS: dict[tuple[str, ...], tuple[str, ...]] = {
    QUADRILATERAL_HEADERS: (CORNERS,),
    ("xmin", "ymin", "xmax", "ymax"): (CORNERS,),
    ("minx", "miny", "maxx", "maxy"): (CORNERS,),
    ("left", "top", "right", "bottom"): (CORNERS,),
    ("xtl", "ytl", "xbr", "ybr"): (CORNERS,),
    ("x1", "y1", "x2", "y2"): (CORNERS,),
    ("x0", "y0", "x1", "y1"): (CORNERS,),
    **{(*corner, *size): (CORNER_AND_SIZE,) for corner in _FIRST_CORNERS for size in _SIZES},
    **{(*centre, *size): (CENTRE_AND_SIZE,) for centre in _CENTRES for size in _SIZES},
    **{("x", "y", *size): (CORNER_AND_SIZE, CENTRE_AND_SIZE) for size in _SIZES},
    # All four numbers in one cell.
    **{(notation,): (notation,) for notation in CONVERSIONS},
    ("",): (CORNER_AND_SIZE, CORNERS),
}
ROTATION_HEADERS = ("angle", "rotation", "theta")
FIT_TOLERANCE = 0.02  # of the image size
MIN_FIT_ADVANTAGE = 0.05  # of the boxes, for one notation to be chosen over another


@dataclass(frozen=True)
class BoxColumns:
    indices: tuple[int, ...]  # of one column with four numbers in a cell, of four columns, or of eight
    notations: tuple[str, ...]  # the keys of CONVERSIONS that the headers allow
    prefers_first_notation: bool = False  # a convention settles what the coordinates cannot

    def parse_numbers(self, table: SampleTable) -> Coordinates:
        """Return the numbers of each row, of which a quadrilateral has eight."""
        if len(self.indices) > 1:
            columns = _normalise_separators(table, self.indices)
        else:
            numbers = table.get_column(self.indices[0]).str.extract_all(r"[^\s,;\[\]()]+")
            numbers = numbers.to_frame("all").select(pl.when(pl.col("all").list.len() == 4).then("all")).to_series()
            columns = [numbers.list.get(index, null_on_oob=True) for index in range(4)]
        return np.column_stack([column.cast(pl.Float64, strict=False).to_numpy() for column in columns])


def _normalise_separators(table: SampleTable, indices: tuple[int, ...]) -> list[pl.Series]:
    """Return the columns with decimal points and no thousands separators. The other cells decide about `1,234`."""
    columns = [table.get_column(index).str.normalize("NFKC").str.replace_all(r"[\s']", "") for index in indices]

    def has_decimal_mark(mark: str) -> bool:
        pattern = rf"[{mark}](?:\d{{1,2}}|\d{{4,}})$|^-?(?:0|\d{{4,}}|\d+[^{mark}\d]\d+)[{mark}]\d+$"
        return any(column.str.contains(pattern).any() for column in columns)

    has_comma, has_point = has_decimal_mark(","), has_decimal_mark(".")
    if has_comma != has_point:
        columns = [column.str.replace_all("." if has_comma else ",", "", literal=True) for column in columns]
    for column in columns:
        if has_comma == has_point and len(row_indices := column.str.contains(r"^-?[1-9]\d{0,2},\d{3}$").arg_true()):
            raise SiftlakeError(
                f"{table.name}, row {table.rows['row'][row_indices[0]]}: {column[row_indices[0]]!r} may have a decimal "
                "mark or a thousands separator. Save the coordinates without thousands separators, with decimal points."
            )
    return [column.str.replace(",", ".") for column in columns]


def find_box_columns(table: SampleTable) -> BoxColumns | None:
    """Return the box columns of `table`, if it has any. Raise SiftlakeError if it also has a rotation."""
    indices_by_name: dict[str, int] = {}
    for index, name in enumerate(table.normalised_header):
        short_name = BOX_PREFIX.sub("", name)
        if short_name != name and (short_name or "box" in name):
            indices_by_name[short_name] = index  # `bbox_width` takes precedence over the image's `width`
        elif name and short_name:
            indices_by_name.setdefault(name, index)
    headers = next((headers for headers in NOTATIONS_BY_HEADERS if indices_by_name.keys() >= set(headers)), None)
    if headers is None:
        return None
    for index in (indices_by_name[name] for name in ROTATION_HEADERS if name in indices_by_name):
        if table.get_column(index).str.replace(",", ".").cast(pl.Float64, strict=False).abs().sum():
            raise SiftlakeError(
                f"{table.name} has rotated boxes, and its column {table.header[index]!r} states neither a unit nor a "
                "direction. Give the corners as x1,y1,x2,y2,x3,y3,x4,y4, or rename the column if it is not a rotation."
            )
    indices = tuple(indices_by_name[name] for name in headers)
    return BoxColumns(indices, NOTATIONS_BY_HEADERS[headers], table.header[indices[0]] == NESTED_BOX_HEADER)


def convert_to_corners(
    table: SampleTable, columns: BoxColumns, numbers: Coordinates, image_sizes: Coordinates
) -> tuple[Coordinates, bool]:
    """Return (x1, y1, x2, y2) of each row, and whether the coordinates are fractions of the image size.

    `image_sizes` has each row's (width, height), or NaN. Of several possible notations, the one is chosen in which the
    boxes fit their images. Raise SiftlakeError if that does not decide.
    """
    finite_numbers = numbers[np.isfinite(numbers)]
    is_relative = bool((finite_numbers % 1).any() and np.abs(finite_numbers).max() <= MAX_FRACTION)
    if numbers.shape[1] == len(QUADRILATERAL_HEADERS):
        points = numbers.reshape(-1, 4, 2)
        return np.hstack([points.min(axis=1), points.max(axis=1)]), is_relative
    limits = np.ones_like(image_sizes) if is_relative else image_sizes
    is_checked = np.isfinite(np.hstack([numbers, limits])).all(axis=1)
    fit_counts = {
        notation: _count_fitting_boxes(CONVERSIONS[notation](numbers[is_checked]), limits[is_checked])
        for notation in columns.notations
    }
    min_count = max(fit_counts.values()) - MIN_FIT_ADVANTAGE * is_checked.sum()
    notations = [notation for notation, count in fit_counts.items() if count >= min_count]
    is_conventional = columns.prefers_first_notation or (len(columns.indices) > 1 and not is_relative)
    if len(notations) > 1 and is_checked.any() and not is_conventional:
        headers = ",".join(table.header[index] for index in columns.indices)
        remedy = (
            "Call the column `bbox_xywh` or `bbox_xyxy`."
            if len(columns.indices) == 1
            else "Call the first two `xmin,ymin` or `x_center,y_center`."
        )
        raise SiftlakeError(f"In {table.name}, the boxes in `{headers}` may be {' or '.join(notations)}. {remedy}")
    return CONVERSIONS[notations[0]](numbers), is_relative


def _count_fitting_boxes(corners: Coordinates, limits: Coordinates) -> int:
    is_inside = (corners[:, :2] >= -FIT_TOLERANCE * limits) & (corners[:, 2:] <= (1 + FIT_TOLERANCE) * limits)
    return int((is_inside & (corners[:, :2] < corners[:, 2:])).all(axis=1).sum())
