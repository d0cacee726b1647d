"""The routes of the editor's SAM 2 tools. They store nothing, and load PyTorch and the model on their first use."""

import threading
from functools import partial
from typing import TYPE_CHECKING

from cachetools import cached
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from siftlake.dashboards.routes import create_endpoint, encode_json, open_current_view
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.errors import SiftlakeError

if TYPE_CHECKING:
    from siftlake.dashboards.services.assistance import Assistant


def create_assist_routes(reader: CachedReader, checkpoint: str, device: str) -> list[BaseRoute]:
    @cached({}, condition=threading.Condition())  # a failure is not cached, so the next use tries again
    def load_assistant() -> "Assistant":
        from siftlake.dashboards.services.assistance import Assistant

        try:
            return Assistant(reader, checkpoint, device)
        except SiftlakeError as error:
            raise SiftlakeError(f"Only the manual tools are available. {error}") from error

    def handle_request(action: str, reader: CachedReader, parameters: dict[str, str], body: bytes) -> Response:
        from siftlake.dashboards.services import assisted_editing

        assistant, view = load_assistant(), open_current_view(reader, parameters["dataset"], parameters["label_set"])
        task = parameters["task"]
        if action == "prepare":
            assisted_editing.prepare_queue(assistant, view, task, parameters["annotator"], body)
            return encode_json(None)
        respond = assisted_editing.outline_object if action == "outline" else assisted_editing.find_similar
        return encode_json(respond(assistant, view, task, body))

    return [
        Route(f"/lake/assist/{action}", create_endpoint(reader, partial(handle_request, action)), methods=["POST"])
        for action in ("prepare", "outline", "similar")
    ]
