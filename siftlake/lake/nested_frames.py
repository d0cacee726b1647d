"""Building a table's rows when they have list or struct columns."""

from collections.abc import Mapping, Sequence

import polars as pl
import pyarrow as pa

from siftlake.lake.schema import Columns


def build_nested_frame(rows: Sequence[Mapping[str, object]], columns: Columns) -> pl.DataFrame:
    """Convert through Arrow, which builds nested columns from Python objects many times faster than Polars."""
    schema = pl.DataFrame(schema=columns).to_arrow().schema
    return pl.DataFrame(pa.Table.from_pylist(rows, schema))
