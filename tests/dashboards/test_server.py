import base64
import http.client
import json
import os
import socket
from urllib.parse import parse_qs, urlsplit

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.dashboards.background_jobs import list_jobs, list_running_jobs, start_job, stop_job
from siftlake.lake.store import Lake
from tests.support.basics import get_labels_by_path, query_value
from tests.support.browser import serve_dashboard, wait_until

WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "a" * 22 + "==",
}


def send_request(url, path, body=None, **headers):
    """Send a GET, or a POST if `body` is given, with the token of `url` if it has one."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    if tokens := parse_qs(urlsplit(url).query).get("token"):
        headers.setdefault("Authorization", f"Bearer {tokens[0]}")
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    return connection.getresponse()


def build_label_request(sample_id, **fields):
    return {
        "action": "annotate",
        "dataset": "photos",
        "label_set": "default",
        "annotator": "ann",
        "request_id": "1",
        "version": 1,
        "samples": [sample_id],
        "label": "a",
    } | fields


def test_cross_origin_and_invalid_requests_change_nothing(small_lake, photos):
    content_hash = query_value(small_lake, "SELECT content_hash FROM samples WHERE path = 'red/000.png'")
    sample_id = query_value(small_lake, "SELECT id FROM samples WHERE path = 'red/000.png'")
    with serve_dashboard(small_lake) as url:
        assert send_request(url, f"/lake/image?hash={content_hash}").read() == (photos / "red/000.png").read_bytes()
        (photos / "red/000.png").write_bytes(b"something else")
        assert "changed" in json.load(send_request(url, f"/lake/image?hash={content_hash}"))["error"]
        assert send_request(url, "/lake/thumbnail?hash=nope").status == 404
        assert send_request(url, "/_stcore/stream", **WEBSOCKET_HEADERS).status == 101
        for foreign_headers in (
            {"Host": "site.test"},
            {"Origin": "http://site.test"},
            {"Origin": "http://localhost:1"},
        ):
            assert send_request(url, "/lake/write", build_label_request(sample_id), **foreign_headers).status == 403
            assert send_request(url, "/_stcore/stream", **WEBSOCKET_HEADERS, **foreign_headers).status == 403
        huge_mask = {"width": 10**6, "height": 10**6, "runs": [0, 10**12], "classes": ["a"]}
        for invalid_fields in (
            {"action": "drop"},
            {"annotator": " "},
            {"samples": ["nope"]},
            {"dataset": "nope"},
            {"mask": huge_mask, "label": None},
            {"boxes": [{}], "label": None},
        ):
            assert send_request(url, "/lake/write", build_label_request(sample_id, **invalid_fields)).status == 400
        assert get_labels_by_path(small_lake) == {}
        assert send_request(url, "/lake/write", build_label_request(sample_id)).status == 200
    assert get_labels_by_path(small_lake) == {"red/000.png": "a"}


def test_a_password_guards_every_route(lake):
    def build_basic_header(password):
        return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()

    with serve_dashboard(lake, env=os.environ | {"SIFTLAKE_PASSWORD": "twelve or more: é"}) as url:
        for path in ("/", "/lake/static/dom.js", "/lake/thumbnail?hash=a", "/_stcore/health"):
            for invalid_header in ("", "Basic !", build_basic_header("twelve or more")):
                response = send_request(url, path, Authorization=invalid_header)
                assert (response.status, response.getheader("set-cookie")) == (401, None)
        assert send_request(url, "/_stcore/stream", **WEBSOCKET_HEADERS).status == 403
        cookie = send_request(
            url, "/lake/static/dom.js", Authorization=build_basic_header("twelve or more: é")
        ).getheader("set-cookie")
        assert send_request(url, "/_stcore/stream", Cookie=cookie.partition(";")[0], **WEBSOCKET_HEADERS).status == 101
    assert not lake.exists()


def test_ui_rejects_a_public_host_without_a_password_and_a_port_in_use(lake, monkeypatch):
    monkeypatch.delenv("SIFTLAKE_PASSWORD", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(SiftlakeError, match="SIFTLAKE_PASSWORD"):
            siftlake.ui(lake, host="0.0.0.0", port=listener.getsockname()[1])
        with pytest.raises(SiftlakeError, match="another --port"):
            siftlake.ui(lake, port=listener.getsockname()[1])


def test_background_jobs_finish_report_errors_stop_and_are_detected_as_killed(lake, photos):
    empty_lake = Lake.open(lake, allow_missing=True)
    start_job(empty_lake, "ingest", source=str(photos), dataset="never")
    stop_job(list_jobs(empty_lake)[0])
    start_job(empty_lake, "ingest", source=str(photos / "nope"))
    start_job(empty_lake, "ingest", source=str(photos))
    wait_until(lambda: not list_running_jobs(empty_lake))
    done, failed, stopped = list_jobs(empty_lake)
    assert (done.status, failed.status, stopped.status) == ("done", "failed", "stopped")
    assert "Ingested 12" in done.message
    assert "nope" in failed.message
    assert query_value(lake, "SELECT count(*) FROM samples") == 12
    (done.directory / "state.json").write_text('{"text": "Reading", "share": 0.5}')
    assert list_jobs(empty_lake)[0].status == "killed"
