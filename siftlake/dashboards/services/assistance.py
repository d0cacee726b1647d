"""The server's side of the editor's SAM 2 tools: the loaded model, the data set's examples, and encoding ahead."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from siftlake.arrays import Pixels
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.formats.annotations.mask_conversion import plan_rasterisation
from siftlake.formats.annotations.schema import ClassInfo
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS
from siftlake.pipelines.datasets.image_encodings import EncodingSource
from siftlake.pipelines.datasets.image_prompting import ImagePrompter, list_objects
from siftlake.prompting.examples import Example, LabelledObject
from siftlake.tasks import SEGMENT

MAX_IMAGES_PER_CLASS = 6
MAX_EXAMPLE_IMAGES = 32
MAX_EXAMPLES_PER_CLASS = 4  # in one image
URGENT_IMAGE_COUNT = 2  # of the queue, which are encoded before the example images
# The latest images of each class that a person has annotated. Val and test images never guide an annotation.
EXAMPLE_IMAGES_QUERY = f"""
    SELECT sample_id, run, list(DISTINCT label) AS labels FROM (
        SELECT sample_id, run, written_at, label,
               dense_rank() OVER (PARTITION BY label ORDER BY written_at DESC, sample_id) AS recency
        FROM (FROM _annotated WHERE label_set = ? AND task = ? AND usable AND run = manual_run)
        JOIN _class_uses USING (sample_id, label_set, task)
        ANTI JOIN (FROM _current_splits WHERE split IN {HOLDOUT_SPLITS}) USING (sample_id)
    ) WHERE recency <= {MAX_IMAGES_PER_CLASS}
    GROUP BY 1, 2 ORDER BY min(recency), max(written_at) DESC, sample_id LIMIT {MAX_EXAMPLE_IMAGES}"""


class Assistant:
    """One for each server. Raises CheckpointError if `checkpoint` cannot be loaded."""

    def __init__(self, reader: CachedReader, checkpoint: str, device: str) -> None:
        self._reader = reader
        self._source = EncodingSource(reader.lake, checkpoint, device)
        self._jobs: dict[str, Iterator[None]] = {}  # by annotator; each step of one encodes at most one image
        self._has_jobs = threading.Condition()
        threading.Thread(target=self._run_jobs, daemon=True).start()

    def open_image(self, content_hash: str) -> ImagePrompter:
        return ImagePrompter(self._source, content_hash, partial(self._load_pixels, content_hash))

    def prepare_queue(self, view: DatasetView, task: str, annotator: str, content_hashes: Sequence[str]) -> None:
        """Encode `content_hashes` and read the examples in the background, in place of the annotator's last job."""

        def encode_images(hashes: Sequence[str]) -> Iterator[None]:
            for content_hash in hashes:
                with suppress(InvalidImageError):  # it is reported if the image is prompted
                    self._source.encode_ahead(content_hash, partial(self._load_pixels, content_hash))
                yield

        job = chain(
            encode_images(content_hashes[:URGENT_IMAGE_COUNT]),
            self._read_examples(view, task),
            encode_images(content_hashes[URGENT_IMAGE_COUNT:]),
        )
        with self._has_jobs:
            self._jobs[annotator] = job
            self._has_jobs.notify()

    def get_examples(self, view: DatasetView, task: str) -> list[Example]:
        """Return the data set's examples that have been read so far, without waiting for more."""
        return list(self._reader.lake.cache.prompting.get(*_get_examples_key(view, task)) or ())

    def load_examples(self, view: DatasetView, task: str, label: str | None, min_count: int) -> list[Example]:
        """Return the current examples of the class `label`, or of all classes if that is None.

        Images that have not been read yet are read only while there are fewer than `min_count` examples.
        """
        images = view.query_frame(EXAMPLE_IMAGES_QUERY, task).rows()
        examples: list[Example] = []
        for sample_id, run, labels in sorted(
            images, key=lambda row: self._get_image_examples(view, task, *row[:2]) is None
        ):
            if label is None or label in labels:
                read = self._load_image_examples if len(examples) < min_count else self._get_image_examples
                examples += [
                    example for example in read(view, task, sample_id, run) or () if label in (None, example.label)
                ]
        return examples

    def _read_examples(self, view: DatasetView, task: str) -> Iterator[None]:
        """Update the result of `get_examples`, one image at a time."""
        key, version = _get_examples_key(view, task)
        for sample_id, run, _ in view.query_frame(EXAMPLE_IMAGES_QUERY, task).iter_rows():
            if self._get_image_examples(view, task, sample_id, run) is None:
                self._load_image_examples(view, task, sample_id, run)
                self._reader.lake.cache.prompting.put(key, self.load_examples(view, task, None, 0), version)
                yield
        self._reader.lake.cache.prompting.put(key, self.load_examples(view, task, None, 0), version)

    def _get_image_examples(self, view: DatasetView, task: str, sample_id: str, run: str) -> list[Example] | None:
        key, version = _get_examples_key(view, task)
        examples: list[Example] | None = self._reader.lake.cache.prompting.get((key, sample_id, run), version)
        return examples

    def _load_image_examples(self, view: DatasetView, task: str, sample_id: str, run: str) -> list[Example]:
        def describe_image() -> list[Example]:
            annotation = view.load_annotations([sample_id])[sample_id]
            annotation.mask = annotation.mask if task == SEGMENT else None
            classes = [ClassInfo(SEGMENT, name) for name in view.list_classes(SEGMENT)]
            with suppress(InvalidImageError):  # a missing file gives no example
                objects = list_objects(annotation, plan_rasterisation(classes)[1].background_class)
                content_hash = view.load_rows([sample_id])["content_hash"].item()
                return self.open_image(content_hash).describe_examples(select_examples(objects))
            return []

        key, version = _get_examples_key(view, task)
        return self._reader.lake.cache.prompting.get_or_compute((key, sample_id, run), version, describe_image)

    def _load_pixels(self, content_hash: str) -> Pixels:
        try:
            return self._reader.decode_original(content_hash, decode_image).rgb
        except InvalidImageError as error:
            raise InvalidImageError(f"The original cannot be read: {error}.") from error

    def _run_jobs(self) -> None:
        """Run one step of each job in turn. This never returns."""
        while True:
            with self._has_jobs:
                self._has_jobs.wait_for(lambda: self._jobs)
                annotator = next(iter(self._jobs))
                job = self._jobs.pop(annotator)
            # A job also ends if its samples have been deleted. The editor's next request starts another.
            with suppress(StopIteration, SiftlakeError, KeyError):
                next(job)
                with self._has_jobs:
                    self._jobs.setdefault(annotator, job)


def select_examples(objects: Sequence[LabelledObject]) -> list[LabelledObject]:
    """Return the last MAX_EXAMPLES_PER_CLASS of `objects` of each class."""
    counts = Counter[str]()
    selected = []
    for item in reversed(objects):
        counts[item.label] += 1
        if counts[item.label] <= MAX_EXAMPLES_PER_CLASS:
            selected.append(item)
    return selected


def _get_examples_key(view: DatasetView, task: str) -> tuple[Hashable, object]:
    """Return the cache key of the examples, and their version, which changes if a class is renamed."""
    return (view.dataset, view.label_set, task), view.reader.get_table_versions(view.dataset, ("class_maps",))
