"""Decoding of every supported image format into upright 8-bit RGB."""

import io
import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from siftlake.arrays import Pixels
from siftlake.errors import InvalidImageError, get_first_line
from siftlake.media.bit_depth import Scales
from siftlake.media.blocks import BLOCK_PIXELS, iterate_blocks
from siftlake.media.complex_chips import is_complex_chip, tone_map_chip
from siftlake.media.jpeg_header import read_plain_jpeg_size
from siftlake.media.limits import PIXEL_BUDGET, TOO_LARGE_REASON, check_size
from siftlake.media.raw_image import EXIF_TRANSFORMS, RawImage, apply_orientation, composite_on_white

if TYPE_CHECKING:
    from siftlake.media.tiff import TiffImage

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
# Those that `Image.preinit` does not load. `Image.init` would import some fifty plugins.
PLUGIN_MODULES = {
    "TIFF": "TiffImagePlugin",
    "WEBP": "WebPImagePlugin",
    "AVIF": "AvifImagePlugin",
    "JPEG2000": "Jpeg2KImagePlugin",
}
TIFF_MAGIC = (b"II*\0", b"MM\0*")
BIG_TIFF_MAGIC = (b"II+\0", b"MM\0+")

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # InvalidImageError reports the reason instead
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # about damaged metadata


@dataclass(frozen=True)
class DecodedImage:
    rgb: Pixels  # (rows, columns, 3), upright; smaller than width x height only if the caller allowed it
    width: int
    height: int
    pages: int = 1  # the file's page count; `rgb` is the first page
    scaling: str | None = None  # the intensity scale that was applied; see `convert_to_8_bit`
    is_plain_jpeg: bool = False  # a grey or RGB JPEG with no metadata, which every viewer displays as `rgb`
    raw: RawImage | None = None  # upright: the values that `rgb` was rendered from
    raw_orientation: int = 1  # the EXIF orientation under which the file stores `raw`


def decode_image(
    data: bytes, *, min_shorter_side: int = 0, min_longer_side: int = 0, scales: Scales | None = None
) -> DecodedImage:
    """Decode the image file `data`, whose format is detected from its content, or raise InvalidImageError.

    If a minimum length in pixels is passed for the shorter or the longer side, a large JPEG is decoded at 1/2, 1/4 or
    1/8 scale. `scales` converts an image of more than 8 bits; see `convert_to_8_bit`.

    This reads the files of samples. Lakes of formats 1 to 4 have no renderings, so a TIFF gets the pixels that it had
    in those releases, whatever its tags. A file from outside the lake is read with `decode_source`.
    """
    with translate_decoder_errors():
        if (size := read_plain_jpeg_size(data)) and (
            plain_image := _decode_plain_jpeg(data, size, min_shorter_side, min_longer_side)
        ):
            return plain_image
        if is_complex_chip(data):
            grey, scaling = tone_map_chip(data)
            return DecodedImage(grey[..., None].repeat(3, axis=2), grey.shape[1], len(grey), scaling=scaling)
        if _is_tiff_unsupported_by_pillow(data):
            return _decode_float_tiff(data, scales)
        image = open_image(data)
        if image.format in ("JPEG", "MPO"):  # the other images in an MPO are previews
            return _decode_jpeg(image, data, min_shorter_side, min_longer_side)
        return _decode_first_page(image, data, scales)


def open_image(data: bytes) -> Image.Image:
    """Parse only the header of `data`. Raise InvalidImageError for an unsupported format or an oversized image."""
    if not data:
        raise InvalidImageError("empty file")
    try:
        image = Image.open(io.BytesIO(data), formats=_get_candidate_formats(data))
    except UnidentifiedImageError:
        raise InvalidImageError("damaged header" if detect_image_format(data[:32]) else "not an image") from None
    check_size(image.width * image.height, reserves_memory=image.format not in ("JPEG", "MPO"))  # see `_decode_jpeg`
    return image


def is_tiff(data: bytes) -> bool:
    return data.startswith(TIFF_MAGIC + BIG_TIFF_MAGIC)


def open_tiff(data: bytes, bands: Sequence[int] = ()) -> "TiffImage":
    """Parse only the tags of the TIFF file `data`."""
    from siftlake.media.tiff import TiffImage  # defers tifffile

    return TiffImage(data, bands)


def render_raw_image(raw: RawImage, page_count: int, orientation: int, scales: Scales | None) -> DecodedImage:
    """Convert `raw`, which is stored under the EXIF `orientation`, to upright 8-bit RGB."""
    rgb, scaling = raw.render(scales)
    rgb = apply_orientation(rgb, orientation)
    height, width = rgb.shape[:2]
    return DecodedImage(
        rgb, width, height, page_count, scaling, raw=raw.orient(orientation), raw_orientation=orientation
    )


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Convert any exception in the block to InvalidImageError."""
    try:
        yield
    except InvalidImageError:
        raise
    except Image.DecompressionBombError:
        raise InvalidImageError(TOO_LARGE_REASON) from None
    except Exception as error:  # codecs report damaged bytes through a dozen exception types
        raise InvalidImageError(f"damaged image: {get_first_line(error)}") from error


def read_format_and_orientation(data: bytes) -> tuple[str, int]:
    """Return the format of the image file `data`, and the EXIF orientation that `decode_image` applies to it."""
    if is_complex_chip(data):
        return "NPY", 1
    if _is_tiff_unsupported_by_pillow(data):
        return "TIFF", 1
    image = open_image(data)
    tag = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation)
    return str(image.format), tag if tag in EXIF_TRANSFORMS else _read_orientation(image)


def has_high_bit_depth(data: bytes) -> bool:
    """Return whether the image, which is not a TIFF, has more than 8 bits per channel. Only the header is parsed."""
    if data.startswith(b"\xff\xd8") or is_complex_chip(data):
        return False
    with translate_decoder_errors():
        image = open_image(data)
        return image.mode.startswith(("I", "F")) or _is_high_bit_depth_colour(image, data)


def detect_image_format(header: bytes) -> str | None:
    """Return the supported format whose signature `header`, the first 32 bytes of a file, has."""
    Image.preinit()
    for name in _get_candidate_formats(header):
        if name not in Image.OPEN:
            import_module(f"PIL.{PLUGIN_MODULES[name]}")
        if (check := Image.OPEN[name][1]) and check(header) is True:
            return name
    return "NPY" if is_complex_chip(header) else None


def _is_tiff_unsupported_by_pillow(data: bytes) -> bool:
    if not data.startswith(TIFF_MAGIC):
        return False
    try:
        Image.open(io.BytesIO(data), formats=["TIFF"])
    except UnidentifiedImageError:
        return True
    return False


def _decode_first_page(image: Image.Image, data: bytes, scales: Scales | None) -> DecodedImage:
    page_count = getattr(image, "n_frames", 1)
    if _is_high_bit_depth_colour(image, data):
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            return _decode_high_bit_depth_tiff(data, image.tag_v2, page_count, scales)
        check_size(image.width * image.height, 2 * len(image.getbands()))
        return _convert_raw_pixels(decode_high_bit_depth(data), page_count, _read_orientation(image), scales)
    image.load()  # applies and removes the orientation tag of TIFF and HEIF
    orientation = _read_orientation(image)
    if image.mode.startswith(("I", "F")):
        return _convert_raw_pixels(_copy_to_array(image, image.mode), page_count, orientation, scales)
    rgb = apply_orientation(_convert_to_rgb(image), orientation)
    return DecodedImage(rgb, rgb.shape[1], rgb.shape[0], page_count)


def _decode_plain_jpeg(
    data: bytes, size: tuple[int, int], min_shorter_side: int, min_longer_side: int
) -> DecodedImage | None:
    """Decode a file that `read_plain_jpeg_size` accepts without Pillow, or return None if that needs Pillow."""
    check_size(size[0] * size[1], reserves_memory=False)
    rgb = _decode_with_turbo(data, size, _choose_reduction_factor(size, min_shorter_side, min_longer_side))
    return None if rgb is None else DecodedImage(rgb, *size, is_plain_jpeg=True)


def _decode_jpeg(image: Image.Image, data: bytes, min_shorter_side: int, min_longer_side: int) -> DecodedImage:
    factor = _choose_reduction_factor(image.size, min_shorter_side, min_longer_side)
    if "progressive" in image.info or image.mode == "CMYK":  # all coefficients, or several copies, are in memory
        PIXEL_BUDGET.reserve(image.width * image.height)
    orientation = _read_orientation(image)
    width, height = image.size if orientation < 5 else image.size[::-1]
    rgb = None
    if image.mode != "CMYK":
        rgb = _decode_with_turbo(data, image.size, factor)
    if rgb is None:
        image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        rgb = _convert_to_rgb(image)
    is_plain = image.mode != "CMYK" and all(marker == "APP0" for marker, _ in getattr(image, "applist", ()))
    return DecodedImage(apply_orientation(rgb, orientation), width, height, is_plain_jpeg=is_plain)


def _choose_reduction_factor(size: tuple[int, int], min_shorter_side: int, min_longer_side: int) -> int:
    if not (min_shorter_side or min_longer_side):
        return 1
    for factor in (8, 4, 2):
        if min(size) >= factor * min_shorter_side and max(size) >= factor * min_longer_side:
            return factor
    return 1


def _decode_with_turbo(data: bytes, size: tuple[int, int], factor: int) -> Pixels | None:
    """Decode with libjpeg-turbo, which is faster than Pillow and reports truncated data.

    Return None if simplejpeg is not installed, as on a host with only the PyTorch stack, or if it rejects a harmless
    defect, such as the extra bytes that webcams write.
    """
    width, height = math.ceil(size[0] / factor), math.ceil(size[1] / factor)
    PIXEL_BUDGET.reserve(width * height // 2)  # only the output is in memory
    try:
        from simplejpeg import decode_jpeg

        return np.asarray(decode_jpeg(data, min_width=width, min_height=height, min_factor=factor))
    except (ValueError, ImportError) as error:
        if "premature end" in str(error).lower():
            raise InvalidImageError("damaged image: the file is truncated") from error
        return None


def _get_candidate_formats(header: bytes) -> tuple[str, ...]:
    """Return the Pillow formats to try. The HEIF plugin is imported only if `header` may need it."""
    if header[4:8] != b"ftyp":
        return FORMATS
    import pillow_heif

    pillow_heif.register_heif_opener()
    return (*FORMATS, "HEIF")


def _read_orientation(image: Image.Image) -> int:
    if not image.info.keys() & {"exif", "xmp", "Raw profile type exif"}:
        return 1
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # damaged metadata, which viewers ignore too
        return 1
    return int(tag) if tag in EXIF_TRANSFORMS else 1


def _convert_to_rgb(image: Image.Image) -> Pixels:
    if image.has_transparency_data:
        rgba = _copy_to_array(image, "RGBA")
        rgb = np.ascontiguousarray(rgba[..., :3])
        composite_on_white(rgb, rgba[..., 3], 255)
        return rgb
    if image.mode == "L":
        return np.asarray(cv2.cvtColor(_copy_to_array(image, "L"), cv2.COLOR_GRAY2RGB))
    return _copy_to_array(image, "RGB")


def _copy_to_array(image: Image.Image, mode: str) -> NDArray[Any]:
    """Return the pixels of `image` in `mode`. A large one is copied in blocks, as Pillow makes several full copies."""
    if image.width * image.height <= BLOCK_PIXELS:
        return np.asarray(image if image.mode == mode else image.convert(mode))
    corner = _copy_to_array(image.crop((0, 0, 1, 1)), mode)
    pixels = np.empty((image.height, image.width, *corner.shape[2:]), corner.dtype)
    for rows, columns in iterate_blocks(pixels.shape):
        pixels[rows, columns] = _copy_to_array(image.crop((columns.start, rows.start, columns.stop, rows.stop)), mode)
    return pixels


def _is_high_bit_depth_colour(image: Image.Image, data: bytes) -> bool:
    """Detect 16-bit colour, of which Pillow keeps only the high byte, so that 12-bit data would be nearly black."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return bool(max(image.tag_v2[TiffImagePlugin.BITSPERSAMPLE]) > 8)
    return image.format == "PNG" and data[24] == 16


def decode_high_bit_depth(data: bytes) -> NDArray[Any]:
    """Decode `data` with OpenCV into its stored type: grey (rows, columns), or RGB(A) (rows, columns, channels)."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise InvalidImageError("damaged image, or a kind of pixel that is not supported")
    if pixels.ndim == 3:
        for block in iterate_blocks(pixels.shape):
            pixels[(*block, slice(3))] = pixels[block][..., [2, 1, 0]]
    return pixels


def _decode_high_bit_depth_tiff(
    data: bytes, tags: TiffImagePlugin.ImageFileDirectory_v2, page_count: int, scales: Scales | None
) -> DecodedImage:
    """Decode with OpenCV, which applies the orientation. For a planar file it would return uninitialised memory."""
    if tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > 1:
        tiff = open_tiff(data)
        return render_raw_image(tiff.read(), page_count, tiff.orientation, scales)
    return _convert_raw_pixels(decode_high_bit_depth(data), page_count, 1, scales)


def _decode_float_tiff(data: bytes, scales: Scales | None) -> DecodedImage:
    """Decode a TIFF that Pillow has no mode for: float colour and 64-bit floats."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[:8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    if TiffImagePlugin.IMAGELENGTH not in tags:
        raise InvalidImageError("damaged header")
    check_size(tags[TiffImagePlugin.IMAGEWIDTH] * tags[TiffImagePlugin.IMAGELENGTH])
    return _decode_high_bit_depth_tiff(data, tags, 2 if tags.next else 1, scales)


def _convert_raw_pixels(
    raw_pixels: NDArray[Any], page_count: int, orientation: int, scales: Scales | None
) -> DecodedImage:
    raw_pixels = np.atleast_3d(raw_pixels)
    alpha = raw_pixels[..., 3] if raw_pixels.shape[2] == 4 else None
    return render_raw_image(RawImage(raw_pixels[..., :3], alpha), page_count, orientation, scales)
