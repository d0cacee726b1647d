"""What differs between Explore's grid of samples and its grid of objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import THUMBNAIL_MASK_SIDE, DatasetView, SamplePreview
from siftlake.dashboards.services.embedding_map import load_embedding_map, load_object_embedding_map
from siftlake.dashboards.services.error_columns import add_object_outcomes, add_sample_errors
from siftlake.dashboards.services.model_predictions import ModelInfo, load_overlays
from siftlake.dashboards.services.object_table import load_object_previews, load_object_table
from siftlake.dashboards.services.search import score_by_object, score_by_sample

type UnitName = Literal["sample", "object"]


@dataclass(frozen=True)
class GridUnit:
    """The rows of one grid. Each has an `id`."""

    load_table: Callable[[DatasetView], pl.DataFrame]
    add_model_columns: Callable[[DatasetView, pl.DataFrame, Sequence[ModelInfo]], pl.DataFrame]
    load_previews: Callable[[DatasetView, pl.DataFrame, Sequence[ModelInfo], list[str]], list[SamplePreview]]
    load_map: Callable[[CachedReader, str], pl.DataFrame]
    score_similarity: Callable[[DatasetView, str], pl.DataFrame]
    sample_column: str  # has the id of a row's sample
    default_facets: tuple[str, ...]  # those that have any value are shown


def _load_sample_previews(
    view: DatasetView, table: pl.DataFrame, models: Sequence[ModelInfo], sample_ids: list[str]
) -> list[SamplePreview]:
    """With `models`, each preview has `overlays`: one for each model, or None if that has not predicted the sample."""
    previews = view.load_previews(sample_ids)
    overlays = [load_overlays(view, model, sample_ids, THUMBNAIL_MASK_SIDE) for model in models]
    if not overlays:
        return previews
    return [preview | {"overlays": [by_id.get(preview["id"]) for by_id in overlays]} for preview in previews]


GRID_UNITS: dict[UnitName, GridUnit] = {
    "sample": GridUnit(
        DatasetView.load_table,
        add_sample_errors,
        _load_sample_previews,
        load_embedding_map,
        score_by_sample,
        "id",
        ("label", "tags", "drawn", "confidence", "issues", "split", "brightness"),
    ),
    "object": GridUnit(
        load_object_table,
        add_object_outcomes,
        lambda view, table, models, object_ids: load_object_previews(view, table, object_ids),
        load_object_embedding_map,
        score_by_object,
        "sample_id",
        ("label", "confidence", "issues", "box_size", "split"),
    ),
}
