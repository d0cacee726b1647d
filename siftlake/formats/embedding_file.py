"""Reads a user's own embeddings from a Parquet or NumPy file."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import polars as pl

from siftlake.arrays import Floats, normalise_vectors
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.formats.tables.reader import read_parquet

EMBEDDING_FILE_SUFFIXES = (
    ".parquet",
    ".npz",
    ".npy",
    ".csv",
)  # the last two are recognised only to be rejected with FORMAT_HINT
FORMAT_HINT = (
    "Give a .parquet file with a text column of paths or sample ids and one list column of numbers, "
    "or a .npz file with one array of such names and one matrix."
)

type TextColumns = dict[str, list[str]]  # by name


def read_vectors(path: Path) -> tuple[TextColumns, Floats]:
    """Return every text column, one of which should name the samples, and the unit vectors (rows, dimensions)."""
    if not path.is_file():
        raise SiftlakeError(f"There is no file of vectors at {path}. {FORMAT_HINT}")
    read_columns = {".parquet": _read_parquet_columns, ".npz": _read_npz_columns}.get(path.suffix.lower())
    text_columns, matrices = read_columns(path) if read_columns else ({}, [])
    if (
        not text_columns
        or len(matrices) != 1
        or any(len(column) != len(matrices[0]) for column in text_columns.values())
    ):
        raise SiftlakeError(f"{path.name} does not say which vector belongs to which sample. {FORMAT_HINT}")
    (vectors,) = matrices
    is_invalid = ~np.isfinite(vectors).all(axis=1) | ~vectors.any(axis=1)
    if is_invalid.any():
        raise SiftlakeError(
            f"{path.name} has {is_invalid.sum()} vectors that are zero or not finite, "
            f"the first for {next(iter(text_columns.values()))[is_invalid.argmax()]!r}. Remove them."
        )
    # Scaling first keeps the squares in the norm from overflowing.
    return text_columns, normalise_vectors(vectors / np.abs(vectors).max(axis=1, keepdims=True))


def _read_parquet_columns(path: Path) -> tuple[TextColumns, list[Floats]]:
    table = read_parquet(path)
    matrices = []
    for column in table:
        if isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner.is_numeric():
            vectors = column.cast(pl.List(pl.Float32))
            if vectors.has_nulls() or vectors.list.len().n_unique() != 1:
                raise SiftlakeError(f"The vectors in {path.name} are not all of one length. Use one model for all.")
            matrices.append(vectors.list.to_array(len(vectors[0])).to_numpy())
    return {column.name: column.fill_null("").to_list() for column in table if column.dtype == pl.String}, matrices


def _read_npz_columns(path: Path) -> tuple[TextColumns, list[Floats]]:
    try:
        with path.open("rb") as file:
            arrays = dict(np.load(file))
    except (ValueError, TypeError, EOFError, BadZipFile) as error:
        raise SiftlakeError(f"{path.name} cannot be read: {get_first_line(error)}. {FORMAT_HINT}") from error
    text_columns = {
        name: array.astype(str).tolist()
        for name, array in arrays.items()
        if array.ndim == 1 and array.dtype.kind in "US"
    }
    matrices = [array.astype(np.float32) for array in arrays.values() if array.ndim == 2 and array.dtype.kind in "fiu"]
    return text_columns, matrices
