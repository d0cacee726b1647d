"""Storage of fills and their verdicts as rows of the lake."""

import hashlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from msgspec import to_builtins

from siftlake.arrays import Floats
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.lake.schema import TABLES
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import get_content_path, make_safe_file_name
from siftlake.lake.writing import Run
from siftlake.media.mask import encode_mask
from siftlake.media.measurements import measure_image
from siftlake.media.portable import get_encoded_suffix
from siftlake.pipelines.datasets.embedding_store import store_embeddings
from siftlake.pipelines.datasets.write_buffer import WriteBuffer
from siftlake.pipelines.ingestion.identity import compute_sample_id
from siftlake.pipelines.synthetic.plan import GenerationPlan
from siftlake.tasks import DETECT, SEGMENT, TASK_SPECS

if TYPE_CHECKING:
    from siftlake.pipelines.synthetic.rendering import RenderedImage

COMMIT_INTERVAL_SECONDS = 15
FILL_SOURCE = "fill"  # the `source` of a fill's location and labels


class GeneratedSampleWriter:
    """Buffers generated images, and commits them in batches.

    A fill's `fills` row is written first and its sample last, so no sample ever lacks its record or its labels.
    """

    def __init__(
        self, run: Run, plan: GenerationPlan, encoder_key: str, model_name: str | None, settings_json: str
    ) -> None:
        self._run = run
        self._plan = plan
        self._encoder_key = encoder_key
        self._constant_columns = {"label_set": plan.label_set, "model": model_name, "settings": settings_json}
        domain = run.get_snapshot().query_value("SELECT mode(domain) FROM _present")
        self._sample_buffer = WriteBuffer(run, domain, synthetic=True)
        self._records: list[dict[str, Any]] = []
        self._annotation_rows: list[dict[str, Any]] = []
        self._embeddings: dict[str, Floats] = {}  # by content hash
        self._last_commit_time = time.monotonic()

    def add_image(self, image: "RenderedImage", embedding: Floats, rejection_reason: str | None) -> None:
        """Buffer `image`. A rejected image gets a `fills` row, but no sample and no file."""
        request = image.request
        sources = self._plan.sources.samples[image.source_rows]
        sample_id = None if rejection_reason else compute_sample_id(f"{self._run.record.id}\0{request.number}")
        record = {
            "sample_id": sample_id,
            "number": request.number,
            "label": request.label,
            "seed": request.seed,
            "fault": rejection_reason,
            "sources": sources["id"].to_list(),
            "group_id": sources["group_id"][0],
        }
        self._records.append(record | self._constant_columns)
        if sample_id:
            self._add_sample(sample_id, image, embedding)
            self._annotation_rows += [
                {"sample_id": sample_id} | row for row in self._store_annotation(image.annotation)
            ]

    def _add_sample(self, sample_id: str, image: "RenderedImage", embedding: Floats) -> None:
        content_hash = hashlib.sha256(image.data).hexdigest()
        suffix = get_encoded_suffix(image.data)
        stored_path = self._run.lake.store_content(get_content_path("originals", content_hash, suffix), image.data)
        location = {
            "sample_id": sample_id,
            "source": FILL_SOURCE,
            "path": f"fills/{make_safe_file_name(image.request.label)}/{sample_id}{suffix}",
            "origin": stored_path,
            "copy": stored_path,
            "bytes": len(image.data),
            "gone": False,
        }
        self._sample_buffer.add("locations", location)
        self._sample_buffer.add_sample(measure_image(image.data), id=sample_id, content_hash=content_hash)
        self._embeddings[content_hash] = embedding

    def _store_annotation(self, annotation: ImageAnnotation) -> Iterator[dict[str, Any]]:
        """Store the mask of `annotation`, and yield the columns of `annotations` for it and for the shapes."""
        if annotation.shapes is not None:
            yield {"task": DETECT, "usable": True, "objects": to_builtins(annotation.shapes)}
        if mask := annotation.mask:
            path = self._run.lake.store_mask(encode_mask(mask.load(), mask.colours))
            legend = [{"value": value, "label": label} for value, label in mask.legend.items()]
            yield {"task": SEGMENT, "usable": True, "mask": path, "legend": legend}

    def commit_if_due(self) -> None:
        if time.monotonic() - self._last_commit_time > COMMIT_INTERVAL_SECONDS:
            self.commit()

    def commit(self) -> None:
        run = self._run
        records = pl.DataFrame(self._records, infer_schema_length=None)
        run.write("fills", records)
        if self._embeddings:
            fills = records.drop_nulls("sample_id")
            store_embeddings(run, self._encoder_key, list(self._embeddings), np.stack(list(self._embeddings.values())))
            run.write("groups", fills.drop_nulls("group_id"))
            run.write("splits", fills.with_columns(split=pl.lit("train"), declared=False))
            self._write_labels(fills)
        self._sample_buffer.commit()
        self._records = []
        self._annotation_rows = []
        self._embeddings = {}
        self._last_commit_time = time.monotonic()

    def _write_labels(self, fills: pl.DataFrame) -> None:
        """Give each fill its requested class, or its boxes or mask."""
        plan = self._plan
        provenance = {"label_set": plan.label_set, "source": FILL_SOURCE, "origin": self._run.record.id}
        provenance_columns = [pl.lit(value).alias(name) for name, value in provenance.items()]
        spec = TASK_SPECS[plan.task]
        rows = pl.DataFrame(self._annotation_rows, TABLES[spec.table]) if spec.is_spatial else fills
        self._run.write(spec.table, rows.with_columns(provenance_columns))


def write_verdicts(run: Run, snapshot: Snapshot, label_set: str, fill_ids: pl.Series, used_ids: pl.Series) -> None:
    """Mark each of `fill_ids` as used or unused; an unused fill stops being a sample.

    If any is used, the fills that `label_set` uses in `snapshot` are marked as replaced.
    """
    previous = snapshot.query_frame("SELECT sample_id FROM fills WHERE status = 'used' AND label_set = ?", label_set)
    replaced = previous.filter(len(used_ids) > 0).with_columns(status=pl.lit("replaced"))
    status = pl.when(pl.col("sample_id").is_in(used_ids.implode())).then(pl.lit("used")).otherwise(pl.lit("unused"))
    run.write("fill_verdicts", pl.concat([replaced, fill_ids.to_frame("sample_id").with_columns(status=status)]))
