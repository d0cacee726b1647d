"""An ingest that looks up only candidate samples, as in a large lake, has the result of one that loads them all."""

import shutil
from dataclasses import replace

import siftlake
from siftlake.lake import snapshot
from siftlake.pipelines.ingestion import images
from tests.support.basics import create_image, encode_image, query_rows, write_file

SAMPLES_QUERY = "SELECT id, path, uri, content_hash, split FROM samples ORDER BY id"


def test_moved_resaved_overwritten_and_missing_files_are_matched_alike(small_lake, photos, tmp_path, monkeypatch):
    large_lake = shutil.copytree(small_lake, tmp_path / "large")
    (photos / "red/000.png").rename(photos / "moved.png")
    (photos / "red/001.png").unlink()
    write_file(photos / "resaved and moved.png", encode_image(create_image(1), compress_level=1))
    write_file(photos / "red/002.png", encode_image(create_image(2), compress_level=1))
    write_file(photos / "red/003.png", create_image(77))
    write_file(photos / "the copy.png", (photos / "green/000.png").read_bytes())
    write_file(photos / "val/new.png", create_image(78))
    (photos / "blue/000.png").unlink()
    source = photos.rename(tmp_path / "renamed")

    expected = siftlake.ingest(small_lake, source, dataset="photos", prune=True)
    expected_rows = query_rows(small_lake, SAMPLES_QUERY)
    assert (expected.added, expected.moved, expected.resaved, expected.missing) == (3, 10, 2, 2)
    monkeypatch.setattr(snapshot, "VIEW_CACHE_ROW_COUNT", 0)
    monkeypatch.setattr(images, "LOOKUP_BATCH_SIZE", 4)
    result = siftlake.ingest(large_lake, source, dataset="photos", prune=True)
    assert replace(result, run=expected.run) == expected
    assert query_rows(large_lake, SAMPLES_QUERY) == expected_rows
