"""A data set's nearest-neighbour graph and near-duplicate links, cached on disk and shared by the commands."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.arrays import Ints, Mask, Pixels
from siftlake.cache_files import load_arrays, save_arrays
from siftlake.curation.duplicates import (
    SimilarityLinks,
    compute_detail_similarity,
    compute_detail_vectors,
    find_links,
    orient_sketches,
)
from siftlake.index.graph import build_neighbour_graph
from siftlake.index.vector_index import Neighbours
from siftlake.lake.queries import require_active_encoder
from siftlake.lake.snapshot import Snapshot
from siftlake.media.measurements import SKETCH_SIDE
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool, require_pool
from siftlake.pipelines.datasets.exclusion_rules import mark_trainable
from siftlake.version import VERSION

NEIGHBOUR_COUNT = 24


@dataclass(frozen=True)
class DuplicateGraph:
    """The graph's nodes are distinct images, because exact duplicates would fill each other's neighbour lists."""

    neighbours: Neighbours  # one row for each distinct image
    image_indices: Ints  # (samples,): each sample's row in `graph`
    first_sample_indices: Ints  # (images,): the index of the first sample with each image
    links: SimilarityLinks  # between sample indices; exact duplicates are linked with a gap of 0

    def find_leaks(self, splits: pl.Series) -> Mask:
        """Return a mask of the samples that have a duplicate in a later split, in the order train, val, test."""
        sample_ranks = splits.replace_strict(["train", *HOLDOUT_SPLITS], [1, 2, 3], default=0).to_numpy()
        image_ranks = np.zeros(len(self.first_sample_indices), sample_ranks.dtype)
        np.maximum.at(image_ranks, self.image_indices, sample_ranks)
        duplicates = self.links.get_duplicates()
        endpoints = self.image_indices[duplicates.first], self.image_indices[duplicates.second]
        max_duplicate_ranks = image_ranks.copy()
        np.maximum.at(max_duplicate_ranks, np.concatenate(endpoints), image_ranks[np.concatenate(endpoints[::-1])])
        return np.asarray((sample_ranks > 0) & (sample_ranks < max_duplicate_ranks[self.image_indices]))


def load_duplicate_graph(
    snapshot: Snapshot, samples: pl.DataFrame, *, use_embeddings: bool = True
) -> tuple[pl.DataFrame, DuplicateGraph]:
    """Return the rows of `samples` that have an embedding, and their graph.

    If none has one, or `use_embeddings` is false, all rows are returned and compared by their fine detail instead.
    Call this before loading a pool, so that a large data set's vectors and sketches are never in memory together.
    """
    encoder_key = None
    if use_embeddings:
        samples, encoder_key = _filter_embedded_samples(snapshot, samples)
    image_indices = encode_categories(samples["content_hash"])
    first_indices = np.unique(image_indices, return_index=True)[1]
    images = samples.select("content_hash")[first_indices]
    digest = hashlib.sha256(f"{VERSION} {encoder_key} {images.to_series().str.join().item()}".encode()).hexdigest()
    dataset_digest = hashlib.sha256(str(snapshot.dataset).encode()).hexdigest()[:16]
    path = snapshot.lake.root / "cache" / f"{'graph' if use_embeddings else 'pixel-graph'}-{dataset_digest}.npz"
    arrays = load_arrays(path)
    if str(arrays.get("digest")) != digest:
        arrays = _compute_graph_arrays(snapshot, images, bool(encoder_key), use_embeddings and not encoder_key) | {
            "digest": np.array(digest)
        }
        save_arrays(path, arrays)
    links = SimilarityLinks(first_indices[arrays["first"]], first_indices[arrays["second"]], arrays["gap"])
    neighbours = Neighbours(arrays["rows"], arrays["similarity"])
    return samples, DuplicateGraph(neighbours, image_indices, first_indices, links.add_group_links(image_indices))


def flag_trainable_samples(
    snapshot: Snapshot, samples: pl.DataFrame, allows_unembedded: bool = False
) -> tuple[pl.DataFrame, DuplicateGraph]:
    """Return the result of `load_duplicate_graph` with the `trainable` column of `mark_trainable`."""
    if not allows_unembedded:
        require_active_encoder(snapshot)
    samples, graph = load_duplicate_graph(snapshot, samples)
    return mark_trainable(samples, graph.find_leaks(samples["split"])), graph


def load_training_pool(snapshot: Snapshot, samples: pl.DataFrame) -> tuple[EmbeddingPool, DuplicateGraph]:
    """Return the pool of the embedded `samples`, with their `trainable` column, and their graph."""
    samples, graph = flag_trainable_samples(snapshot, samples)
    return require_pool(snapshot, samples), graph


def _filter_embedded_samples(snapshot: Snapshot, samples: pl.DataFrame) -> tuple[pl.DataFrame, str | None]:
    """Return the `samples` with a vector from the active encoder and its key, or all of them and None."""
    vectors = snapshot.query_frame("SELECT content_hash, encoder FROM _vectors SEMI JOIN encoders USING (encoder)")
    embedded_samples = samples.join(vectors, on="content_hash", how="semi", maintain_order="left")
    return (embedded_samples, vectors["encoder"][0]) if len(embedded_samples) else (samples, None)


def _compute_graph_arrays(
    snapshot: Snapshot, images: pl.DataFrame, use_embeddings: bool, links_flipped_copies: bool
) -> dict[str, Any]:
    """Return the arrays of the cache file.

    Embeddings, detail vectors and sketches each take a gigabyte per million images, so they are loaded in turn.
    """
    graph = build_neighbour_graph(require_pool(snapshot, images).vectors, NEIGHBOUR_COUNT) if use_embeddings else None
    graph, links = _link_images(snapshot, images, graph, np.asarray)
    if links_flipped_copies:  # embeddings would find these
        links = links.add_related_links(_link_images(snapshot, images, None, orient_sketches)[1].get_duplicates())
    return {
        "rows": graph.rows,
        "similarity": graph.similarity,
        "first": links.first,
        "second": links.second,
        "gap": links.gap,
    }


def _link_images(
    snapshot: Snapshot, images: pl.DataFrame, graph: Neighbours | None, transform: Callable[[Pixels], Pixels]
) -> tuple[Neighbours, SimilarityLinks]:
    """Return `graph`, by default that of the fine detail, and its links between the transformed sketches."""
    detail_vectors = _load_sketches(snapshot, images, lambda sketches: compute_detail_vectors(transform(sketches)))
    graph = graph or build_neighbour_graph(detail_vectors, NEIGHBOUR_COUNT)
    detail_similarity = compute_detail_similarity(graph, detail_vectors)
    del detail_vectors
    return graph, find_links(graph, _load_sketches(snapshot, images, transform), detail_similarity)


def _load_sketches(
    snapshot: Snapshot, images: pl.DataFrame, transform: Callable[[Pixels], NDArray[Any]]
) -> NDArray[Any]:
    """Return `transform` of the sketches of `images`, applied to batches of shape (n, SKETCH_SIDE, SKETCH_SIDE)."""
    sketch_shape = SKETCH_SIDE, SKETCH_SIDE
    example_output = transform(np.zeros((1, *sketch_shape), np.uint8))[0]
    outputs = np.zeros((len(images), *example_output.shape), example_output.dtype)
    query = "SELECT row, sketch FROM requested JOIN _thumbnails USING (content_hash)"
    for batch in snapshot.query_batches(query, requested=images.with_row_index("row")):
        sketches = np.frombuffer(b"".join(batch["sketch"]), np.uint8).reshape(-1, *sketch_shape)
        outputs[batch["row"].to_numpy()] = transform(sketches)
    return outputs
