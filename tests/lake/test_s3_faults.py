"""Regions, broken responses, archived objects and conflicts, against a stub S3 server on loopback."""

import pytest

import siftlake
from siftlake import SiftlakeError, s3
from siftlake.lake import s3_lock
from siftlake.progress import ignore_progress
from tests.support.basics import create_image, encode_image, query_rows, query_value
from tests.support.s3_stub import REGION, StubS3Server

CONTENT = bytes(range(256)) * 40


@pytest.fixture(scope="module")
def running_server():
    with StubS3Server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        patch.setattr(s3, "FIRST_RETRY_DELAY_SECONDS", 0)
        yield server
        server.shutdown()


@pytest.fixture
def server(running_server):
    running_server.faults.clear()
    running_server.objects.clear()
    return running_server


def test_a_lake_works_in_another_region_and_with_url_syntax_in_its_address(server, photos):
    prefix = "team #1/a%20b é+c"
    assert siftlake.ingest(f"s3://bucket/{prefix}", photos, labels="folders").added == 12
    assert query_value(f"s3://bucket/{prefix}", "SELECT count(*) FROM labels") == 12
    assert [key for key in server.objects if not key.startswith(f"{prefix}/")] == []


def test_aws_region_takes_precedence_over_the_default_region(server, monkeypatch):
    monkeypatch.setenv("AWS_REGION", REGION)
    server.signing_regions.clear()
    s3.write_object("s3://bucket/a", b"1")
    assert server.signing_regions == [REGION]


@pytest.mark.parametrize(
    "read",
    [s3.read_object, lambda url: s3.download_object(url).read_bytes(), lambda url: s3.open_object(url).read()],
)
def test_a_truncated_body_is_retried_up_to_the_attempt_limit(server, read):
    server.objects["a"] = CONTENT
    server.faults["GET", "a"] = ["truncated"] * (s3.MAX_ATTEMPTS - 1)
    assert read("s3://bucket/a") == CONTENT
    server.faults["GET", "a"] = ["truncated"] * s3.MAX_ATTEMPTS
    with pytest.raises(s3.StorageError, match="Could not access s3://bucket/a"):
        read("s3://bucket/a")


def test_archived_objects_are_rejects_until_they_are_restored(server, lake):
    for seed, name in enumerate(("a.png", "b.png", "no_suffix")):
        server.objects[f"set/{name}"] = encode_image(create_image(seed))
    server.objects |= {"set/clip.mp4": CONTENT, "set/a.txt": b"0 0.5 0.5 0.5 0.5"}
    server.archived_keys = server.objects.keys() - {"set/a.png"}
    assert siftlake.ingest(lake, "s3://bucket/set").added == 1
    rejects = query_rows(lake, "SELECT parse_filename(uri), contains(reason, 'restore it') FROM rejects ORDER BY 1")
    assert rejects == [("a.txt", True), ("b.png", True), ("clip.mp4", True)]
    server.archived_keys = {"set/clip.mp4"}
    result = siftlake.ingest(lake, "s3://bucket/set")
    assert (result.added, result.annotations.boxes, result.rejected) == (2, 1, 1)


@pytest.fixture
def lock(server, tmp_path):
    return s3_lock.S3Lock("s3://bucket/lock", tmp_path / "lock", "write")


@pytest.mark.parametrize("fault", ["conflict", "lost_response"])
def test_a_lock_survives_a_conflict_or_a_lost_response(server, lock, monkeypatch, fault):
    server.faults["PUT", "lock"] = [fault]
    with lock.acquire(ignore_progress, 0):
        monkeypatch.setattr(s3_lock.time, "monotonic", lambda clock=s3_lock.time.monotonic: clock() + 10)
        content = server.objects["lock"]
        server.faults["PUT", "lock"] = [fault]
        lock.check_ownership()
        assert server.objects["lock"] != content
        server.objects["lock"] += b"0"  # a renewal whose every response was lost
    assert server.objects["lock"] == s3_lock.RELEASED.encode()


def test_a_takeover_is_still_detected_and_is_not_released(server, lock, monkeypatch):
    with lock.acquire(ignore_progress, 0):
        monkeypatch.setattr(s3_lock.time, "monotonic", lambda clock=s3_lock.time.monotonic: clock() + 10)
        server.objects["lock"] = b"other token"
        with pytest.raises(SiftlakeError, match="took over"):
            lock.check_ownership()
    assert server.objects["lock"] == b"other token"
