"""An in-memory S3 server on loopback, with the behaviours of Amazon S3 that SeaweedFS lacks, and injected faults."""

import hashlib
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

REGION = "eu-north-1"


class StubS3Server(ThreadingHTTPServer):
    """One bucket in REGION. `faults` maps a method and a key's suffix to the faults of its next requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}
        self.archived_keys = set()
        self.faults = {}
        self.signing_regions = []
        self.mutex = threading.Lock()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "stub-access-key",
            "AWS_SECRET_ACCESS_KEY": "stub-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def pop_fault(self, method, key):
        queues = (queue for (name, suffix), queue in self.faults.items() if name == method and key.endswith(suffix))
        return next((queue.pop(0) for queue in queues if queue), None)


def _compute_etag(content):
    return f'"{hashlib.sha256(content).hexdigest()[:32]}"'


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle_request(self):
        url = urlsplit(self.path)
        key = unquote(url.path[1:].partition("/")[2])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        region = self.headers["Authorization"].split("/")[2]
        with self.server.mutex:
            self.server.signing_regions.append(region)
            if region != REGION:
                self.send_s3_error(400, "AuthorizationHeaderMalformed", f"<Region>{REGION}</Region>")
            elif self.command == "PUT":
                self.put_object(key, body)
            elif self.command == "DELETE":
                self.server.objects.pop(key, None)
                self.send_content(200)
            elif key:
                self.get_object(key)
            else:
                self.list_objects(dict(parse_qsl(url.query)))

    do_GET = do_HEAD = do_PUT = do_DELETE = handle_request

    def put_object(self, key, body):
        fault = self.server.pop_fault("PUT", key)
        etag = _compute_etag(self.server.objects[key]) if key in self.server.objects else None
        if fault == "conflict":
            self.send_s3_error(409, "ConditionalRequestConflict")
        elif ("If-None-Match" in self.headers and etag) or self.headers.get("If-Match", etag) != etag:
            self.send_s3_error(412, "PreconditionFailed")
        else:
            self.server.objects[key] = body
            if fault == "lost_response":
                self.close_connection = True
            else:
                self.send_content(200, headers={"ETag": _compute_etag(body)})

    def get_object(self, key):
        if key not in self.server.objects:
            return self.send_s3_error(404, "NoSuchKey")
        is_archived = key in self.server.archived_keys
        if is_archived and self.command == "GET":
            return self.send_s3_error(403, "InvalidObjectState")
        content = self.server.objects[key]
        headers = {"ETag": _compute_etag(content), "Last-Modified": formatdate(usegmt=True)}
        headers["x-amz-storage-class"] = "GLACIER" if is_archived else "STANDARD"
        if byte_range := self.headers.get("Range"):
            first, last = byte_range.removeprefix("bytes=").split("-")
            indices = range(len(content))[
                slice(int(first), int(last or len(content)) + 1) if first else slice(-int(last), None)
            ]
            headers["Content-Range"] = f"bytes {indices[0]}-{indices[-1]}/{len(content)}"
            content = content[indices[0] : indices[-1] + 1]
        is_truncated = self.server.pop_fault(self.command, key) == "truncated"
        return self.send_content(206 if byte_range else 200, content, headers, is_truncated)

    def list_objects(self, query):
        entries = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size><ETag>{_compute_etag(content)}</ETag>"
            "<LastModified>2025-01-01T00:00:00.000Z</LastModified></Contents>"
            for key, content in sorted(self.server.objects.items())
            if key.startswith(query.get("prefix", "")) and key > query.get("start-after", "")
        )
        self.send_content(200, f"<ListBucketResult>{entries}</ListBucketResult>".encode())

    def send_s3_error(self, status, code, details=""):
        self.send_content(status, f"<Error><Code>{code}</Code>{details}</Error>".encode())

    def send_content(self, status, content=b"", headers=None, is_truncated=False):
        self.send_response(status)
        for name, value in {"x-amz-bucket-region": REGION, "Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if is_truncated else content)
        self.close_connection = is_truncated
