"""`ui`: serve the dashboard."""

import os
import secrets
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

from siftlake.commands.definition import define_command
from siftlake.commands.maintenance import UiOptions
from siftlake.devices import check_device_name
from siftlake.errors import SiftlakeError
from siftlake.lake.store import Lake, LakeLike
from siftlake.progress import ignore_progress

PASSWORD_VARIABLE = "SIFTLAKE_PASSWORD"
MIN_PASSWORD_LENGTH = 12
TOKEN_BYTES = 24


@dataclass(frozen=True)
class UiResult:
    """The result of `ui`, once the server has stopped."""

    url: str  # the dashboard's address, without the token


@define_command(UiOptions)
def ui(lake: LakeLike, options: UiOptions) -> UiResult:
    """Serve the dashboard until the process is interrupted. A non-loopback `host` requires SIFTLAKE_PASSWORD.

    Without a password, every request needs a random token, which exists only in this process's memory. The URL with
    the token is passed to `progress`, or printed on standard error if no callback is given.
    """
    check_device_name(options.device)
    lake = Lake.open(lake, allow_missing=True)
    password = os.environ.get(PASSWORD_VARIABLE)
    listener = _create_listener(options.host, options.port, password)

    import streamlit
    import uvicorn

    from siftlake.dashboards import app, assist_routes, deletion, explore_routes, routes
    from siftlake.dashboards.authentication import AuthenticationMiddleware
    from siftlake.dashboards.services.cached_reader import CachedReader

    reader = CachedReader(lake)

    def run_script() -> None:
        app.render_app(reader)

    token = secrets.token_hex(TOKEN_BYTES)
    lake_routes = [
        *routes.create_routes(reader),
        *explore_routes.create_explore_routes(reader),
        *assist_routes.create_assist_routes(reader, str(options.checkpoint), options.device),
        app.OVERVIEW_REDIRECT,
    ]
    streamlit_app = streamlit.App(run_script, routes=lake_routes)  # configured by .streamlit/config.toml
    asgi_app = AuthenticationMiddleware(streamlit_app, password, token)
    threading.Thread(target=deletion.watch_deletions, args=[reader], daemon=True).start()
    threading.Thread(target=app.warm_cache, args=[reader], daemon=True).start()
    url_host = f"[{options.host}]" if ":" in options.host else options.host
    url = f"http://{url_host}:{listener.getsockname()[1]}"
    query_string = "" if password else f"?token={token}"
    message = f"Ctrl-C stops the dashboard, which is at {url}/{query_string}"
    with listener, suppress(KeyboardInterrupt):
        if options.progress is ignore_progress:
            print(message, file=sys.stderr, flush=True)
        else:
            options.progress(message, 0, 0)
        uvicorn.Server(uvicorn.Config(asgi_app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])
    return UiResult(url)


def _create_listener(host: str, port: int, password: str | None) -> socket.socket:
    """Return a listening socket. Raise SiftlakeError if `password` is too short, or missing for a public `host`."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        uses_password = password or not ip_address(address[0]).is_loopback
        if uses_password and len(password or "") < MIN_PASSWORD_LENGTH:
            raise SiftlakeError(
                f"To serve on {host}, set {PASSWORD_VARIABLE} to at least {MIN_PASSWORD_LENGTH} characters: "
                "anyone with access can change the lake, and read and write files with your permissions."
            )
        return socket.create_server(address, family=family)
    except OSError as error:
        raise SiftlakeError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Pass another --port or --host."
        ) from error
