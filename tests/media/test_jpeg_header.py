import pytest

from siftlake.media.jpeg_header import read_plain_jpeg_size
from tests.support.basics import create_image, encode_image


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("RGB", {}, (96, 72)),
        ("L", {"optimize": True, "restart_marker_rows": 1}, (96, 72)),
        ("RGB", {"progressive": True}, None),
        ("RGB", {"comment": "text"}, None),
        ("RGB", {"exif": b"Exif\0\0II*\0"}, None),
        ("CMYK", {}, None),
    ],
)
def test_only_a_baseline_jpeg_without_metadata_is_plain(mode, options, expected):
    data = encode_image(create_image(0).convert(mode), "JPEG", **options)
    assert read_plain_jpeg_size(data) == expected
    assert read_plain_jpeg_size(data[:100]) is None
