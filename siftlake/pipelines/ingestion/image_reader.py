"""Reading, hashing and measuring of image files. This needs no lake table, so it can run on any cluster node."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from siftlake.errors import InvalidImageError
from siftlake.lake.store import get_content_path
from siftlake.media.bit_depth import Scales, ValueRange
from siftlake.media.image import decode_image
from siftlake.media.measurements import THUMBNAIL_SIDE, ImageMeasurements, measure_decoded_image
from siftlake.media.pixel_hash import hash_array, hash_pixels
from siftlake.media.portable import encode_png, get_encoded_suffix
from siftlake.media.raw_image import replace_scale_name
from siftlake.media.source_image import decode_source, requires_rendering
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.preprocessing import Preprocessor
from siftlake.pipelines.datasets.tombstones import Tombstones


class SourceFile(NamedTuple):
    """A row of a FileListing. The field names are table columns."""

    path: str  # relative to the source directory
    origin: str  # the absolute path or URL
    bytes: int
    stamp: int  # changes whenever the file is modified


class ReadResult(NamedTuple):
    file: SourceFile
    content_hash: str | None = None  # of the file
    measurements: ImageMeasurements | None = None  # None if the file was not decoded
    copy: str | None = None  # the lake path of the stored image: a copy of the file, or an image derived from it
    reject_reason: str | None = None
    image_hash: str | None = None  # of the preprocessed or rendered image
    pixel_hash: str | None = None
    value_range: ValueRange | None = None  # of an image of more than 8 bits
    original_copy: str | None = None  # the lake path of the stored copy of the file
    is_deleted: bool = False  # whether `delete` has removed this content from the lake, so that nothing was stored


@dataclass(frozen=True)
class ImageReader:
    preprocessor: Preprocessor
    copy_originals: bool
    chunk_size: int = 1
    thread_count: int | None = None
    scales: Scales | None = None  # if None, an image of more than 8 bits is measured on its own scale, not rendered
    tombstones: Tombstones = field(default_factory=Tombstones)

    def __call__(self, rows: Iterable[tuple[Any, ...]]) -> Iterator[ReadResult]:
        """Read each row: the fields of a SourceFile, then the content hashes that are recorded for its path."""
        return map_in_threads(
            lambda row: self.read_image(SourceFile(*row[:4]), row[4] or ()), rows, self.chunk_size, self.thread_count
        )

    def read_image(self, file: SourceFile, recorded_hashes: Iterable[str] = ()) -> ReadResult:
        """Hash, measure and, if required, store `file`.

        A file whose hash is in `recorded_hashes` is not decoded, unless its value range must be recorded again.
        """
        result = ReadResult(file)
        is_preprocessed = bool(self.preprocessor.steps)
        bands = self.preprocessor.steps.bands
        is_unpacked = self.preprocessor.lake.is_cached_file(file.origin)
        requires_copy = self.copy_originals or is_unpacked
        try:
            contents, content_hash = self.preprocessor.read_files(file.origin)
            result = ReadResult(file, content_hash)
            if content_hash not in recorded_hashes and self.tombstones.blocks_content(content_hash):
                return result._replace(is_deleted=True)
            if content_hash not in recorded_hashes or (requires_copy and requires_rendering(contents[0], bands)):
                result = self._preprocess(result, contents) if is_preprocessed else self._measure(result, contents[0])
        except InvalidImageError as error:
            return result._replace(reject_reason=str(error))
        if self.tombstones.blocks_content(result.pixel_hash):
            return result._replace(is_deleted=True)
        if not requires_copy or is_preprocessed:
            return result
        lake_path = get_content_path("originals", content_hash, Path(file.path).suffix)
        original_copy = self.preprocessor.lake.store_content(lake_path, file.origin if is_unpacked else contents[0])
        return result._replace(copy=result.copy or original_copy, original_copy=original_copy)

    def _measure(self, result: ReadResult, data: bytes) -> ReadResult:
        bands = self.preprocessor.steps.bands
        image = decode_source(data, min_longer_side=THUMBNAIL_SIDE, scales=self.scales, bands=bands)
        result = result._replace(measurements=measure_decoded_image(image, data), pixel_hash=hash_pixels(image, data))
        if image.raw is None:
            return result
        result = result._replace(value_range=image.raw.measure_range())
        rgb, orientation = image.rgb, image.raw_orientation
        del image  # frees the raw values
        return self._store_image(result, encode_png(rgb, orientation)) if self.scales else result

    def _preprocess(self, result: ReadResult, contents: list[bytes]) -> ReadResult:
        data = self.preprocessor.render_image(contents, self.scales)
        image = decode_image(data, min_longer_side=THUMBNAIL_SIDE)
        measurements = measure_decoded_image(image, data)
        steps = self.preprocessor.steps
        value_range, scaling = _measure_views(contents[: steps.view_count], steps.bands)
        if value_range is None:
            result = result._replace(measurements=measurements, pixel_hash=hash_pixels(image, data))
            return self._store_image(result, data)
        # The rendering changes with the intensity scale, so the pixel hash is that of the source files.
        file_hashes = [
            hash_pixels(decode_source(content, bands=steps.bands if index < steps.view_count else ()), content)
            for index, content in enumerate(contents)
        ]
        pixel_hash = hash_array(np.empty(0), file_hashes)
        result = result._replace(measurements=measurements, pixel_hash=pixel_hash, value_range=value_range)
        if not self.scales:
            return result
        scaling = replace_scale_name(scaling, str(self.scales.get(value_range.pixel_format)))
        return self._store_image(result._replace(measurements=measurements._replace(scaling=scaling)), data)

    def _store_image(self, result: ReadResult, data: bytes) -> ReadResult:
        if self.tombstones.blocks_content(result.pixel_hash):
            return result
        image_hash = hashlib.sha256(data).hexdigest()
        lake_path = get_content_path("originals", image_hash, get_encoded_suffix(data))
        return result._replace(copy=self.preprocessor.lake.store_content(lake_path, data), image_hash=image_hash)


def _measure_views(views: list[bytes], bands: Sequence[int]) -> tuple[ValueRange | None, str | None]:
    """Return the range that covers all rendered `views` and the `scaling` of the first; None if none is rendered."""
    images = (decode_source(view, bands=bands) for view in views if requires_rendering(view, bands))
    rows = [(*image.raw.measure_range(), image.scaling) for image in images if image.raw]
    if not rows:
        return None, None
    pixel_formats, lows, highs, scalings = zip(*rows, strict=True)
    return ValueRange(pixel_formats[0], float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs))), scalings[0]
