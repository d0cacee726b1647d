"""SAM 2's encodings of a lake's images: their cache, and the computation of missing ones."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from siftlake.arrays import Pixels
from siftlake.cache_files import load_arrays
from siftlake.devices import resolve_device
from siftlake.lake.store import Lake
from siftlake.prompting.regions import choose_region
from siftlake.prompting.schema import Candidate, ImageEncoding, Prompt, Region, Size
from siftlake.prompting.segmenter import Segmenter
from siftlake.ssl.object_pooling import Box

MAX_CACHE_BYTES = 4 << 30
LEVEL_NAMES = ("fine", "medium", "embedding")  # the array names in a cache file

type PixelLoader = Callable[[], Pixels]  # returns an image at its full size


class EncodingCache:
    """One file for each image or crop. Above MAX_CACHE_BYTES, the least recently used files are removed.

    A file is written without a sync, because its CRC reveals an incomplete one. A cache is optional, so a full or
    read-only disk is ignored.
    """

    def __init__(self, lake: Lake, checkpoint_key: str) -> None:
        self._is_dry_run = lake.overlay is not None
        self._directory = lake.root / "cache" / "sam-encodings"
        self._checkpoint_key = checkpoint_key

    def load(self, content_hash: str, region: Region | None) -> ImageEncoding | None:
        path = self.get_path(content_hash, region)
        if not (arrays := load_arrays(path)):
            return None
        with suppress(OSError):
            os.utime(path)
        width, height = arrays["image_size"].tolist()
        feature_maps = [arrays[name].astype(np.float32) for name in LEVEL_NAMES]
        return ImageEncoding(region or (0, 0, width, height), (width, height), feature_maps)

    def save(self, content_hash: str, region: Region | None, encoding: ImageEncoding) -> None:
        if self._is_dry_run:
            return
        levels = {
            name: level.astype(np.float16) for name, level in zip(LEVEL_NAMES, encoding.feature_maps, strict=True)
        }
        with suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)
            np.savez(self.get_path(content_hash, region), allow_pickle=False, image_size=encoding.image_size, **levels)
            self._remove_oldest_files()

    def get_path(self, content_hash: str, region: Region | None) -> Path:
        return self._directory / f"{'-'.join(map(str, (content_hash, self._checkpoint_key, *(region or ()))))}.npz"

    def _remove_oldest_files(self) -> None:
        total_bytes = 0
        for entry in sorted(os.scandir(self._directory), key=lambda entry: -entry.stat().st_mtime_ns):
            total_bytes += entry.stat().st_size
            if total_bytes > MAX_CACHE_BYTES:
                os.unlink(entry)


class EncodingSource:
    """The encodings of `checkpoint`, for any number of threads. Raises CheckpointError if that cannot be loaded."""

    def __init__(self, lake: Lake, checkpoint: str, device: str) -> None:
        self.segmenter = Segmenter(checkpoint, resolve_device(device))
        self._lake = lake
        self._files = EncodingCache(lake, self.segmenter.key)
        self._lock = threading.Lock()
        self._locks = WeakValueDictionary[tuple[str, Region | None], threading.Lock]()

    def get_encoding(self, content_hash: str, load_pixels: PixelLoader, region: Region | None = None) -> ImageEncoding:
        """Return the encoding of `region`, or of the whole image. Concurrent calls wait for one computation."""
        lake_cache = self._lake.cache

        def load_or_encode() -> ImageEncoding:
            if encoding := self._files.load(content_hash, region):
                return encoding
            encoding = self.segmenter.encode(load_pixels(), region)
            if self._lake.cache is lake_cache:  # a deletion replaces it, and may have been that of this image
                self._files.save(content_hash, region, encoding)
            return encoding

        with self._lock:
            lock = self._locks.setdefault((content_hash, region), threading.Lock())
        with lock:
            key = content_hash, region, self.segmenter.key
            return lake_cache.encodings.get_or_compute(key, None, load_or_encode)

    def encode_ahead(self, content_hash: str, load_pixels: PixelLoader) -> None:
        """Encode the whole image unless it is cached."""
        if not self._files.get_path(content_hash, None).exists():
            self.get_encoding(content_hash, load_pixels)

    def get_object_encoding(
        self, content_hash: str, load_pixels: PixelLoader, image_size: Size, box: Box
    ) -> ImageEncoding:
        """Return the encoding in which to prompt the object in `box`: that of a crop if it is small for its image."""
        region = choose_region(image_size, box)
        return self.get_encoding(content_hash, load_pixels, None if region == (0, 0, *image_size) else region)

    def outline_boxes(
        self, content_hash: str, load_pixels: PixelLoader, image_size: Size, boxes: Sequence[Box]
    ) -> list[Candidate]:
        """Return the mask of the object in each of `boxes`."""
        load_pixels = cache(load_pixels)
        indices_by_region = defaultdict[Region, list[int]](list)
        for index, box in enumerate(boxes):
            indices_by_region[choose_region(image_size, box)].append(index)
        masks: dict[int, Candidate] = {}
        for indices in indices_by_region.values():
            encoding = self.get_object_encoding(content_hash, load_pixels, image_size, boxes[indices[0]])
            results = self.segmenter.decode(encoding, [Prompt(box=boxes[index]) for index in indices])
            masks |= {index: candidates[0] for index, candidates in zip(indices, results, strict=True)}
        return [masks[index] for index in range(len(boxes))]
