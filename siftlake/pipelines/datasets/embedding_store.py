"""Running an encoder over a lake's images, and storing the embeddings."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from siftlake import defaults
from siftlake.arrays import Floats
from siftlake.cluster import Cluster
from siftlake.errors import SiftlakeError
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.fragments import URI_SQL
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.dataset_scope import build_selection_filter
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool, load_pool
from siftlake.pipelines.datasets.encoder_inference import EncoderOutput, check_fidelity, encode_images
from siftlake.pipelines.datasets.feature_maps import FeatureMapCache
from siftlake.pipelines.datasets.image_loading import Loader, create_unreadable_error, map_images
from siftlake.progress import Progress
from siftlake.ssl.precision import Engine

# Embeddings are committed when either limit is reached.
COMMIT_SECONDS = 5
COMMIT_VECTORS = 16384
PROGRESS_INTERVAL_SECONDS = 0.05  # updating a progress bar for each image would slow a GPU


@dataclass(frozen=True, kw_only=True)
class EmbeddingSummary:
    """Statistics of an embedding pass."""

    precision: str | None = None  # the numeric precision that was used; None if nothing was embedded
    worst_cosine: float | None = None  # the lowest cosine similarity to fp32 embeddings, on a sample of the images
    images_per_second: float | None = None  # the throughput, including decoding and storing
    skipped: dict[str, str] = field(default_factory=dict)  # an image's URI, or a row of a vector file -> the reason


def find_unembedded_images(snapshot: Snapshot, encoder_key: str, where: str | None = None) -> pl.DataFrame:
    """Return `content_hash` and `uris` of each distinct image that matches `where` and lacks an embedding."""
    samples = snapshot.query_frame(
        f"""
        SELECT id, content_hash, {URI_SQL} AS uri FROM _present
        ANTI JOIN (SELECT content_hash FROM _vectors WHERE encoder = ?) USING (content_hash) ORDER BY path""",
        encoder_key,
    )
    samples = samples.filter(build_selection_filter(snapshot, where))
    return samples.group_by("content_hash", maintain_order=True).agg(uris="uri")


def compute_embeddings(
    run: Run,
    engine: Engine,
    images: pl.DataFrame,
    requested_precision: str,
    progress: Progress,
    remote: tuple[Cluster, Callable[[], Engine]] | None = None,
    annotated_hashes: pl.Series | None = None,
) -> EmbeddingSummary:
    """Embed and store `images`, a result of `find_unembedded_images`.

    `remote` is a cluster to run on, and a function that loads the same encoder on its workers. The same forward
    pass caches the feature maps of the images with `annotated_hashes`.
    """
    encoder_key = engine.spec.key
    cluster, load_engine = remote or (Cluster(), lambda: engine)
    skipped: dict[str, str] = {}
    progress("Checking the accuracy of reduced precision", 0, 0)
    images = images.with_row_index("row")
    mode = check_fidelity(engine, images, requested_precision)
    encode_batch = partial(encode_images, load_engine, encoder_key, mode)
    cache = FeatureMapCache(run.lake, encoder_key)
    outputs = _iterate_vectors(images, annotated_hashes, encode_batch, cluster, cache, skipped)
    buffered_vectors: dict[int, Floats] = {}  # by row of `images`

    def commit_vectors() -> None:
        hashes = images["content_hash"][list(buffered_vectors)].to_list()
        store_embeddings(run, encoder_key, hashes, np.stack(list(buffered_vectors.values())))
        buffered_vectors.clear()

    embedded_count = 0
    started_at = committed_at = time.monotonic()
    next_progress_at, image_count = started_at, len(images)
    for embedded_count, (row, vector) in enumerate(outputs, 1):
        buffered_vectors[row] = vector
        now = time.monotonic()
        if len(buffered_vectors) >= COMMIT_VECTORS or now - committed_at > COMMIT_SECONDS:
            commit_vectors()
            committed_at = time.monotonic()
        if now >= next_progress_at or not mode.decodes_on_device or row == image_count - 1:
            progress(f"Embedding ({mode.precision})", embedded_count, image_count)
            next_progress_at = now + PROGRESS_INTERVAL_SECONDS
    if buffered_vectors:
        commit_vectors()
    if not embedded_count:
        return EmbeddingSummary(skipped=skipped)
    throughput = embedded_count / (time.monotonic() - started_at)
    return EmbeddingSummary(
        precision=mode.precision, worst_cosine=mode.worst_cosine, images_per_second=throughput, skipped=skipped
    )


def embed_sample_subset(
    run: Run, dataset: str | None, samples: pl.DataFrame, engine: Engine, min_count: int, progress: Progress
) -> EmbeddingPool:
    """Return the pool of `samples` for an encoder that need not be active, computing the missing embeddings.

    Raise SiftlakeError if fewer than `min_count` of them can be embedded.
    """
    images = find_unembedded_images(run.get_snapshot(dataset), engine.spec.key)
    images = images.join(samples, on="content_hash", how="semi")
    summary = compute_embeddings(run, engine, images, defaults.PRECISION, progress)
    pool = load_pool(run.get_snapshot(dataset), samples, engine.spec.key)
    if not pool or len(pool.samples) < min_count:
        raise create_unreadable_error(f"{'Not every' if pool else 'No'} sample could be embedded", summary.skipped)
    return pool


def store_embeddings(run: Run, encoder_key: str, hashes: list[str], vectors: Floats) -> None:
    """Write `vectors`, with shape (len(hashes), dimensions), as the embeddings of the images with content `hashes`."""
    if not np.isfinite(vectors).all():
        raise SiftlakeError("The encoder returned values that are not finite. Try again with --precision fp32.")
    rows = pl.DataFrame({"content_hash": hashes, "vector": vectors})
    run.write("vectors", rows.with_columns(encoder=pl.lit(encoder_key)))


def activate_encoder(run: Run, dataset: str, encoder_key: str, model: str | None, skipped: dict[str, str]) -> None:
    """Make `encoder_key`, which loads by the name `model`, the active encoder of `dataset`.

    If no sample has an embedding from it, raise a SiftlakeError that quotes the first of the `skipped` files.
    """
    snapshot = run.get_snapshot(dataset)
    query = "SELECT len(vector) FROM _vectors SEMI JOIN _present USING (content_hash) WHERE encoder = ? LIMIT 1"
    dimensions = snapshot.query_frame(query, encoder_key)
    if dimensions.is_empty():
        raise create_unreadable_error("No sample could be embedded", skipped)
    active = get_active_encoder(snapshot)
    if active is None or (active.key, active.model) != (encoder_key, model):
        row = {"dataset": dataset, "encoder": encoder_key, "model": model, "dim": dimensions.item()}
        run.write("encoders", pl.DataFrame([row]))


def _iterate_vectors(
    images: pl.DataFrame,
    annotated_hashes: pl.Series | None,
    encode_batch: Callable[[bool, Loader], Iterator[tuple[int, EncoderOutput | str]]],
    cluster: Cluster,
    cache: FeatureMapCache,
    skipped: dict[str, str],
) -> Iterator[tuple[int, Floats]]:
    """Yield the `row` and embedding of each readable image, and cache the feature maps of the annotated ones."""
    is_annotated = (
        pl.lit(False) if annotated_hashes is None else pl.col("content_hash").is_in(annotated_hashes.implode())
    )
    for outputs_feature_maps in (True, False):
        part = images.filter(is_annotated == outputs_feature_maps)
        if part.is_empty():
            continue
        rows = part["row"].to_list()
        for index, output in map_images(part, partial(encode_batch, outputs_feature_maps), skipped, cluster):
            if isinstance(output, str):
                skipped |= dict.fromkeys(part["uris"][index], output)
                continue
            if output.feature_map:
                cache.save(part["content_hash"][index], output.feature_map)
            yield rows[index], output.vector
