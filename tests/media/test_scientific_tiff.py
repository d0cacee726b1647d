"""TIFF files are decoded as their tags describe them."""

import io
import threading
import time

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from siftlake.errors import InvalidImageError
from siftlake.media import blocks
from siftlake.media.bit_depth import IntensityScale, measure_range
from siftlake.media.image import decode_image
from siftlake.media.source_image import decode_source, requires_rendering
from siftlake.parallel import TaskBudget, map_in_threads

LEVELS = np.random.default_rng(0).integers(0, 256, (20, 24, 17), np.uint8)
SCALES = {
    f"{kind} {channels}": IntensityScale(0, 255) for kind in ("integer", "float") for channels in ("grey", "colour")
}


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def encode_bands(values, is_planar=False, **options):
    """Encode `values` (rows, columns, bands) in one page, with unspecified extra samples."""
    options = {"photometric": "minisblack", "metadata": None} | options
    options.setdefault("extrasamples", [0] * (values.shape[2] - (3 if options["photometric"] == "rgb" else 1)))
    if is_planar:
        return encode_tiff(np.moveaxis(values, 2, 0), planarconfig="separate", **options)
    return encode_tiff(values, planarconfig="contig", **options)


def create_nodata_tag(value):
    return [(42113, "s", 0, str(value), True)]


@given(
    band_count=st.integers(2, 16),
    dtype=st.sampled_from(["u1", "u2", "i2", "u4", "f2", "f4", "f8"]),
    is_planar=st.booleans(),
    is_rgb=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from([None, "lzw", "zlib", "zstd", "packbits"]),
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
            "tile": st.sampled_from([None, (16, 16)]),
        }
    ),
    data=st.data(),
)
def test_every_layout_gives_the_chosen_bands(band_count, dtype, is_planar, is_rgb, options, data):
    photometric = "rgb" if is_rgb and band_count >= 3 else "minisblack"
    tiff = encode_bands(LEVELS[..., :band_count].astype(dtype), is_planar, photometric=photometric, **options)
    default_indices = [0, 1, 0] if band_count == 2 else [0, 1, 2]
    assert (decode_source(tiff, scales=SCALES).rgb == LEVELS[..., default_indices]).all()
    bands = data.draw(st.lists(st.integers(1, band_count), min_size=3, max_size=3))
    image = decode_source(tiff, scales=SCALES, bands=bands)
    assert (image.rgb == LEVELS[..., np.array(bands) - 1]).all()
    assert image.scaling == f"0..255; bands {','.join(map(str, bands))} of {band_count}"
    assert (decode_source(tiff, scales=SCALES, bands=bands[:1]).rgb == LEVELS[..., bands[0] - 1, None]).all()


@pytest.mark.parametrize(
    ("order", "options"),
    [
        ("YXC", {}),
        ("CYX", {"imagej": True, "metadata": {"axes": "CYX"}}),
        ("CYX", {"ome": True, "metadata": {"axes": "CYX"}}),
        ("CYX", {"metadata": {"axes": "CYX"}}),
    ],
)
def test_pages_that_are_declared_as_bands_form_one_image(order, options):
    values = LEVELS[..., :5].astype(np.uint16)
    tiff = encode_tiff(values if order == "YXC" else np.moveaxis(values, 2, 0), **options)
    image = decode_source(tiff, scales=SCALES)
    assert (image.pages, image.scaling) == (1, "0..255; bands 1,2,3 of 5")
    assert (image.rgb == LEVELS[..., :3]).all()


def test_channels_of_a_z_stack_come_from_its_first_plane():
    stack = np.moveaxis(LEVELS[..., :6], 2, 0).reshape(2, 3, 20, 24)
    image = decode_source(encode_tiff(stack, ome=True, photometric="minisblack", metadata={"axes": "CZYX"}))
    assert image.pages == 3
    assert (image.rgb == LEVELS[..., [0, 3, 0]]).all()


def test_undeclared_pages_are_bands_only_with_a_band_choice():
    tiff = encode_tiff(np.moveaxis(LEVELS[..., :5], 2, 0))
    assert decode_source(tiff).pages == 5
    assert (decode_source(tiff).rgb == LEVELS[..., :1]).all()
    assert (decode_source(tiff, bands=(5, 2, 1)).rgb == LEVELS[..., [4, 1, 0]]).all()


def test_overviews_are_not_pages():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(LEVELS[..., :3])
        writer.write(LEVELS[::2, ::2, :3], subfiletype=1)
    assert decode_source(buffer.getvalue()).pages == 1


def test_gdal_colour_interpretation_gives_the_default_bands():
    items = (
        f'<Item name="COLORINTERP" sample="{index}" role="colorinterp">{name}</Item>'
        for index, name in enumerate(["Blue", "Green", "Red"])
    )
    tags = [(42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>", True)]
    assert (decode_source(encode_bands(LEVELS[..., :4], extratags=tags)).rgb == LEVELS[..., [2, 1, 0]]).all()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("extra_sample", ["unassalpha", "assocalpha"])
def test_declared_alpha_is_composited_on_white(dtype, is_planar, photometric, extra_sample):
    values = np.full((4, 6, 4 if photometric == "rgb" else 2), 100, dtype)
    values[:2, :, -1], values[2:] = np.iinfo(dtype).max, 0
    tiff = encode_bands(values, is_planar, photometric=photometric, extrasamples=[extra_sample])
    rgb = decode_source(tiff, scales=SCALES).rgb
    assert (rgb[:2] == 100).all()
    assert (rgb[2:] == 255).all()


def test_photometric_interpretation_is_applied():
    grey = LEVELS[..., 0]
    inverted = encode_tiff(65535 - grey.astype(np.uint16), photometric="miniswhite")
    assert (decode_source(inverted, scales=SCALES).rgb[..., 0] == grey).all()
    colormap = np.zeros((3, 65536), np.uint16)
    colormap[1, :256] = np.arange(256) * 257
    rgb = decode_source(encode_tiff(grey.astype(np.uint16), photometric="palette", colormap=colormap)).rgb
    assert (rgb == grey[..., None] * [0, 1, 0]).all()


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("i2", -9999), ("u2", 65535), ("u2", 0), ("f4", -3.40282e38), ("f8", -1.797e308), ("f4", "nan")],
)
def test_nodata_is_black_and_outside_the_range(dtype, nodata):
    values = np.tile(np.linspace(2000, 2100, 24), (20, 1)).astype(dtype)
    values[:12] = np.finfo(dtype).min if dtype == "f4" and nodata != "nan" else float(nodata)
    image = decode_source(encode_tiff(values, extratags=create_nodata_tag(nodata)))
    assert image.scaling == "2000..2100"
    assert image.raw.measure_range()[1:] == (2000, 2100)
    assert (image.rgb[:12].max(), image.rgb[12:].max()) == (0, 255)


def test_orientation_is_applied_to_bands():
    tiff = encode_bands(LEVELS[..., :5], extratags=[(274, "H", 1, 6, True)])
    assert (decode_source(tiff).rgb == np.rot90(LEVELS[..., :3], -1)).all()


def test_an_ordinary_tiff_is_not_rendered():
    assert not any(requires_rendering(encode_tiff(values)) for values in (LEVELS[..., 0], LEVELS[..., :3]))


def test_a_sample_without_a_rendering_keeps_the_pixels_of_earlier_releases():
    values = np.full((4, 6, 4), (200, 1000, 0, 1000), np.uint16)
    values[0, 0, 3] = 4000
    tiff = encode_bands(values, photometric="rgb")
    assert decode_image(tiff).rgb[1, 1].tolist() == [204, 254, 191]  # the fourth band was taken for alpha
    assert decode_source(tiff).rgb[1, 1].tolist() == [50, 249, 0]


def build_oversized_tiff(side):
    buffer = io.BytesIO(encode_bands(LEVELS[..., :16].astype("f4"), compression="zlib"))
    with tifffile.TiffFile(buffer, mode="r+") as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[name].overwrite(side)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("tiff", "bands", "reason"),
    [
        (encode_bands(LEVELS), (), "17 bands"),
        (encode_bands(LEVELS[..., :4]), (5, 1, 1), "band 5, and the file has 4"),
        (encode_bands(LEVELS[..., :4])[:-100], (), "truncated"),
        (build_oversized_tiff(5000), (), "1.5 GiB"),
        (build_oversized_tiff(13_000), (), "pixels"),
        (b"II*\0\0\0\0\0", (), "damaged"),
    ],
    ids=range(6),
)
def test_unusable_tiff_is_rejected_with_its_cause(tiff, bands, reason):
    with pytest.raises(InvalidImageError, match=reason):
        decode_source(tiff, bands=bands)


@given(st.integers(4, 300), st.binary(min_size=1, max_size=4))
def test_corrupt_tags_decode_or_raise_invalid_image_error(offset, garbage):
    tiff = encode_bands(LEVELS[..., :5].astype("u2"), compression="lzw")
    try:
        image = decode_source(tiff[:offset] + garbage + tiff[offset + len(garbage) :])
    except InvalidImageError:
        return
    assert image.rgb.shape == (image.height, image.width, 3)


@pytest.mark.parametrize("block_pixels", [7, 100])
def test_block_size_does_not_change_the_result(monkeypatch, block_pixels):
    values = LEVELS[..., :4].astype(np.uint16) + 3000
    values[4, 7] = 60_000
    png = cv2.imencode(".png", values)[1].tobytes()
    expected_range, expected_image = measure_range(values[..., :3]), decode_image(png)
    monkeypatch.setattr(blocks, "BLOCK_PIXELS", block_pixels)
    assert measure_range(values[..., :3]) == expected_range
    assert (decode_image(png).rgb == expected_image.rgb).all()


def test_concurrent_items_stay_within_their_budget():
    budget = TaskBudget(10)
    lock = threading.Lock()
    active_amounts, totals = [], []

    def hold(amount):
        budget.reserve(amount)
        with lock:
            active_amounts.append(amount)
            totals.append(sum(active_amounts))
        time.sleep(0.002)
        with lock:
            active_amounts.remove(amount)

    list(map_in_threads(hold, [10, 6, 4, 7, 3, 10, 5, 5] * 3, max_threads=6))
    assert len(totals) == 24
    assert max(totals) == 10
