"""The labels and metadata of the images in a container, as a table of text."""

import json
from collections.abc import Mapping
from typing import Any

import polars as pl

from siftlake.formats.containers.members import ContainerLimitError

FILE_COLUMN = "file_name"
LABEL_COLUMN = "label"
MAX_TABLE_BYTES = 2**28
MAX_COLUMNS = 256
MAX_CELL_LENGTH = 4096  # a longer value, such as an embedding, is not metadata
BATCH_ROWS = 8192


class ShardTable:
    """Collects one row per image. FILE_COLUMN is its path in the container."""

    def __init__(self) -> None:
        self._frames: list[pl.DataFrame] = []
        self._rows: list[dict[str, str]] = []
        self._columns = {FILE_COLUMN: pl.String}
        self._byte_count = 0

    def add_row(self, path: str, values: Mapping[str, Any]) -> None:
        """Add the `values` of the image at `path`. A list or a mapping is stored as JSON."""
        texts = {
            f"original_{name}" if name == FILE_COLUMN else name: _format_value(value)
            for name, value in values.items()
            if value is not None
        }
        row = {name: text for name, text in texts.items() if len(text) <= MAX_CELL_LENGTH} | {FILE_COLUMN: path}
        self._columns |= dict.fromkeys(row, pl.String)
        self._byte_count += sum(map(len, row.values())) + 16 * len(self._columns)
        if self._byte_count > MAX_TABLE_BYTES or len(self._columns) > MAX_COLUMNS:
            raise ContainerLimitError(f"its metadata has over {MAX_TABLE_BYTES >> 20} MiB or {MAX_COLUMNS} columns")
        self._rows.append(row)
        if len(self._rows) == BATCH_ROWS:
            self._flush_rows()

    def build_frame(self) -> pl.DataFrame:
        self._flush_rows()
        return pl.concat(self._frames, how="diagonal")

    def _flush_rows(self) -> None:
        self._frames.append(pl.DataFrame(self._rows, self._columns))
        self._rows = []


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict | bool) else str(value)
