"""Reading and decoding the image files of samples, on threads or on a cluster."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import polars as pl

from siftlake.cluster import Cluster
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.fragments import URI_SQL
from siftlake.media.files import read_original
from siftlake.parallel import map_in_threads

ImageRow = tuple[int, str, list[str]]  # a row index, a content hash, and the URIs of the files with that content

MAX_CLUSTER_BATCH_SIZE = 512
CHUNK_SIZE = 4  # files per task of a decoding thread


class Loader(Protocol):
    def __call__(self, decode: Callable[[bytes], Any], chunk_size: int = CHUNK_SIZE) -> Iterator[tuple[int, Any]]:
        """Yield the index of each readable row, and the result of `decode` for its file."""


def attach_uris(snapshot: Snapshot, samples: pl.DataFrame) -> pl.DataFrame:
    """Return `samples` with a `uris` column that lists every file with the row's `content_hash`."""
    query = f"SELECT content_hash, list({URI_SQL} ORDER BY path) AS uris FROM _present GROUP BY 1"
    return samples.join(snapshot.query_frame(query), on="content_hash", maintain_order="left")


def decode_samples[T](
    samples: pl.DataFrame, decode: Callable[[bytes], T], skipped: dict[str, str]
) -> Iterator[tuple[int, T]]:
    """Yield the index and decoded image of each row of `samples`, which needs `content_hash` and `uris`.

    Threads decode ahead of the consumer. A missing or changed file is recorded in `skipped` as URI -> reason.
    """
    return _decode_rows(_iterate_image_rows(samples), skipped, decode)


def map_images[T](
    samples: pl.DataFrame, process_batch: Callable[[Loader], Iterable[T]], skipped: dict[str, str], cluster: Cluster
) -> Iterator[T]:
    """Yield, in order, the results of `process_batch` for the images of `samples`, computed on `cluster`.

    `process_batch` receives a Loader for the images of one batch. `skipped` is filled as by `decode_samples`.
    """
    run_batch = partial(_run_batch, process_batch)
    for result in cluster.map_batches(run_batch, _iterate_image_rows(samples), len(samples), MAX_CLUSTER_BATCH_SIZE):
        if isinstance(result, dict):
            skipped |= result
        else:
            yield result


def create_unreadable_error(message: str, skipped: dict[str, str]) -> SiftlakeError:
    """Return an error with `message`, followed by the first of the `skipped` files and its reason."""
    uri, reason = next(iter(skipped.items()), ("the selection", "has none"))
    return SiftlakeError(f"{message}; {uri}: {reason}. `siftlake check` lists missing originals.")


def _run_batch[T](
    process_batch: Callable[[Loader], Iterable[T]], rows: Iterable[ImageRow]
) -> Iterator[T | dict[str, str]]:
    """Yield the results for `rows`, then the dict of skipped files, which a remote worker cannot share otherwise."""
    skipped: dict[str, str] = {}
    yield from process_batch(partial(_decode_rows, rows, skipped))
    yield skipped


def _iterate_image_rows(samples: pl.DataFrame) -> Iterator[ImageRow]:
    return samples.select("content_hash", "uris").with_row_index().iter_rows()


def _decode_rows[T](
    rows: Iterable[ImageRow], skipped: dict[str, str], decode: Callable[[bytes], T], chunk_size: int = CHUNK_SIZE
) -> Iterator[tuple[int, T]]:
    def decode_row(row: ImageRow) -> tuple[int, T] | None:
        index, content_hash, uris = row
        for uri in uris:
            try:
                return index, decode(read_original(uri, content_hash))
            except InvalidImageError as error:
                skipped[uri] = str(error)
        return None

    return filter(None, map_in_threads(decode_row, rows, chunk_size))
