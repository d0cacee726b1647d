"""`search`: find the samples or objects most similar to an image or a text."""

from dataclasses import dataclass

import polars as pl

from siftlake import defaults
from siftlake.commands.data import SearchOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError, check_minimum
from siftlake.lake.queries import look_up_rows
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, resolve_dataset
from siftlake.lake.store import Lake, LakeLike
from siftlake.pipelines.datasets.dataset_scope import select_sample_ids
from siftlake.pipelines.datasets.object_index import ObjectIndex, find_nearest_objects
from siftlake.pipelines.datasets.vector_index import LakeIndex, get_embedding_key
from siftlake.pipelines.embeddings.query_embedding import Query, embed_query


@dataclass(frozen=True)
class Match:
    """One sample or object that `search` found."""

    rank: int  # its position, most similar first
    similarity: float  # its cosine similarity to the query
    sample_id: str  # the sample's id
    dataset: str  # its data set
    path: str  # its path within the ingested directory
    uri: str  # the location of its image file
    label: str | None  # its class, if it has one
    object_id: str | None = None  # the object's id, with `objects`
    box: tuple[float, float, float, float] | None = None  # the object's x1, y1, x2 and y2, with `objects`


@dataclass(frozen=True)
class SearchResult:
    """The result of `search`."""

    encoder: str  # the key of the encoder whose embeddings were compared
    matches: list[Match]  # most similar first
    not_searched: int  # the number of samples, or of objects, with no embedding from this encoder


def _validate_options(options: SearchOptions) -> None:
    has_text = bool(options.text and options.text.strip())
    if (options.image is not None) == has_text:
        raise SiftlakeError("Pass only one of an image file, a sample's id and --text.")
    check_minimum("-n", options.n, 1)


@define_command(SearchOptions, _validate_options)
def search(lake: LakeLike, options: SearchOptions) -> SearchResult:
    """Return the `n` samples nearest to an image file, a sample or a `text`, in one data set or in all of them.

    In Python, `image` may also be a PIL image, the bytes of a file, an RGB or grey array, or an embedding.
    With `objects`, it returns boxes, outlines and mask regions, and `image` is an object's id, crop or embedding.
    The first search by text embeds every selected sample or object with `text_model`.
    """
    lake = Lake.open(lake)
    runs = read_runs(lake)
    snapshot = Snapshot(lake, runs, options.dataset and resolve_dataset(runs, options.dataset))
    selected_ids = None if options.where is None else select_sample_ids(snapshot, options.where)
    query = embed_query(snapshot, options)
    if options.image is None:
        snapshot = Snapshot(lake, read_runs(lake), snapshot.dataset)  # includes the text model's new embeddings
    return (_search_objects if options.objects else _search_samples)(snapshot, query, selected_ids, options)


def _search_objects(
    snapshot: Snapshot, query: Query, selected_ids: pl.Series | None, options: SearchOptions
) -> SearchResult:
    label_sets = None if options.label_set == defaults.LABEL_SET else pl.Series([options.label_set])

    def restrict_index(index: ObjectIndex) -> ObjectIndex:
        return index.restrict_to("sample_id", selected_ids).restrict_to("label_set", label_sets)

    index, neighbours = find_nearest_objects(snapshot, query, options.n, restrict_index)
    rows = neighbours.drop("x1", "y1", "x2", "y2", "label_set").to_dicts()
    boxes = neighbours.select("x1", "y1", "x2", "y2").rows()
    matches = [Match(**row, box=box) for row, box in zip(rows, boxes, strict=True)]
    return SearchResult(index.encoder_key, matches, index.unembedded_count)


def _search_samples(
    snapshot: Snapshot, query: Query, selected_ids: pl.Series | None, options: SearchOptions
) -> SearchResult:
    if isinstance(query, str):
        lake_snapshot = Snapshot(snapshot.lake, snapshot.runs) if snapshot.dataset else snapshot
        encoder_key, content_hash = _find_sample_embedding_key(lake_snapshot, query)
        index = LakeIndex(snapshot, encoder_key, selected_ids)
        neighbours = index.find_nearest(index.get_vector(content_hash), options.n, excluded_id=query)
    else:
        encoder_key, vector = query
        index = LakeIndex(snapshot, encoder_key, selected_ids)
        neighbours = index.find_nearest(vector, options.n)
    unembedded_count = snapshot.query_cached("SELECT count(*) FROM _present").item() - index.sample_count
    return SearchResult(encoder_key, _build_matches(snapshot, neighbours, options.label_set), unembedded_count)


def _build_matches(snapshot: Snapshot, neighbours: pl.DataFrame, label_set: str) -> list[Match]:
    query = "SELECT sample_id, label FROM _class_labels WHERE label_set = ?"
    labels = look_up_rows(snapshot, query, neighbours["sample_id"], label_set)
    rows = neighbours.join(labels, on="sample_id", how="left", maintain_order="left")
    return [Match(*row) for row in rows.iter_rows()]


def _find_sample_embedding_key(lake_snapshot: Snapshot, sample_id: str) -> tuple[str, str]:
    """Return the encoder key and content hash of a sample in any data set."""
    try:
        return get_embedding_key(lake_snapshot, sample_id)
    except SiftlakeError:
        if lake_snapshot.query_value("SELECT count(*) FROM _present WHERE id = ?", sample_id):
            raise
    if lake_snapshot.query_value("SELECT count(*) FROM _all_objects WHERE object_id = ?", sample_id):
        raise SiftlakeError(f"{sample_id!r} is an object's id. Pass --objects to search the objects.")
    raise SiftlakeError(f"{sample_id!r} is neither an image file nor a sample's id. Check the path.")
