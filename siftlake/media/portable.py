"""Encoding of images in forms that other tools display exactly as Siftlake decodes them."""

import io

from PIL import ExifTags, Image

from siftlake.arrays import Pixels
from siftlake.media.image import decode_image, open_image, read_format_and_orientation
from siftlake.media.measurements import encode_full_quality_jpeg
from siftlake.media.raw_image import apply_orientation

JPEG_FORMATS = ("JPEG", "MPO")
BROWSER_FORMATS = ("JPEG", "PNG", "WEBP")
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other EXIF orientation is its own inverse


def make_portable(data: bytes, *, for_browser: bool) -> tuple[bytes, str | None]:
    """Return the image file `data`, re-encoded only if necessary, and its new suffix if that must change.

    Tools disagree on whether to apply an EXIF orientation, so an image that has one is saved upright.
    With `for_browser`, formats that browsers cannot display correctly are converted too.
    """
    image_format, orientation = read_format_and_orientation(data)
    is_displayable = not for_browser or _is_browser_compatible(data, image_format)
    if orientation == 1 and is_displayable and image_format != "NPY":
        return data, None
    return encode_image(decode_image(data).rgb, image_format), None if image_format in JPEG_FORMATS else ".png"


def get_encoded_suffix(data: bytes) -> str:
    """Return the file suffix for `data`, which `encode_image` or `encode_png` produced."""
    return ".jpg" if read_format_and_orientation(data)[0] in JPEG_FORMATS else ".png"


def encode_image(rgb: Pixels, source_format: str) -> bytes:
    """Encode `rgb` (rows, columns, 3) as a JPEG if `source_format` is a JPEG format, and otherwise as a PNG."""
    return encode_full_quality_jpeg(rgb) if source_format in JPEG_FORMATS else encode_png(rgb)


def encode_png(rgb: Pixels, orientation: int = 1) -> bytes:
    """Encode the upright `rgb` as a PNG that is stored under the EXIF `orientation`.

    Keeping an original's orientation matters because annotations may refer to its stored axes.
    """
    stored_pixels = apply_orientation(rgb, INVERSE_ORIENTATIONS.get(orientation, orientation))
    exif = Image.Exif()
    if orientation != 1:
        exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    Image.fromarray(stored_pixels).save(buffer, "PNG", compress_level=3, exif=exif or None)
    return buffer.getvalue()


def _is_browser_compatible(data: bytes, image_format: str) -> bool:
    is_16_bit_png = image_format == "PNG" and data[24] == 16
    return image_format in BROWSER_FORMATS and open_image(data).mode != "CMYK" and not is_16_bit_png
