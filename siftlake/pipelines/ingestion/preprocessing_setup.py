"""The preprocessing of an ingest: requested by options or recorded for the data set, which can have only one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import polars as pl
from numpy.typing import NDArray

from siftlake.commands.base import PathArgument
from siftlake.commands.data import SourceOptions
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.lake.runs import RunRecord, get_table_versions
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake, get_content_path
from siftlake.lake.writing import Run
from siftlake.media.files import read_and_hash_file, resolve_location
from siftlake.media.preprocessing import PreprocessingConfig, read_depth
from siftlake.pipelines.datasets.preprocessing import query_preprocessing

TABLE = "preparations"


class Background(NamedTuple):
    """A depth image of the empty scene."""

    lake_path: str
    data: bytes
    depth: NDArray[Any]


@dataclass(frozen=True)
class PreprocessingSetup:
    config: PreprocessingConfig
    backgrounds: Sequence[Background] = ()  # those passed as options, which the lake may not have yet
    table_version: dict[str, str] | None = None  # of TABLE, if `config` was read from it

    @classmethod
    def from_options(cls, options: SourceOptions) -> "PreprocessingSetup":
        backgrounds = [_read_background(path) for path in list_background_paths(options)]
        lake_paths = [background.lake_path for background in backgrounds]
        return cls(
            PreprocessingConfig.from_options(options.crop, options.views, options.depth, lake_paths, options.bands),
            backgrounds,
        )

    @classmethod
    def from_lake(cls, lake: Lake, runs: list[RunRecord], dataset: str) -> "PreprocessingSetup":
        version = get_table_versions(runs, dataset, [TABLE])
        config = query_preprocessing(Snapshot(lake, runs), dataset) if version else PreprocessingConfig()
        return cls(config, table_version=version)

    def store(self, run: Run) -> None:
        """Record `config` and store the backgrounds. Raise SiftlakeError if existing samples have another config.

        A model could not preprocess new images correctly if its data set mixed several configurations.
        """
        dataset = run.record.dataset
        if self.table_version == get_table_versions(run.history, dataset, [TABLE]):
            return  # `config` is the recorded one, and no run changed it before this one acquired its lock
        snapshot = run.get_snapshot()
        recorded_config = query_preprocessing(snapshot, dataset)
        if self.config != recorded_config:
            if snapshot.query_value("SELECT count(*) FROM _located"):
                detail = " and a different background" if str(self.config) == str(recorded_config) else ""
                raise SiftlakeError(
                    f"{dataset!r} was ingested with {recorded_config}{detail}. To preprocess the images differently, "
                    "pass a new --dataset."
                )
            run.write(TABLE, pl.DataFrame({"dataset": dataset, "steps": json.dumps(vars(self.config))}))
        for background in self.backgrounds:
            run.lake.store_content(background.lake_path, background.data)


def list_background_paths(options: SourceOptions) -> list[PathArgument]:
    paths = options.background
    return [paths] if isinstance(paths, str | PathLike) else list(paths or ())


def _read_background(path: PathArgument) -> Background:
    try:
        data, content_hash = read_and_hash_file(resolve_location(path))
        return Background(get_content_path("originals", content_hash, ".depth"), data, read_depth(data))
    except InvalidImageError as error:
        raise SiftlakeError(f"The background {path} cannot be used: {error}.") from error
