"""A file of an index's inverted lists, each of which is read only when a search probes it.

It is a zip archive of plain arrays. It stays open, so another process can replace it while it is in use.
"""

import io
import uuid
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.arrays import Floats
from siftlake.cache_files import write_atomically
from siftlake.errors import SiftlakeError
from siftlake.index.vector_index import InvertedList


class DamagedIndexError(SiftlakeError):
    """A cache file of an index was unreadable or inconsistent, and has been deleted."""


class ListFile:
    """Raises DamagedIndexError, when it is opened or later, for anything that `write_list_file` did not write."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._archive = zipfile.ZipFile(path)
            self.keys = pl.read_ipc(io.BytesIO(self._archive.read("keys.arrow")))["key"]
        except (OSError, KeyError, zipfile.BadZipFile, pl.exceptions.PolarsError) as error:
            raise self._discard() from error
        self.id = str(self._read_array("id", "U", 0))
        self.source_ids: list[str] = self._read_array("sources", "U", 1).tolist()
        self.centroids: Floats = self._read_array("centroids", "f", 2)
        self._list_ids = self._read_array("list_ids", "i", 1)  # of each row
        self._rows = self._read_array("rows", "i", 1)  # sorted by list
        sizes_match = len(self.keys) == len(self._list_ids) == len(self._rows) > 0
        if not (sizes_match and self._list_ids.min() >= 0 and 0 <= self._rows.min() <= self._rows.max() < len(self)):
            raise self._discard()
        self._offsets = np.append(0, np.bincount(self._list_ids, minlength=len(self.centroids)).cumsum())

    def __len__(self) -> int:
        return len(self.keys)

    def read_list(self, list_id: int) -> InvertedList:
        rows = self._rows[self._offsets[list_id] : self._offsets[list_id + 1]]
        vectors = self._read_array(f"list-{list_id}", "f", 2)
        if vectors.shape != (len(rows), self.centroids.shape[1]):
            raise self._discard()
        return rows, vectors

    def read_vector(self, row: int) -> NDArray[Any]:
        rows, vectors = self.read_list(int(self._list_ids[row]))
        return np.asarray(vectors[np.searchsorted(rows, row)])

    def _read_array(self, name: str, kind: str, dimension_count: int) -> NDArray[Any]:
        try:
            array: NDArray[Any] = np.load(io.BytesIO(self._archive.read(f"{name}.npy")))
        except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise self._discard() from error
        if (array.dtype.kind, array.ndim) != (kind, dimension_count):
            raise self._discard()
        return array

    def _discard(self) -> DamagedIndexError:
        try:
            self._path.unlink(missing_ok=True)
        except OSError:
            return DamagedIndexError(f"The index {self._path} is damaged. Delete it.")
        return DamagedIndexError(f"The index {self._path} was damaged. Repeat the command to rebuild it.")


def write_list_file(
    path: Path, keys: pl.Series, source_ids: Sequence[str], centroids: Floats, read_list: Callable[[int], InvertedList]
) -> None:
    """Write the lists of an index atomically, one at a time. `read_list` returns a list's rows in ascending order."""
    list_ids, row_lists = np.zeros(len(keys), np.int32), []
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:

        def write_array(name: str, array: NDArray[Any]) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)

        for list_id in range(len(centroids)):
            rows, vectors = read_list(list_id)
            write_array(f"list-{list_id}", vectors)
            list_ids[rows] = list_id
            row_lists.append(rows.astype(np.int32))
        write_array("id", np.array(uuid.uuid4().hex))
        write_array("sources", np.array(source_ids, np.str_))
        write_array("centroids", centroids)
        write_array("list_ids", list_ids)
        write_array("rows", np.concatenate(row_lists))
        archive.writestr("keys.arrow", keys.to_frame("key").write_ipc(None).getbuffer())
