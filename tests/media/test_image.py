import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps

from siftlake.errors import InvalidImageError
from siftlake.media.image import decode_image
from siftlake.media.measurements import measure_image
from tests.support.basics import create_image, encode_image

GRADIENT = np.add.outer(np.linspace(0, 0.7, 48), np.linspace(0, 0.3, 64))
GRADIENT_IMAGE = Image.fromarray((np.stack([GRADIENT, GRADIENT[::-1], GRADIENT[:, ::-1]], -1) * 255).astype(np.uint8))


def get_mean_error(rgb, image):
    return np.abs(rgb.astype(int) - np.asarray(image)).mean()


def build_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_applied(image_format, orientation):
    tagged = GRADIENT_IMAGE.copy()
    tagged.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(tagged)
    pillow_heif.register_heif_opener()
    data = encode_image(GRADIENT_IMAGE, image_format, exif=build_orientation_exif(orientation).tobytes())
    image = decode_image(data)
    assert (image.width, image.height) == upright.size
    assert get_mean_error(image.rgb, upright) < 4
    assert get_mean_error(decode_image(measure_image(data).jpeg).rgb, upright) < 5


@pytest.mark.parametrize("orientation", [3, 6])
def test_high_bit_depth_grey_is_rotated_once(orientation):
    raw_pixels = Image.fromarray((GRADIENT * 65535).astype(np.uint16))
    upright = np.rot90(GRADIENT * 255, {3: 2, 6: -1}[orientation])
    for image_format in ("PNG", "TIFF"):
        assert (
            get_mean_error(
                decode_image(encode_image(raw_pixels, image_format, exif=build_orientation_exif(orientation))).rgb[
                    ..., 0
                ],
                upright,
            )
            < 1
        )


def test_high_bit_depth_colour_is_rotated_once():
    bgr = np.asarray(GRADIENT_IMAGE)[..., ::-1].astype(np.uint16) * 257
    tags = [np.frombuffer(build_orientation_exif(6).tobytes()[6:], np.uint8)]
    png = cv2.imencodeWithMetadata(".png", bgr, [cv2.IMAGE_METADATA_EXIF], tags)[1].tobytes()
    # The same TIFF with its last tag, SampleFormat, which has a default, overwritten by Orientation = 6.
    tiff = cv2.imencode(".tif", bgr)[1].tobytes()
    offset = tiff.rindex(struct.pack("<HH", 339, 3))
    tiff = tiff[:offset] + struct.pack("<HHII", 274, 3, 1, 6) + tiff[offset + 12 :]
    for data in (png, tiff):
        assert get_mean_error(decode_image(data).rgb, np.rot90(GRADIENT_IMAGE, -1)) == 0


def test_reduced_decode_reports_the_full_upright_size():
    image = decode_image(
        encode_image(GRADIENT_IMAGE.resize((2001, 1003)), "JPEG", exif=build_orientation_exif(6)), min_longer_side=256
    )
    assert (image.width, image.height) == (1003, 2001)
    assert image.rgb.shape == (501, 251, 3)


@pytest.mark.parametrize(
    ("image_format", "mode", "options"),
    [
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("TIFF", "CMYK", {}),
        ("PNG", "RGBA", {}),
        ("GIF", "RGB", {}),
        ("BMP", "RGB", {}),
        ("WEBP", "RGBA", {}),
        ("PPM", "RGB", {}),
    ],
)
def test_every_encoding_decodes_to_the_same_colours(image_format, mode, options):
    assert (
        get_mean_error(
            decode_image(encode_image(GRADIENT_IMAGE.convert(mode), image_format, **options)).rgb, GRADIENT_IMAGE
        )
        < 6
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_greyscale_is_expanded_to_three_channels(image_format):
    grey = GRADIENT_IMAGE.convert("L")
    assert get_mean_error(decode_image(encode_image(grey, image_format)).rgb, grey.convert("RGB")) < 2


def test_transparency_becomes_white_unless_alpha_is_constant():
    rgba = np.zeros((8, 8, 4), np.uint8)
    assert decode_image(encode_image(Image.fromarray(rgba))).rgb.max() == 0
    rgba[:4, :, 3] = 255
    rgb = decode_image(encode_image(Image.fromarray(rgba))).rgb
    assert (rgb[:4] == 0).all()
    assert (rgb[4:] == 255).all()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high", "scaling"),
    [
        (".png", np.uint16, 0, 65535, "0..65535"),
        (".png", np.uint16, 0, 4095, "0..4095"),
        (".tif", np.uint16, 0, 4095, "0..4095"),
        (".tif", np.uint16, 29000, 30000, "29000..30000"),
        (".tif", np.int16, -1000, 3000, "-1000..3000"),
        (".tif", np.float32, 0, 1, "0..1"),
        (".tif", np.float32, 0.5, 9.5, "0.5..9.5"),
        (".tif", np.float64, -1, 1, "-1..1"),
    ],
)
def test_high_bit_depth_pixels_keep_their_full_range(channels, suffix, dtype, low, high, scaling):
    values = low + GRADIENT * (high - low)
    raw_pixels = np.dstack([values if np.dtype(dtype).kind == "f" else values.round()] * channels).astype(dtype)
    image = decode_image(
        cv2.imencode(suffix, raw_pixels, [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == ".tif"))[1].tobytes()
    )
    assert image.scaling == scaling
    assert get_mean_error(image.rgb[..., 1], GRADIENT * 255) < 1


def test_high_bit_depth_colour_keeps_its_channel_order():
    bgr = np.asarray(GRADIENT_IMAGE)[..., ::-1].astype(np.uint16) * 257
    assert get_mean_error(decode_image(cv2.imencode(".png", bgr)[1].tobytes()).rgb, GRADIENT_IMAGE) == 0


@pytest.mark.parametrize("outlier", [65535, np.nan, np.inf])
def test_one_outlier_pixel_does_not_reduce_contrast(outlier):
    raw_pixels = (GRADIENT * 4095).astype(np.float32)
    raw_pixels[20, 20] = outlier
    assert (
        get_mean_error(decode_image(encode_image(Image.fromarray(raw_pixels), "TIFF")).rgb[..., 0], GRADIENT * 255) < 2
    )


@pytest.mark.parametrize("image_format", ["TIFF", "GIF"])
def test_pages_are_counted_and_the_first_is_decoded(image_format):
    image = decode_image(
        encode_image(GRADIENT_IMAGE, image_format, save_all=True, append_images=[create_image(1, size=(64, 48))])
    )
    assert image.pages == 2
    assert get_mean_error(image.rgb, GRADIENT_IMAGE) < 6


def build_oversized_png(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    valid_png = encode_image(GRADIENT_IMAGE.convert("L"))
    return valid_png[:12] + header + struct.pack(">I", zlib.crc32(header)) + valid_png[33:]


JPEG = encode_image(create_image(0), "JPEG")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (JPEG[: len(JPEG) // 2], "truncated"),
        (JPEG[: len(JPEG) // 2] + b"\xff\xd9", "truncated"),
        (encode_image(create_image(0))[:400], "truncated"),
        (build_oversized_png(13_000), "pixels"),
        (build_oversized_png(60_000), "pixels"),
    ],
    ids=range(8),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_invalid_files_are_rejected_with_a_reason(data, reason):
    with pytest.raises(InvalidImageError, match=reason):
        decode_image(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"invalid EXIF", b"II*\0", b"II*\0\xff\xff\0\0"])
def test_corrupt_metadata_is_ignored(image_format, exif):
    assert (
        get_mean_error(
            decode_image(encode_image(GRADIENT_IMAGE, image_format, exif=b"Exif\0\0" + exif)).rgb, GRADIENT_IMAGE
        )
        < 4
    )


def test_extra_bytes_in_a_jpeg_are_ignored(capfd):
    assert get_mean_error(decode_image(JPEG[:-2] + b"padding!" * 4 + JPEG[-2:]).rgb, decode_image(JPEG).rgb) == 0
    assert capfd.readouterr().err == ""


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"]),
    st.integers(0, 400),
    st.binary(min_size=1, max_size=6),
)
def test_corrupt_data_decodes_or_raises_invalid_image_error(image_format, offset, garbage):
    data = encode_image(GRADIENT_IMAGE, image_format)
    try:
        measurements = measure_image(data[:offset] + garbage + data[offset + len(garbage) :])
    except InvalidImageError:
        return
    assert 0 <= measurements.brightness <= 1


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 2), (700, 500)])
def test_any_aspect_ratio_gets_a_thumbnail(size):
    measurements = measure_image(encode_image(create_image(0, size=size)))
    assert (measurements.width, measurements.height) == size
    assert max(decode_image(measurements.jpeg).rgb.shape[:2]) == min(256, max(size))


def test_thumbnail_has_no_metadata():
    exif = Image.Exif()
    exif[0x013B] = "Ada's home"
    assert b"Ada" not in measure_image(encode_image(GRADIENT_IMAGE, "JPEG", exif=exif)).jpeg
    assert b"Ada" not in measure_image(encode_image(GRADIENT_IMAGE, "JPEG", comment="Ada")).jpeg


def test_sharpness_depends_on_blur_and_not_exposure():
    sharp = create_image(0, size=(240, 180))
    original, darkened, blurred = (
        measure_image(encode_image(image))
        for image in (sharp, sharp.point(lambda level: level // 3), sharp.filter(ImageFilter.GaussianBlur(4)))
    )
    assert darkened.sharpness == pytest.approx(original.sharpness, rel=0.1)
    assert darkened.brightness == pytest.approx(original.brightness / 3, rel=0.05)
    assert blurred.sharpness < original.sharpness / 4


def test_real_files_of_every_format_decode(real_data):
    files = [path for path in (real_data / "formats").rglob("*.*") if path.suffix not in (".txt", ".README")]
    assert len(files) > 200
    assert all(measure_image(path.read_bytes()).width > 0 for path in files)
    portraits = [decode_image(path.read_bytes()).rgb for path in (real_data / "formats/exif_orientation").glob("*.jpg")]
    assert max(get_mean_error(portraits[0], other) for other in portraits) < 8
