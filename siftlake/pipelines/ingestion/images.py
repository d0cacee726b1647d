"""Ingestion of images: each file is read in parallel, matched to a sample, and written as rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched

import polars as pl

from siftlake import s3
from siftlake.cluster import Cluster
from siftlake.errors import InvalidImageError
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.media.bit_depth import Scales, ValueRange
from siftlake.media.files import read_and_hash_file
from siftlake.media.measurements import ImageMeasurements, measure_image
from siftlake.media.raw_image import BANDS_SEPARATOR
from siftlake.pipelines.datasets.intensity_scales import update_scales
from siftlake.pipelines.datasets.preprocessing import Preprocessor
from siftlake.pipelines.datasets.tombstones import Tombstones
from siftlake.pipelines.datasets.write_buffer import WriteBuffer
from siftlake.pipelines.ingestion.candidate_samples import find_samples_at, find_samples_with_hashes, narrow_snapshot
from siftlake.pipelines.ingestion.identity import IMAGE_QUERY, SampleRecord, SampleRegistry
from siftlake.pipelines.ingestion.image_reader import ImageReader, ReadResult, SourceFile
from siftlake.pipelines.ingestion.revisions import ThumbnailMatcher
from siftlake.progress import Progress, track_progress

S3_THREAD_COUNT = 16  # reads from S3 are latency-bound
LOOKUP_BATCH_SIZE = 1024  # files whose hashes are looked up together in a large lake
CHUNK_BYTES = 2**20
MIN_THREADED_FILE_BYTES = 3000  # smaller files decode in less time than threads lose to contention for the GIL


@dataclass
class ImageIngestor:
    run: Run
    source_directory: str
    write_buffer: WriteBuffer
    copy_originals: bool
    preprocessor: Preprocessor
    cluster: Cluster
    tombstones: Tombstones

    def __post_init__(self) -> None:
        self.deleted_count = 0  # files that were skipped because of their tombstones
        self.moved_count = 0
        self.resaved_count = 0
        self.thumbnail_match_count = 0
        self.ignored_page_count = 0
        self.band_choices = Counter[str]()  # the number of new samples with each choice
        self.overwritten_ids: set[str] = set()
        self.rejects: dict[str, str | None] = {}  # uri -> reason
        self._unscaled_ranges: dict[str, ValueRange] = {}  # of new images of more than 8 bits, by origin

    def ingest_files(self, files: pl.DataFrame, located_ids: pl.Series | None, progress: Progress) -> None:
        """Ingest those of `files`, which has the columns of a SourceFile, that are new or changed.

        `located_ids` is the result of `find_samples_at` for them.
        New images of more than 8 bits are read a second time, after an intensity scale has been fitted to all of them.
        """
        snapshot = self.run.get_snapshot()
        files = self._find_changed_files(narrow_snapshot(snapshot, located_ids), files)
        if files.is_empty():
            return
        located_ids = find_samples_at(snapshot, files) if located_ids is None else located_ids
        self._registry = SampleRegistry(IMAGE_QUERY, self._is_at_origin)
        self._thumbnail_matcher = ThumbnailMatcher(narrow_snapshot(snapshot, located_ids), files)
        self._lookup_scope = None if located_ids is None else (snapshot, located_ids)
        if located_ids is None:
            self._registry.load_records(snapshot)
        self._process_files(files, None, "Reading images", progress)
        if self._unscaled_ranges:
            scales = update_scales(self.run, self._unscaled_ranges.values())
            unscaled_files = files.filter(pl.col("origin").is_in(list(self._unscaled_ranges)))
            self._process_files(unscaled_files, scales, "Scaling images to 8 bits", progress)
        del self._registry  # it refers to this object, and the cycle would keep the snapshots' leases

    def _find_changed_files(self, snapshot: Snapshot, files: pl.DataFrame) -> pl.DataFrame:
        """Drop the files whose size and timestamp are recorded, unless a required copy is missing.

        The added column `recorded_hashes` lists the content hashes that each `path` has had.
        """
        requires_copy = self.copy_originals and not self.preprocessor.steps
        return snapshot.query_frame(
            """
            SELECT files.*, recorded_hashes FROM files
            ANTI JOIN (
                FROM _still_images
                WHERE NOT gone AND (NOT ? OR if(pixel_format IS NULL, copy, original_copy) IS NOT NULL)
            ) USING (origin, bytes, stamp)
            LEFT JOIN (SELECT path, list(content_hash) AS recorded_hashes FROM _still_images GROUP BY path) USING (path)
            ORDER BY path""",
            requires_copy,
            files=files,
        )

    def _process_files(self, files: pl.DataFrame, scales: Scales | None, description: str, progress: Progress) -> None:
        results = track_progress(self._read_files(files, scales), description, len(files), progress)
        for result in self._look_up_records(results, *self._lookup_scope) if self._lookup_scope else results:
            self._record_result(result)
            self.write_buffer.commit_if_due()
        self.write_buffer.commit()

    def _look_up_records(
        self, results: Iterable[ReadResult], snapshot: Snapshot, located_ids: pl.Series
    ) -> Iterator[ReadResult]:
        """Yield each of `results` while the registry has the samples with its hashes, and those of `located_ids`."""
        for batch in batched(results, LOOKUP_BATCH_SIZE):
            rows = [(result.content_hash, result.pixel_hash) for result in batch]
            hashes = pl.DataFrame(rows, {"content_hash": pl.String, "pixel_hash": pl.String}, orient="row")
            matching_ids = find_samples_with_hashes(snapshot, hashes)
            self._registry.load_records(narrow_snapshot(snapshot, located_ids, matching_ids))
            yield from batch

    def _read_files(self, files: pl.DataFrame, scales: Scales | None) -> Iterable[ReadResult]:
        mean_bytes = files.select(pl.col("bytes").mean()).item()
        chunk_size = max(1, min(256, int(CHUNK_BYTES / (mean_bytes + 1)), len(files) // 32))
        thread_count: int | None
        if s3.is_url(self.source_directory):
            files_per_task, thread_count = 1, S3_THREAD_COUNT
        else:
            files_per_task, thread_count = chunk_size, 1 if mean_bytes < MIN_THREADED_FILE_BYTES else None
        reader = ImageReader(
            self.preprocessor, self.copy_originals, files_per_task, thread_count, scales, self.tombstones
        )
        return self.cluster.map_batches(reader, files.iter_rows(), len(files), 16 * chunk_size)

    def _record_result(self, result: ReadResult) -> None:
        file = result.file
        content_hash = result.content_hash
        if content_hash and (overwritten := self._registry.find_overwritten(file.origin, content_hash)):
            self._mark_overwritten(overwritten)
        if content_hash is None or result.reject_reason:
            self.rejects[file.origin] = result.reject_reason
        elif result.is_deleted:
            self.deleted_count += 1
        elif record := self._registry.match_by_content(file.path, file.origin, content_hash):
            self._update_location(record, result)
        elif record := self._registry.match_resaved(file.path, file.origin, self._find_ids_with_same_pixels(result)):
            self._record_resave(record, result)
        elif self.tombstones.blocks_addition(content_hash, result.pixel_hash):
            self.deleted_count += 1
        elif result.value_range and not result.image_hash:
            self._unscaled_ranges[file.origin] = result.value_range
        elif result.measurements:
            self._add_sample(self._registry.create_id(file.path, content_hash), result, result.measurements)

    def _find_ids_with_same_pixels(self, result: ReadResult) -> list[str]:
        if not result.measurements:
            return []
        sample_ids = self._registry.get_ids_by_pixel_hash(result.pixel_hash)
        if self._thumbnail_matcher.has_candidates and (measurements := self._measure_as_stored(result)):
            return sample_ids + self._thumbnail_matcher.find_sample_ids(measurements, str(result.content_hash))
        return sample_ids

    def _is_at_origin(self, record: SampleRecord) -> bool:
        if self.preprocessor.has_unchanged_files(record.origin, record.content_hash):
            return True
        reader = ImageReader(self.preprocessor, copy_originals=False)
        result = reader.read_image(SourceFile(record.path, record.origin, 0, 0))
        return record.id in self._find_ids_with_same_pixels(result)

    def _mark_overwritten(self, record: SampleRecord) -> None:
        """Mark the sample's file as gone. A later file of this run that matches the sample reverses this."""
        has_only_rendering = record.pixel_format and not (record.original_copy or self.preprocessor.steps)
        changes = {"sample_id": record.id, "gone": True, "copy": None if has_only_rendering else record.copy}
        self.write_buffer.add("locations", record._asdict() | changes)
        self.overwritten_ids.add(record.id)

    def _update_location(self, record: SampleRecord, result: ReadResult) -> None:
        """Point the sample at the file, unless the file is a duplicate of an original that still exists."""
        has_new_origin = record.origin != result.file.origin
        if not has_new_origin or not self._registry.is_at_origin(record):
            self._write_location(record.id, result, record.copy or result.copy)
            self.moved_count += has_new_origin
            self.overwritten_ids.discard(record.id)
        elif result.copy and not record.copy:
            self.write_buffer.add("locations", record._asdict() | {"sample_id": record.id, "copy": result.copy})
        if record.pixel_format and result.original_copy and not record.original_copy:
            self._write_contents(record.id, result)

    def _record_resave(self, record: SampleRecord, result: ReadResult) -> None:
        """The sample keeps its id and any stored image. If it has none, the new file becomes its image."""
        self._write_contents(record.id, result if record.pixel_format else result._replace(value_range=None))
        if not record.copy and (measurements := self._measure_as_stored(result)):
            keys = {"sample_id": record.id, "content_hash": result.content_hash}
            self.write_buffer.add_revision(measurements._asdict() | keys)
        self._write_location(record.id, result, record.copy or result.copy)
        self.resaved_count += 1
        self.thumbnail_match_count += record.pixel_hash is None
        self.moved_count += record.origin != result.file.origin
        self.overwritten_ids.discard(record.id)

    def _add_sample(self, sample_id: str, result: ReadResult, measurements: ImageMeasurements) -> None:
        self.write_buffer.add_sample(measurements, id=sample_id, content_hash=result.image_hash or result.content_hash)
        self._write_contents(sample_id, result)
        self._write_location(sample_id, result, result.copy)
        self.ignored_page_count += measurements.pages - 1
        if measurements.scaling:
            self.band_choices.update(measurements.scaling.split(BANDS_SEPARATOR)[1:])

    def _write_contents(self, sample_id: str, result: ReadResult) -> None:
        row = {"sample_id": sample_id, "file_hash": result.content_hash, "pixel_hash": result.pixel_hash}
        if result.value_range:
            row |= result.value_range._asdict() | {"original_copy": result.original_copy}
        self.write_buffer.add("contents", row)

    def _write_location(self, sample_id: str, result: ReadResult, copy: str | None) -> None:
        row = {"sample_id": sample_id, "source": self.source_directory, "copy": copy, "gone": False}
        self.write_buffer.add("locations", result.file._asdict() | row)

    def _measure_as_stored(self, result: ReadResult) -> ImageMeasurements | None:
        """Measure the file as a sample of lake formats 1 to 4, which has no rendering. Return None if that fails."""
        if not result.value_range or self.preprocessor.steps:
            return result.measurements
        try:
            return measure_image(read_and_hash_file(result.file.origin)[0])
        except InvalidImageError:
            return None
