"""The feature maps of images with boxes or masks: their cache in the lake, and the computation of missing ones."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import polars as pl

from siftlake import defaults
from siftlake.arrays import Floats
from siftlake.cache_files import load_arrays
from siftlake.cluster import Cluster
from siftlake.errors import SiftlakeError
from siftlake.lake.queries import require_active_encoder
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets.encoder_inference import (
    MAX_FP32_IMAGE_COUNT,
    check_fidelity,
    encode_images,
    load_verified_engine,
)
from siftlake.pipelines.datasets.image_loading import attach_uris, map_images
from siftlake.progress import Progress, ignore_progress, track_progress
from siftlake.ssl.feature_maps import FeatureMapEngine, QuantisedFeatureMap, has_feature_maps
from siftlake.ssl.precision import Engine, InferenceMode


class FeatureMapsUnavailableError(SiftlakeError):
    """The encoder has no model to run, or its model does not provide feature maps."""

    def __init__(self, encoder_key: str) -> None:
        super().__init__(
            f"The encoder {encoder_key!r} provides no feature maps. Run `siftlake embed --encoder` with a timm model."
        )


class FeatureMapCache:
    """One file for each image. It is written without a sync, because its CRC reveals an incomplete file."""

    def __init__(self, lake: Lake, encoder_key: str) -> None:
        self._is_dry_run = lake.overlay is not None
        self._directory = lake.root / "cache" / "feature-maps" / hashlib.sha256(encoder_key.encode()).hexdigest()[:16]

    def load(self, content_hash: str) -> Floats | None:
        """Return the (rows, columns, channels) feature map of the whole image, or None if it is not cached."""
        with suppress(TypeError, ValueError):
            return QuantisedFeatureMap(**load_arrays(self._directory / f"{content_hash}.npz")).dequantise()
        return None

    def save(self, content_hash: str, feature_map: QuantisedFeatureMap) -> None:
        """A cache is optional, so a full or read-only disk is ignored."""
        if not self._is_dry_run:
            with suppress(OSError):
                self._directory.mkdir(parents=True, exist_ok=True)
                np.savez(self._directory / f"{content_hash}.npz", **feature_map._asdict())


class FeatureMapSource:
    """The feature maps of the encoder `encoder_key`. `load_engine` is None if the encoder cannot be loaded.

    The model is loaded only if a feature map is missing from the cache.
    """

    def __init__(
        self,
        lake: Lake,
        encoder_key: str,
        load_engine: Callable[[], Engine] | None,
        precision: str = defaults.PRECISION,
    ) -> None:
        self.encoder_key = encoder_key
        self.has_model = load_engine is not None
        self._cache = FeatureMapCache(lake, encoder_key)
        self._load_engine = load_engine
        self._requested_precision = precision
        self._measured_precision: str | None = None

    @classmethod
    def for_active_encoder(
        cls, snapshot: Snapshot, device: str = defaults.DEVICE, precision: str = defaults.PRECISION
    ) -> "FeatureMapSource":
        encoder_key, model_name, _ = require_active_encoder(snapshot)
        load_engine = (
            partial(load_verified_engine, snapshot.lake, encoder_key, model_name, device) if model_name else None
        )
        return cls(snapshot.lake, encoder_key, load_engine, precision)

    @cached_property
    def engine(self) -> Engine:
        if self._load_engine is None:
            raise FeatureMapsUnavailableError(self.encoder_key)
        return self._load_engine()

    def require_feature_map_engine(self) -> FeatureMapEngine:
        engine = self.engine
        if not has_feature_maps(engine):
            raise FeatureMapsUnavailableError(self.encoder_key)
        return engine

    def select_precision(self, images: pl.DataFrame) -> str:
        """Return the precision for `images`. Once it has been measured, it applies to all later calls."""
        if self._measured_precision:
            return self._measured_precision
        precision = check_fidelity(self.engine, images, self._requested_precision).precision
        if len(images) > MAX_FP32_IMAGE_COUNT:
            self._measured_precision = precision
        return precision

    def iterate(self, images: pl.DataFrame, skipped: dict[str, str]) -> Iterator[tuple[int, Floats]]:
        """Yield the row index and feature map of each of `images`, which needs `content_hash` and `uris`.

        Cached feature maps come first. An unreadable file is recorded in `skipped` as URI -> reason.
        """
        missing_rows = []
        for row, content_hash in enumerate(images["content_hash"]):
            if (feature_map := self._cache.load(content_hash)) is None:
                missing_rows.append(row)
            else:
                yield row, feature_map
        if not missing_rows:
            return
        self.require_feature_map_engine()
        missing = images[missing_rows]
        mode = InferenceMode(self.select_precision(missing), None, decodes_on_device=False)
        encode_batch = partial(encode_images, lambda: self.engine, self.encoder_key, mode, True)
        for index, output in map_images(missing, encode_batch, skipped, Cluster()):
            if not isinstance(output, str) and output.feature_map:
                self._cache.save(missing["content_hash"][index], output.feature_map)
                yield missing_rows[index], output.feature_map.dequantise()


def load_active_engine(snapshot: Snapshot, device: str = defaults.DEVICE) -> FeatureMapEngine:
    """Return the data set's active encoder, or raise FeatureMapsUnavailableError."""
    return FeatureMapSource.for_active_encoder(snapshot, device).require_feature_map_engine()


def iterate_feature_maps(
    snapshot: Snapshot, images: pl.DataFrame, skipped: dict[str, str], progress: Progress = ignore_progress
) -> Iterator[tuple[int, Floats]]:
    """Yield the results of `FeatureMapSource.iterate` for the active encoder. `images` needs only `content_hash`."""
    files = attach_uris(snapshot, images.select("content_hash").with_row_index("row"))
    feature_maps = FeatureMapSource.for_active_encoder(snapshot).iterate(files, skipped)
    for index, feature_map in track_progress(feature_maps, "Reading feature maps", len(files), progress):
        yield files["row"][index], feature_map
