"""The cache of SAM 2's encodings, and prompting on crops."""

import numpy as np
import pytest

import siftlake
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets import image_encodings
from siftlake.pipelines.datasets.image_encodings import EncodingSource
from siftlake.pipelines.datasets.image_prompting import ImagePrompter
from siftlake.prompting import regions
from siftlake.prompting.schema import Click, Prompt

PIXELS = np.random.default_rng(0).integers(0, 256, (1000, 2000, 3), np.uint8)


@pytest.fixture
def source(small_lake, tiny_sam, monkeypatch):
    monkeypatch.setattr(regions, "INPUT_SIZES", [(64, 64)])
    return EncodingSource(Lake.open(small_lake), tiny_sam, "cpu")


def list_cached_hashes(lake):
    return sorted(path.name.partition("-")[0] for path in (lake / "cache").glob("sam-encodings/*"))


def test_encodings_are_reused_bounded_repaired_and_deleted(small_lake, source, monkeypatch):
    def discard_memory_cache(token):
        Lake.open(small_lake).discard_deleted_data(token)

    expected = source.get_encoding("a", lambda: PIXELS)
    (path,) = (small_lake / "cache").glob("sam-encodings/*")
    monkeypatch.setattr(image_encodings, "MAX_CACHE_BYTES", 2 * path.stat().st_size)
    source.encode_ahead("b", lambda: PIXELS)
    discard_memory_cache("first")
    actual = source.get_encoding("a", pytest.fail)
    assert (actual.region, actual.image_size) == ((0, 0, 2000, 1000), (2000, 1000))
    np.testing.assert_allclose(actual.feature_maps[-1], expected.feature_maps[-1], rtol=1e-3, atol=1e-4)
    source.encode_ahead("c", lambda: PIXELS)
    assert list_cached_hashes(small_lake) == ["a", "c"]

    path.write_bytes(path.read_bytes()[:100])
    discard_memory_cache("second")
    assert source.get_encoding("a", lambda: PIXELS).image_size == (2000, 1000)
    assert path.stat().st_size > 100

    def delete_during_encoding():
        siftlake.delete(small_lake, where="id = (SELECT min(id) FROM samples)", yes=True)
        return PIXELS

    source.get_encoding("d", delete_during_encoding)
    assert list_cached_hashes(small_lake) == []


def test_a_small_box_or_a_click_in_a_small_view_is_prompted_on_a_crop(small_lake, source):
    small, large = source.outline_boxes("a", lambda: PIXELS, (2000, 1000), [(900, 400, 930, 430), (0, 0, 900, 900)])
    assert (small.region, large.region) == ((672, 224, 1120, 672), (0, 0, 2000, 1000))
    prompter = ImagePrompter(source, "b", lambda: PIXELS)
    assert prompter.outline_object(Prompt((Click(910, 410),)), [])
    assert list_cached_hashes(small_lake).count("b") == 1
    assert prompter.outline_object(Prompt((Click(910, 410),)), [], view=(860, 360, 960, 460))
    assert list_cached_hashes(small_lake).count("b") == 2
