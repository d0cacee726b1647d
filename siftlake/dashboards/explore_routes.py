"""HTTP routes of the Explore page and of every gallery. Each takes `dataset` and `label_set`, and a JSON body."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import msgspec
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from siftlake.dashboards.background_jobs import start_job_once
from siftlake.dashboards.component_data import load_class_colours
from siftlake.dashboards.deletion import DeletionRequest, delete_samples
from siftlake.dashboards.routes import create_endpoint, open_current_view
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView, SamplePreview, build_id_filter
from siftlake.dashboards.services.id_lists import store_id_list
from siftlake.dashboards.services.map_points import build_map_points
from siftlake.dashboards.services.object_table import count_unembedded, list_inherited_columns
from siftlake.dashboards.services.sample_query import SampleQuery, run_query
from siftlake.dashboards.services.search import UnpreparedSearchError, search_by_image

PAGE_SIZE = 96
INITIAL_ID_COUNT = 20 * PAGE_SIZE  # the other ids of a result are requested only when they are needed
MODEL_FACETS = ("outcome", "outcome_b", "cause", "error_change", "errors", "causes")  # shown if the table has them


class ResultRequest(msgspec.Struct, forbid_unknown_fields=True):
    query: SampleQuery
    facets: list[str] | None = None  # the columns to count; by default the most useful ones
    colour: str = ""  # the column that colours the map


class PreviewRequest(msgspec.Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], msgspec.Meta(max_length=PAGE_SIZE)]
    query: SampleQuery | None = None  # the query that selected them; without one, they are samples


class ExportRequest(msgspec.Struct, forbid_unknown_fields=True):
    samples: Annotated[list[str], msgspec.Meta(min_length=1)]
    format: str
    output_directory: Annotated[str, msgspec.Meta(min_length=1)]


def create_explore_routes(reader: CachedReader) -> list[BaseRoute]:
    handlers: dict[str, tuple[Callable[[DatasetView, Any], object], type]] = {
        "result": (load_result, ResultRequest),
        "ids": (_list_result_ids, ResultRequest),
        "map": (_load_map, ResultRequest),
        "previews": (_load_previews, PreviewRequest),
        "id-list": (lambda view, sample_ids: store_id_list(view.reader.lake, sample_ids), list[str]),
        "sample-search": (partial(_search_by_image, objects=False), bytes),
        "object-search": (partial(_search_by_image, objects=True), bytes),
        "delete": (delete_samples, DeletionRequest),
        "export": (_start_export, ExportRequest),
    }
    return [_create_route(reader, name, *handler) for name, handler in handlers.items()]


def _create_route(
    reader: CachedReader, name: str, handler: Callable[[DatasetView, Any], object], body_type: type
) -> BaseRoute:
    def handle_request(reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
        view = open_current_view(reader, parameters["dataset"], parameters["label_set"])
        request: Any = body if body_type is bytes else msgspec.json.decode(body, type=body_type)
        return Response(msgspec.json.encode(handler(view, request)), media_type="application/json")

    return Route(f"/lake/explore/{name}", create_endpoint(reader, handle_request), methods=["POST"])


def load_result(view: DatasetView, request: ResultRequest) -> dict[str, Any]:
    """Return the size of the query's result, its first ids and previews, and the facets."""
    try:
        result = run_query(view, request.query)
    except UnpreparedSearchError as error:
        return {"preparation": str(error)}
    table, columns = result.table, result.list_columns()
    ids = result.ids.head(INITIAL_ID_COUNT).to_list()
    facet_columns = request.facets
    if facet_columns is None:
        default_columns = (*MODEL_FACETS, *result.unit.default_facets)
        facet_columns = [name for name in default_columns if name in columns and table[name].count()]
    facet_columns = [name for name in ("similarity", *facet_columns, *request.query.filters) if name in columns]
    return {
        "version": view.version,
        "total": len(table),
        "count": len(result.ids),
        "ids": ids,
        "previews": _load_previews(view, PreviewRequest(ids[:PAGE_SIZE], request.query)),
        "unembedded": count_unembedded(view) if request.query.unit == "object" else None,
        "reference_path": next(iter(table["path"].filter(table["id"] == request.query.similar_to)), None),
        "columns": columns,
        "plain_columns": result.unit.load_table(view).columns,  # those that do not come from a model or a search
        "shared_columns": list_inherited_columns(view),  # those of both samples and objects
        "facets": {name: result.compute_facet(name) for name in dict.fromkeys(facet_columns)},
    }


def _list_result_ids(view: DatasetView, request: ResultRequest) -> list[str]:
    return run_query(view, request.query).ids.to_list()


def _load_map(view: DatasetView, request: ResultRequest) -> object:
    return build_map_points(view, run_query(view, request.query), request.colour, load_class_colours(view))


def _load_previews(view: DatasetView, request: PreviewRequest) -> list[SamplePreview]:
    """Return the previews, each with the `sort_value` by which the query orders it."""
    query = request.query
    if not query:
        return view.load_previews(request.ids)
    result = run_query(view, query)
    table = result.table
    previews = result.unit.load_previews(view, table, result.models, request.ids)
    if not (query.sort or query.text or query.similar_to):
        return previews
    rows = table.select("id", value=table[query.sort or "similarity"]).filter(table["id"].is_in(request.ids))
    values = dict(rows.iter_rows())
    return [preview | {"sort_value": values.get(preview["id"])} for preview in previews]


def _search_by_image(view: DatasetView, image_data: bytes, objects: bool) -> str:
    return store_id_list(view.reader.lake, search_by_image(view, image_data, objects)["id"].to_list())


def _start_export(view: DatasetView, request: ExportRequest) -> None:
    options = {"folder": request.output_directory, "format": request.format, "where": build_id_filter(request.samples)}
    start_job_once(view.reader.lake, "export", **options, **view.get_job_options("export"))
