"""Similarity of a data set's samples or objects to one of them, to a text or to an uploaded image."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

import siftlake
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.embedding_map import EMBEDDING_TABLES
from siftlake.dashboards.services.object_table import load_object_table
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.object_index import create_object_neighbour_finder
from siftlake.pipelines.datasets.object_vectors import OBJECT_VECTOR_TABLES
from siftlake.pipelines.datasets.vector_index import create_neighbour_finder

MAX_SEARCH_MATCHES = 480
MAX_SCORED_OBJECTS = 100_000
MAX_FOREGROUND_IMAGES = 200  # that a text search may embed while the page waits
MISSING_SIGLIP_COUNT_QUERY = """
    SELECT count(*) FROM _present
    ANTI JOIN (SELECT content_hash FROM _vectors WHERE encoder LIKE 'siglip-%') USING (content_hash)"""
MISSING_OBJECT_SIGLIP_COUNT_QUERY = """
    SELECT count(*) FROM _hashed_objects
    ANTI JOIN (SELECT region_hash FROM _object_vectors WHERE encoder LIKE 'siglip-%') USING (region_hash)"""
SCORE_SCHEMA = pl.Schema({"id": pl.String, "similarity": pl.Float32})


class UnpreparedSearchError(SiftlakeError):
    """A text search must first embed more images than a page can wait for."""


def score_by_sample(view: DatasetView, sample_id: str) -> pl.DataFrame:
    """Return the `id` of every embedded sample, and its cosine `similarity` to the sample `sample_id`."""
    sample_count = len(view.load_table())

    def search_index(snapshot: Snapshot) -> pl.DataFrame:
        neighbours = create_neighbour_finder(snapshot)(sample_id, sample_count).select("sample_id", "similarity")
        return pl.DataFrame([(sample_id, 1)], SCORE_SCHEMA, orient="row").vstack(neighbours.rename({"sample_id": "id"}))

    read_scores = partial(view.reader.read_snapshot, view.dataset, search_index, "vector search")
    return _get_cached_scores(view, ("similar", sample_id), False, read_scores)


def score_by_object(view: DatasetView, object_id: str) -> pl.DataFrame:
    """Return the `id` and cosine `similarity` of the MAX_SCORED_OBJECTS nearest objects to the object `object_id`."""
    object_ids = load_object_table(view)["id"]
    if object_id not in object_ids:
        raise SiftlakeError("The object to compare with has been removed or reshaped. Remove that condition.")

    def search_index(snapshot: Snapshot) -> pl.DataFrame:
        find_neighbours = create_object_neighbour_finder(snapshot, object_ids)
        neighbours = find_neighbours(object_id, min(len(object_ids), MAX_SCORED_OBJECTS))
        scores = neighbours.select(pl.col("object_id").alias("id"), "similarity")
        return pl.DataFrame([(object_id, 1)], SCORE_SCHEMA, orient="row").vstack(scores)

    read_scores = partial(view.reader.read_snapshot, view.dataset, search_index, "vector search")
    return _get_cached_scores(view, ("similar", object_id), True, read_scores)


def search_by_text(view: DatasetView, text: str, objects: bool) -> pl.DataFrame:
    """Return the `id` and `similarity` of the MAX_SEARCH_MATCHES samples, or `objects`, that best match `text`."""
    missing_count_query = MISSING_OBJECT_SIGLIP_COUNT_QUERY if objects else MISSING_SIGLIP_COUNT_QUERY
    missing_count = view.reader.query_frame(view.dataset, missing_count_query).item()
    if missing_count > MAX_FOREGROUND_IMAGES:
        subject = f"{missing_count:,} {'objects' if objects else 'images'}"
        raise UnpreparedSearchError(
            f"Search by text downloads SigLIP 2 (1.4 GB), and must first embed {subject}, once."
        )
    return _get_cached_scores(view, ("text", text), objects, lambda: _search(view, objects, text=text))


def search_by_image(view: DatasetView, image_data: bytes, objects: bool) -> pl.DataFrame:
    """Return the `id` and `similarity` of the MAX_SEARCH_MATCHES best matches of an image file's contents."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "upload")
        path.write_bytes(image_data)
        try:
            return _search(view, objects, image=path)
        except SiftlakeError as error:
            raise SiftlakeError(str(error).replace(str(path), "This file")) from error


def _get_cached_scores(
    view: DatasetView, key: tuple[str, str], objects: bool, compute: Callable[[], pl.DataFrame]
) -> pl.DataFrame:
    """Samples' scores do not depend on labels, so labelling the results of a search does not repeat it."""
    version = view.reader.get_table_versions(view.dataset, OBJECT_VECTOR_TABLES if objects else EMBEDDING_TABLES)
    return view.reader.get_recent((key, view.dataset, objects and view.label_set), version, compute)


def _search(view: DatasetView, objects: bool, **query: Any) -> pl.DataFrame:
    matches = siftlake.search(n=MAX_SEARCH_MATCHES, objects=objects, **query, **view.scope).matches
    rows = [(match.object_id if objects else match.sample_id, match.similarity) for match in matches]
    return pl.DataFrame(rows, SCORE_SCHEMA, orient="row")
