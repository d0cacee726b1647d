"""A hash of an image's pixels, which metadata edits and lossless recompression leave unchanged."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from siftlake.media.blocks import iterate_blocks
from siftlake.media.image import DecodedImage, open_image


def hash_array(values: NDArray[Any], context: object = None) -> str:
    """Hash `values`, their shape and the `repr` of `context`. Above 8 bits, width and byte order do not matter."""
    dtype = np.uint8 if values.dtype == np.uint8 else np.float64 if values.dtype.kind == "f" else np.int32
    digest = xxhash.xxh3_128(repr((values.shape, context)).encode())
    rows = np.atleast_2d(values)
    for block in iterate_blocks(rows.shape):
        digest.update(np.ascontiguousarray(rows[block], dtype).data)
    return digest.hexdigest()


def hash_pixels(image: DecodedImage, data: bytes) -> str:
    """Return the hash of the upright pixels of `image`, which is the decoded `data`.

    A large JPEG is decoded at a fraction of its size, so its size and quantization tables are hashed too.
    """
    if raw := image.raw:
        details = None if raw.alpha is None else hash_array(raw.alpha), raw.nodata, raw.band_choice
        return hash_array(raw.values, details if any(detail is not None for detail in details) else None)
    if image.rgb.shape[:2] == (image.height, image.width):
        return hash_array(image.rgb, image.scaling)
    quantization_tables = sorted(set(map(tuple, getattr(open_image(data), "quantization", {}).values())))
    return hash_array(image.rgb, (image.width, image.height, quantization_tables))
