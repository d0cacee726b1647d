"""Nearest neighbours of samples, by embedding."""

from contextlib import suppress

import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.vector_index import create_neighbour_finder


def find_similar_samples(
    view: DatasetView, sample_ids: list[str], count: int, candidate_ids: pl.Series | None = None
) -> dict[str, list[str]]:
    """Return up to `count` nearest other samples for each of `sample_ids`, among `candidate_ids` if given.

    A sample without an embedding gets an empty list.
    """

    def search_index(snapshot: Snapshot) -> dict[str, list[str]]:
        find_neighbours = create_neighbour_finder(snapshot, candidate_ids)
        neighbours: dict[str, list[str]] = {sample_id: [] for sample_id in sample_ids}
        for sample_id in sample_ids:
            with suppress(SiftlakeError):
                neighbours[sample_id] = find_neighbours(sample_id, count)["sample_id"].to_list()
        return neighbours

    return view.reader.read_snapshot(view.dataset, search_index, "vector search")
