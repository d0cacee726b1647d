"""HTTP routes that the JavaScript components call directly, since a Streamlit rerun per key press is too slow."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from siftlake.dashboards.component_data import load_class_data
from siftlake.dashboards.editor_routes import EDITOR_HANDLERS
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.crops import CropRequest, encode_crop
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.grid_batches import reserve_grid
from siftlake.dashboards.services.issue_review import load_review_page
from siftlake.dashboards.services.labelling_queue import load_initial_mask
from siftlake.dashboards.writes.log import apply_write
from siftlake.dashboards.writes.schema import WriteRequest
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.media.image import read_format_and_orientation
from siftlake.media.portable import make_portable

STATIC_DIRECTORY = Path(__file__).parent / "static"
IMMUTABLE_HEADERS = {"cache-control": "private, max-age=31536000, immutable"}  # for URLs that hold a content hash
MAX_REQUEST_BYTES = 64 * 2**20
CLASS_ACTIONS = ("add_class", "edit_class", "rename_class", "undo")

type Handler = Callable[[CachedReader, dict[str, str], bytes], Response]  # (reader, query parameters, request body)


def create_routes(reader: CachedReader) -> list[BaseRoute]:
    return [
        Route("/lake/thumbnail", create_endpoint(reader, _get_thumbnail)),
        Route("/lake/image", create_endpoint(reader, _get_image)),
        Route("/lake/crop", create_endpoint(reader, _get_crop)),
        Route("/lake/mask", create_endpoint(reader, _get_mask)),
        Route("/lake/issues", create_endpoint(reader, _get_issues)),
        Route("/lake/grid", create_endpoint(reader, _post_grid), methods=["POST"]),
        Route("/lake/write", create_endpoint(reader, _post_write), methods=["POST"]),
        *(Route(path, create_endpoint(reader, handler)) for path, handler in EDITOR_HANDLERS.items()),
        Mount("/lake/static", StaticFiles(directory=STATIC_DIRECTORY)),
    ]


def create_endpoint(reader: CachedReader, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    """Return an endpoint that runs `handler` in a thread, and reports its expected errors as JSON."""

    async def handle_request(request: Request) -> Response:
        try:
            if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
                raise SiftlakeError(f"A request body is limited to {MAX_REQUEST_BYTES >> 20} MiB.")
            return await run_in_threadpool(handler, reader, dict(request.query_params), await request.body())
        except KeyError as error:
            return JSONResponse({"error": f"Not found: {error}."}, 404)
        except (SiftlakeError, msgspec.DecodeError) as error:
            return JSONResponse({"error": str(error)}, 400)
        except asyncio.CancelledError:  # by the server's shutdown, which would otherwise log a traceback
            return JSONResponse({"error": "The server has stopped."}, 503)

    return handle_request


def open_current_view(reader: CachedReader, dataset: str, label_set: str) -> DatasetView:
    reader.refresh()
    return DatasetView(reader, dataset, label_set)


def _get_thumbnail(reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
    content_hash = parameters["hash"]
    jpeg = reader.load_thumbnails([content_hash])[content_hash]
    return Response(jpeg, media_type="image/jpeg", headers=IMMUTABLE_HEADERS)


def _get_image(reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
    """Return the first readable original with the requested hash, in a format that browsers display."""

    def create_response(original: bytes) -> Response:
        data, _ = make_portable(original, for_browser=True)
        return Response(data, media_type=Image.MIME[read_format_and_orientation(data)[0]], headers=IMMUTABLE_HEADERS)

    try:
        return reader.decode_original(parameters["hash"], create_response)
    except InvalidImageError as error:
        raise SiftlakeError(f"The original cannot be shown: {error}.") from error


def _get_crop(reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
    jpeg, is_from_original = encode_crop(reader, msgspec.convert(parameters, CropRequest, strict=False))
    return Response(jpeg, media_type="image/jpeg", headers=IMMUTABLE_HEADERS if is_from_original else None)


def _get_mask(reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
    view = open_current_view(reader, parameters["dataset"], parameters["label_set"])
    return encode_json(load_initial_mask(view, parameters["sample"]))


def _get_issues(reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
    view = open_current_view(reader, parameters["dataset"], parameters["label_set"])
    count = msgspec.convert(parameters["count"], int, strict=False)
    return encode_json(load_review_page(view, parameters["kind"], count))


def _post_grid(reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
    view = open_current_view(reader, parameters["dataset"], parameters["label_set"])
    return encode_json(reserve_grid(view, parameters["annotator"]))


def _post_write(reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
    """Return the WriteResult, with the current `classes` if the action may have changed their keys or colours."""
    request = msgspec.json.decode(body, type=WriteRequest)
    response = msgspec.structs.asdict(apply_write(reader, request))
    if request.action in CLASS_ACTIONS:
        response["classes"] = load_class_data(open_current_view(reader, request.dataset, request.label_set))
    return encode_json(response)


def encode_json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
