"""Filters on the columns of a view's table, and the counts and histograms that are shown beside them."""

from typing import Any

import msgspec
import numpy as np
import polars as pl

MAX_CHOICES = 500  # a text column with more distinct values is filtered by substring
HISTOGRAM_BIN_COUNT = 32

# What static/explore/facets.js renders. `kind` is `choices`, `range` or `text`.
type Facet = dict[str, Any]


class ColumnFilter(msgspec.Struct, forbid_unknown_fields=True):
    """Conditions on one column. Those that are None do not apply."""

    values: list[str | None] | None = None  # any of these; None matches a null or an empty list
    minimum: float | None = None
    maximum: float | None = None
    contains: str | None = None  # ignoring case

    def match_rows(self, column: pl.Series) -> pl.Series:
        """Return whether each value of `column` meets all the conditions."""
        value = pl.first()
        text = value.list.join(" ") if column.dtype == pl.List else value.cast(pl.String)
        number = value.cast(pl.Float64).fill_nan(None) if column.dtype.is_numeric() else pl.lit(None, pl.Float64)
        conditions = [pl.repeat(True, pl.len())]
        if self.values is not None:
            choices = pl.Series(self.values, dtype=pl.String).implode()
            if column.dtype == pl.List:
                has_choice = value.list.eval(pl.element().is_in(choices)).list.any().fill_null(False)
                conditions.append(has_choice | ((value.list.len().fill_null(0) == 0) & (None in self.values)))
            else:
                conditions.append(text.is_in(choices, nulls_equal=True))
        if self.minimum is not None:
            conditions.append(number >= self.minimum)
        if self.maximum is not None:
            conditions.append(number <= self.maximum)
        if self.contains is not None:
            conditions.append(text.str.to_lowercase().str.contains(self.contains.lower(), literal=True))
        return column.to_frame().select(pl.all_horizontal(conditions).fill_null(False)).to_series()


def compute_facet(column: pl.Series, is_matching: pl.Series) -> Facet:
    """Return the distribution of `column`: `total` over all rows, and `count` over those where `is_matching`."""
    rows = pl.DataFrame({"value": column, "is_matching": is_matching})
    if column.dtype.is_numeric():
        numbers = rows.cast({"value": pl.Float64}).filter(pl.col("value").is_finite())
        if numbers["value"].min() != numbers["value"].max():
            return _compute_histogram(numbers, column.dtype.is_integer()) | {"missing": len(rows) - len(numbers)}
    if column.dtype == pl.List:
        rows = rows.explode("value", empty_as_null=True)
    elif column.n_unique() > MAX_CHOICES and column.name not in ("label", "prediction"):
        return {"kind": "text"}
    counts = rows.group_by(pl.col("value").cast(pl.String)).agg(total=pl.len(), count=pl.col("is_matching").sum())
    counts = counts.sort(pl.col("value").is_null(), "total", "value", descending=[False, True, False])
    return {"kind": "choices", "choices": counts.to_dicts()}


def _compute_histogram(rows: pl.DataFrame, is_integer: bool) -> Facet:
    values = rows["value"].to_numpy()
    minimum, maximum = float(values.min()), float(values.max())
    bin_count = min(HISTOGRAM_BIN_COUNT, int(maximum - minimum) + 1) if is_integer else HISTOGRAM_BIN_COUNT
    bins = np.minimum(((values - minimum) / (maximum - minimum) * bin_count).astype(np.intp), bin_count - 1)
    return {
        "kind": "range",
        "minimum": minimum,
        "maximum": maximum,
        "is_integer": is_integer,
        "totals": np.bincount(bins, minlength=bin_count).tolist(),
        "counts": np.bincount(bins[rows["is_matching"].to_numpy()], minlength=bin_count).tolist(),
    }
