"""Access control for every request to the dashboard, including Streamlit's own."""

import base64
import secrets
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The page cannot load from another origin, and no other site can frame it.
CONTENT_SECURITY_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
SECURITY_HEADERS = [
    (b"content-security-policy", CONTENT_SECURITY_POLICY),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
]
MISSING_TOKEN_MESSAGE = "Open the address that `siftlake ui` printed, with its token. The token changes at every start."


class AuthenticationMiddleware:
    """ASGI middleware that requires `password` by HTTP Basic with any user name or, if there is no password, `token`
    as a query parameter or a bearer token. It then sets a session cookie, which WebSockets and images need.

    Without a password, only loopback host names are served, which prevents DNS rebinding.
    """

    def __init__(self, app: ASGIApp, password: str | None, token: str) -> None:
        self._app = app
        self._password = password
        self._token = token
        # Cookies are not scoped by port, so each server on a host needs a cookie name of its own.
        self._cookie_name = f"siftlake-{secrets.token_hex(4)}"
        self._session_id = secrets.token_urlsafe()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = f"{self._cookie_name}={self._session_id}; HttpOnly; SameSite=Strict; Path=/".encode()
                message["headers"] = [*message["headers"], *SECURITY_HEADERS, (b"set-cookie", cookie)]
            await send(message)

        if scope["type"] == "lifespan" or not (error_response := self._check_request(HTTPConnection(scope))):
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "http":
            await error_response(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    def _check_request(self, request: HTTPConnection) -> PlainTextResponse | None:
        """Return the error response for a request that is not allowed, or None."""
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if not (self._password or _is_loopback_host(host)):
            return PlainTextResponse("Open this at 127.0.0.1, or set SIFTLAKE_PASSWORD.", 403)
        if self._is_authenticated(request):
            return None
        if not self._password:
            return PlainTextResponse(MISSING_TOKEN_MESSAGE, 401, {"www-authenticate": 'Bearer realm="Siftlake"'})
        return PlainTextResponse(
            "A password is needed.", 401, {"www-authenticate": 'Basic realm="Siftlake", charset="UTF-8"'}
        )

    def _is_authenticated(self, request: HTTPConnection) -> bool:
        authorization = request.headers.get("authorization", "")
        credentials = [(request.cookies.get(self._cookie_name, "").encode(), self._session_id)]
        if self._password:
            with suppress(ValueError):
                password = base64.b64decode(authorization.removeprefix("Basic ")).partition(b":")[2]
                credentials.append((password, self._password))
        else:
            tokens = request.query_params.get("token", ""), authorization.removeprefix("Bearer ")
            credentials += [(token.encode(), self._token) for token in tokens]
        return any(secrets.compare_digest(actual, expected.encode()) for actual, expected in credentials)


def _is_loopback_host(host: str) -> bool:
    with suppress(ValueError):
        hostname = urlsplit(f"//{host}").hostname
        return hostname == "localhost" or ip_address(hostname or "").is_loopback
    return False
