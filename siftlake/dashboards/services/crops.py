"""JPEG crops of images, for the tiles that show one object."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import msgspec
from cachetools import LRUCache, cached

from siftlake.arrays import Pixels
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.errors import InvalidImageError
from siftlake.media.files import read_original
from siftlake.media.image import decode_image
from siftlake.media.measurements import THUMBNAIL_SIDE, encode_full_quality_jpeg, shrink_image

MAX_DECODED_BYTES = 2**28
MIN_CROP_FRACTION = 2**-16

type Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class CropRequest(msgspec.Struct):
    """The content hash of an image, and the bounds of the crop as fractions of its size."""

    hash: str
    left: Fraction
    top: Fraction
    right: Fraction
    bottom: Fraction

    def __post_init__(self) -> None:
        if self.shorter_fraction < MIN_CROP_FRACTION:
            raise ValueError("A crop needs left < right and top < bottom")

    @property
    def shorter_fraction(self) -> float:
        return min(self.right - self.left, self.bottom - self.top)


def encode_crop(reader: CachedReader, request: CropRequest) -> tuple[bytes, bool]:
    """Return a JPEG of at most THUMBNAIL_SIDE pixels, and whether it is from an original and not from the thumbnail.

    Raise KeyError if no sample has `request.hash`.
    """
    # A power of two, so that the crops of one image share a decode.
    min_longer_side = 2 ** math.ceil(math.log2(THUMBNAIL_SIDE / request.shorter_fraction))
    uris = reader.load_original_uris().filter(content_hash=request.hash)["uri"]
    if uris.is_empty():
        raise KeyError(request.hash)
    decode_original = reader.lake.cache.state.get_or_compute("crop decoder", None, _create_cached_decoder)
    for uri in uris:
        with suppress(InvalidImageError):
            return _encode_region(decode_original(uri, request.hash, min_longer_side), request), True
    return _encode_region(decode_image(reader.load_thumbnails([request.hash])[request.hash]).rgb, request), False


def _create_cached_decoder() -> Callable[[str, str, int], Pixels]:
    @cached(LRUCache(MAX_DECODED_BYTES, lambda rgb: rgb.nbytes), condition=threading.Condition())
    def decode_original(uri: str, content_hash: str, min_longer_side: int) -> Pixels:
        return decode_image(read_original(uri, content_hash), min_longer_side=min_longer_side).rgb

    return decode_original


def _encode_region(rgb: Pixels, request: CropRequest) -> bytes:
    def to_slice(start: float, stop: float, length: int) -> slice:
        start_index = min(round(start * length), length - 1)
        return slice(start_index, max(round(stop * length), start_index + 1))

    region = rgb[to_slice(request.top, request.bottom, len(rgb)), to_slice(request.left, request.right, rgb.shape[1])]
    return encode_full_quality_jpeg(shrink_image(region.copy(), THUMBNAIL_SIDE))
