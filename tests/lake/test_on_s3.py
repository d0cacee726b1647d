"""Sources and lakes on a real S3 server. A separate cache directory simulates a separate machine."""

import json
import os
import subprocess
import uuid

import pytest

import siftlake
from siftlake import SiftlakeError, s3
from siftlake.errors import LockTimeoutError
from siftlake.lake import s3_lock, s3_storage
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets import write_buffer
from tests.support.basics import (
    build_cli_command,
    create_class_directories,
    create_image,
    get_labels_by_path,
    query_rows,
    query_value,
    write_file,
)
from tests.support.learnable_sets import write_segmentation_set
from tests.support.private_lake import (
    CONDITION,
    PRIVATE_PATHS,
    PRIVATE_WORDS,
    collect_markers,
    create_private_lake,
    find_markers,
)
from tests.support.s3_server import ACCESS_KEY, SECRET_KEY, WEED_PATH, SeaweedServer, upload_directory
from tests.support.videos import write_video

pytestmark = pytest.mark.skipif(not (WEED_PATH or os.environ.get("CI")), reason="SeaweedFS's `weed` is not on the PATH")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = SeaweedServer(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        server.start_gateway()
        yield server
        server.stop_all()


@pytest.fixture
def s3_url(server):
    return f"s3://bucket/{uuid.uuid4().hex[:8]}"


@pytest.mark.long
def test_a_source_gives_the_same_samples_as_on_a_disk(lake, tmp_path, s3_url):
    root = write_segmentation_set(tmp_path / "set", 5)
    write_video(root / "clip é.mp4")
    for name, content in {
        "100% [x].JPG": create_image(0),
        "bare": create_image(1),
        "bad.png": "text",
        ".hidden.png": create_image(2),
    }.items():
        write_file(root / name, content)
    siftlake.ingest(tmp_path / "local", root)
    source = upload_directory(root, f"{s3_url}/set")
    siftlake.ingest(lake, source)
    query = "SELECT id, path, content_hash, split, legend FROM samples LEFT JOIN masks ON id = sample_id ORDER BY 1"
    assert query_rows(lake, query) == query_rows(tmp_path / "local", query)
    assert query_rows(lake, "SELECT uri, (SELECT count(*) FROM masks) FROM rejects") == [(f"{source}/bad.png", 5)]
    assert siftlake.ingest(lake, source).run is None
    table = f"{s3_url}/t.csv"
    s3.write_object(table, b"file,label\nbare,cat\n")
    siftlake.label(lake, table)
    assert get_labels_by_path(lake) == {"bare": "cat"}
    s3.write_object(f"{source}/bare", b"other bytes")
    assert [fault.what for fault in siftlake.check(lake).faults] == [f"{source}/bare"]


@pytest.mark.long
def test_another_machine_uses_the_lake_and_no_credential_is_in_it(tmp_path, s3_url, tiny_vit, monkeypatch):
    siftlake.ingest(s3_url, write_segmentation_set(tmp_path / "set", 10), copy=True)
    siftlake.embed(s3_url, encoder=tiny_vit)
    model = siftlake.train(s3_url, architecture="regions").model
    job = write_file(
        tmp_path / "job.toml", f"lake = '{s3_url}'\n[[step]]\nverb = 'compact'\n[[step]]\nverb = 'check'\n"
    )
    (tmp_path / "set").rename(tmp_path / "gone")
    monkeypatch.setenv("SIFTLAKE_CACHE", str(tmp_path / "elsewhere"))
    assert siftlake.job(None, "run", job).ok
    assert siftlake.predict(s3_url, tmp_path / "gone/images", out=tmp_path / "out").images == 10
    assert query_value(s3_url, "SELECT uri FROM masks LIMIT 1").startswith(f"{s3_url}/masks/")
    siftlake.undo(s3_url, model)
    assert query_value(s3_url, "SELECT count(*) FROM models") == 0
    assert query_value(s3_url, "SELECT count(*) FROM models", as_of=model) == 1
    stored_bytes = b"".join(s3.read_object(info.url) for info in s3.list_objects(s3_url))
    stored_bytes += siftlake.sql(s3_url, "FROM runs").write_json().encode()
    assert ACCESS_KEY.encode() not in stored_bytes
    assert SECRET_KEY.encode() not in stored_bytes


@pytest.mark.long
def test_a_deletion_purges_old_versions_and_every_mirror_and_waits_for_other_machines(server, tmp_path, monkeypatch):
    import boto3

    client = boto3.client("s3")
    client.create_bucket(Bucket="versioned")
    client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    url = "s3://versioned/lake"

    def read_all_versions():
        pages = client.get_paginator("list_object_versions").paginate(Bucket="versioned")
        for entry in (entry for page in pages for entry in page["Versions"]):
            response = client.get_object(Bucket="versioned", Key=entry["Key"], VersionId=entry["VersionId"])
            yield entry["Key"], response["Body"].read()

    def switch_machine(name):
        monkeypatch.setenv("SIFTLAKE_CACHE", str(tmp_path / name))
        return Lake.open(url, allow_missing=True)

    first_machine = switch_machine("first")
    create_private_lake(url, tmp_path, public_count=4)
    markers = collect_markers(url) | {"original": (tmp_path / "images" / PRIVATE_PATHS[0]).read_bytes()}
    first_machine.fetch_file("originals")
    assert {name for _, name in find_markers(tmp_path / "first", markers)} >= {"original", *PRIVATE_WORDS}
    with first_machine.storage.hold_writer_lease():
        second_machine = switch_machine("second")
        monkeypatch.setattr(s3_storage, "WAIT_TIMEOUT_SECONDS", 0.1)
        assert not second_machine.storage.wait_for_writers()

    assert siftlake.delete(url, where=CONDITION, yes=True).warnings == []
    assert find_markers(read_all_versions(), markers) == find_markers(tmp_path / "second", markers) == set()
    switch_machine("first")
    assert find_markers(tmp_path / "first", markers) == set()
    assert query_value(url, "SELECT count(*) FROM embeddings") == 4
    assert siftlake.check(url).ok


def test_compact_downloads_no_table(tmp_path, s3_url, photos, monkeypatch):
    siftlake.ingest(s3_url, photos)
    monkeypatch.setenv("SIFTLAKE_CACHE", str(tmp_path / "cache"))
    assert not siftlake.compact(s3_url).reclaimed
    assert list((tmp_path / "cache").rglob("*.parquet")) == []


def test_a_listing_spans_several_pages(s3_url):
    urls = [f"{s3_url}/{index}" for index in range(5)]
    for url in urls:
        s3.write_object(url, b"1")
    assert [info.url for info in s3.list_objects(f"{s3_url}/", page_size=2)] == urls


def test_two_machines_write_concurrently(tmp_path, s3_url, photos):
    def start_on_machine(name, *arguments):
        environment = os.environ | {"SIFTLAKE_CACHE": str(tmp_path / name)}
        return subprocess.Popen(
            build_cli_command(*arguments, "--lake", s3_url, "--json"), stdout=subprocess.PIPE, env=environment
        )

    other_photos = create_class_directories(tmp_path / "others", 3, start=20)
    processes = [
        start_on_machine(str(index), "ingest", source, "--labels", "folders")
        for index, source in enumerate([photos, photos, other_photos])
    ]
    assert sorted(json.loads(process.communicate()[0])["added"] for process in processes) == [0, 9, 12]
    assert query_rows(s3_url, "SELECT count(*), (SELECT count(*) FROM label_history) FROM samples") == [(21, 21)]
    assert siftlake.check(s3_url).ok


def test_a_lock_excludes_other_machines_until_it_expires(tmp_path, s3_url, monkeypatch):
    first = Lake.open(s3_url, allow_missing=True)
    monkeypatch.setenv("SIFTLAKE_CACHE", str(tmp_path))
    second = Lake.open(s3_url, allow_missing=True)
    with first.lock("test"):
        with pytest.raises(LockTimeoutError), second.lock("test", timeout_seconds=0):
            pass
        monkeypatch.setattr(s3_lock, "EXPIRY_SECONDS", -1)
        with second.lock("test", timeout_seconds=0):
            monkeypatch.setattr(s3_lock, "RENEWAL_INTERVAL_SECONDS", 0)
            with pytest.raises(SiftlakeError, match="took over"):
                first.append("credits", None)


def test_bad_credentials_and_addresses_are_reported_without_revealing_secrets(s3_url, photos, monkeypatch):
    with pytest.raises(SiftlakeError, match="must look like") as raised:
        siftlake.ingest(f"s3://{ACCESS_KEY}:{SECRET_KEY}@bucket/lake", photos)
    assert SECRET_KEY not in str(raised.value)
    with pytest.raises(SiftlakeError, match="is not a lake"):
        siftlake.ingest(upload_directory(photos, s3_url), photos)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(SiftlakeError, match="SignatureDoesNotMatch"):
        siftlake.sql(s3_url, "SELECT 1")


def test_a_server_without_conditional_writes_is_rejected(s3_url, photos, monkeypatch):
    write_object = s3.write_object
    monkeypatch.setattr(s3, "write_object", lambda url, data, **conditions: write_object(url, data))
    with pytest.raises(SiftlakeError, match="no conditional writes"):
        siftlake.ingest(s3_url, photos)
    assert not s3.is_directory(s3_url)


@pytest.mark.long
def test_an_ingest_resumes_after_a_server_outage(server, tmp_path, s3_url, monkeypatch):
    def kill_gateway_midway(step, done, total):
        if done == 30:
            server.kill_gateway()

    source = upload_directory(create_class_directories(tmp_path / "set", 40), f"{s3_url}/set")
    lake = f"{s3_url}/lake"
    monkeypatch.setattr(write_buffer, "COMMIT_ROWS", 20)
    monkeypatch.setattr(s3, "MAX_ATTEMPTS", 1)
    monkeypatch.setenv("AWS_RETRY_MODE", "standard")  # any change to an AWS variable creates a new client
    with pytest.raises(SiftlakeError, match="run the same command again"):
        siftlake.ingest(lake, source, labels="folders", progress=kill_gateway_midway)
    server.start_gateway()
    result = siftlake.ingest(lake, source, labels="folders")
    assert (result.resumed, result.added, result.rejected, len(get_labels_by_path(lake))) == (True, 120, 0, 120)
    assert siftlake.check(lake).ok
