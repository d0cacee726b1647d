"""A data set's preprocessing, which is recorded at its first ingest and applied to every later image."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from numpy.typing import NDArray

from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.formats.paths.listing import FileListing
from siftlake.formats.paths.multi_view import group_companion_files
from siftlake.lake.runs import get_table_versions, read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.media.bit_depth import Scales
from siftlake.media.files import hash_file, read_and_hash_file, read_original
from siftlake.media.portable import encode_png
from siftlake.media.preprocessing import PreprocessingConfig, read_depth
from siftlake.media.source_image import decode_source, requires_rendering


@dataclass(frozen=True)
class Preprocessor:
    """Reads the source files of a sample, and renders its image."""

    lake: Lake
    steps: PreprocessingConfig
    companions: dict[str, list[str]] = field(default_factory=dict)  # a sample's first file -> its other files
    background_depths: Sequence[NDArray[Any]] = ()  # the decoded backgrounds; if empty, they are read from the lake

    @classmethod
    def from_listing(
        cls,
        lake: Lake,
        steps: PreprocessingConfig,
        listing: FileListing,
        background_depths: Sequence[NDArray[Any]] = (),
    ) -> "Preprocessor":
        """Return a preprocessor for the files in `listing`, and remove their companion files from `listing`."""
        return cls(lake, steps, group_companion_files(listing, steps.views, steps.depth), background_depths)

    def read_files(self, origin: str) -> tuple[list[bytes], str]:
        """Return the contents of the file `origin` and of its companions, and their combined hash."""
        if origin not in self.companions:
            data, file_hash = read_and_hash_file(origin)
            return [data], file_hash
        contents, hashes = zip(*map(read_and_hash_file, [origin, *self.companions[origin]]), strict=True)
        return list(contents), hashlib.sha256("".join(hashes).encode()).hexdigest()

    def render_image(self, files: list[bytes], scales: Scales | None) -> bytes:
        """Return the encoded image of the sample with the source `files`, in a data set with intensity `scales`.

        If `scales` is None, a single file is not rendered, like the samples of lake formats 1 to 4.
        """
        if self.steps:
            return self.steps.compose_image(files, self._backgrounds, scales)
        if scales is None or not requires_rendering(files[0], self.steps.bands):
            return files[0]
        image = decode_source(files[0], scales=scales, bands=self.steps.bands)
        rgb, orientation = image.rgb, image.raw_orientation
        del image  # frees the raw values
        return encode_png(rgb, orientation)

    def has_unchanged_files(self, origin: str, expected_hash: str) -> bool:
        """Return whether the source files of the sample at `origin` are readable and have `expected_hash`.

        For a multi-file sample outside the listing, the companions are unknown, so a readable first file suffices.
        """
        try:
            if origin in self.companions:
                return self.read_files(origin)[1] == expected_hash
            return hash_file(origin) == expected_hash or bool(self.steps.views or self.steps.depth)
        except InvalidImageError:
            return False

    @cached_property
    def _backgrounds(self) -> list[Any]:
        if self.background_depths:
            return list(self.background_depths)
        try:
            return [
                read_depth(read_original(self.lake.get_uri(name), Path(name).stem)) for name in self.steps.backgrounds
            ]
        except InvalidImageError as error:
            raise SiftlakeError(f"The lake's copy of the background is {error}. Ingest with it again.") from error


def load_preprocessing(lake: Lake, dataset: str | None) -> PreprocessingConfig:
    """Return the current preprocessing of `dataset`, which is empty if none is recorded."""
    runs = read_runs(lake)
    if not get_table_versions(runs, dataset, ["preparations"]):
        return PreprocessingConfig()
    return query_preprocessing(Snapshot(lake, runs), dataset)


def query_preprocessing(snapshot: Snapshot, dataset: str | None) -> PreprocessingConfig:
    """Return the preprocessing of `dataset` in `snapshot`, which is empty if none is recorded."""
    steps_json = snapshot.query_value("SELECT arg_max(steps, seq) FROM _preparations WHERE dataset = ?", dataset)
    return msgspec.json.decode(steps_json or "{}", type=PreprocessingConfig)
