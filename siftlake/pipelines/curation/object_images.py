"""The annotated images of one spatial task, as the inputs of `siftlake.curation.objects`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import Any

import cv2
import numpy as np
import polars as pl

from siftlake.arrays import Pixels
from siftlake.curation.objects.schema import AnnotatedImage
from siftlake.lake.snapshot import Snapshot
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.feature_maps import FeatureMapSource
from siftlake.pipelines.datasets.image_loading import decode_samples

IMAGES_PER_BATCH = 256
MAX_FITTED_IMAGES = 800


@dataclass(frozen=True)
class HeadInputLoader:
    """Loads what a light head needs. `samples` has `content_hash`, `uris` and `fold`."""

    snapshot: Snapshot
    samples: pl.DataFrame
    image_side: int
    get_target: Callable[[int], Any]  # by row of `samples`
    skipped: dict[str, str] = field(default_factory=dict)  # an unreadable file's URI -> the reason

    def iterate_images(self, rows: Sequence[int]) -> Iterator[tuple[int, AnnotatedImage]]:
        """Yield each of `rows` whose file can be read, with its image. May raise FeatureMapsUnavailableError."""
        for batch_rows in batched(rows, IMAGES_PER_BATCH):
            batch = self.samples[list(batch_rows)]
            feature_maps = {
                index: array.astype(np.float16) for index, array in self._source.iterate(batch, self.skipped)
            }
            for index, rgb in decode_samples(batch, self._decode_square, self.skipped):
                if index in feature_maps:
                    row = batch_rows[index]
                    yield row, AnnotatedImage(self.get_target(row), batch["fold"][index], rgb, feature_maps[index])

    @cached_property
    def _source(self) -> FeatureMapSource:
        return FeatureMapSource.for_active_encoder(self.snapshot)

    def _decode_square(self, data: bytes) -> Pixels:
        rgb = decode_image(data, min_shorter_side=self.image_side).rgb
        return np.asarray(cv2.resize(rgb, (self.image_side,) * 2, interpolation=cv2.INTER_AREA), np.uint8)


def select_fitted_rows(samples: pl.DataFrame, is_eligible: pl.Expr, seed: int) -> list[int]:
    """Return up to MAX_FITTED_IMAGES eligible rows of `samples`, drawn in turn from the images of each of `classes`."""
    eligible = samples.with_row_index("row").filter(is_eligible).select("row", "classes")
    occurrences = eligible.sample(fraction=1, shuffle=True, seed=seed).explode("classes", empty_as_null=True)
    ranked = occurrences.sort(pl.int_range(pl.len()).over("classes"), maintain_order=True)
    return sorted(ranked["row"].unique(maintain_order=True).head(MAX_FITTED_IMAGES))
