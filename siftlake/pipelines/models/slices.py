"""The slices that `evaluate --by` scores separately."""

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.samples import GROUPING_COLUMNS

MAX_SLICES = 100
MAX_DISCRETE_NUMBERS = 12  # a numeric column with more distinct values may be binned into quartiles
NULL_SLICE = "(none)"


def compute_slice_names(snapshot: Snapshot, samples: pl.DataFrame, column: str) -> pl.Series:
    """Return the slice of each row of `samples`: its value of `column` as text, or its quartile if that is continuous.

    `column` is a key of `meta`, a column of the `samples` view, `label`, `folder` or `top_folder`.
    """
    values = _load_column(snapshot, samples, column)
    numbers = values.cast(pl.Float64, strict=False)
    is_numeric = numbers.count() == values.count()
    if is_numeric and numbers.n_unique() > max(MAX_DISCRETE_NUMBERS, len(values) / 10):
        values = _format_quartiles(numbers)
    if values.n_unique() > MAX_SLICES:
        raise SiftlakeError(
            f"{column!r} has {values.n_unique():,} values, and --by takes up to {MAX_SLICES}. Narrow it with --where."
        )
    return values.cast(pl.String).fill_null(NULL_SLICE)


def _load_column(snapshot: Snapshot, samples: pl.DataFrame, column: str) -> pl.Series:
    directory_columns = ", ".join(f"{GROUPING_COLUMNS[name]} AS {name}" for name in ("folder", "top_folder"))
    query = f"""
        SELECT * EXCLUDE (meta), {directory_columns}, meta->>?::VARCHAR AS _meta_value, json_keys(meta) AS _meta_keys
        FROM samples"""
    json_pointer = "/" + column.replace("~", "~0").replace("/", "~1")
    table = samples.select("id", "label").join(
        snapshot.query_frame(query, json_pointer), on="id", maintain_order="left"
    )
    meta_keys = table["_meta_keys"].explode(empty_as_null=False).drop_nulls().unique().sort().to_list()
    choices = [*meta_keys, *(name for name in table.columns if not name.startswith("_"))]
    if column not in choices:
        raise SiftlakeError(
            f"These samples have no column {column!r}. Pass --by with one of {format_names(choices, 30)}."
        )
    return table["_meta_value" if column in meta_keys else column]


def _format_quartiles(numbers: pl.Series) -> pl.Series:
    """Return each number's quartile with its range, as in "Q1: 0.1 to 2.5"."""
    table = pl.DataFrame({"number": numbers, "quartile": (numbers.rank("min") - 1) * 4 // numbers.count()})
    minimum = pl.col("number").min().over("quartile").round_sig_figs(4)
    maximum = pl.col("number").max().over("quartile").round_sig_figs(4)
    return table.select(pl.format("Q{}: {} to {}", pl.col("quartile") + 1, minimum, maximum)).to_series()
