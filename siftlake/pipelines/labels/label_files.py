"""Identification and reading of the file or directory that is passed to `label` or to `ingest --labels`."""

from pathlib import Path

import polars as pl

from siftlake.errors import SiftlakeError
from siftlake.formats import annotation_directory, annotation_file
from siftlake.formats.annotations.schema import ParsedAnnotations
from siftlake.formats.codecs import parquet
from siftlake.formats.paths.listing import list_files
from siftlake.formats.tables.reader import READERS as TABLE_READERS
from siftlake.lake.store import MARKER_FILE_NAME


def is_label_table(path: Path, column: str | None) -> bool:
    """Return whether `path` is a label table. Raise SiftlakeError if it is not and `column` is set.

    Siftlake's own Parquet export counts as a table only if `column` is set.
    """
    is_table_file = path.suffix.lower() in TABLE_READERS and not path.is_dir()
    if is_table_file and (column is not None or not parquet.is_parquet_export(path)):
        return True
    if column is not None:
        raise SiftlakeError(f"--column applies only to a label table, and {path.name} is not one.")
    return False


def read_annotation_source(path: Path, images: pl.DataFrame | None) -> list[ParsedAnnotations]:
    """Parse the annotation file or directory at `path`. A YOLO `data.yaml` stands for its directory.

    `images` lists the annotated images, if they are not in that directory.
    """
    if not path.exists():
        raise SiftlakeError(
            f"There is no file or directory at {path}. Pass a label table, {annotation_file.SUPPORTED_FORMATS}."
        )
    if path.is_dir() or path.suffix.lower() in (".yaml", ".yml"):
        root = get_annotation_root(path)
        return annotation_directory.read_annotation_directory(root, list_files(root, MARKER_FILE_NAME), images)
    return [annotation_file.read_annotation_file(path)]


def get_annotation_root(path: Path) -> Path:
    """Return the directory to which the `file` of the annotations read from `path` is relative."""
    return path if path.is_dir() else path.parent
