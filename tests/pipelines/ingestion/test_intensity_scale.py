"""A data set converts all its images of more than 8 bits on one scale."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import siftlake
from siftlake.media.bit_depth import fit_scale
from siftlake.media.image import decode_image, read_format_and_orientation
from siftlake.media.portable import encode_png
from tests.support.basics import create_image, encode_image, get_labels_by_path, query_rows, query_value, write_file


def build_scene(peak, seed=0, dtype=np.uint16):
    """Return random blocks with values below 2000, and one block at `peak`."""
    values = np.random.default_rng(seed).integers(0, 2000, (8, 8)).repeat(8, 0).repeat(8, 1).astype(dtype)
    values[:8, :8] = peak
    return values


def write_tiff(path, values):
    return write_file(path, encode_image(Image.fromarray(values), "TIFF"))


def load_pixels(lake):
    return {
        path: np.asarray(Image.open(uri).convert("L"))
        for path, uri in query_rows(lake, "SELECT path, uri FROM samples")
    }


@pytest.mark.parametrize(
    ("pixel_format", "ranges", "expected"),
    [
        ("integer grey", [(0, 4000)], "0..4095"),
        ("integer grey", [(0, 4000), (0, 4200)], "0..8191"),
        ("integer grey", [(0, 4000), (0, 60000)], "0..65535^0.5"),
        ("integer grey", [(29000, 30000)], "28928..30208"),
        ("float grey", [(0.5, 9.5)], "0..16"),
        ("float grey", [(0, 0.3)], "0..1"),
        ("float grey", [(0, 0)], "0..1"),
    ],
)
def test_fitted_scales_match_the_documentation(pixel_format, ranges, expected):
    assert str(fit_scale(pixel_format, *np.array(ranges, float).T)) == expected


@given(st.lists(st.tuples(st.integers(-2000, 30000), st.integers(1, 30000)), min_size=1, max_size=8))
def test_scale_clips_no_image_and_is_stable(ranges):
    lows, spans = np.array(ranges, float).T
    scale = fit_scale("integer grey", lows, lows + spans)
    assert scale.low <= lows.min() < (lows + spans).max() <= scale.high
    assert np.quantile(scale.quantize_values(lows + spans), 0.5, method="lower") >= 25
    assert fit_scale("integer grey", lows, lows + spans, scale) == scale


@pytest.mark.parametrize("orientation", range(1, 9))
def test_rendering_keeps_the_orientation_of_its_original(orientation):
    data = encode_png(rgb := np.asarray(create_image(0)), orientation)
    assert read_format_and_orientation(data) == ("PNG", orientation)
    assert (decode_image(data).rgb == rgb).all()


@pytest.mark.parametrize(("dtype", "options"), [(np.uint16, {}), (np.float32, {"crop": "0,0,56,56"})], ids=str)
def test_brighter_image_rescales_existing_samples(lake, tmp_path, dtype, options):
    source = tmp_path / "camera"
    for name in ("kept", "deleted"):
        write_tiff(source / f"ok/{name}.tif", build_scene(4000 + len(name), dtype=dtype))
    siftlake.ingest(lake, source, labels="folders", **options)
    before = query_rows(lake, "FROM samples ORDER BY path")
    (source / "ok/deleted.tif").unlink()
    write_tiff(source / "bright.tif", build_scene(4200, dtype=dtype))
    result = siftlake.ingest(lake, source)
    assert (result.added, result.rescaled) == (1, 2)
    assert query_value(lake, "SELECT count(DISTINCT scaling) FROM samples") == 1
    assert query_value(lake, "SELECT max(brightness) - min(brightness) FROM samples") < 0.002
    pixels = load_pixels(lake)
    assert (pixels["ok/kept.tif"][8:] == pixels["bright.tif"][8:]).all()
    assert np.abs(pixels["ok/deleted.tif"].astype(int) - pixels["ok/kept.tif"]).max() <= 1
    assert pixels["ok/kept.tif"].max() < pixels["bright.tif"].max() < 255
    assert get_labels_by_path(lake) == {"ok/kept.tif": "ok", "ok/deleted.tif": "ok"}
    siftlake.undo(lake, result.run)
    assert query_rows(lake, "FROM samples ORDER BY path") == before


@pytest.mark.long
def test_search_predict_and_export_use_the_dataset_scale(lake, tmp_path, tiny_vit):
    source = tmp_path / "camera"
    for seed in range(12):
        write_tiff(source / f"{seed % 2}/{seed}.tif", build_scene(4200 if seed % 2 else 2000, seed))
    siftlake.ingest(lake, source, labels="folders")
    siftlake.embed(lake, encoder=tiny_vit, precision="fp32")
    query = write_tiff(tmp_path / "query.tif", build_scene(2001))
    match = siftlake.search(lake, query, n=1).matches[0]
    assert (match.path, match.similarity) == ("0/0.tif", pytest.approx(1, abs=1e-4))
    siftlake.train(lake, minutes=0)
    siftlake.predict(lake)
    expected = dict(query_rows(lake, "SELECT path, confidence FROM predictions JOIN samples ON id = sample_id"))
    siftlake.export(lake, tmp_path / "export", format="csv")
    (exported,) = (tmp_path / "export").rglob("0.png")
    assert (np.asarray(Image.open(exported).convert("L")) == load_pixels(lake)["0/0.tif"]).all()
    siftlake.ingest(lake, write_tiff(tmp_path / "later/a.tif", build_scene(30000)), dataset="camera")
    predicted = {row.path: row.confidence for row in siftlake.predict(lake, source).predictions}
    assert predicted == pytest.approx(expected, abs=0.01)


def test_high_bit_depth_video_frames_use_one_scale(lake, tmp_path):
    (tmp_path / "clips").mkdir()
    for name, peaks in {"a.mkv": (2000, 4000), "b.mkv": (4200,)}.items():
        with av.open(str(tmp_path / "clips" / name), "w") as container:
            stream = container.add_stream("ffv1", 1, width=64, height=64, pix_fmt="gray16le")
            for peak in peaks:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(build_scene(peak), "gray16le")))
            container.mux(stream.encode())
    siftlake.ingest(lake, tmp_path / "clips")
    assert query_rows(lake, "SELECT scaling, count(*) FROM samples GROUP BY 1") == [("0..8191", 3)]
    assert query_value(lake, "SELECT max(brightness) - min(brightness) FROM samples") < 0.01
    assert siftlake.check(lake).ok
