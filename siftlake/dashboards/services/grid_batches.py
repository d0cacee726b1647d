"""The samples of the grid labeller. Each grid is reserved for its annotator, so that two people never share a tile.

Reservations are not part of the history. They are a file in the lake's cache, which all servers on a machine share.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from siftlake.cache_files import write_atomically
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.labelling_queue import load_queue
from siftlake.dashboards.services.similarity import find_similar_samples
from siftlake.lake.queries import load_skipped_ids
from siftlake.lake.store import make_safe_file_name
from siftlake.tasks import CLASSIFY

GRID_SAMPLE_COUNT = 48
RESERVATION_SECONDS = 30 * 60
IS_GRID_SAMPLE = (pl.col("source").fill_null("model") == "model") & (pl.col("split") == "train")


class Reservation(msgspec.Struct):
    sample_ids: list[str]
    expiry_time: float  # Unix time


def find_grid_seed(view: DatasetView, queue: pl.DataFrame) -> dict[str, Any] | None:
    """Return the first row of `queue` that is an unlabelled training sample, if any."""
    seed_ids = view.load_rows(queue["id"].to_list()).filter(IS_GRID_SAMPLE)["id"]
    return queue.filter(id=seed_ids[0]).row(0, named=True) if len(seed_ids) else None


def reserve_grid(view: DatasetView, annotator: str) -> dict[str, Any]:
    """Return the next grid of `annotator`, which replaces their reservation: `samples`, `suggestion` and `version`.

    The first of `samples` is from their queue. Its nearest training samples follow, except those that are labelled,
    skipped, queued or in another person's grid. `samples` is empty if the queue has no unlabelled training sample.
    """
    seed = find_grid_seed(view, load_queue(view, annotator, CLASSIFY))
    sample_ids: list[str] = []
    with view.reader.lake.lock("grid reservation"):
        reservations = _read_other_reservations(view, annotator)
        if seed:
            skipped_ids = view.read_snapshot(lambda snapshot: load_skipped_ids(snapshot, view.label_set))
            unavailable_ids = [*skipped_ids, *_list_sample_ids(reservations)]
            candidates = view.load_table().filter(IS_GRID_SAMPLE, ~pl.col("id").is_in(unavailable_ids), queued=False)
            neighbours = find_similar_samples(view, [seed["id"]], GRID_SAMPLE_COUNT - 1, candidates["id"])
            sample_ids = [seed["id"], *neighbours[seed["id"]]]
        reservations[annotator] = Reservation(sample_ids, time.time() + RESERVATION_SECONDS)
        with view.reader.lake.translate_errors("write to"), write_atomically(_get_reservation_path(view)) as file:
            file.write(msgspec.json.encode(reservations))
    return {
        "samples": view.load_previews(sample_ids),
        "suggestion": seed and seed["suggestion"],
        "version": view.version,
    }


def list_reserved_ids(view: DatasetView, annotator: str) -> list[str]:
    """Return the ids of the samples in the grids of everyone but `annotator`."""
    return _list_sample_ids(_read_other_reservations(view, annotator))


def _list_sample_ids(reservations: dict[str, Reservation]) -> list[str]:
    return [sample_id for reservation in reservations.values() for sample_id in reservation.sample_ids]


def _get_reservation_path(view: DatasetView) -> Path:
    file_name = make_safe_file_name(f"{view.dataset}/{view.label_set}")
    return view.reader.lake.root / "cache" / "grids" / f"{file_name}.json"


def _read_other_reservations(view: DatasetView, annotator: str) -> dict[str, Reservation]:
    """Return the unexpired reservations of everyone but `annotator`, by name."""
    reservations: dict[str, Reservation] = {}
    with suppress(FileNotFoundError, msgspec.DecodeError):
        reservations = msgspec.json.decode(_get_reservation_path(view).read_bytes(), type=dict[str, Reservation])
    return {
        name: entry for name, entry in reservations.items() if name != annotator and entry.expiry_time > time.time()
    }
