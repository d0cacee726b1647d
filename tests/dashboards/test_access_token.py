"""Without a password, every route needs the token in the address that `ui` prints."""

from http.cookies import SimpleCookie
from pathlib import Path

from tests.dashboards.test_server import WEBSOCKET_HEADERS, build_label_request, send_request
from tests.support.basics import get_labels_by_path, query_value
from tests.support.browser import serve_dashboard


def test_every_route_needs_the_token_of_its_own_server(small_lake, tmp_path):
    content_hash = query_value(small_lake, "SELECT min(content_hash) FROM samples")
    paths = ["/", "/explore", "/_stcore/health", "/lake/static/dom.js"]
    paths += [f"/lake/{route}?hash={content_hash}" for route in ("image", "thumbnail")]
    sample_id = query_value(small_lake, "SELECT id FROM samples WHERE path = 'red/000.png'")
    with serve_dashboard(small_lake) as url, serve_dashboard(tmp_path / "other") as other_url:
        (origin, token), (other_origin, other_token) = url.split("/?token="), other_url.split("/?token=")
        assert len(token) >= 32
        for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {other_token}"}):
            for path in (*paths, "/lake/mask", "/media/a.csv", "/?token=", "/?token=%C3%A9", f"/?token={token[:-1]}"):
                response = send_request(origin, path, **headers)
                assert (response.status, response.getheader("set-cookie")) == (401, None)
            assert send_request(origin, "/lake/write", build_label_request(sample_id), **headers).status == 401
            assert send_request(origin, "/_stcore/stream", **WEBSOCKET_HEADERS, **headers).status == 403
        assert get_labels_by_path(small_lake) == {}

        cookie_jar = SimpleCookie(send_request(other_origin, f"/?token={other_token}").getheader("set-cookie"))
        assert send_request(origin, "/", Cookie=format_cookies(cookie_jar)).status == 401
        cookie_jar.load(send_request(origin, f"/?token={token}").getheader("set-cookie"))
        cookies = format_cookies(cookie_jar)  # a browser sends both to either port
        assert [send_request(origin, path, Cookie=cookies).status for path in paths] == [200] * len(paths)
        assert send_request(other_origin, "/", Cookie=cookies).status == 200
        assert send_request(origin, "/_stcore/stream", Cookie=cookies, **WEBSOCKET_HEADERS).status == 101
        assert send_request(origin, "/lake/write", build_label_request(sample_id), Cookie=cookies).status == 200
        files = filter(Path.is_file, small_lake.rglob("*"))
        assert not any(token.encode() in file.read_bytes() for file in files)
    assert get_labels_by_path(small_lake) == {"red/000.png": "a"}


def format_cookies(cookie_jar):
    return "; ".join(f"{name}={cookie.value}" for name, cookie in cookie_jar.items())
