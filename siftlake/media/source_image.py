"""Decoding of a file that enters Siftlake: one to ingest, to predict on or to search with.

An image whose pixels depend on its data set's intensity scale or band choice is *rendered*: it is converted to 8-bit
RGB once, and the lake stores the result, which `decode_image` then reads without any settings.
"""

from collections.abc import Sequence
from dataclasses import replace

from siftlake.media.bit_depth import Scales
from siftlake.media.image import (
    DecodedImage,
    decode_image,
    has_high_bit_depth,
    is_tiff,
    open_tiff,
    render_raw_image,
    translate_decoder_errors,
)


def decode_source(
    data: bytes, *, min_longer_side: int = 0, scales: Scales | None = None, bands: Sequence[int] = ()
) -> DecodedImage:
    """Decode the file `data` like `decode_image`, but a TIFF as its tags describe it, and with `bands` if any."""
    if not is_tiff(data):
        return decode_image(data, min_longer_side=min_longer_side, scales=scales)
    with translate_decoder_errors():
        tiff = open_tiff(data, bands)
        if tiff.is_photo:
            return replace(decode_image(data), pages=tiff.page_count)
        return render_raw_image(tiff.read(), tiff.page_count, tiff.orientation, scales)


def requires_rendering(data: bytes, bands: Sequence[int] = ()) -> bool:
    """Return whether the pixels of the file `data` depend on a scale or on `bands`. Only its header is parsed."""
    if not is_tiff(data):
        return has_high_bit_depth(data)
    with translate_decoder_errors():
        return not open_tiff(data, bands).is_photo
