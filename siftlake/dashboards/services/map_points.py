"""The points and legend of the embedding map, in the form that static/explore/map.js draws."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from siftlake.arrays import get_evenly_spaced_indices
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.sample_query import QueryResult
from siftlake.media.mask import get_class_colour

MAX_POINTS = 100_000
MAX_CATEGORIES = 40
COORDINATE_SCALE = 65535  # coordinates are sent as 16-bit integers
NULL_LABEL = "(none)"
GREY = "#9ca3af"
VIRIDIS = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#fde725"]

type Legend = list[tuple[str, str]]  # name and CSS colour; entry 0 is for every value without an entry of its own


@dataclass(frozen=True)
class MapPoints:
    points: bytes  # three little-endian uint16 per point: x, y, and (legend index << 1 | whether it matches)
    legend: Legend
    colour_column: str


def build_map_points(
    view: DatasetView, result: QueryResult, colour_column: str, class_colours: dict[str, str]
) -> MapPoints:
    """Return the embedded rows, coloured by `colour_column` or, if there is no such column, by their classes."""
    table = result.table
    if colour_column not in table.columns:
        class_columns = (
            name for name in ("label", "prediction", "drawn", "tags") if name in table and table[name].count()
        )
        colour_column = next(class_columns, "split")
    points = result.unit.load_map(view.reader, view.dataset)
    rows = table.select("id", value=table[colour_column], is_matching=result.match_other_conditions("lasso"))
    points = points[get_evenly_spaced_indices(len(points), MAX_POINTS)].join(rows, on="id", maintain_order="left")
    if points.is_empty():
        return MapPoints(b"", [], colour_column)
    values = points["value"].list.first() if points["value"].dtype == pl.List else points["value"]
    if values.dtype.is_numeric() and values.n_unique() > len(VIRIDIS):
        legend_indices, legend = _colour_by_quantile(values)
    else:
        legend_indices, legend = _colour_by_category(values.cast(pl.String), class_colours)
    codes = 2 * legend_indices + points["is_matching"]
    fields = np.column_stack([points["x"] * COORDINATE_SCALE, points["y"] * COORDINATE_SCALE, codes])
    return MapPoints(fields.astype("<u2").tobytes(), legend, colour_column)


def _colour_by_quantile(values: pl.Series) -> tuple[pl.Series, Legend]:
    """Return each value's index in a legend of equally populated bins, and that legend."""
    indices = ((values.rank("min") - 1) * len(VIRIDIS) // values.count() + 1).cast(pl.Int64)
    bin_minima = pl.DataFrame({"index": indices, "value": values}).drop_nulls().group_by("index").min()
    bin_names = {index: f"from {minimum:.3g}" for index, minimum in bin_minima.iter_rows()}
    entries = [(bin_names.get(index, ""), colour) for index, colour in enumerate(VIRIDIS, 1)]
    return indices.fill_null(0), [(NULL_LABEL, GREY), *entries]


def _colour_by_category(values: pl.Series, class_colours: dict[str, str]) -> tuple[pl.Series, Legend]:
    """Return each value's index in a legend of the most frequent values, and the legend. A class keeps its colour."""
    counts = values.drop_nulls().value_counts().sort("count", "value", descending=[True, False])
    categories = counts["value"].head(MAX_CATEGORIES).sort().to_list()
    colours = class_colours
    if not set(categories) <= class_colours.keys():
        colours = {category: f"#{get_class_colour(index):06x}" for index, category in enumerate(categories)}
    index_by_category = {category: index for index, category in enumerate(categories, 1)}
    indices = values.replace_strict(index_by_category, default=0, return_dtype=pl.Int64)
    fallback_name = NULL_LABEL if len(categories) < MAX_CATEGORIES else "(others)"
    return indices, [(fallback_name, GREY), *((category, colours[category]) for category in categories)]
