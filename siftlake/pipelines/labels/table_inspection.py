"""Finds the tables among the files of an ingest, and inspects them before any image is read."""

import re
from collections import Counter
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import polars as pl

from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.tag_rules import TagRules
from siftlake.formats.paths.listing import FileListing
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.formats.tables.geometry_table import GeometryTable
from siftlake.formats.tables.label_columns import AmbiguousLabelError
from siftlake.formats.tables.label_table import VideoLookup, read_label_table
from siftlake.formats.tables.reader import FIRST_BATCH_ROW_COUNT, READERS
from siftlake.formats.tables.sample_table import SampleTable
from siftlake.pipelines.labels.table_import import TableInput

# Hugging Face's ImageFolder, and Roboflow's CSV exports.
CONVENTIONAL_TABLE = re.compile(r"(?i)(^|/)(metadata\.(csv|jsonl|parquet)|_(annotations|classes)\.csv)$")
UNRELATED_FILE = re.compile(r"(?i)licen[cs]e|readme|credits|attribution|submission")
MAX_CANDIDATE_COUNT = 8
MAX_TABLES_PER_DIRECTORY = 50  # more files with one extension are a file for each image


class TableContents(NamedTuple):
    has_labels: bool
    has_geometry: bool


def find_conventional_tables(names: list[str]) -> list[str]:
    """Return those of the documents `names` that are imported without being asked for."""
    return [name for name in names if CONVENTIONAL_TABLE.search(name)]


def find_candidate_tables(names: list[str]) -> list[str]:
    """Return a few of the documents `names` that may be label tables, the least deeply nested first."""
    paths = [path for path in map(PurePosixPath, names) if path.suffix.lower() in READERS]
    file_counts = Counter((path.parent, path.suffix) for path in paths)
    paths = [
        path
        for path in paths
        if file_counts[path.parent, path.suffix] <= MAX_TABLES_PER_DIRECTORY and not UNRELATED_FILE.search(path.name)
    ]
    paths.sort(key=lambda path: (path.suffix.lower() == ".txt", len(path.parts)))
    return list(map(str, paths[:MAX_CANDIDATE_COUNT]))


class TableInspector:
    """Reads tables against the files of a `listing`, which are not samples yet."""

    def __init__(self, listing: FileListing, tag_rules: TagRules) -> None:
        self._listing = listing
        self._tag_rules = tag_rules

    def read_contents(self, source: TableInput, column: str | None) -> TableContents:
        """Return what the table holds. Raise SiftlakeError if it cannot be imported."""
        return self._classify_table(
            source.read_table(self._matcher, column, self._videos), column, source.requires_label
        )

    def suggest_command(self, source: TableInput) -> list[str] | None:
        """Return the arguments of the command that imports `source`, or None if it has no labels for these files."""
        command = ["label", source.location]
        try:
            table = source.read_table(self._matcher, None, self._videos, FIRST_BATCH_ROW_COUNT)
            return command if any(self._classify_table(table, None, requires_label=True)) else None
        except AmbiguousLabelError as error:
            return [*command, "--column", error.likely_header] if error.likely_header else None
        except SiftlakeError:
            return None

    def _classify_table(self, table: SampleTable, column: str | None, requires_label: bool) -> TableContents:
        if GeometryTable.from_table(table, column, self._videos.times):
            return TableContents(has_labels=False, has_geometry=True)
        labels = read_label_table(table, column, self._videos, requires_label=requires_label, tag_rules=self._tag_rules)
        return TableContents(has_labels=bool(labels.columns), has_geometry=False)

    @cached_property
    def _matcher(self) -> NameMatcher:
        return NameMatcher(pl.concat([self._listing.files, self._listing.videos]).with_columns(id="origin"))

    @cached_property
    def _videos(self) -> VideoLookup:
        """The videos have not been scanned yet, so their duration is treated as unbounded."""
        return VideoLookup(dict.fromkeys(self._listing.videos["origin"], np.array([0, np.inf])))
