"""Converts the Python objects that `search` accepts into a query vector, or into the bytes of an image file."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from siftlake.arrays import Floats, normalise_vectors
from siftlake.errors import SiftlakeError, get_first_line

CHANNEL_COUNTS = (1, 3, 4)
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
ACCEPTED_QUERIES = "Pass an image file, a sample's id, a PIL image, an array (height, width[, channels]) or a vector."


def convert_query(query: object, *, keeps_range: bool) -> bytes | Floats:
    """Return a unit vector for a 1-D array or an array of one row, and an encoded image for anything else.

    With `keeps_range`, pixels of more than 8 bits keep their values, so that a data set's intensity scale applies.
    """
    if isinstance(query, bytes):
        return query
    if isinstance(query, Image.Image):
        return _encode_pil_image(query)
    array = _convert_to_array(query)
    if array.ndim == 1 or (array.ndim == 2 and len(array) == 1):
        if not (np.isfinite(array).all() and array.any()):
            raise SiftlakeError("The query vector is zero or not finite.")
        vector = array.reshape(1, -1).astype(np.float64)
        return normalise_vectors((vector / np.abs(vector).max()).astype(np.float32))[0, :]
    return _encode_pixels(_move_channels_last(array), keeps_range)


def _convert_to_array(query: Any) -> NDArray[Any]:
    if hasattr(query, "detach"):  # a PyTorch tensor, which may have gradients, be on a GPU or be bfloat16
        query = query.detach().cpu()
        query = query.float() if query.is_floating_point() else query
    try:
        array = np.asarray(query)
    except (ValueError, TypeError) as error:
        raise SiftlakeError(f"The query is not an array: {get_first_line(error)}. {ACCEPTED_QUERIES}") from error
    if array.dtype.kind not in "biuf" or not (array.ndim and array.size):
        raise SiftlakeError(f"This {type(query).__name__} cannot be used as a query. {ACCEPTED_QUERIES}")
    return array


def _move_channels_last(array: NDArray[Any]) -> NDArray[Any]:
    """Return (height, width) or (height, width, 3 or 4), given either channel order and an optional batch of one."""
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    if pixels.ndim == 3 and pixels.shape[2] not in CHANNEL_COUNTS and len(pixels) in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in CHANNEL_COUNTS):
        raise SiftlakeError(f"An array of shape {array.shape} is neither an image nor a vector. {ACCEPTED_QUERIES}")
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _encode_pixels(pixels: NDArray[Any], keeps_range: bool) -> bytes:
    import tifffile

    is_8_bit = pixels.dtype.kind == "b" or pixels.dtype == np.uint8
    if is_8_bit or (not keeps_range and pixels.min() >= 0 and pixels.max() <= 255):
        is_unit_range = pixels.dtype.kind in "bf" and pixels.max() <= 1
        return _encode_pil_image(Image.fromarray(np.rint(pixels * (255 if is_unit_range else 1)).astype(np.uint8)))
    buffer = io.BytesIO()
    pixels = pixels.astype(np.float32) if pixels.itemsize > 4 or pixels.dtype == np.float16 else pixels
    tifffile.imwrite(buffer, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")
    return buffer.getvalue()


def _encode_pil_image(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    try:
        upright_image = ImageOps.exif_transpose(image)
        if upright_image.mode in ("HSV", "YCbCr"):
            upright_image = upright_image.convert("RGB")
        upright_image.save(buffer, "PNG" if upright_image.mode in PNG_MODES else "TIFF")
    except (OSError, ValueError) as error:
        raise SiftlakeError(f"The PIL image cannot be used as a query: {get_first_line(error)}.") from error
    return buffer.getvalue()
