"""The band choice of a data set is recorded, and every command that reads a file applies it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

import siftlake
from siftlake.errors import SiftlakeError
from tests.support.basics import create_image, query_rows, query_value, write_file

BANDS = "6,5,4"


def write_scene(path, seed, colour, gain=16):
    """Write six bands: noise, then the blue, green and red of an image. Return that image."""
    rgb = np.asarray(create_image(seed, colour, (32, 32)))
    noise = np.random.default_rng(seed).integers(0, 256, rgb.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    values = np.dstack([noise, rgb[..., ::-1]]).astype(np.uint16) * gain
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")
    return rgb


def read_sample_pixels(lake, path):
    return np.asarray(Image.open(query_value(lake, f"SELECT uri FROM samples WHERE path = '{path}'"))).astype(int)


def test_band_choice_is_recorded_and_repeated(lake, tmp_path):
    source = tmp_path / "scenes"
    expected = write_scene(source / "a.tif", 0, "red")
    photo = create_image(1)
    write_file(source / "photo.png", photo)
    assert siftlake.ingest(lake, source, bands=BANDS).bands == {"bands 6,5,4 of 6": 1}
    assert np.abs(read_sample_pixels(lake, "a.tif") - expected).max() <= 1
    assert (read_sample_pixels(lake, "photo.png") == photo).all()

    write_scene(source / "b.tif", 2, "blue", gain=32)
    result = siftlake.ingest(lake, source)
    assert (result.added, result.rescaled, result.preparation) == (1, 1, "--bands 6,5,4")
    assert query_rows(lake, "SELECT DISTINCT scaling FROM samples WHERE scaling NOTNULL") == [
        ("0..8191; bands 6,5,4 of 6",)
    ]
    assert np.abs(read_sample_pixels(lake, "a.tif") - expected / 2).max() <= 1
    assert siftlake.ingest(lake, source).run is None

    with pytest.raises(SiftlakeError, match=r"--bands 6,5,4.*new --dataset"):
        siftlake.ingest(lake, source, bands="1")
    (source / "a.tif").unlink()
    assert [fault.problem for fault in siftlake.check(lake).faults] == ["missing"]


def test_band_choice_combines_with_a_crop(lake, tmp_path):
    expected = write_scene(tmp_path / "scenes/a.tif", 0, "red")
    siftlake.ingest(lake, tmp_path / "scenes", bands=BANDS, crop="0,0,16,8")
    assert np.abs(read_sample_pixels(lake, "a.tif") - expected[:8, :16]).max() <= 1
    assert query_value(lake, "SELECT scaling FROM samples") == "0..4095; bands 6,5,4 of 6"


@pytest.mark.parametrize("bands", ["", "0", "1,2", "red", "1,2,3,4", "-1"])
def test_invalid_band_choice_is_refused(lake, tmp_path, bands):
    with pytest.raises(SiftlakeError, match="--bands cannot be"):
        siftlake.ingest(lake, tmp_path, bands=bands)


def test_a_tile_of_only_nodata_does_not_change_the_scale(lake, tmp_path):
    tags = [(42113, "s", 0, "-9999", True)]
    (tmp_path / "tiles").mkdir()
    tifffile.imwrite(tmp_path / "tiles/sea.tif", np.full((8, 8), -9999, np.int16), extratags=tags)
    tifffile.imwrite(tmp_path / "tiles/land.tif", np.linspace(29000, 30000, 64).astype("i2").reshape(8, 8))
    siftlake.ingest(lake, tmp_path / "tiles")
    assert query_rows(lake, "SELECT DISTINCT scaling FROM samples") == [("28928..30208",)]
    assert read_sample_pixels(lake, "sea.tif").max() == 0


def test_search_predict_and_the_exported_model_use_the_band_choice(lake, tmp_path, tiny_vit):
    for index in range(24):
        colour = ("red", "blue")[index % 2]
        write_scene(tmp_path / f"scenes/{colour}/{index}.tif", index, colour)
    siftlake.ingest(lake, tmp_path / "scenes", labels="folders", bands=BANDS)
    siftlake.embed(lake, encoder=tiny_vit, precision="fp32")
    assert siftlake.search(lake, tmp_path / "scenes/blue/3.tif", n=1).matches[0].path == "blue/3.tif"
    siftlake.train(lake, task="classify", minutes=0)

    new_file = tmp_path / "new/scene.tif"
    rgb = write_scene(new_file, 99, "blue", gain=8)  # darker, so that a scale fitted to this file would differ
    write_file(tmp_path / "new/rendered.png", Image.fromarray((rgb * (8 * 255 / 4095)).round().astype(np.uint8)))
    archive = shutil.make_archive(str(tmp_path / "new"), "zip", tmp_path / "new")
    expected, actual = siftlake.predict(lake, archive).predictions
    assert (actual.label, actual.confidence) == ("blue", pytest.approx(expected.confidence, abs=1e-5))

    siftlake.export(lake, tmp_path / "model", format="onnx")
    code = "import runpy, sys; sys.modules.update(siftlake=None, torch=None);"
    code += "runpy.run_path('predict.py', run_name='__main__')"
    command = [sys.executable, "-c", code, new_file, tmp_path / "new/rendered.png"]
    exported, reference = map(json.loads, subprocess.check_output(command, cwd=tmp_path / "model").splitlines())
    assert (exported["labels"], exported["confidences"]) == (["blue"], reference["confidences"])
