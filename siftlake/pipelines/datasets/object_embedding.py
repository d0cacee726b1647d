"""Computing and storing the embeddings of objects: boxes, outlines and mask regions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import tee

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Pixels, normalise_vectors
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.media.image import decode_image
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.dataset_scope import build_selection_filter
from siftlake.pipelines.datasets.feature_maps import FeatureMapSource, FeatureMapsUnavailableError
from siftlake.pipelines.datasets.image_loading import attach_uris, decode_samples
from siftlake.pipelines.datasets.mask_regions import store_mask_regions
from siftlake.progress import Progress, ignore_progress
from siftlake.ssl.object_pooling import (
    CROP_CONTEXT,
    Box,
    Footprint,
    compute_crop_weights,
    crop_footprint,
    get_crop_window,
    pool_features,
    resize_windows,
)
from siftlake.tasks import SEGMENT

IMAGES_PER_COMMIT = 512
OBJECTS_PER_COMMIT = 32768  # a batch ends with the image that reaches this count
TIGHT_CROP_CONTEXT = 1.1  # for an encoder without feature maps, whose vector describes the whole crop
BOX_COLUMNS = ("x1", "y1", "x2", "y2")
ANNOTATED_IMAGES_QUERY = """
    SELECT DISTINCT content_hash FROM _present
    SEMI JOIN (FROM _annotated WHERE task IN ('detect', 'segment')) ON sample_id = id"""
# In a mask with more regions than this, such as a street scene, most small regions are fragments of larger objects, and
# their crops would take several times as long as the image. There, a crop is only for the largest region of a class,
# and only if its box is at most this fraction of the image.
MAX_CROPPED_REGIONS, MAX_CROPPED_AREA_FRACTION = 16, 1 / 256
UNEMBEDDED_OBJECTS_QUERY = f"""
    WITH objects AS (
        SELECT *, (x2 - x1) * (y2 - y1) AS area FROM _hashed_objects
    ), mask_classes AS (
        SELECT sample_id, label_set, task, label, max(area) AS max_area,
               sum(count(*)) OVER (PARTITION BY sample_id, label_set) AS region_count
        FROM objects WHERE task = '{SEGMENT}' GROUP BY sample_id, label_set, task, label
    )
    SELECT sample_id AS id, content_hash, region_hash, width, height, x1, y1, x2, y2, outline,
           coalesce(region_count, 0) <= {MAX_CROPPED_REGIONS}
               OR (area = max_area AND area <= {MAX_CROPPED_AREA_FRACTION} * width * height) AS may_have_crop
    FROM objects LEFT JOIN mask_classes USING (sample_id, label_set, task, label)
    ANTI JOIN (SELECT region_hash FROM _object_vectors WHERE encoder = ?) USING (region_hash)
    ORDER BY content_hash, region_hash"""


@dataclass(frozen=True, kw_only=True)
class ObjectSummary:
    """Statistics of a pass over the objects."""

    objects_embedded: int = 0  # the number of distinct boxes, outlines and mask regions embedded
    objects_cropped: int = 0  # how many of those had a forward pass of their own
    objects_without_vector: int = 0  # the number of the data set's objects that still have no embedding
    skipped: dict[str, str] = field(default_factory=dict)  # an unreadable file's URI -> the reason


def find_annotated_images(snapshot: Snapshot) -> pl.Series:
    """Return the content hashes of the images that have boxes or a mask, or are confirmed to have no object."""
    if not any("annotations" in run.outputs for run in snapshot.runs):
        return pl.Series(dtype=pl.String)
    return snapshot.query_frame(ANNOTATED_IMAGES_QUERY).to_series()


def embed_objects(
    run: Run, where: str | None = None, source: FeatureMapSource | None = None, *, progress: Progress = ignore_progress
) -> ObjectSummary:
    """Store an embedding for each object that has none, in the samples that match `where`.

    `source` defaults to the active encoder. The regions of new masks are stored first.
    """
    if find_annotated_images(run.get_snapshot()).is_empty():
        return ObjectSummary()
    skipped = store_mask_regions(run, progress)
    snapshot = run.get_snapshot()
    source = source or FeatureMapSource.for_active_encoder(snapshot)
    unembedded = snapshot.query_frame(UNEMBEDDED_OBJECTS_QUERY, source.encoder_key)
    if unembedded.is_empty() or not source.has_model:
        return ObjectSummary(objects_without_vector=len(unembedded), skipped=skipped)

    objects = unembedded.filter(build_selection_filter(snapshot, where))
    objects = objects.unique("region_hash", keep="first", maintain_order=True)
    embedded_hashes = pl.Series(dtype=pl.String)
    cropped_count = 0
    for batch in _split_into_batches(snapshot, objects, skipped):
        progress("Embedding objects", len(embedded_hashes), len(objects))
        rows = batch.compute_vectors(source)
        run.write("object_vectors", rows.with_columns(encoder=pl.lit(source.encoder_key)))
        embedded_hashes.append(rows["region_hash"])
        cropped_count += int(rows["is_cropped"].sum())
    return ObjectSummary(
        objects_embedded=len(embedded_hashes),
        objects_cropped=cropped_count,
        objects_without_vector=len(unembedded.filter(~pl.col("region_hash").is_in(embedded_hashes.implode()))),
        skipped=skipped,
    )


class _ObjectBatch:
    """The objects of some images. Each row of `images` has the `start` and `count` of its rows in `objects`."""

    def __init__(self, images: pl.DataFrame, objects: pl.DataFrame, skipped: dict[str, str]) -> None:
        self._images, self._objects, self._skipped = images, objects, skipped
        self._rows = [range(start, start + count) for start, count in images.select("start", "count").iter_rows()]
        self._sizes: list[tuple[int, int]] = images.select("width", "height").rows()
        self._boxes: list[Box] = objects.select(BOX_COLUMNS).rows()
        self._outlines = objects["outline"].to_list()
        self._crop_weights = np.zeros(len(objects), np.float32)
        self._vectors: dict[int, Floats] = {}  # by row of `objects`

    def compute_vectors(self, source: FeatureMapSource) -> pl.DataFrame:
        """Return `content_hash`, `region_hash`, `vector` and `is_cropped` of the objects of the readable images."""
        try:
            for _ in map_in_threads(self._pool_image, source.iterate(self._images, self._skipped)):
                pass
            if self._crop_weights.any():
                self._add_crop_features(source)
        except FeatureMapsUnavailableError:
            self._embed_whole_crops(source)
        rows = sorted(self._vectors)
        if not rows:
            return self._objects.select("content_hash", "region_hash", is_cropped=False).clear()
        vectors = normalise_vectors([self._vectors[row] for row in rows])
        if not np.isfinite(vectors).all():
            raise SiftlakeError("The encoder returned values that are not finite. Try again with --precision fp32.")
        columns = pl.DataFrame({"vector": vectors, "is_cropped": self._crop_weights[rows] > 0})
        return self._objects[rows].select("content_hash", "region_hash").hstack(columns)

    def _pool_image(self, indexed_map: tuple[int, Floats]) -> None:
        image, feature_map = indexed_map
        rows, size = self._rows[image], self._sizes[image]
        footprints = [self._get_footprint(image, row) for row in rows]
        self._vectors.update(zip(rows, pool_features(feature_map, (0, 0, *size), footprints), strict=True))
        weights = compute_crop_weights(self._boxes[rows.start : rows.stop], size, feature_map.shape[:2])
        self._crop_weights[rows] = weights * self._objects["may_have_crop"][rows.start : rows.stop].to_numpy()

    def _add_crop_features(self, source: FeatureMapSource) -> None:
        """Blend each small object's vector with one that is pooled from the feature map of its own crop."""
        engine = source.require_feature_map_engine()
        pooled_vectors = {row: self._vectors.pop(row) for row in np.flatnonzero(self._crop_weights).tolist()}

        def compute_maps(crops: Iterator[Pixels], precision: str) -> Iterator[Floats]:
            return (feature_map for _, feature_map in engine.compute_feature_maps(crops, precision, are_crops=True))

        for image, row, window, feature_map in self._encode_crops(
            source, compute_maps, engine.get_crop_size(), CROP_CONTEXT
        ):
            (vector,) = pool_features(feature_map, window, [self._get_footprint(image, row)])
            weight = self._crop_weights[row]
            self._vectors[row] = weight * vector + (1 - weight) * pooled_vectors[row]

    def _embed_whole_crops(self, source: FeatureMapSource) -> None:
        self._crop_weights[:] = 1
        outputs = self._encode_crops(source, source.engine.embed, source.engine.spec.size, TIGHT_CROP_CONTEXT)
        self._vectors = {row: vector for _, row, _, vector in outputs}

    def _encode_crops(
        self,
        source: FeatureMapSource,
        encode: Callable[[Iterator[Pixels], str], Iterator[Floats]],
        crop_size: int,
        context: float,
    ) -> Iterator[tuple[int, int, Box, Floats]]:
        """Yield the image index, row, crop window and output of `encode` for each object with a crop weight."""
        indices = [image for image, rows in enumerate(self._rows) if self._crop_weights[rows].any()]
        images = self._images[indices]

        def crop_objects(indexed_file: tuple[int, bytes]) -> list[tuple[int, int, Box, Pixels]]:
            image = indices[indexed_file[0]]
            size = self._sizes[image]
            rows = [row for row in self._rows[image] if self._crop_weights[row]]
            windows = [get_crop_window(self._boxes[row], size, context) for row in rows]
            min_side = min(min(x2 - x1, y2 - y1) for x1, y1, x2, y2 in windows)
            try:
                rgb = decode_image(
                    indexed_file[1], min_shorter_side=round(min(size) * min(1, crop_size / min_side))
                ).rgb
            except InvalidImageError as error:
                self._skipped |= dict.fromkeys(self._images["uris"][image], str(error))
                return []
            crops = resize_windows(rgb, size, windows, crop_size)
            return [(image, *entry) for entry in zip(rows, windows, crops, strict=True)]

        crop_lists = map_in_threads(crop_objects, decode_samples(images, bytes, self._skipped))
        engine_input, entries = tee(entry for crop_list in crop_lists for entry in crop_list)
        outputs = encode((crop for *_, crop in engine_input), source.select_precision(images))
        for output, (image, row, window, _) in zip(outputs, entries, strict=True):
            yield image, row, window, output

    def _get_footprint(self, image: int, row: int) -> Footprint:
        if self._outlines[row] is None:
            return Footprint(self._boxes[row])
        from siftlake.formats.annotations import geometry  # defers OpenCV

        pixels = geometry.rasterise_outline(geometry.parse_outline(self._outlines[row]), *self._sizes[image])
        return crop_footprint(self._boxes[row], pixels)


def _split_into_batches(snapshot: Snapshot, objects: pl.DataFrame, skipped: dict[str, str]) -> Iterator[_ObjectBatch]:
    """Yield batches of whole images. `objects` is sorted by `content_hash`."""
    images = objects.group_by("content_hash", "width", "height", maintain_order=True).agg(count=pl.len())
    images = attach_uris(snapshot, images).with_columns(start=pl.col("count").cum_sum() - pl.col("count"))
    batch_number = pl.int_range(pl.len()) // IMAGES_PER_COMMIT + pl.col("start") // OBJECTS_PER_COMMIT
    for _, batch in images.group_by(batch_number.alias("batch"), maintain_order=True):
        start = batch["start"][0]
        batch_objects = objects.slice(start, int(batch["count"].sum()))
        yield _ObjectBatch(batch.with_columns(pl.col("start") - start), batch_objects, skipped)
