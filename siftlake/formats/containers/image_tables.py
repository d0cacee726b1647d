"""Streaming of Parquet and Arrow files with a column of image bytes, as Hugging Face `datasets` writes them."""

import io
import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from siftlake.formats.containers.members import (
    BoundedReader,
    ContainerLimitError,
    Member,
    translate_reader_errors,
)
from siftlake.formats.containers.shard_table import LABEL_COLUMN, ShardTable
from siftlake.formats.paths.listing import MEDIA_SUFFIXES, SIGNATURE_BYTES, detect_image_suffix, get_suffix

MAX_BATCH_ROWS = 256
BATCH_BYTES = 2**30  # a batch fits this even if each of its rows repeats a value as large as its whole row group
MAX_PAGE_BYTES = 2**30  # a page is decompressed whole
PAGE_ROWS = 1024  # the rows after which Arrow's writer first checks the size of a page
MAX_NAME_BYTES = 200


class ImageTable:
    """The rows of the Parquet or Arrow IPC stream `file`. Images become members, and the other columns a table."""

    def __init__(self, file: IO[bytes]) -> None:
        with translate_reader_errors():
            is_parquet = file.read(4) == b"PAR1"
            file.seek(0)
            self._file = file if is_parquet else BoundedReader(file, MAX_PAGE_BYTES, "a batch of its rows")
            self._parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) if is_parquet else None
            self._schema = self._parquet.schema_arrow if self._parquet else pa.ipc.open_stream(self._file).schema
            description = json.loads((self._schema.metadata or {}).get(b"huggingface", b"{}"))
            self._features: dict[str, Any] = description.get("info", {}).get("features", {})
            self.image_columns = self._find_image_columns()

    def iterate_members(self, table: ShardTable) -> Iterator[Member]:
        """Yield each image, and add each row's other values to `table`.

        With several image columns, such as an image and its mask, each column is a directory.
        """
        used_stems: set[str] = set()
        row_index = 0
        value_columns = [field.name for field in self._schema if "binary" not in str(field.type)]
        with translate_reader_errors():
            for batch in self._iterate_batches([*self.image_columns, *value_columns]):
                for row in batch.to_pylist():
                    cells = {name: _split_cell(row.pop(name)) for name in self.image_columns}
                    stem = _choose_stem(next(iter(cells.values()))[1], row_index, used_stems)
                    values = self._convert_values(row)
                    for column, (data, path) in cells.items():
                        directory = f"{_clean_name(column)}/" if len(cells) > 1 else ""
                        name = f"{directory}{stem}{_choose_suffix(data, path)}"
                        if data or column == self.image_columns[0]:
                            yield Member(name, len(data), partial(io.BytesIO, data))
                        if column == self.image_columns[0]:
                            table.add_row(name, values)
                    row_index += 1

    def _find_image_columns(self) -> list[str]:
        """Use the declared features, or else the first rows. A column whose name suggests a mask comes last."""
        candidates = [field.name for field in self._schema if _is_file_type(field.type)]
        columns = [name for name in candidates if self._get_feature(name).get("_type") in ("Image", "Video")]
        if undeclared := [name for name in candidates if name not in columns]:
            for batch in islice(self._iterate_batches(undeclared), 1):
                columns += [name for name in undeclared if any(map(_holds_image, batch[name].to_pylist()))]
        return sorted(columns, key=lambda name: any(word in name.lower() for word in ("mask", "label", "annot", "seg")))

    def _get_feature(self, column: str) -> dict[str, Any]:
        feature = self._features.get(column)
        return feature if isinstance(feature, dict) else {}

    def _iterate_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        if not self._parquet:
            self._file.seek(0)
            for batch in pa.ipc.open_stream(self._file):
                for start in range(0, len(batch), MAX_BATCH_ROWS):
                    yield batch.slice(start, MAX_BATCH_ROWS).select(columns)
            return
        for index in range(self._parquet.num_row_groups):
            row_group = self._parquet.metadata.row_group(index)
            if row_group.total_byte_size * min(1, PAGE_ROWS / max(1, row_group.num_rows)) > MAX_PAGE_BYTES:
                raise ContainerLimitError(
                    f"{min(PAGE_ROWS, row_group.num_rows):,} of its rows take more than {MAX_PAGE_BYTES >> 30} GiB; "
                    "write it with smaller row groups"
                )
            batch_size = max(1, min(MAX_BATCH_ROWS, BATCH_BYTES // max(1, row_group.total_byte_size)))
            yield from self._parquet.iter_batches(batch_size, [index], list(columns), use_threads=False)

    def _convert_values(self, row: dict[str, Any]) -> dict[str, Any]:
        """Replace class indices by their names. The only class column is the label, whatever its name."""
        class_columns = [name for name in row if self._get_feature(name).get("_type") == "ClassLabel"]
        for name in class_columns:
            names, index = self._get_feature(name).get("names") or (), row[name]
            if isinstance(index, int):
                row[name] = None if index < 0 else names[index] if index < len(names) else index  # -1 is unlabelled
        if len(class_columns) == 1 and LABEL_COLUMN not in row:
            row[LABEL_COLUMN] = row[class_columns[0]]
        return row


def _is_file_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return bool(
        pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_binary_view(data_type)
    )


def _split_cell(cell: Any) -> tuple[bytes, PurePosixPath]:
    """Return the bytes of an image cell, which are empty if it is null or only names a file, and its original path."""
    data, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    return data or b"", PurePosixPath(str(path or "").replace("\\", "/"))


def _holds_image(cell: Any) -> bool:
    return bool(detect_image_suffix(_split_cell(cell)[0][:SIGNATURE_BYTES]))


def _clean_name(name: str) -> str:
    return name.replace("/", "_").replace("\0", "_").lstrip(".").encode()[:MAX_NAME_BYTES].decode(errors="ignore")


def _choose_stem(path: PurePosixPath, row_index: int, used_stems: set[str]) -> str:
    """Keep the original file name, so that the user's own tables match it, unless an earlier row has it."""
    stem = _clean_name(path.stem) or f"{row_index:06}"
    while stem.casefold() in used_stems:
        stem = f"{row_index:06}-{stem}"
    used_stems.add(stem.casefold())
    return stem


def _choose_suffix(data: bytes, path: PurePosixPath) -> str:
    if get_suffix(path.name) in MEDIA_SUFFIXES:
        return path.suffix
    # An unrecognised file gets an image's suffix too, so that it is rejected with a reason and not ignored.
    return detect_image_suffix(data[:SIGNATURE_BYTES]) or (".mp4" if data[4:8] == b"ftyp" else ".png")
