"""An on-disk array for decoded images or feature maps that may not fit in memory."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from siftlake.cache_files import write_atomically


@dataclass(frozen=True)
class MemmapArray:
    """A read-only file of equally shaped rows. It has no open file handle, so it can be pickled."""

    path: Path
    shape: tuple[int, ...]  # of one row
    dtype: str
    source_indices: list[int]  # the index that the writer supplied with each row of the file
    selected_rows: NDArray[Any] | None = None  # the file's rows that this array exposes; None for all

    def __len__(self) -> int:
        return len(self.source_indices if self.selected_rows is None else self.selected_rows)

    @property
    def byte_count(self) -> int:
        return len(self) * math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def select_rows(self, row_indices: NDArray[Any]) -> Self:
        """Return a view of the rows at `row_indices`."""
        return replace(self, selected_rows=self.get_file_rows(row_indices))

    def get_file_rows(self, index: Any) -> Any:
        """Translate `index` into an index of `map_file`'s result."""
        return index if self.selected_rows is None else self.selected_rows[index]

    def map_file(self) -> NDArray[Any]:
        """Return every row of the file, mapped read-only. The pages stay resident until the result is released."""
        return np.memmap(self.path, self.dtype, "r", shape=(len(self.source_indices), *self.shape))

    def __getitem__(self, index: Any) -> NDArray[Any]:
        """Copy the rows at `index`."""
        return np.array(self.map_file()[self.get_file_rows(index)])


def load_or_write_rows(path: Path, rows: Iterable[tuple[int, NDArray[Any]]]) -> MemmapArray:
    """Open the array at `path`. If it is missing or incomplete, first write `rows`: pairs of source index and row.

    `rows` is not consumed if the file is complete.
    """
    if (existing := _open_if_complete(path)) is not None:
        return existing
    source_indices = []
    row = np.empty(0, np.uint8)
    with write_atomically(path) as file:
        for source_index, row in rows:
            file.write(np.ascontiguousarray(row).data)
            source_indices.append(source_index)
    with write_atomically(path.with_suffix(".json")) as file:
        file.write(json.dumps([row.shape, row.dtype.name, source_indices]).encode())
    return MemmapArray(path, row.shape, row.dtype.name, source_indices)


def _open_if_complete(path: Path) -> MemmapArray | None:
    try:
        shape, dtype, source_indices = json.loads(path.with_suffix(".json").read_bytes())
        is_complete = path.stat().st_size == len(source_indices) * math.prod(shape) * np.dtype(dtype).itemsize
    except (OSError, ValueError):
        return None
    return MemmapArray(path, tuple(shape), dtype, source_indices) if is_complete and source_indices else None
