import numpy as np
import pytest
from PIL import Image

from siftlake.formats.annotations.schema import ParsedAnnotations
from siftlake.formats.codecs.masks import reader
from tests.support.annotations import create_striped_mask
from tests.support.basics import write_file

BLACK, RED, GREEN = (0, 0, 0), (255, 0, 0), (0, 255, 0)


def read_masks(root, masks):
    for name, pixels in masks.items():
        write_file(root / name, Image.fromarray(pixels))
    parsed = ParsedAnnotations()
    reader.MaskReader(root, parsed).read_mask_set({name: name for name in masks}, [])
    return [item.mask for item in parsed.items]


@pytest.mark.parametrize("max_cache_bytes", [0, 2**20])
@pytest.mark.parametrize(("stored", "expected"), [((0, 7, 3), (0, 7, 3)), ((BLACK, RED, GREEN), (0, 2, 1))])
def test_cached_and_uncached_masks_have_the_same_values(tmp_path, monkeypatch, max_cache_bytes, stored, expected):
    monkeypatch.setattr(reader, "MAX_CACHE_BYTES", max_cache_bytes)
    (mask,) = read_masks(tmp_path, {"a.png": create_striped_mask(*stored)})
    assert np.array_equal(mask.load(), create_striped_mask(*expected))


def test_only_masks_beyond_the_cache_limit_are_decoded_again(tmp_path, monkeypatch):
    pixels = create_striped_mask(0, 1)
    bytes_per_mask = 2 * len(pixels) * 5  # two runs per row, each a uint8 value and a uint32 length
    monkeypatch.setattr(reader, "MAX_CACHE_BYTES", bytes_per_mask)
    cached_mask, uncached_mask = read_masks(tmp_path, {"a.png": pixels, "b.png": pixels})
    for name in ("a.png", "b.png"):
        write_file(tmp_path / name, Image.fromarray(1 - pixels))
    assert np.array_equal(cached_mask.load(), pixels)
    assert np.array_equal(uncached_mask.load(), 1 - pixels)
