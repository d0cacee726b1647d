"""Objects on S3-compatible storage. The endpoint and credentials come from the standard AWS configuration.

A missing object raises FileNotFoundError, and an archived one ArchivedObjectError. Every other failure raises a
StorageError that is no OSError, so that an unreachable server is never mistaken for an invalid file.
"""

import hashlib
import io
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

from siftlake.cache_files import get_cache_directory, write_atomically
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.parallel import map_in_threads

MAX_ATTEMPTS = 4
CONCURRENT_DELETIONS = 8
READ_AHEAD_BYTES = 8 * 2**20
FIRST_RETRY_DELAY_SECONDS = 0.1
TRANSIENT_STATUSES = (HTTPStatus.INTERNAL_SERVER_ERROR, HTTPStatus.SERVICE_UNAVAILABLE)
ARCHIVE_STORAGE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
REGIONAL_ENDPOINT_PATTERN = re.compile(r"https://s3([.-][\w-]+)?\.amazonaws\.com")


class StorageError(SiftlakeError):
    """A request failed. `status` is the HTTP status code, if the server responded."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ArchivedObjectError(StorageError, OSError):
    """An object is in archive storage. As an OSError, it makes an unreadable source file a reject."""

    def __init__(self, url: str) -> None:
        self.strerror = "it is in S3 archive storage; restore it, and run the same command again"
        self.url = url
        self.status = HTTPStatus.FORBIDDEN

    def __str__(self) -> str:
        return f"Could not read {self.url}: {self.strerror}."


class ObjectInfo(NamedTuple):
    url: str
    size: int  # in bytes
    version: int  # a hash of the ETag, which changes with the content


class _Connection(NamedTuple):
    session: Any
    client: Any
    bucket_regions: dict[str, str]  # a cache


def is_url(location: object) -> bool:
    """Return whether `location` is a string with a URL scheme. A Windows drive letter is not a scheme."""
    return isinstance(location, str) and bool(re.match(r"\w\w+://", location))


def validate_url(url: str) -> str:
    """Return the S3 `url` without a trailing slash. The error omits an invalid URL, which may contain credentials."""
    if not re.fullmatch(r"s3://[\w.-]+(/.*)?", url, re.DOTALL):
        raise SiftlakeError(
            "An address must look like s3://bucket/prefix. Configure credentials as for the AWS CLI, and set "
            "AWS_ENDPOINT_URL for a server other than Amazon's."
        )
    return url.rstrip("/")


def call_api(method: str, url: str, **parameters: Any) -> Any:
    """Call the boto3 client's `method` on the object at `url`, and return the response."""
    bucket, key = _split_url(url)
    with _translate_errors(url):
        return getattr(_get_connection().client, method)(Bucket=bucket, Key=key, **parameters)


def list_objects(prefix: str, page_size: int = 1000) -> Iterator[ObjectInfo]:
    """Yield the objects whose URL starts with `prefix`, except directory markers. Pages are requested lazily."""
    bucket, key_prefix = _split_url(prefix)
    with _translate_errors(prefix):
        paginator = _get_connection().client.get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=bucket, Prefix=key_prefix, PaginationConfig={"PageSize": page_size}):
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    yield ObjectInfo(f"s3://{bucket}/{entry['Key']}", entry["Size"], _hash_etag(entry["ETag"]))


def get_object_info(url: str) -> ObjectInfo | None:
    """Return the size and version of the object at `url`, or None if there is none."""
    if url.count("/") <= 2:  # a bucket
        return None
    try:
        response = call_api("head_object", url)
    except FileNotFoundError:
        return None
    return ObjectInfo(url, response["ContentLength"], _hash_etag(response["ETag"]))


def is_directory(url: str) -> bool:
    """Return whether there is any object under `url`."""
    return any(list_objects(f"{url}/", page_size=10))


def fetch_object[T](url: str, consume: Callable[[Any], T], **parameters: Any) -> T:
    """Return `consume(response)` for a GET request, which is repeated if its body breaks off.

    botocore retries a request only until it has the response's headers.
    """
    from botocore.exceptions import HTTPClientError, IncompleteReadError
    from urllib3.exceptions import HTTPError

    attempt = 1
    with _translate_errors(url):
        while True:
            response = call_api("get_object", url, **parameters)
            try:
                with closing(response["Body"]):
                    return consume(response)
            except (HTTPClientError, IncompleteReadError, HTTPError):
                if attempt == MAX_ATTEMPTS:
                    raise
            _wait_before_retry(attempt)
            attempt += 1


def read_object(url: str, max_bytes: float = math.inf) -> bytes | None:
    """Return the content of the object at `url`, or None if it is larger than `max_bytes`."""
    return fetch_object(
        url, lambda response: bytes(response["Body"].read()) if response["ContentLength"] <= max_bytes else None
    )


def write_object(url: str, data: bytes, **condition: str) -> str | None:
    """Write `data` to `url` and return its ETag, or None if the `IfMatch` or `IfNoneMatch` `condition` fails.

    A 409 response says only that another write was in progress, so the request is repeated.
    """
    attempt = 1
    while True:
        try:
            return str(call_api("put_object", url, Body=data, **condition)["ETag"])
        except (StorageError, FileNotFoundError) as error:
            status = error.status if isinstance(error, StorageError) else HTTPStatus.NOT_FOUND
            if condition and status in (HTTPStatus.NOT_FOUND, HTTPStatus.PRECONDITION_FAILED):
                return None
            if status != HTTPStatus.CONFLICT or attempt == MAX_ATTEMPTS:
                raise
        _wait_before_retry(attempt)
        attempt += 1


def upload_object(url: str, stream: BinaryIO) -> None:
    """Upload `stream` to `url`, in several parts if it is large."""
    with _translate_errors(url):
        _get_connection().client.upload_fileobj(stream, *_split_url(url))


def delete_noncurrent_versions(prefix: str) -> None:
    """Delete the noncurrent versions and the delete markers of the objects whose URL starts with `prefix`."""
    bucket, key_prefix = _split_url(prefix)
    with _translate_errors(prefix):
        pages = (
            _get_connection().client.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=key_prefix)
        )
        versions: list[Any] = []
        markers: list[Any] = []
        for page in pages:
            versions += [version for version in page.get("Versions", ()) if not version["IsLatest"]]
            markers += page.get("DeleteMarkers", ())

    def delete_version(entry: Any) -> None:
        call_api("delete_object", f"s3://{bucket}/{entry['Key']}", VersionId=entry["VersionId"])

    for entries in (versions, markers):  # deleting a marker first would make the version below it current again
        list(map_in_threads(delete_version, entries, max_threads=CONCURRENT_DELETIONS))


def open_object(url: str, buffer_size: int = READ_AHEAD_BYTES) -> BinaryIO:
    """Return a seekable file that reads the object at `url` with range requests of `buffer_size` bytes."""
    return io.BufferedReader(_RangeReader(url), buffer_size)


def get_mirror_path(url: str) -> Path:
    """Return the path of this machine's cached copy of the object or directory at `url`."""
    path_parts = url.split("/")[2:]
    if {"", ".", ".."} & set(path_parts):
        raise SiftlakeError(f"{url} cannot be mapped to a local path. Rename it.")
    endpoint_hash = hashlib.sha256(_get_connection().client.meta.endpoint_url.encode()).hexdigest()[:8]
    root = get_cache_directory() / f"s3-{endpoint_hash}"
    root.mkdir(0o700, parents=True, exist_ok=True)
    return root.joinpath(*path_parts)


def download_object(url: str) -> Path:
    """Download the object at `url` to its mirror path, and return that path."""
    path = get_mirror_path(url)

    def write_body(response: Any) -> None:
        with write_atomically(path) as file:
            shutil.copyfileobj(response["Body"], file, 2**20)

    fetch_object(url, write_body)
    return path


def sync_object(info: ObjectInfo) -> Path:
    """Return the mirror path of an object, downloading it unless the copy has the same size and version."""
    modification_time = info.version % 2**30  # the copy's version is stored as its modification time
    with suppress(OSError):
        path = get_mirror_path(info.url)
        stat = path.stat()
        if stat.st_size == info.size and stat.st_mtime_ns // 10**9 == modification_time:
            return path
    path = download_object(info.url)
    os.utime(path, (modification_time, modification_time))
    return path


def escape_url(url: str) -> str:
    """Percent-encode the key in `url` for deltalake, which parses a URL where boto3 takes the key literally."""
    bucket, key = _split_url(url)
    return f"s3://{bucket}/{quote(key)}"


def get_delta_options(url: str) -> dict[str, str]:
    """Return deltalake's `storage_options` for the bucket of `url`, with boto3's endpoint and credentials."""
    with _translate_errors(url):
        session, client, _ = _get_connection()
        region = _find_bucket_region(_split_url(url)[0])
        credentials = session.get_credentials().get_frozen_credentials()
    endpoint = client.meta.endpoint_url
    options = {
        "AWS_ACCESS_KEY_ID": credentials.access_key,
        "AWS_SECRET_ACCESS_KEY": credentials.secret_key,
        "AWS_SESSION_TOKEN": credentials.token,
        "AWS_REGION": region,
        "AWS_ENDPOINT_URL": None if REGIONAL_ENDPOINT_PATTERN.fullmatch(endpoint) else endpoint,
        "AWS_ALLOW_HTTP": str(endpoint.startswith("http://")).lower(),
        "AWS_S3_ALLOW_UNSAFE_RENAME": "false",
        "conditional_put": "etag",
        "max_retries": str(MAX_ATTEMPTS),
    }
    return {name: value for name, value in options.items() if value}


def _find_bucket_region(bucket: str) -> str:
    """deltalake does not follow a redirect to another region. S3 names the region even if it denies the request."""
    from botocore.exceptions import ClientError

    _, client, regions = _get_connection()
    if bucket not in regions:
        try:
            response = client.head_bucket(Bucket=bucket)
        except ClientError as error:
            response = error.response
            if response["ResponseMetadata"]["HTTPStatusCode"] in TRANSIENT_STATUSES:
                raise
        regions[bucket] = (
            response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or client.meta.region_name
        )
    return regions[bucket]


def redact_credentials(text: str) -> str:
    """Remove the credentials from `text`. Servers quote requests in errors, and jobs store errors in the lake."""
    with suppress(Exception):
        credentials = _get_connection().session.get_credentials().get_frozen_credentials()
        for secret in filter(None, (credentials.access_key, credentials.secret_key, credentials.token)):
            text = text.replace(secret, "...")
    return text


class _RangeReader(io.RawIOBase):
    """Reads an object with HTTP range requests, which fail if the object changes after it is opened."""

    def __init__(self, url: str) -> None:
        response = call_api("head_object", url)
        is_archived = response.get("StorageClass") in ARCHIVE_STORAGE_CLASSES or "ArchiveStatus" in response
        if is_archived and 'ongoing-request="false"' not in response.get("Restore", ""):
            raise ArchivedObjectError(url)
        self._url = url
        self._size: int = response["ContentLength"]
        self._etag = response["ETag"]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        byte_count = min(len(buffer), self._size - self._position)
        if byte_count <= 0:
            return 0
        byte_range = f"bytes={self._position}-{self._position + byte_count - 1}"
        buffer[:byte_count] = fetch_object(
            self._url, lambda response: response["Body"].read(), Range=byte_range, IfMatch=self._etag
        )
        self._position += byte_count
        return byte_count


def _wait_before_retry(failed_attempt_count: int) -> None:
    time.sleep(FIRST_RETRY_DELAY_SECONDS * 2 ** (failed_attempt_count - 1))


def _split_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _hash_etag(etag: str) -> int:
    return int.from_bytes(hashlib.sha256(etag.encode()).digest()[:7])


def _get_connection() -> _Connection:
    """Return the shared connection. A new one is created after a fork, or when an AWS variable changes."""
    aws_variables = sorted((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    return _create_connection(os.getpid(), *aws_variables)


@lru_cache(maxsize=1)
def _create_connection(*cache_key: object) -> _Connection:
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=10,
        read_timeout=30,
        max_pool_connections=64,
        retries={"mode": "standard", "total_max_attempts": MAX_ATTEMPTS},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    session = boto3.Session(
        region_name=os.environ.get("AWS_REGION") or None
    )  # which the AWS CLI reads and boto3 does not
    return _Connection(session, session.client("s3", config=config), {})


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (BotoCoreError, ClientError, Boto3Error, HTTPError) as error:
        response = getattr(error, "response", None) or {}
        error_code = response.get("Error", {}).get("Code")
        if error_code in ("NoSuchKey", "404"):
            raise FileNotFoundError(url) from None
        if error_code == "InvalidObjectState":
            raise ArchivedObjectError(url) from None
        cause = redact_credentials(error_code or get_first_line(error))
        raise StorageError(
            f"Could not access {url}: {cause}. Check the address, the server and the credentials, and run the same "
            "command again.",
            response.get("ResponseMetadata", {}).get("HTTPStatusCode"),
        ) from None
